"""The validated and filtered list of tasks that a command processes."""

from collections import Counter
from collections.abc import Iterable, Iterator

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.tasks.flags import TaskFlagStore


class TaskList:
    """The usable tasks of a source, which are read again on each iteration."""

    def __init__(
        self,
        source: TaskSource,
        limit: int | None = None,
        include_flagged: bool = False,
        only: Iterable[str] = (),
    ) -> None:
        """Read the source once, so that invalid input is reported before any model request.

        Args:
            source: The task source.
            limit: The maximum number of usable tasks, or None for all.
            include_flagged: Whether flagged tasks are usable.
            only: The ids of the tasks to select. If empty, all tasks are selected.

        Raises:
            BadInput: If two tasks have the same id, `only` has an unknown id, or no task is usable.
        """
        self.source = source
        self._limit = limit
        self._flag_store = TaskFlagStore()
        self._selected_ids = frozenset(only)
        self._include_flagged = include_flagged
        self.flag_counts: Counter[str] = Counter()
        """The number of excluded tasks for each flag."""
        self.flagged_ids: set[str] = set()
        self.ids: set[str] = set()
        """The ids of all tasks that were read, including flagged tasks."""
        for task in self._read_tasks():
            if task.id in self.ids:
                raise BadInput(f"two tasks have the id {task.id!r}")
            self.ids.add(task.id)
            if not self._is_usable(task):
                self.flag_counts[task.flag or ""] += 1
                self.flagged_ids.add(task.id)
        self._task_count = len(self.ids) - self.flag_counts.total()
        if self._task_count != limit and (unknown_ids := self._selected_ids - self.ids):
            raise BadInput(f"no task has the id {min(unknown_ids)!r}")
        if not self._task_count:
            flags = ", ".join(self.flag_counts)
            detail = f": all {len(self.ids)} are flagged ({flags})" if self.ids else ""
            raise BadInput(f"the task source has no task to use{detail}")

    def __len__(self) -> int:
        return self._task_count

    def __iter__(self) -> Iterator[Task]:
        return filter(self._is_usable, self._read_tasks())

    def _is_usable(self, task: Task) -> bool:
        return task.flag is None or self._include_flagged

    def _read_tasks(self) -> Iterator[Task]:
        usable_count = 0
        for task in self._flag_store.apply_flags(self.source.tasks()):
            if self._selected_ids and task.id not in self._selected_ids:
                continue
            yield task
            usable_count += self._is_usable(task)
            if usable_count == self._limit:
                return
