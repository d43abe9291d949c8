"""The unbiased pass@k estimator, with intervals that use the task as the sampling unit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb
from statistics import fmean, pvariance

from si2ca.core.interfaces.episode import Outcome
from si2ca.core.metrics.intervals import (
    Interval,
    compute_paired_difference,
    compute_wilson_interval,
)

ResultsByTask = Mapping[str, Sequence[bool]]
"""Whether each sample resolved its task, by task id."""


def group_results_by_task(outcomes: Iterable[Outcome]) -> ResultsByTask:
    """Group the results of the final, graded `outcomes` by task id."""
    results = defaultdict(list)
    for outcome in outcomes:
        if outcome.is_final and outcome.graded:
            results[outcome.task_id].append(outcome.resolved)
    return results


def compute_task_pass_at_k(results: ResultsByTask, k: int) -> dict[str, float]:
    """Return pass@k for each task that has at least `k` samples."""
    return {
        task_id: 1 - comb(len(resolved) - sum(resolved), k) / comb(len(resolved), k)
        for task_id, resolved in results.items()
        if len(resolved) >= k
    }


def compute_pass_at_k(results: ResultsByTask, k: int, confidence: float = 0.95) -> Interval:
    """Return the mean pass@k, with the Wilson interval at the effective sample size.

    The effective sample size is the number of Bernoulli trials whose mean has the same variance.
    """
    values = list(compute_task_pass_at_k(results, k).values())
    if not values:
        return compute_wilson_interval(0, 0)
    mean = fmean(values)
    # One pseudo-task of maximum variance keeps a few equal values from giving a zero variance.
    variance = (len(values) * pvariance(values) + mean * (1 - mean)) / (len(values) + 1)
    effective_size = min(
        len(values) * (mean * (1 - mean) / variance if variance else 1),
        sum(len(resolved) // k for resolved in results.values()),
    )
    return compute_wilson_interval(mean * effective_size, effective_size, confidence)


def compute_pass_at_k_gain(
    results: ResultsByTask, base_results: ResultsByTask, k: int, confidence: float = 0.95
) -> Interval:
    """Return the pass@k of `results` minus that of `base_results`, on their common tasks."""
    base_values = compute_task_pass_at_k(base_results, k)
    pairs = (
        (value, base_values[task_id])
        for task_id, value in compute_task_pass_at_k(results, k).items()
        if task_id in base_values
    )
    return compute_paired_difference(pairs, confidence)
