"""What the proxy remembers about an episode between requests."""

import secrets
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, Field

from si2ca.core.external_agent.turn_chains import TurnChain
from si2ca.core.interfaces.episode import Arm, JudgeCounts, Outcome, Status, Turn
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.judge_counts import count_judge_results
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.turn import get_unbranched_usage
from si2ca.core.values import FrozenModel


class TurnTotals(FrozenModel):
    """Sums over the sampled turns of one conversation."""

    labels: dict[str, int] = {}
    kept: Usage = Usage()
    judge_counts: JudgeCounts = JudgeCounts()

    def add_turn(self, turn: Turn) -> Self:
        """Return the totals after one more turn."""
        judge_counts = self.judge_counts
        if len(turn.candidates) > 1:
            new_counts = count_judge_results([turn])
            judge_counts = JudgeCounts(**{k: v + getattr(new_counts, k) for k, v in judge_counts})
        return type(self)(
            labels=self.labels | {turn.label: self.labels.get(turn.label, 0) + 1},
            kept=self.kept + get_unbranched_usage(turn),
            judge_counts=judge_counts,
        )


@dataclass(slots=True)
class Trajectory:
    """The latest request of the episode's main conversation, which is the one that is exported."""

    opening_key: str
    rank: tuple[int, ...]
    """A conversation with a higher rank replaces this one."""
    arrival_time: int
    """When the request arrived, in nanoseconds. A slow, abandoned request may finish last."""
    turn_count: int
    totals: TurnTotals
    first_message_digest: str
    ends_with_tool_call: bool
    """If not, the last reply may be a summary with which the agent compacts its context."""
    chains: tuple[TurnChain, ...]
    """The conversations that the agent has compacted, and then the current one."""


class EpisodeState(BaseModel):
    """The mutable state of an episode. It is stored after every request."""

    id: str
    task_id: str
    seed: int = Field(default_factory=lambda: secrets.randbits(52))
    """Identifies the episode in stores and exports. Another run may use the same `id`."""
    reference: str | None = None
    reward: float | None = None
    trajectory: Trajectory | None = None
    failure: tuple[Status, str] | None = None
    """Why the main conversation's latest request got no reply."""
    opening_keys: list[str] = []
    """The conversations of the episode, in the order of their first reply."""
    repeated_request: tuple[str, int] = ("", 0)
    """The digest of the last request, and how many times in a row it has been answered."""
    policy_usage: Usage = Usage()
    judge_usage: Usage = Usage()

    @property
    def record_prefix(self) -> str:
        """The prefix of the keys of this episode's own records."""
        return f"{self.seed:x}/"

    def build_outcome(self, arm: Arm, trajectory: Trajectory, policy: CachedModel) -> Outcome:
        """Return the episode's summary. Retries and subagents count as discarded samples."""
        resolved = self.reward is not None and self.reward >= 1
        # A low reward after a failed request measures the failure, and not the policy.
        status, error = self.failure if self.failure and not resolved else ("submitted", None)
        labels = dict(trajectory.totals.labels)
        if unsampled_count := trajectory.turn_count - sum(labels.values()):
            labels["single_candidate"] = labels.get("single_candidate", 0) + unsampled_count
        return Outcome(
            arm=arm,
            task_id=self.task_id,
            seed=self.seed,
            status=status,
            mode="shell",
            graded=self.reward is not None and status != "error",
            resolved=resolved,
            fraction=min(max(self.reward or 0, 0), 1),
            turns=trajectory.turn_count,
            labels=labels,
            cost=policy.split_cost(self.policy_usage, trajectory.totals.kept)
            | {"judge": self.judge_usage},
            error=error if status == "error" else None,
            judge_counts=trajectory.totals.judge_counts,
            episode_id=self.id,
            reward=None if status == "error" else self.reward,
        )
