"""Ranks unresolved tasks by the predicted success of their next attempt per unit of cost."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

# A Gaussian prior on the coefficients, in the order of `_compute_features`. It ranks the first
# retries, and the run's own retries then outweigh it.
_PRIOR_MEANS = np.array([-2.0, -0.8, 1.0, -0.7, -0.2])
_PRIOR_STDS = np.array([1.5, 0.2, 0.4, 0.25, 0.25])
_NEWTON_STEPS = 8
# A task's mean cost is shrunk toward the mean of all tasks with the weight of this many attempts.
_COST_PRIOR_WEIGHT = 0.3


class Attempt(NamedTuple):
    """What the model knows of one episode."""

    fraction: float
    """The fraction of the hidden tests that passed."""
    cost: float
    instruction_length: int


class AttemptRanker:
    """A logistic model of one policy's success on a task, given the task's failed attempts."""

    def __init__(self, first_failures: Sequence[Attempt]) -> None:
        """The medians of `first_failures`, which must not be empty, scale the features."""
        self._typical_cost = median(failure.cost for failure in first_failures) or 1
        self._typical_length = median(failure.instruction_length for failure in first_failures)
        self._features: list[list[float]] = []
        self._successes: list[bool] = []

    def add_observation(self, failures: Sequence[Attempt], resolved: bool) -> None:
        """Record whether the attempt that followed `failures` resolved its task."""
        self._features.append(self._compute_features(failures))
        self._successes.append(resolved)

    def rank_tasks(self, failures_by_task: Sequence[Sequence[Attempt]]) -> list[int]:
        """Return the indices of the tasks, best first. Each task needs at least one failure."""
        features = np.array([self._compute_features(failures) for failures in failures_by_task])
        log_probabilities = -np.logaddexp(0, -features @ self._fit_coefficients())
        # The last feature is the log of the predicted cost. Rounding makes the order independent
        # of the machine's floating-point library.
        scores = (log_probabilities - features[:, -1]).round(6)
        return [int(index) for index in np.argsort(-scores, kind="stable")]

    def _compute_features(self, failures: Sequence[Attempt]) -> list[float]:
        best_fraction = max(failure.fraction for failure in failures)
        relative_length = (failures[0].instruction_length + 1) / (self._typical_length + 1)
        relative_cost = sum(failure.cost for failure in failures) / self._typical_cost
        mean_cost = (relative_cost + _COST_PRIOR_WEIGHT) / (len(failures) + _COST_PRIOR_WEIGHT)
        return [
            1,
            math.log(len(failures)),
            best_fraction,
            math.log(relative_length),
            math.log(mean_cost),
        ]

    def _fit_coefficients(self) -> FloatArray:
        """Return the maximum a posteriori coefficients."""
        features = np.array(self._features).reshape(-1, len(_PRIOR_MEANS))
        coefficients, precisions = _PRIOR_MEANS, _PRIOR_STDS**-2
        for _ in range(_NEWTON_STEPS):
            probabilities = np.exp(-np.logaddexp(0, -features @ coefficients))
            gradient = features.T @ (np.array(self._successes) - probabilities)
            gradient -= precisions * (coefficients - _PRIOR_MEANS)
            hessian = features.T * (probabilities * (1 - probabilities)) @ features
            step = np.linalg.solve(hessian + np.diag(precisions), gradient)
            # An undamped step can diverge when the data are far from the prior.
            coefficients = coefficients + step / max(1, np.abs(step).max())
        return coefficients
