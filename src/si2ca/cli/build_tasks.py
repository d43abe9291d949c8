"""The terminal output of `si2ca tasks build`."""

import shlex

from si2ca.cli.output import print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.build_tasks import BuildOptions, BuildResult, build_tasks


def print_result(result: BuildResult) -> None:
    print_table(["category", ">tasks"], result.categories.items())
    if result.rejected:
        print_table(["rejection reason", ">candidates"], result.rejected.items())
    print_line(f"{result.tasks - result.heldout} tasks: {shlex.quote(result.specs[0])}")
    for spec in result.specs[1:]:
        print_line(f"{result.heldout} held out: {shlex.quote(spec)}")


command = CliCommand(build_tasks, BuildOptions, print_result, positional_names=("source",))
