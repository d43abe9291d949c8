"""The terminal output of `si2ca curate`."""

from functools import partial

from si2ca.cli.judge_diagnostics import print_judge_diagnostics
from si2ca.cli.output import (
    format_counts,
    format_rate,
    print_cost_table,
    print_line,
    print_run_summary,
    print_table,
)
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.curate import CurateOptions, CurateResult, curate
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.cost import format_cost_in_unit


def print_result(result: CurateResult) -> None:
    has_retries = len(result.rounds) > 1
    rate_header = ">first attempt (95%)" if has_retries else ">rate (95%)"
    print_table(
        ["strategy", "judge", ">episodes", ">resolved", rate_header, ">turns", ">errors"],
        [
            [
                result.strategy,
                result.judge,
                result.episodes,
                result.resolved,
                format_rate(result.resolve_rate),
                f"{result.mean_turns:.1f}",
                result.errors,
            ]
        ],
    )
    print_table(["decision", ">turns"], result.labels.items())
    print_cost_table(result.cost | {"total spent": sum(result.spent.values(), Usage())})
    if has_retries:
        _print_rounds(result)
    print_line(f"Episode statuses: {format_counts(result.statuses) or 'none yet'}")
    if result.judge_diagnostics:
        print_judge_diagnostics(result.judge_diagnostics)
    if fallback_count := sum(
        count for label, count in result.labels.items() if "parse_fallback" in label
    ):
        print_line(
            f"At {fallback_count} turns no judge reply could be parsed, so the first candidate ran."
        )
    if result.ungraded:
        print_line(f"{result.ungraded} episodes have no reward, since their tests check nothing.")
    if result.unjudged:
        print_line(
            f"The judge was unavailable in {result.unjudged} episodes, which are retried on resume."
        )
    print_run_summary(result)


def _print_rounds(result: CurateResult) -> None:
    format_cost = partial(format_cost_in_unit, unit=result.cost_unit)
    rows, resolved_count, total_cost = [], 0, 0.0
    for entry in result.rounds:
        resolved_count += entry.resolved
        total_cost += entry.cost
        totals = resolved_count, format_cost(total_cost)
        rows.append([entry.model, entry.attempt, entry.episodes, entry.resolved, *totals])
    print_table(
        ["model", ">attempt", ">episodes", ">resolved", ">total resolved", ">total cost"], rows
    )
    print_line(
        f"Tasks resolved: {result.tasks_resolved:,} of {result.tasks:,}. This is a yield over "
        "several attempts, and is not comparable to a benchmark score."
    )
    last_round = result.rounds[-1]
    print_line(
        f"The last round resolved {last_round.resolved:,} of its {last_round.episodes:,} tasks "
        f"for {format_cost(last_round.cost)}."
    )


command = CliCommand(curate, CurateOptions, print_result)
