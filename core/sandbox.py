"""The embedding API: runs untrusted commands in one workspace, and grades untrusted code."""

import copy
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

from si2ca.core.async_sandbox import AsyncSandbox, parse_job
from si2ca.core.grading import AnyTests, Grade
from si2ca.core.interfaces.executor import CommandResult, Executor
from si2ca.core.loop_thread import EventLoopThread


class Sandbox:
    """Runs untrusted commands and grades untrusted Python code.

    Processes start on first use. A sandbox is thread-safe, and also works inside a running event
    loop, as in a notebook. Its methods raise `InfrastructureError` if the executor fails, if the
    sandbox is closed, or if they are called in a forked child process.

    Args:
        executor: An executor spec, such as `"docker"`, or an `Executor` instance.
        **options: The executor's options, such as `cpu_seconds`.

    Raises:
        BadInput: `executor` is unknown, or an option is invalid.
    """

    def __init__(self, executor: str | Executor = "subprocess", **options: Any) -> None:
        sandbox = AsyncSandbox(executor, **options)
        self._bind_sandbox(sandbox, EventLoopThread(sandbox))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def run(
        self, command: str, *, timeout: float = 60, keep_background: bool = False
    ) -> CommandResult:
        """Run a bash command in the workspace. Files persist between commands.

        Args:
            command: The command line.
            timeout: The number of seconds after which the command is killed.
            keep_background: If True, the command's background processes run until the sandbox is
                closed, and their later output is discarded. By default they are killed.

        Returns:
            The exit code and the output. A timeout sets `timed_out` and does not raise.

        Raises:
            BadInput: `command` is not a string, or `timeout` is not a positive number.
        """
        return self._loop_thread.run_coroutine(
            self._sandbox.run(command, timeout=timeout, keep_background=keep_background)
        )

    def fork(self) -> Self:
        """Create a sandbox whose workspace has the same files. Later changes are separate.

        Returns:
            A sandbox with the same options and no background processes. It may outlive this one.

        Raises:
            BadInput: The executor does not support forks.
        """
        sandbox = self._loop_thread.run_coroutine(self._sandbox.fork())
        self._loop_thread.add_sandbox(sandbox)
        child = copy.copy(self)
        child._bind_sandbox(sandbox, self._loop_thread)
        return child

    def write(self, path: str | os.PathLike[str], data: bytes | str) -> None:
        """Write a file in the workspace, and create its parent directories.

        Args:
            path: The file's path, relative to the workspace.
            data: The contents. A string is encoded as UTF-8.

        Raises:
            BadInput: `path` contains a NUL character.
            OSError: The file cannot be written.
        """
        self._loop_thread.run_coroutine(self._sandbox.write(path, data))

    def read(self, path: str | os.PathLike[str]) -> bytes:
        """Read a file in the workspace.

        Args:
            path: The file's path, relative to the workspace.

        Returns:
            The contents.

        Raises:
            BadInput: `path` contains a NUL character.
            OSError: The file does not exist or cannot be read.
        """
        return self._loop_thread.run_coroutine(self._sandbox.read(path))

    def verify(self, code: str, tests: AnyTests) -> Grade:
        """Grade Python code, or a C++ program for stdin tests, with no access to the workspace.

        Args:
            code: The solution's source, without a Markdown fence.
            tests: Test code, a list of test snippets, a list of (stdin, stdout) pairs, a dict
                with `inputs` and `outputs`, or `Tests`.

        Returns:
            The result of each test. An error in the solution is a verdict and does not raise.

        Raises:
            BadInput: `code` is not a string, or `tests` has an unsupported format.
        """
        tests = parse_job(self._sandbox, code, tests)
        if self._loop_thread.owner_pid == os.getpid():
            grade = self._sandbox.executor.verify_from_thread(code, tests)
            if grade is not None:
                return grade
        return self._loop_thread.run_coroutine(self._sandbox.verify(code, tests))

    def verify_many(self, jobs: Iterable[tuple[str, AnyTests]]) -> list[Grade]:
        """Grade many solutions concurrently, on all workers.

        Args:
            jobs: (code, tests) pairs, as for `verify`.

        Returns:
            The grades, in the order of `jobs`.

        Raises:
            BadInput: An item of `jobs` is not a valid (code, tests) pair.
        """
        return self._loop_thread.run_coroutine(self._sandbox.verify_many(jobs))

    def hide(self, path: str | os.PathLike[str]) -> None:
        """Make a host path unreadable for sandboxed code, even if it is inside site-packages.

        Args:
            path: A file or directory on the host.
        """

        async def hide_path() -> None:
            self._sandbox.hide(path)

        self._loop_thread.run_coroutine(hide_path())

    def close(self) -> None:
        """Terminate all processes and delete the workspace."""
        self._finalizer()

    def _bind_sandbox(self, sandbox: AsyncSandbox, loop_thread: EventLoopThread) -> None:
        self._sandbox, self._loop_thread = sandbox, loop_thread
        self._finalizer = weakref.finalize(self, loop_thread.close_sandbox, sandbox)
