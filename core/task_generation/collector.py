"""Collects generated tasks up to a limit, and splits them into training and held-out sets."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from itertools import takewhile
from typing import NamedTuple, TypeVar

from si2ca.core.concurrency import map_ordered
from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.deduplication import find_duplicate_tasks, shuffle_by_problem
from si2ca.core.tasks.repository.task import RepositoryTask

T = TypeVar("T")


class GeneratedTask(NamedTuple):
    """A generated task, with its category and the problem that it is derived from."""

    task: CodeTask | RepositoryTask
    category: str
    problem_id: str
    """Tasks with the same problem id are never separated by a split."""


class TaskCollector:
    """Collects results in input order, so the tasks do not depend on the number of workers."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.tasks_by_instruction: dict[str, GeneratedTask] = {}
        self.rejection_counts: Counter[str] = Counter()

    async def collect_tasks(
        self,
        inputs: Iterable[T],
        generate: Callable[[T], Awaitable[list[GeneratedTask] | str]],
        workers: int,
    ) -> None:
        """Call `generate` on each of `inputs` until `limit` tasks are collected.

        Args:
            inputs: The source tasks or candidate bugs.
            generate: Returns the tasks for one input, or the reason why the input is rejected.
            workers: The maximum number of concurrent calls.
        """
        await map_ordered(
            takewhile(lambda _: not self._is_full, inputs), generate, self._add_outcome, workers
        )

    def split_heldout(self, fraction: float, seed: int) -> list[list[GeneratedTask]]:
        """Split the tasks so that no problem, and no duplicate of one, is in both sets.

        Args:
            fraction: The fraction of the problems to hold out, before duplicates are added.
            seed: Selects the held-out problems.

        Returns:
            The training tasks and the held-out tasks.

        Raises:
            BadInput: If no training task remains.
        """
        tasks = list(self.tasks_by_instruction.values())
        problem_ids = list(shuffle_by_problem(tasks, lambda item: item.problem_id, seed))
        heldout_ids = set(problem_ids[: max(1, round(fraction * len(problem_ids)))])
        while training := [item for item in tasks if item.problem_id not in heldout_ids]:
            heldout = [item for item in tasks if item.problem_id in heldout_ids]
            # Source datasets contain some problems twice, under different ids.
            duplicates = find_duplicate_tasks(
                (item.task for item in training), (item.task for item in heldout)
            )
            if not duplicates:
                return [training, heldout]
            heldout_ids |= {item.problem_id for item in training if item.task.id in duplicates}
        raise BadInput(
            f"--heldout: too few problems ({len(problem_ids)}) to leave any for training; "
            "use a larger source or a smaller --heldout-share"
        )

    @property
    def _is_full(self) -> bool:
        return len(self.tasks_by_instruction) == self.limit

    def _add_outcome(self, outcome: list[GeneratedTask] | str) -> None:
        if self._is_full:
            return
        if isinstance(outcome, str):
            self.rejection_counts[outcome] += 1
        else:
            for generated in takewhile(lambda _: not self._is_full, outcome):
                if (
                    self.tasks_by_instruction.setdefault(generated.task.instruction, generated)
                    is not generated
                ):
                    self.rejection_counts["same text as another task"] += 1
        report_progress("build", len(self.tasks_by_instruction), self.limit)
