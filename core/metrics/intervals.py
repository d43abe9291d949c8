"""Confidence intervals for resolve rates and their differences."""

from collections.abc import Iterable, Sequence
from math import sqrt
from statistics import NormalDist

from si2ca.core.values import FrozenModel


class Interval(FrozenModel):
    """A point estimate and its confidence interval."""

    estimate: float
    low: float
    high: float


def compute_wilson_interval(successes: float, trials: float, confidence: float = 0.95) -> Interval:
    """Return the proportion `successes / trials` with its Wilson score interval."""
    if not trials:
        return Interval(estimate=0, low=0, high=1)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    center = (successes + z * z / 2) / (trials + z * z)
    half_width = z * sqrt(successes * (trials - successes) / trials + z * z / 4) / (trials + z * z)
    return Interval(
        estimate=successes / trials,
        low=max(0, center - half_width),
        high=min(1, center + half_width),
    )


def compute_bonett_price_bounds(
    differences: Sequence[float], confidence: float = 0.95
) -> tuple[float, float]:
    """Return the bounds of Bonett and Price's interval for the mean of paired `differences`.

    This is the Wald interval after adding the pseudo-observations +1 and -1, so it has a positive
    width even if the differences are few or all equal.
    """
    count = len(differences) + 2
    center = sum(differences) / count
    mean_square = (sum(difference * difference for difference in differences) + 2) / count
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    half_width = z * sqrt((mean_square - center**2) / count)
    return center - half_width, center + half_width


def compute_paired_difference(
    pairs: Iterable[tuple[float, float]], confidence: float = 0.95
) -> Interval:
    """Return the first rate minus the second, given one pair of values in [0, 1] per task."""
    differences = [first - second for first, second in pairs]
    low, high = compute_bonett_price_bounds(differences, confidence)
    return Interval(
        estimate=sum(differences) / max(len(differences), 1), low=max(-1, low), high=min(1, high)
    )


def compute_clustered_interval(
    clusters: Sequence[tuple[float, float]], minimum: float, confidence: float = 0.95
) -> Interval:
    """Return the mean of observations in [`minimum`, 1] that are correlated within clusters.

    Each cluster is the sum and the count of its observations. The cluster-robust Wald interval is
    computed after adding pseudo-clusters at both ends of the range. With one observation per
    cluster, it is Agresti and Coull's interval if `minimum` is 0, and Bonett and Price's if -1.
    """
    total, count = map(sum, zip(*clusters, strict=True))
    mean_size = count / len(clusters)
    pseudo_clusters = [(minimum * mean_size, mean_size), (mean_size, mean_size)]
    adjusted = [*clusters, *pseudo_clusters * (1 if minimum else 2)]
    adjusted_total, adjusted_count = map(sum, zip(*adjusted, strict=True))
    center = adjusted_total / adjusted_count
    error = sqrt(sum((value - center * size) ** 2 for value, size in adjusted)) / adjusted_count
    half_width = NormalDist().inv_cdf((1 + confidence) / 2) * error
    return Interval(
        estimate=total / count,
        low=max(minimum, center - half_width),
        high=min(1, center + half_width),
    )
