"""Async context managers that close a workspace or an executor."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from si2ca.core.interfaces.executor import Executor, Workspace

T = TypeVar("T", bound=Workspace | Executor)


@asynccontextmanager
async def closing(resource: T) -> AsyncIterator[T]:
    """Close `resource` when the block exits, like `contextlib.closing` with an async `close`."""
    try:
        yield resource
    finally:
        await resource.close()


@asynccontextmanager
async def close_on_error(workspace: Workspace) -> AsyncIterator[None]:
    """Close `workspace` only if the block raises or is cancelled."""
    try:
        yield
    except BaseException:
        await workspace.close()
        raise


@asynccontextmanager
async def hide_paths(executor: Executor, paths: Iterable[Path]) -> AsyncIterator[None]:
    """Hide `paths` from all code that `executor` runs, and close it when the block exits."""
    async with closing(executor):
        for path in paths:
            executor.hide(path)
        yield
