"""The terminal output of `si2ca compete`."""

from itertools import pairwise

from si2ca.cli.output import (
    format_cost,
    format_difference,
    format_rate,
    print_line,
    print_run_summary,
    print_table,
)
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.compete import CompeteOptions, CompeteResult, compete


def print_result(result: CompeteResult) -> None:
    rate_headers = [">one shot (95%)", ">corrected (95%)", ">replies with code"]
    print_table(
        ["teacher", ">solved", *rate_headers, ">tokens", ">cost", ">errors"],
        [
            [
                entry.teacher,
                f"{entry.solved}/{entry.tasks}",
                *map(format_rate, (entry.one_shot_rate, entry.corrected_rate, entry.code_rate)),
                f"{entry.cost.tokens:,}",
                format_cost(entry.cost),
                entry.errors,
            ]
            for entry in result.ranking
        ],
    )
    if (ranked_count := result.ranking[0].tasks) < result.tasks:
        print_line(
            f"Ranked on the {ranked_count} of {result.tasks} tasks that every teacher has finished."
        )
    for entry, next_entry in pairwise(result.ranking):
        if entry.lead:
            comparison = (
                "is not significantly different from" if entry.tied_with_next else "is ahead of"
            )
            lead = format_difference(entry.lead)
            print_line(f"{entry.teacher} {comparison} {next_entry.teacher}: {lead}")
    for name, curriculum in result.curricula.items():
        print_line(
            f"The {name}, {curriculum.tasks} tasks in {curriculum.rows} rows: {curriculum.path}"
        )
    print_run_summary(result)


command = CliCommand(compete, CompeteOptions, print_result)
