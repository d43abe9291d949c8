"""The interface through which the search runs episodes, real or simulated."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.strategy import Draft, Progress


class EpisodeKey(NamedTuple):
    """Identifies an episode. Arms with the same task and attempt share their first samples."""

    arm: Arm
    task_index: int
    attempt: int = 0


class EpisodeMetrics(NamedTuple):
    """The metrics of a final, graded episode. Tokens and costs ignore the run's own cache."""

    resolved: bool
    turns: int
    tokens: int
    kept_tokens: int
    """The tokens without those of the judge and of the discarded candidates."""
    cost: float
    """The cost in the unit of the run's `CostMeter`."""
    kept_cost: float
    decided_turns: int = 0
    """Turns at which the judge preferred a candidate."""
    tied_turns: int = 0
    unparsed_turns: int = 0
    """Turns at which no reply of the judge could be parsed."""
    judge_gain: float = 0
    """Over the graded turns: passing selections, minus those expected of a random pick."""
    oracle_gain: float = 0
    """The same for a judge that always selects a passing candidate."""


class LoggedTurn(NamedTuple):
    """The features of one turn that screening uses."""

    progress: Progress
    draft: Draft
    tokens: float
    """The tokens of the prompt and the first sample."""
    extra_tokens: float = 0
    """The tokens of the other samples and of the judge."""
    margin: float = 0
    """The judge's margin for the selected candidate, as `compute_margin` defines it."""
    samples: int = 0
    """Judge samples per candidate, or 0 if the judge did not sample."""
    agreement: float = math.nan
    """The `agreement` of the first two candidates, as the `rules` strategy defines it."""


class Evaluator(Protocol):
    """Runs arms on tasks. A task is identified by its index."""

    async def run_episodes(
        self, keys: Sequence[EpisodeKey], stage: str
    ) -> list[EpisodeMetrics | None]:
        """Run one batch of episodes concurrently.

        Args:
            keys: The episodes, in the order in which to start them.
            stage: The label to show in progress reports.

        Returns:
            The metrics of each episode, or None for an episode that has no reward.

        Raises:
            RunStoppedError: The budget is exceeded, or too many episodes failed.
        """

    def get_turns(self, key: EpisodeKey) -> Sequence[LoggedTurn]:
        """Return the turns of a final episode that `run_episodes` has run."""

    def get_remaining_tokens(self, step_id: str) -> float:
        """Return the remaining token budget when `step_id` was first reached, or infinity."""

    def register_test(self, test_id: str) -> int:
        """Return the number, from 1, of this test among all on the run's confirmation tasks."""
