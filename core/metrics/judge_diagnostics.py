"""Estimates whether a judge selects better than at random."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from si2ca.core.interfaces.episode import JudgeCounts, Outcome
from si2ca.core.metrics.intervals import (
    Interval,
    compute_clustered_interval,
    compute_wilson_interval,
)
from si2ca.core.values import FrozenModel

JudgeVerdict = Literal["better", "indistinguishable", "worse", "consistent", "unmeasured"]
"""How a judge compares with a random selection. `consistent` means only that its samples agree."""


class JudgeDiagnostics(FrozenModel):
    """The measured quality of a judge. Intervals are 95%, and None if there is no data."""

    verdict: JudgeVerdict
    judged_turns: int
    """Turns at which the judge was called and did not fail."""
    decided_turns: int
    """Those turns at which it preferred one action."""
    pairs: int
    """Pairs of judged candidates of which exactly one passes the hidden tests."""
    accuracy: Interval | None
    """The fraction of `pairs` in which the passing candidate scored higher. Chance is 0.5."""
    graded_turns: int
    """Branched turns whose candidates were all graded."""
    gain: Interval | None
    """On `graded_turns`, the pass rate of the selected candidate minus that of a random one."""
    oracle_gain: Interval | None
    """The `gain` of a judge that selects a passing candidate whenever there is one."""
    resampled_turns: int
    """Turns at which several judge samples ranked the same candidates."""
    consistency: Interval | None
    """How often two judge samples rank two candidates in the same order. Chance is 0.5."""


def compute_judge_diagnostics(outcomes: Iterable[Outcome]) -> JudgeDiagnostics | None:
    """Estimate the quality of the judge of one arm.

    Args:
        outcomes: The arm's episodes. Those of one task are treated as correlated.

    Returns:
        The diagnostics, or None if no turn was judged or had its candidates graded.
    """
    counts_by_task: dict[str, list[JudgeCounts]] = defaultdict(list)
    decided_count = undecided_count = 0
    for outcome in outcomes:
        decided_count += outcome.count_decisions("score_comparison")
        undecided_count += outcome.count_decisions("random_tie")
        undecided_count += outcome.count_decisions("parse_fallback")
        if outcome.judge_counts.graded_turns or outcome.judge_counts.resampled_turns:
            counts_by_task[outcome.task_id].append(outcome.judge_counts)
    if not (counts_by_task or decided_count or undecided_count):
        return None
    tasks = list(counts_by_task.values())
    episodes = [counts for task in tasks for counts in task]
    accuracy = _estimate_rate(tasks, lambda c: (c.correct_pairs, c.pairs), minimum=0)
    resampled_count = sum(counts.resampled_turns for counts in episodes)
    consistent_count = sum(counts.consistent_turns for counts in episodes)
    consistency = compute_wilson_interval(consistent_count, resampled_count)
    return JudgeDiagnostics(
        verdict=_choose_verdict(
            accuracy, consistency if resampled_count else None, decided_count, undecided_count
        ),
        judged_turns=decided_count + undecided_count,
        decided_turns=decided_count,
        pairs=sum(counts.pairs for counts in episodes),
        accuracy=accuracy,
        graded_turns=sum(counts.graded_turns for counts in episodes),
        gain=_estimate_rate(
            tasks, lambda c: (c.selected_resolved - c.random_resolved, c.graded_turns), minimum=-1
        ),
        oracle_gain=_estimate_rate(
            tasks, lambda c: (c.oracle_resolved - c.random_resolved, c.graded_turns), minimum=0
        ),
        resampled_turns=resampled_count,
        consistency=consistency if resampled_count else None,
    )


def describe_judge(diagnostics: JudgeDiagnostics) -> str:
    """Return one plain sentence with the verdict and the measurement that it rests on."""
    if accuracy := diagnostics.accuracy:
        evidence = (
            f"it preferred the passing candidate in {_format_rate(accuracy)} of "
            f"{diagnostics.pairs:,} pairs that differ in outcome, where chance is 50%"
        )
    elif consistency := diagnostics.consistency:
        evidence = (
            f"two of its samples ranked two candidates alike in {_format_rate(consistency)} of "
            f"cases at {diagnostics.resampled_turns:,} turns, where chance is 50%"
        )
    elif diagnostics.verdict == "indistinguishable":
        evidence = f"it preferred no candidate at any of {diagnostics.judged_turns:,} turns"
    else:
        evidence = "no two graded candidates differ in outcome, and it sampled no ranking twice"
    conclusion = {
        "better": "The judge is better than random",
        "indistinguishable": "The judge cannot be told from random",
        "worse": "The judge is worse than random",
        "consistent": "The judge is consistent, although its accuracy is unknown",
        "unmeasured": "Whether the judge is better than random is unknown",
    }[diagnostics.verdict]
    return f"{conclusion}: {evidence}."


def _estimate_rate(
    tasks: Sequence[Sequence[JudgeCounts]],
    get_ratio: Callable[[JudgeCounts], tuple[float, float]],
    minimum: float,
) -> Interval | None:
    """Return the pooled ratio of the (numerator, denominator) pairs, with tasks as clusters."""
    clusters = []
    for episodes in tasks:
        numerators, denominators = zip(*map(get_ratio, episodes), strict=True)
        if sum(denominators):
            clusters.append((sum(numerators), sum(denominators)))
    return compute_clustered_interval(clusters, minimum) if clusters else None


def _choose_verdict(
    accuracy: Interval | None, consistency: Interval | None, decided_count: int, tie_count: int
) -> JudgeVerdict:
    if accuracy:
        if accuracy.high < 0.5:
            return "worse"
        return "better" if accuracy.low > 0.5 else "indistinguishable"
    if consistency:
        return "consistent" if consistency.low > 0.5 else "indistinguishable"
    return "indistinguishable" if tie_count and not decided_count else "unmeasured"


def _format_rate(interval: Interval) -> str:
    return f"{interval.estimate:.0%} (95% interval {interval.low:.0%} to {interval.high:.0%})"
