"""Prints whether a run's judge is better than random."""

from si2ca.cli.output import format_difference, format_rate, print_line
from si2ca.core.metrics.judge_diagnostics import JudgeDiagnostics, describe_judge


def print_judge_diagnostics(diagnostics: JudgeDiagnostics) -> None:
    """Print the verdict, and the measurements that its sentence does not include."""
    print_line(describe_judge(diagnostics))
    if diagnostics.gain and diagnostics.oracle_gain:
        print_line(
            f"Gain over a random pick at {diagnostics.graded_turns:,} turns: "
            f"{format_difference(diagnostics.gain)}; "
            f"a perfect judge's: {format_difference(diagnostics.oracle_gain)}."
        )
    if diagnostics.accuracy and diagnostics.consistency:
        print_line(f"Agreement between the judge's samples: {format_rate(diagnostics.consistency)}")
