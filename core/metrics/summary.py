"""Aggregate statistics of a set of episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Self

from si2ca.core.interfaces.episode import Outcome
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.intervals import Interval, compute_wilson_interval
from si2ca.core.metrics.judge_diagnostics import JudgeDiagnostics, compute_judge_diagnostics
from si2ca.core.values import FrozenModel


class Summary(FrozenModel):
    """Episode counts and costs. An episode that ended in an error is counted only in `errors`."""

    episodes: int
    resolved: int
    errors: int
    unjudged: int
    """Graded episodes in which the judge was unavailable for at least one turn."""
    ungraded: int
    """Episodes without a reward. They are excluded from `resolve_rate`."""
    resolve_rate: Interval
    mean_turns: float
    statuses: dict[str, int]
    labels: dict[str, int]
    cost: dict[str, Usage]
    judge_diagnostics: JudgeDiagnostics | None = None
    """Whether the judge is better than random, or None if no turn was judged."""

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[Outcome], **subclass_fields: Any) -> Self:
        """Summarize `outcomes`, passing `subclass_fields` on to the constructor."""
        outcomes = list(outcomes)
        statuses: Counter[str] = Counter()
        labels: Counter[str] = Counter()
        cost: dict[str, Usage] = defaultdict(Usage)
        resolved_count = unjudged_count = ungraded_count = turn_count = 0
        for outcome in outcomes:
            statuses[outcome.status] += 1
            if outcome.status != "error":
                resolved_count += outcome.resolved
                unjudged_count += not outcome.is_final
                ungraded_count += not outcome.graded
                turn_count += outcome.turns
                labels.update(outcome.labels)
                for purpose, usage in outcome.cost.items():
                    cost[purpose] += usage
        error_count = statuses.pop("error", 0)
        episode_count = statuses.total()
        return cls(
            episodes=episode_count,
            resolved=resolved_count,
            errors=error_count,
            unjudged=unjudged_count,
            ungraded=ungraded_count,
            resolve_rate=compute_wilson_interval(resolved_count, episode_count - ungraded_count),
            mean_turns=turn_count / max(episode_count, 1),
            statuses=dict(statuses.most_common()),
            labels=dict(labels.most_common()),
            cost=cost,
            judge_diagnostics=compute_judge_diagnostics(outcomes),
            **subclass_fields,
        )

    @property
    def charged(self) -> Usage:
        """The total of `cost`: what the episodes would cost without any cache hit."""
        return sum(self.cost.values(), Usage())
