"""Detects mistakes in a third-party plugin that would otherwise fail obscurely or silently."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.interfaces.task import Task, TaskSource


@cache
def check_methods(cls: type[Plugin], base: type[Plugin]) -> None:
    """Raise `BadInput` if `cls` lacks a method of `base` or overrides it incompatibly."""
    for name, expected in vars(base).items():
        if name.startswith("_") or not inspect.isfunction(expected):
            continue
        method = inspect.getattr_static(cls, name)
        if name in cls.__abstractmethods__ or (
            inspect.isfunction(method) and not _is_signature_compatible(method, expected)
        ):
            keyword = "async def" if inspect.iscoroutinefunction(expected) else "def"
            parameters = ", ".join(inspect.signature(expected).parameters)
            raise BadInput(f"{cls.__name__} needs the method `{keyword} {name}({parameters})`")


def check_task_source(source: TaskSource) -> None:
    """Raise `BadInput` if `source.files()` is a single path or its first task is invalid."""
    name = type(source).__name__
    if isinstance(source.files(), str | Path):
        raise BadInput(f"{name}.files must return a list of paths, not a single path")
    if _get_first_task_digest(source) != _get_first_task_digest(source):
        raise BadInput(f"{name}.tasks must yield the same tasks on every call")


def _is_signature_compatible(
    method: Callable[..., object], expected: Callable[..., object]
) -> bool:
    parameters = inspect.signature(expected).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keyword_only = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        inspect.signature(method, follow_wrapped=False).bind(*positional, **keyword_only)
    except TypeError:
        return False
    is_async = any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method))))
    return is_async == inspect.iscoroutinefunction(expected)


def _get_first_task_digest(source: TaskSource) -> str | None:
    tasks: object = source.tasks()
    for task in tasks if isinstance(tasks, Iterable) else [tasks]:
        if not isinstance(task, Task):
            raise BadInput(
                f"{type(source).__name__}.tasks produced {type(task).__name__}; "
                "it must yield tasks, such as si2ca.CodeTask"
            )
        return task.digest
    return None
