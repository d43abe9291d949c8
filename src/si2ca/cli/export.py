"""The terminal output of `si2ca export`."""

from si2ca.cli.output import format_counts, print_line
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.export import ExportOptions, ExportResult, export


def print_result(result: ExportResult) -> None:
    print_line(f"Wrote {result.rows:,} rows from {result.episodes:,} episodes: {result.out}")
    if result.dropped:
        print_line(f"Excluded: {format_counts(result.dropped)}")
    if result.dropped_pairs:
        print_line(f"Excluded pairs: {format_counts(result.dropped_pairs)}")
        print_line("--include-noisy-pairs excludes only the pairs that execution contradicts.")


command = CliCommand(export, ExportOptions, print_result, positional_names=("runs",))
