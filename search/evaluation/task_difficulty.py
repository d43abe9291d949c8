"""A beta-binomial model: each task has its own resolve probability, from a beta distribution."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from si2ca._search.evaluation.history import FloatArray

# The grid of beta distributions on which the posterior is computed. Its prior is uniform.
GRID_MEANS, GRID_CONCENTRATIONS = (
    axis.ravel() for axis in np.meshgrid(np.linspace(0.004, 0.996, 100), np.geomspace(0.1, 100, 16))
)
_ALPHAS, _BETAS = GRID_MEANS * GRID_CONCENTRATIONS, (1 - GRID_MEANS) * GRID_CONCENTRATIONS
_MIN_SENSITIVITY, _MAX_SENSITIVITY = 0.25, 3


def fit_difficulty(outcome_counts: Iterable[Sequence[int]]) -> FloatArray:
    """Return each grid point's posterior probability, given tasks' (successes, failures)."""
    log_likelihoods = np.zeros(len(GRID_MEANS))
    for (successes, failures), task_count in Counter(map(tuple, outcome_counts)).items():
        log_likelihoods += task_count * _compute_log_likelihoods(successes, failures)
    probabilities: FloatArray = np.exp(log_likelihoods - log_likelihoods.max())
    probabilities /= probabilities.sum()
    return probabilities


def fit_concentration(outcome_counts: Iterable[Sequence[int]]) -> FloatArray:
    """Return, for each grid point, the marginal posterior probability of its concentration."""
    _, indices = np.unique(GRID_CONCENTRATIONS, return_inverse=True)
    return np.bincount(indices, fit_difficulty(outcome_counts)).astype(float)[indices]


def estimate_sensitivities(outcome_counts: Sequence[Sequence[int]]) -> FloatArray:
    """Return the expected p(1 - p) of each task, relative to that of a task with no episode.

    If branching adds a constant to the log-odds of p, its gain on a task and the information in
    an episode of that task are both proportional to this value.
    """
    probabilities = fit_difficulty(outcome_counts)
    concentration = np.exp(probabilities @ np.log(GRID_CONCENTRATIONS))
    mean = probabilities @ GRID_MEANS
    counts = np.array([(0, 0), *outcome_counts])
    alphas, betas = (counts + concentration * np.array([mean, 1 - mean])).T
    variances = alphas * betas / ((alphas + betas) * (alphas + betas + 1))
    sensitivities: FloatArray = variances[1:] / variances[0]
    return sensitivities.clip(_MIN_SENSITIVITY, _MAX_SENSITIVITY).round(6)


@cache
def _compute_log_likelihoods(successes: int, failures: int) -> FloatArray:
    def sum_logs(values: FloatArray, count: int) -> FloatArray:
        total: FloatArray = np.log(values[:, None] + np.arange(count)).sum(1)
        return total

    return (
        sum_logs(_ALPHAS, successes)
        + sum_logs(_BETAS, failures)
        - sum_logs(GRID_CONCENTRATIONS, successes + failures)
    )
