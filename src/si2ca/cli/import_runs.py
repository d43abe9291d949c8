"""The terminal output of `si2ca import`."""

from si2ca.cli.output import print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.import_runs import ImportOptions, ImportResult, import_runs


def print_result(result: ImportResult) -> None:
    print_table(
        [">episodes", ">resolved", ">without a reward", ">errors"],
        [[result.episodes, result.resolved, result.ungraded, result.errors]],
    )
    print_line(f"Run directory: {result.out}")


command = CliCommand(import_runs, ImportOptions, print_result, positional_names=("files",))
