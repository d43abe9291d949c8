"""The terminal output of `si2ca eval`."""

from si2ca.cli.output import (
    format_difference,
    format_rate,
    print_line,
    print_run_summary,
    print_table,
)
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.evaluate import EvalOptions, EvalResult, eval


def print_result(result: EvalResult) -> None:
    all_metrics = [result, result.base] if result.base else [result]
    print_table(
        ["model", ">episodes", ">resolved", ">errors"],
        [
            [metrics.model, metrics.episodes, metrics.resolved, metrics.errors]
            for metrics in all_metrics
        ],
    )
    level = f"({100 * result.confidence:g}%)"
    comparison_headers = [f">base {level}", f">gain {level}"] if result.base else []
    print_table(
        ["", f">model {level}", *comparison_headers],
        [
            [f"pass@{k}", *(format_rate(metrics.pass_at[k]) for metrics in all_metrics)]
            + ([format_difference(result.gain[k])] if result.base else [])
            for k in result.pass_at
        ],
    )
    if gain := result.gain.get(1):
        comparison = "is ahead of" if gain.low > 0 else "is not significantly different from"
        if gain.high < 0:
            comparison = "is behind"
        print_line(f"At pass@1 the model {comparison} its base.")
    if result.seen:
        print_line(f"Excluded {result.seen} tasks that a model was trained or selected on.")
    print_run_summary(result)


command = CliCommand(eval, EvalOptions, print_result)
