"""The terminal output of `si2ca screen`."""

import shlex

from si2ca._search.results import ScreenedStrategy
from si2ca.cli.output import print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.screen import ScreenOptions, ScreenResult, screen


def print_result(result: ScreenResult) -> None:
    rows = [_format_row(row) for row in (*result.windows, *result.rules)]
    if result.papers_window:
        rows.append(["the paper's window", *_format_row(result.papers_window)[1:]])
    print_table(["strategy", ">turns", ">margin", ">extra tokens", ">margin per token"], rows)
    print_line(
        f"Percentages are relative to the `full` strategy, "
        f"over {result.episodes:,} episodes with {result.turns:,} turns."
    )
    if result.skipped:
        print_line(f"Skipped {result.skipped:,} episodes of other strategies or judges.")
    print_line("This is a proxy: it measures the judge's margin, not the resolve rate.")
    log_flags = shlex.join(argument for path in result.logs for argument in ("--logs", str(path)))
    print_line(f"To test the best strategies: si2ca search TASKS --model MODEL {log_flags}")


def _format_row(row: ScreenedStrategy) -> list[str]:
    fractions = (f"{fraction:.0%}" for fraction in (row.turns, row.margin, row.extra_tokens))
    ratio = f"{row.margin / row.extra_tokens:.2f}x" if row.extra_tokens else ""
    return [row.strategy, *fractions, ratio]


command = CliCommand(screen, ScreenOptions, print_result, positional_names=("logs",))
