"""Finds the tasks of a run that have since been deleted from its task source."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from si2ca.core.errors import Si2caError
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.store import Store

_METADATA_KEY = "task_source"


def record_task_source(store: Store, source: TaskSource, spec: str, known_ids: set[str]) -> None:
    """Record which stored tasks `source` no longer has, and the state of its files.

    Args:
        store: The run's store.
        source: The run's task source.
        spec: A spec that creates `source` from any working directory.
        known_ids: Ids that `source` is known to have. It is read only to look for other ids.
    """
    paths = [str(path.expanduser().absolute()) for path in map(Path, source.files())]
    removed_ids = _find_missing_ids(source, store.get_task_ids() - known_ids)
    record = {"spec": spec, "files": _get_file_states(paths), "removed": sorted(removed_ids)}
    store.put_metadata(_METADATA_KEY, record)


def find_removed_task_ids(store: Store) -> set[str]:
    """Return the ids of the removed tasks. The source is read again if its files have changed."""
    if not (record := store.get_metadata(_METADATA_KEY)):
        return set()
    file_states = _get_file_states(record["files"])
    if file_states != record["files"] and file_states.keys() == record["files"].keys():
        # A source that a --plugin file defines cannot be created here.
        with suppress(Si2caError):
            source = Registry().create_plugin(TaskSource, record["spec"])
            return _find_missing_ids(source, store.get_task_ids())
    return set(record["removed"])


def _find_missing_ids(source: TaskSource, task_ids: set[str]) -> set[str]:
    for task in source.tasks() if task_ids else ():
        task_ids.discard(task.id)
        if not task_ids:
            break
    return task_ids


def _get_file_states(paths: Iterable[str]) -> dict[str, list[int]]:
    """Return the size and modification time of each path that exists."""
    states = {}
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            states[path] = [status.st_size, status.st_mtime_ns]
    return states
