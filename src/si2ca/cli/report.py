"""The terminal output of `si2ca report`."""

from si2ca.cli.output import print_line
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.report import ReportOptions, ReportResult, report


def print_result(result: ReportResult) -> None:
    if result.episodes:
        print_line(
            f"The report covers {result.episodes:,} episodes and shows {result.trajectories:,}."
        )
    print_line(f"Report: {result.out}")


command = CliCommand(report, ReportOptions, print_result, positional_names=("runs",))
