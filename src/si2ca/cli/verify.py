"""The terminal output of `si2ca verify`."""

from si2ca.cli.output import format_counts, print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.verify import VerifyOptions, VerifyResult, verify


def print_result(result: VerifyResult) -> None:
    if result.verdicts:
        print_table(["verdict", ">solutions"], result.verdicts.items())
    print_line(f"Passed {result.passed:,} of {result.passed + result.failed:,} graded solutions.")
    if result.flagged:
        total = sum(result.flagged.values())
        print_line(f"Skipped {total:,} solutions of flagged tasks: {format_counts(result.flagged)}")
    if result.errors:
        print_line(f"The executor failed on {result.errors:,} solutions. Run the command again.")
    if result.out:
        print_line(f"Results: {result.out}")


command = CliCommand(verify, VerifyOptions, print_result, positional_names=("tasks", "solutions"))
