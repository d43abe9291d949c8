"""Compares a judge's scores with the candidates' grades, and its samples with one another."""

from collections.abc import Iterable, Iterator
from itertools import combinations
from math import comb
from statistics import fmean

from si2ca.core.interfaces.episode import Candidate, JudgeCounts, Turn

_JUDGED_DECISIONS = frozenset({"score_comparison", "random_tie", "parse_fallback"})
_TIE_TOLERANCE = 1e-9


def count_judge_results(turns: Iterable[Turn]) -> JudgeCounts:
    """Sum the results of the turns that have several candidates."""
    totals: dict[str, float] = dict.fromkeys(JudgeCounts.model_fields, 0)
    for turn in turns:
        if len(turn.candidates) > 1 and turn.decision != "teacher_unavailable":
            for name, value in (*_count_graded_turn(turn), *_count_resampled_turn(turn)):
                totals[name] += value
    return JudgeCounts.model_validate(totals)


def get_distinct_candidates(turn: Turn) -> list[Candidate]:
    """Return the first candidate with each distinct valid action."""
    candidates: dict[str, Candidate] = {}
    for candidate in turn.candidates:
        if candidate.command is not None:
            candidates.setdefault(candidate.normalized_hash or candidate.command, candidate)
    return list(candidates.values())


def get_sample_differences(first: Candidate, second: Candidate) -> list[float]:
    """Return the score of `first` minus that of `second`, for each judge sample that both have."""
    if first.score is None or second.score is None:
        return []
    sample_pairs = zip(first.score.samples, second.score.samples, strict=False)
    return [left.total - right.total for left, right in sample_pairs]


def _count_graded_turn(turn: Turn) -> Iterator[tuple[str, float]]:
    results = [candidate.resolved for candidate in turn.candidates if candidate.command is not None]
    if not results or None in results:
        return
    yield "graded_turns", 1
    yield "selected_resolved", bool(turn.candidates[turn.winner].resolved)
    yield "first_resolved", bool(turn.candidates[0].resolved)
    yield "random_resolved", fmean(map(bool, results))
    yield "oracle_resolved", any(results)
    if turn.decision in _JUDGED_DECISIONS:
        for first, second in combinations(get_distinct_candidates(turn), 2):
            if first.resolved != second.resolved:
                order = _compare_scores(first, second)
                yield "pairs", 1
                yield "correct_pairs", (1 + (order if first.resolved else -order)) / 2


def _compare_scores(first: Candidate, second: Candidate) -> int:
    """Return 1 if selection prefers `first`, -1 if it prefers `second`, and 0 for a tie."""
    if first.score is None or second.score is None:
        return (first.score is not None) - (second.score is not None)
    return _get_sign(first.score.value - second.score.value)


def _count_resampled_turn(turn: Turn) -> Iterator[tuple[str, float]]:
    agreeing_count = total_count = 0
    for first, second in combinations(get_distinct_candidates(turn), 2):
        signs = list(map(_get_sign, get_sample_differences(first, second)))
        win_count, loss_count = signs.count(1), signs.count(-1)
        agreeing_count += comb(win_count, 2) + comb(loss_count, 2)
        total_count += comb(win_count + loss_count, 2)
    if total_count:
        yield "resampled_turns", 1
        yield "consistent_turns", agreeing_count / total_count


def _get_sign(difference: float) -> int:
    return (difference >= _TIE_TOLERANCE) - (difference <= -_TIE_TOLERANCE)
