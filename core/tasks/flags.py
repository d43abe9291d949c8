"""Stores the flags set by `tasks check`, so that later commands exclude the flagged tasks."""

import fcntl
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from si2ca.core.files.reading import read_rows
from si2ca.core.files.writing import write_json_lines
from si2ca.core.interfaces.task import Task
from si2ca.core.values import FrozenModel, compute_hash

if TYPE_CHECKING:
    from si2ca.core.store import Store

FLAG_FILE = Path("runs") / "flagged.jsonl"


def compute_task_hash(task: Task | Mapping[str, Any]) -> str:
    """Return the hash of a task, or of its fields as stored in a run directory."""
    return compute_hash(
        _drop_empty_fields(task.model_dump(mode="json") if isinstance(task, Task) else task)
    )


def _drop_empty_fields(value: Any) -> Any:
    """Remove empty fields recursively, so that adding a field does not invalidate old flags."""
    if not isinstance(value, Mapping):
        return value
    return tuple((name, _drop_empty_fields(field)) for name, field in value.items() if field)


class TaskFlag(FrozenModel):
    """The reason why a task cannot be graded reliably."""

    task_id: str
    flag: str
    detail: str = ""
    content: str
    """The hash of the task. The flag no longer applies once the task is edited."""

    @classmethod
    def from_task(cls, task: Task, flag: str, detail: str = "") -> "TaskFlag":
        """Create a flag for the current content of `task`."""
        return cls(task_id=task.id, flag=flag, detail=detail, content=compute_task_hash(task))


class TaskFlagStore:
    """A snapshot of the flags in `FLAG_FILE`, relative to the working directory."""

    def __init__(self) -> None:
        rows = read_rows(FLAG_FILE) if FLAG_FILE.exists() else ()
        self._flags_by_hash = {
            task_flag.content: task_flag for task_flag in (row.parse_as(TaskFlag) for row in rows)
        }
        self._flagged_ids = {task_flag.task_id for task_flag in self._flags_by_hash.values()}

    def get_flag(self, task: Task) -> TaskFlag | None:
        """Return the flag of `task`, or None if its current content is not flagged."""
        # Checking the id first avoids hashing the tasks that were never flagged.
        if task.id not in self._flagged_ids:
            return None
        return self._flags_by_hash.get(compute_task_hash(task))

    def get_stored_task_flag(self, store: "Store", task_id: str) -> TaskFlag | None:
        """Return the flag of the version of the task that is saved in `store`, or None."""
        if task_id not in self._flagged_ids:
            return None
        return self._flags_by_hash.get(compute_task_hash(store.get_task(task_id)))

    def apply_flags(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yield `tasks`, with `flag` set on those that have a stored flag and no other."""
        for task in tasks:
            task_flag = self.get_flag(task)
            yield task.replace(flag=task_flag.flag) if task_flag and task.flag is None else task

    @classmethod
    def update_flags(cls, flags_by_hash: Mapping[str, TaskFlag | None]) -> None:
        """Save the flags in `flags_by_hash`, where None removes a flag. Other flags remain."""
        if not FLAG_FILE.exists() and not any(flags_by_hash.values()):
            return
        FLAG_FILE.parent.mkdir(exist_ok=True)
        with FLAG_FILE.with_name(".flagged.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            merged = {**cls()._flags_by_hash, **flags_by_hash}
            write_json_lines(
                FLAG_FILE, (task_flag.model_dump() for task_flag in merged.values() if task_flag)
            )
