"""Reads a Harbor task, or a directory tree of them."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.task import Task, TaskSource

_TASK_FILES = ("task.toml", "instruction.md")


class Harbor(TaskSource):
    """Tasks in Harbor's format, graded on a container's final state. Needs the Docker executor."""

    main_option: ClassVar[str | None] = "path"

    path: Path = Field(description="A task directory, or a directory that contains tasks.")
    network: bool = Field(
        False, description="Give a network to image builds, and to the tasks that ask for one."
    )
    build_network: bool = Field(False, description="Give a network to image builds only.")
    host_variables: str = Field(
        "", description="Host variables that tasks may read as ${NAME}, separated by + signs."
    )

    def tasks(self) -> Iterator[Task]:
        from si2ca._plugins.tasks.harbor.definition import HostAccess
        from si2ca._plugins.tasks.harbor.loading import load_task

        host_access = HostAccess(
            network=self.network,
            build_network=self.network or self.build_network,
            variables=tuple(
                sorted(self.host_variables.replace("+", " ").replace(",", " ").split())
            ),
        )
        root = self._get_root()
        for directory in self._task_directories:
            if directory not in self._loaded_tasks:
                task_id = root.name if directory == root else str(directory.relative_to(root))
                self._loaded_tasks[directory] = load_task(directory, task_id, host_access)
            yield self._loaded_tasks[directory]

    def files(self) -> list[Path]:
        return [self._get_root()]

    def _get_root(self) -> Path:
        return self.path.expanduser().resolve()

    @cached_property
    def _loaded_tasks(self) -> dict[Path, Task]:
        return {}

    @cached_property
    def _task_directories(self) -> list[Path]:
        root = self._get_root()
        if not root.is_dir():
            raise BadInput(f"{self.path}: not a directory; name a Harbor task or its parent")
        directories, visited_paths = [], set()
        for parent, children, file_names in os.walk(
            root, onerror=_raise_read_error, followlinks=True
        ):
            is_task = any(name.lower() in _TASK_FILES for name in file_names)
            is_repeated = os.path.realpath(parent) in visited_paths
            visited_paths.add(os.path.realpath(parent))
            if is_task and not is_repeated:
                directories.append(Path(parent))
            visible_children = sorted(name for name in children if not name.startswith("."))
            children[:] = [] if is_task or is_repeated else visible_children
        if not directories:
            raise BadInput(f"{self.path}: no directory in it has task.toml or instruction.md")
        return directories


def _raise_read_error(error: OSError) -> None:
    raise BadInput(f"{error.filename}: {error.strerror}")
