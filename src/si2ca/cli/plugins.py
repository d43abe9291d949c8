"""The terminal output of `si2ca plugins`."""

from itertools import groupby

from si2ca.cli.output import print_line
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.plugins import PluginsResult, plugins
from si2ca.core.runs.options import Options


def print_result(result: PluginsResult) -> None:
    width = max((len(entry.name) for entry in result.plugins), default=0)
    for kind, entries in groupby(result.plugins, lambda entry: entry.kind):
        print_line(kind.replace("_", " ").capitalize())
        for entry in entries:
            print_line(f"  {entry.name:{width}}  {entry.summary}")
            if entry.options:
                options = (
                    f"{option.name}={'?' if option.default is None else option.default}"
                    for option in entry.options
                )
                print_line(f"  {'':{width}}    {', '.join(options)}")
        print_line()
    for name, error in result.broken.items():
        print_line(f"Failed to load: {name}: {error}")


command = CliCommand(plugins, Options, print_result, positional_names=())
