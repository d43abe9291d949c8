"""Runs batches of episodes, sized to fit the budget."""

import math
from collections.abc import Iterable

from si2ca._search.evaluation.evaluator import EpisodeKey, Evaluator
from si2ca._search.evaluation.history import EpisodeHistory
from si2ca.core.values import compute_hash


class BudgetScheduler:
    """Sizes and runs every batch of episodes in a search."""

    def __init__(self, evaluator: Evaluator, history: EpisodeHistory) -> None:
        self.evaluator = evaluator
        self.history = history
        self.limited_by_budget = False
        """Whether the budget reduced the size of any batch."""
        self._step_id = "blocks"
        """A hash of all batches so far, which is the same when the search is resumed."""

    def get_remaining_tokens(self) -> float:
        return self.evaluator.get_remaining_tokens(self._step_id)

    def limit_task_count(self, task_count: int, tokens_per_task: float, token_limit: float) -> int:
        """Return `task_count`, or fewer if that many tasks would exceed `token_limit`."""
        if task_count * tokens_per_task <= max(token_limit, 0):
            return task_count
        self.limited_by_budget = True
        return max(0, math.floor(token_limit / tokens_per_task))

    async def run_batch(self, keys: Iterable[EpisodeKey], stage: str) -> None:
        """Run the episodes that the history lacks.

        Arms that share samples should be adjacent in `keys`, with the most expensive first, so
        that one request generates the samples which the others read from the cache.
        """
        if new_keys := [key for key in dict.fromkeys(keys) if key not in self.history.episodes]:
            metrics = await self.evaluator.run_episodes(new_keys, stage)
            self.history.add_episodes(zip(new_keys, metrics, strict=True))
            batch = [(arm.digest, task_index, attempt) for arm, task_index, attempt in new_keys]
            self._step_id = compute_hash(self._step_id, batch)
