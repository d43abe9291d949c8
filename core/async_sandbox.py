"""The embedding API for asyncio. `Sandbox` wraps it for blocking callers."""

import asyncio
import copy
import os
import reprlib
from collections.abc import Iterable
from operator import length_hint
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from si2ca.core.concurrency import map_ordered
from si2ca.core.errors import BadInput, InfrastructureError, format_validation_error
from si2ca.core.grading import AnyTests, Grade, Tests
from si2ca.core.interfaces.executor import CommandResult, Executor, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.tasks.test_formats import parse_tests


class AsyncSandbox:
    """The asynchronous version of `Sandbox`, for use on one event loop.

    Each method has the same arguments, result and errors as the `Sandbox` method of that name.

    Args:
        executor: An executor spec, such as `"docker"`, or an `Executor` instance.
        **options: The executor's options, such as `cpu_seconds`.

    Raises:
        BadInput: `executor` is unknown, or an option is invalid.
    """

    def __init__(self, executor: str | Executor = "subprocess", **options: Any) -> None:
        self.executor = _create_executor(executor, options)
        self._workspace: Workspace | None = None
        self._workspace_lock = asyncio.Lock()
        self._closed = False
        self._executor_users = {self}
        """The open sandboxes that share the executor through `fork`. The last one closes it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def run(
        self, command: str, *, timeout: float = 60, keep_background: bool = False
    ) -> CommandResult:
        """Run a bash command in the workspace. See `Sandbox.run`."""
        if not isinstance(command, str):
            raise BadInput(f"command: expected a bash command as str, got {type(command).__name__}")
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise BadInput(f"timeout: expected a number of seconds above 0, got {timeout}")
        workspace = await self._get_workspace()
        run = workspace.run_keeping_background if keep_background else workspace.run
        return await run(command, timeout=timeout)

    async def fork(self) -> Self:
        """Return a sandbox whose workspace has the same files. See `Sandbox.fork`."""
        workspace = await (await self._get_workspace()).fork()
        async with close_on_error(workspace):
            self._check_open()
        child = copy.copy(self)
        child._workspace, child._workspace_lock = workspace, asyncio.Lock()
        self._executor_users.add(child)
        return child

    async def write(self, path: str | os.PathLike[str], data: bytes | str) -> None:
        """Write a file in the workspace. See `Sandbox.write`."""
        data = data.encode() if isinstance(data, str) else bytes(memoryview(data))
        await (await self._get_workspace()).write(_validate_path(path), data)

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        """Read a file in the workspace. See `Sandbox.read`."""
        return await (await self._get_workspace()).read(_validate_path(path))

    async def verify(self, code: str, tests: AnyTests) -> Grade:
        """Grade Python code. See `Sandbox.verify`."""
        return await self.executor.verify(code, parse_job(self, code, tests))

    async def verify_many(self, jobs: Iterable[tuple[str, AnyTests]]) -> list[Grade]:
        """Grade (code, tests) pairs concurrently. See `Sandbox.verify_many`."""

        async def verify_job(job: tuple[str, AnyTests]) -> Grade:
            if not (isinstance(job, tuple | list) and len(job) == 2):
                item = reprlib.repr(job)
                raise BadInput(f"jobs: expected (code, tests) pairs, got the item {item}")
            return await self.verify(*job)

        grades: list[Grade] = []
        call_count = self.executor.max_concurrent_jobs * self.executor.calls_per_job_slot
        call_count = min(call_count, length_hint(jobs) or call_count)
        await map_ordered(jobs, verify_job, grades.append, call_count)
        return grades

    def hide(self, path: str | os.PathLike[str]) -> None:
        """Make a host path unreadable for sandboxed code. See `Sandbox.hide`."""
        self.executor.hide(Path(path))

    async def close(self) -> None:
        """Terminate all processes and delete the workspace."""
        self._closed = True
        async with self._workspace_lock:
            workspace, self._workspace = self._workspace, None
            try:
                if workspace:
                    await workspace.close()
            finally:
                self._executor_users.discard(self)
                if not self._executor_users:
                    await self.executor.close()

    async def close_with_forks(self) -> None:
        """Close every sandbox that shares this one's executor."""
        for sandbox in list(self._executor_users):
            await sandbox.close()

    async def _get_workspace(self) -> Workspace:
        async with self._workspace_lock:
            self._check_open()
            if self._workspace is None:
                self._workspace = await self.executor.open()
            return self._workspace

    def _check_open(self) -> None:
        if self._closed:
            raise InfrastructureError("the sandbox is closed")


def _create_executor(executor: str | Executor, options: dict[str, Any]) -> Executor:
    if isinstance(executor, str):
        from si2ca.core.plugin_loading.registry import Registry

        executor = Registry().create_plugin(Executor, executor, **options)
    try:
        return executor.replace(**options) if options else executor
    except ValidationError as error:
        option_names = ", ".join(type(executor).model_fields) or "none"
        raise BadInput(
            f"{format_validation_error(error)} (the executor's options: {option_names})"
        ) from None


def parse_job(sandbox: AsyncSandbox, code: str, tests: AnyTests) -> Tests:
    """Check that `sandbox` is open and `code` is a string, and return the parsed `tests`."""
    sandbox._check_open()
    if not isinstance(code, str):
        raise BadInput(f"code: expected Python source as str, got {type(code).__name__}")
    return parse_tests(tests)


def _validate_path(path: str | os.PathLike[str]) -> str:
    if "\0" in os.fspath(path):
        raise BadInput(f"path: {os.fspath(path)!r} must not contain a NUL character")
    return os.fspath(path)
