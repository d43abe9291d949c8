"""Prints results on stdout. Markup and control characters in the text have no effect."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.intervals import Interval
from si2ca.core.text.redaction import replace_control_characters

if TYPE_CHECKING:
    from si2ca.core.runs.run import RunResult

_PIPED_OUTPUT_WIDTH = 160


def print_line(text: str = "") -> None:
    """Print a line, unwrapped, so that a command in it can be copied."""
    print(replace_control_characters(text))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Columns whose header starts with `>` are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        is_right_aligned = header.startswith(">")
        title = Text(header.removeprefix(">"))
        table.add_column(title, justify="right" if is_right_aligned else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_OUTPUT_WIDTH).print(table)
    print_line()


def format_rate(interval: Interval) -> str:
    """Format a rate and its confidence interval as percentages."""
    return f"{interval.estimate:.1%} ({interval.low:.1%} to {interval.high:.1%})"


def format_difference(interval: Interval) -> str:
    """Format a difference of rates and its confidence interval in percentage points."""
    estimate, low, high = (
        100 * value for value in (interval.estimate, interval.low, interval.high)
    )
    return f"{estimate:+.1f} points ({low:+.1f} to {high:+.1f})"


def format_cost(usage: Usage) -> str:
    """Format the cost in US dollars, or `unknown` if there is no price."""
    return "unknown" if usage.money is None else f"${usage.money:,.2f}"


def format_counts(counts: Mapping[str, int]) -> str:
    """Format named counts on one line."""
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def print_cost_table(cost: Mapping[str, Usage]) -> None:
    """Print token counts and the cost in US dollars, with one row per entry of `cost`."""
    print_table(
        ["tokens", ">prompt", ">cached prompt", ">generated", ">cost"],
        [
            [
                name,
                f"{usage.prompt:,}",
                f"{usage.cached:,}",
                f"{usage.generated:,}",
                format_cost(usage),
            ]
            for name, usage in cost.items()
        ],
    )


def print_flagged_counts(flag_counts: Mapping[str, int]) -> None:
    """Print how many flagged tasks were excluded, by reason."""
    if flag_counts:
        total = sum(flag_counts.values())
        print_line(f"Excluded {total} flagged tasks: {format_counts(flag_counts)}")


def print_run_summary(result: "RunResult") -> None:
    """Print the run directory, the excluded tasks and whether the run is complete."""
    print_flagged_counts(result.flagged)
    if result.stopped:
        print_line(f"Stopped: {result.stopped}")
    print_line(f"Run directory: {result.out}")
    if not result.complete:
        print_line("The run is incomplete. Run the same command to resume it.")
