"""Reduces the number of concurrent episodes as a run approaches its budget."""

import asyncio

from si2ca.core.interfaces.episode import Arm, Episode, Outcome
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.usage import Usage
from si2ca.core.runs.run import Run

_SAFETY_FACTOR = 1.5
# Upper bounds for one request, which the ledger reserves before it sends the request.
_MAX_SAMPLES_PER_REQUEST, _MAX_BYTES_PER_TOKEN = 8, 8
# Until an episode has finished, one is assumed to generate this many replies of maximum length.
_ASSUMED_REPLIES_PER_EPISODE = 250


class BudgetGate:
    """Starts episodes in order, and only as many at once as the remaining budget can finish.

    The budget then interrupts only the last episode. Which episodes finish does not depend on
    timing, and no budget is spent on many partial episodes.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running_count = self._finished_count = 0
        self._total_usage = self._max_usage = Usage()
        self._max_prompt_tokens_per_turn = 0
        self._queue_lock = asyncio.Lock()
        self._episode_finished = asyncio.Event()

    async def run_episode(
        self, task: Task, arm: Arm, seed: int, episode_to_regrade: Episode | None
    ) -> Episode:
        """Wait until the episode fits the budget or no other is running, then run it."""
        async with self._queue_lock:
            while self._running_count and not self._fits_budget(arm):
                self._episode_finished.clear()
                await self._episode_finished.wait()
            self._running_count += 1
        try:
            episode = await self._run.run_episode(task, arm, seed, episode_to_regrade)
        finally:
            self._running_count -= 1
            self._episode_finished.set()
        if episode.outcome.turns:
            self._record_usage(episode.outcome)
        return episode

    def _record_usage(self, outcome: Outcome) -> None:
        usage = outcome.charged
        self._finished_count += 1
        self._total_usage += usage
        self._max_usage = max(self._max_usage, usage, key=lambda candidate: candidate.tokens)
        self._max_prompt_tokens_per_turn = max(
            self._max_prompt_tokens_per_turn, usage.prompt // outcome.turns
        )

    def _fits_budget(self, arm: Arm) -> bool:
        """Return whether the running episodes and one more will very likely fit the budget."""
        options, episode_count = self._run.options, self._running_count + 1
        request = Usage(
            prompt=_MAX_BYTES_PER_TOKEN * self._max_prompt_tokens_per_turn + 4096,
            generated=_MAX_SAMPLES_PER_REQUEST * options.max_tokens,
        )
        if self._finished_count:
            mean_weight = _SAFETY_FACTOR * episode_count / self._finished_count
            terms = [(mean_weight, self._total_usage), (_SAFETY_FACTOR, self._max_usage)]
        else:
            terms = [(episode_count * _ASSUMED_REPLIES_PER_EPISODE, request)]
        terms.append((1, request))
        spent = sum(self._run.ledger.spent.values(), Usage())
        if options.budget_tokens is not None:
            tokens = sum(weight * usage.tokens for weight, usage in terms)
            if spent.tokens + tokens > options.budget_tokens:
                return False
        if options.budget_money is None:
            return True
        models = (
            self._run.plugins.get_model(arm.model),
            self._run.plugins.get_judge_model(arm.model),
        )
        money = max(
            sum(weight * (model.compute_price(usage) or 0) for weight, usage in terms)
            for model in models
        )
        return (spent.money or 0) + money <= options.budget_money
