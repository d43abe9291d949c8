"""Tests whether the margin between two candidates exceeds the variation of the judge's samples."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations
from math import copysign, erfc, log1p, sqrt
from statistics import fmean

from si2ca.core.interfaces.episode import Turn
from si2ca.core.metrics.judge_counts import get_distinct_candidates, get_sample_differences

FALSE_DISCOVERY_RATE = 0.05


class JudgeNoise:
    """The sampling variance of one judge, pooled over turns. Add all turns before any test.

    Margins are tested with Benjamini and Hochberg's procedure, so that a judge that is pure noise
    has any significant margin with a probability of at most `FALSE_DISCOVERY_RATE`.
    """

    def __init__(self) -> None:
        self._pair_differences: list[Sequence[float]] = []
        self._sum_of_squares = 0.0
        self._degrees_of_freedom = 0.0

    def add_turns(self, turns: Iterable[Turn]) -> None:
        """Record the judge's samples for every pair of distinct candidates."""
        for turn in turns:
            candidates = get_distinct_candidates(turn)
            for first, second in combinations(candidates, 2):
                if differences := get_sample_differences(first, second):
                    self._pair_differences.append(differences)
                    # Of the pairs of k candidates, only k - 1 are independent.
                    weight = 2 / len(candidates)
                    self._sum_of_squares += weight * _compute_sum_of_squares(differences)
                    self._degrees_of_freedom += weight * (len(differences) - 1)

    @property
    def is_measured(self) -> bool:
        """Whether the judge scored a pair more than once."""
        return self._degrees_of_freedom >= 1

    def is_significant(self, differences: Sequence[float]) -> bool:
        """Return whether the mean of one pair's sample `differences` is significantly positive."""
        z_score = self._compute_z_score(differences)
        return z_score > 0 and _compute_p_value(z_score) <= self._max_p_value

    @cached_property
    def _max_p_value(self) -> float:
        p_values = sorted(map(_compute_p_value, map(self._compute_z_score, self._pair_differences)))
        step = FALSE_DISCOVERY_RATE / len(p_values)
        return max(
            (rank * step for rank, p in enumerate(p_values, 1) if p <= rank * step), default=0
        )

    def _compute_z_score(self, differences: Sequence[float]) -> float:
        mean, count, degrees = fmean(differences), len(differences), self._degrees_of_freedom
        # The pooled variance would hide a pair on which a mostly steady judge contradicts itself.
        pair_variance = _compute_sum_of_squares(differences) / max(count - 1, 1)
        variance = max(self._sum_of_squares / degrees, pair_variance, 1e-18)
        t_squared = count * mean**2 / variance
        # Wallace's (1959) normal approximation of Student's t distribution.
        return copysign(sqrt((degrees - 0.5) * log1p(t_squared / degrees)), mean)


def _compute_sum_of_squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def _compute_p_value(z_score: float) -> float:
    return erfc(abs(z_score) / sqrt(2))
