"""The number of tasks that a curation run has resolved, against its cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from si2ca.core.interfaces.episode import Outcome
from si2ca.core.values import FrozenModel

_MAX_CURVE_POINTS = 100


class YieldPoint(FrozenModel):
    """The totals after some of a run's episodes."""

    cost: float
    tasks_resolved: int


class AttemptRound(FrozenModel):
    """The episodes that were one model's attempt number `attempt` at their tasks."""

    model: str
    attempt: int
    """Counted from 1 for each model."""
    episodes: int
    resolved: int
    """The tasks that this round added."""
    cost: float


def compute_yield_curve(outcomes: Sequence[Outcome], costs: Sequence[float]) -> list[YieldPoint]:
    """Return evenly spaced cumulative totals, from no episode to all of `outcomes`."""
    total_costs = list(accumulate(costs, initial=0.0))
    resolved_counts = list(accumulate(_mark_first_successes(outcomes), initial=0))
    step = math.ceil(len(outcomes) / _MAX_CURVE_POINTS) or 1
    return [
        YieldPoint(cost=total_costs[index], tasks_resolved=resolved_counts[index])
        for index in [*range(0, len(outcomes), step), len(outcomes)]
    ]


def summarize_rounds(outcomes: Sequence[Outcome], costs: Sequence[float]) -> list[AttemptRound]:
    """Group `outcomes`, which are in schedule order, by model and attempt number."""
    attempt_counts: Counter[tuple[str, str]] = Counter()
    groups: dict[tuple[str, int], list[tuple[bool, float]]] = defaultdict(list)
    for outcome, cost, is_first in zip(
        outcomes, costs, _mark_first_successes(outcomes), strict=True
    ):
        if outcome.status != "error":
            key = outcome.arm.model, outcome.task_id
            attempt_counts[key] += 1
            groups[outcome.arm.model, attempt_counts[key]].append((is_first, cost))
    return [
        AttemptRound(
            model=model,
            attempt=attempt,
            episodes=len(rows),
            resolved=sum(resolved for resolved, _ in rows),
            cost=sum(cost for _, cost in rows),
        )
        for (model, attempt), rows in groups.items()
    ]


def _mark_first_successes(outcomes: Sequence[Outcome]) -> Iterator[bool]:
    """Yield, for each of `outcomes`, whether it is the first that resolved its task."""
    resolved_ids: set[str] = set()
    for outcome in outcomes:
        yield outcome.resolved and outcome.task_id not in resolved_ids
        if outcome.resolved:
            resolved_ids.add(outcome.task_id)
