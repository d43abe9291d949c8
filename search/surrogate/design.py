"""Chooses the most informative pair of arms, and the most informative tasks to run it on."""

from collections.abc import Sequence

import numpy as np

from si2ca._search.evaluation.history import EpisodeHistory
from si2ca._search.evaluation.task_difficulty import estimate_sensitivities
from si2ca._search.surrogate.model import Prediction
from si2ca.core.interfaces.episode import Arm

# The size of an effect matters less to the choice of an arm than where it is.
_EFFECT_SIZE_WEIGHT = 0.1
# Limits how far a few tasks with mixed outcomes can determine the result.
_MAX_PREFERRED_ATTEMPTS = 8


def select_pair(prediction: Prediction, arms: Sequence[Arm]) -> tuple[Arm, Arm]:
    """Return the two arms whose difference has the largest posterior variance per cost.

    While it is unknown whether judging helps, this is `full` against standard sampling. While it
    is unknown where, it is two arms that branch in complementary phases. The more expensive arm
    is first.
    """
    indices = [prediction.arms[arm] for arm in arms]
    posterior = prediction.posterior
    covariance = _EFFECT_SIZE_WEIGHT * posterior.compute_covariance()
    covariance += (1 - _EFFECT_SIZE_WEIGHT) * posterior.compute_hypothesis_covariance()
    covariance = covariance[np.ix_(indices, indices)]
    variances, costs = covariance.diagonal(), prediction.cost_ratios[indices]
    scores = (variances[:, None] + variances - 2 * covariance) / (costs[:, None] + costs)
    np.fill_diagonal(scores, -1)
    pair = divmod(int(scores.round(12).argmax()), len(arms))
    first, second = sorted(pair, key=lambda index: -round(float(costs[index]), 9))
    return arms[first], arms[second]


def allocate_blocks(history: EpisodeHistory, tasks: range, count: int) -> list[tuple[int, int]]:
    """Add a block for each of the `count` most sensitive tasks, and return (task, attempt) pairs.

    A task that is always or never resolved cannot show a difference between two arms. Each block
    is a new attempt, so choosing tasks by their earlier outcomes does not bias its comparison.
    """
    counts = [history.outcome_counts.get(index, (0, 0)) for index in tasks]
    sensitivities = estimate_sensitivities(counts)
    attempt_counts = np.array([history.attempt_counts[index] for index in tasks])
    # A task whose episodes had no reward is last, because its next one would have none either.
    has_no_reward = (attempt_counts > 0) & ~np.any(counts, axis=1)
    excess_attempts = np.maximum(attempt_counts + 1 - _MAX_PREFERRED_ATTEMPTS, 0)
    order = np.lexsort((-sensitivities, excess_attempts, has_no_reward))[:count]
    blocks = [(tasks[index], int(attempt_counts[index])) for index in order]
    for block, index in zip(blocks, order, strict=True):
        history.add_block(*block, weight=float(sensitivities[index]))
    return blocks
