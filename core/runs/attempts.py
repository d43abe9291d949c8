"""Reruns unresolved tasks, first with the policy and then with each fallback model."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from si2ca.core.interfaces.episode import Arm, Outcome
from si2ca.core.interfaces.task import Task
from si2ca.core.rollout.turn_faults import find_episode_fault
from si2ca.core.runs.budget_gate import BudgetGate
from si2ca.core.runs.cost_meter import CostMeter
from si2ca.core.runs.run import EpisodeJob, Run

ATTEMPT_SEED_STRIDE = 1_000_000_009
"""Large, so that runs with consecutive `--seed` values share no attempt."""

# Under a budget, the tasks are ranked again after each batch. Its size must not depend on
# `--workers` or on the budget, because they may change on resume.
_BATCH_FRACTION, _MIN_BATCH_SIZE = 0.125, 16


def get_attempt_seed(seed: int, attempt_index: int) -> int:
    """Return the seed of a task's attempt with the zero-based `attempt_index`."""
    return seed + attempt_index * ATTEMPT_SEED_STRIDE


class AttemptScheduler:
    """Runs up to `max_attempts` episodes per task and arm, until one resolves the task.

    A success that `export` omits, such as one that reached the turn limit, counts as a failure.
    The schedule is a function of the outcomes alone, so a resumed run repeats it. An episode with
    an infrastructure error is no attempt: its task waits until a resume has rerun that episode.
    """

    def __init__(self, run: Run, arms: Sequence[Arm], max_attempts: int, meter: CostMeter) -> None:
        self.outcomes: list[Outcome] = []
        """All outcomes, in schedule order."""
        self.stop_reason: str | None = None
        self._run = run
        self._arms = arms
        self._max_attempts = max_attempts
        self._meter = meter
        self.has_retries = max_attempts > 1 or len(arms) > 1
        options = run.options
        self._has_budget = (options.budget_tokens, options.budget_money) != (None, None)
        self._failures: dict[str, list[Outcome]] = {}
        """The failed attempts of each task that may get another one."""

    async def run_attempts(self) -> None:
        """Run the schedule until it ends or the run stops. Every task's first attempt is first."""
        run = self._limit_concurrency()
        jobs = (EpisodeJob(task, self._arms[0], run.options.seed) for task in run.tasks)
        self.outcomes, self.stop_reason = await run.run_jobs(jobs, "curate", len(run.tasks))
        if not self.has_retries:
            return
        self._failures = {o.task_id: [o] for o in self.outcomes if self._is_retryable(o)}
        tasks = {task.id: task for task in run.tasks if task.id in self._failures}
        for arm in self._arms:
            if arm != self._arms[0]:
                run = self._limit_concurrency()  # Another model's episodes have other costs.
            for task_ids in self._plan_batches(arm, tasks):
                await self._run_batch(run, arm, [tasks[task_id] for task_id in task_ids])

    def _limit_concurrency(self) -> Run:
        if self._has_budget and self.has_retries:
            return dataclasses.replace(self._run, run_episode=BudgetGate(self._run).run_episode)
        return self._run

    def _plan_batches(self, arm: Arm, tasks: Mapping[str, Task]) -> Iterator[Collection[str]]:
        """Yield the task ids of each batch. The caller runs a batch before it takes the next."""
        if not (self._has_budget and self._failures):
            while task_ids := self._get_pending_ids(arm):
                yield task_ids
            return
        # Imported here because it loads numpy.
        from si2ca.core.runs.attempt_ranking import Attempt, AttemptRanker

        def convert_outcome(outcome: Outcome) -> Attempt:
            cost, instruction = (
                self._meter.compute_cost(outcome),
                tasks[outcome.task_id].instruction,
            )
            return Attempt(outcome.fraction, cost, len(instruction))

        attempts = {
            task_id: list(map(convert_outcome, failures))
            for task_id, failures in self._failures.items()
        }
        ranker = AttemptRanker([failures[0] for failures in attempts.values()])
        while task_ids := self._get_pending_ids(arm):
            batch_size = max(_MIN_BATCH_SIZE, math.ceil(_BATCH_FRACTION * len(task_ids)))
            order = ranker.rank_tasks([attempts[task_id] for task_id in task_ids])
            start_index = len(self.outcomes)
            yield [task_ids[index] for index in order[:batch_size]]
            for outcome in self.outcomes[start_index:]:
                if outcome.is_final:
                    ranker.add_observation(attempts[outcome.task_id], self._is_success(outcome))
                    attempts[outcome.task_id].append(convert_outcome(outcome))

    def _get_pending_ids(self, arm: Arm) -> list[str]:
        return [
            task_id
            for task_id in self._failures
            if self._count_attempts(task_id, arm) < self._max_attempts
        ]

    def _count_attempts(self, task_id: str, arm: Arm) -> int:
        # A task reaches an arm only after it has used all attempts of the earlier arms.
        return len(self._failures[task_id]) - self._arms.index(arm) * self._max_attempts

    async def _run_batch(self, run: Run, arm: Arm, tasks: Sequence[Task]) -> None:
        seed = run.options.seed
        jobs = [
            EpisodeJob(task, arm, get_attempt_seed(seed, self._count_attempts(task.id, arm)))
            for task in tasks
        ]
        if self.stop_reason is None:
            stage = "retries" if arm == self._arms[0] else f"fallback {arm.model}"
            outcomes, self.stop_reason = await run.run_jobs(jobs, stage, len(jobs))
        if self.stop_reason is not None:
            # The result also counts what an earlier invocation ran with another schedule.
            outcomes = [outcome for job in jobs if (outcome := run.get_stored_outcome(job))]
        self.outcomes += outcomes
        retryable = {o.task_id: o for o in outcomes if self._is_retryable(o)}
        for task in tasks:
            if task.id in retryable:
                self._failures[task.id].append(retryable[task.id])
            else:
                del self._failures[task.id]

    def _is_retryable(self, outcome: Outcome) -> bool:
        return outcome.is_final and outcome.graded and not self._is_success(outcome)

    def _is_success(self, outcome: Outcome) -> bool:
        return (
            outcome.resolved
            and outcome.status == "submitted"
            and not find_episode_fault(self._run.store.episode(outcome))
        )
