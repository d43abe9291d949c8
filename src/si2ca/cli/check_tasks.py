"""The terminal output of `si2ca tasks check`."""

import textwrap

from si2ca.cli.output import print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.check_tasks import CheckOptions, CheckResult, check_tasks

_MAX_LISTED_FINDINGS = 40


def print_result(result: CheckResult) -> None:
    if result.findings:
        print_table(
            ["task", "flag", "detail"],
            [
                [
                    finding.task_id,
                    finding.flag or "not checked",
                    _shorten_detail(finding.error or finding.detail),
                ]
                for finding in result.findings[:_MAX_LISTED_FINDINGS]
            ],
        )
    if (omitted_count := len(result.findings) - _MAX_LISTED_FINDINGS) > 0:
        print_line(f"And {omitted_count} more: --out FILE or --json lists them all.\n")
    errors = {"not checked": result.errors} if result.errors else {}
    print_table(["result", ">tasks"], ({"valid": result.fair} | result.flagged | errors).items())
    if result.overlap is not None:
        print_line(f"{len(result.overlap)} of {result.tasks} tasks duplicate a held-out problem.")
    if result.without_reference:
        print_line(
            f"{result.without_reference} tasks have no reference solution and may be unsolvable."
        )
    if result.flagged:
        print_line("Commands run from this working directory will exclude the flagged tasks.")
    if result.recorded_in:
        print_line(f"Flags saved in: {result.recorded_in}")


def _shorten_detail(text: str) -> str:
    return textwrap.shorten(text, 90, placeholder=" ...")


command = CliCommand(check_tasks, CheckOptions, print_result)
