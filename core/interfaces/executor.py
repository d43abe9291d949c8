"""The executor interface: isolated workspaces for commands, and grading of Python code."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, Self

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.grading import CommandResult as CommandResult
from si2ca.core.grading import Grade, Limits, Tests
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.interfaces.workspace_templates import WorkspaceTemplates

if TYPE_CHECKING:
    from si2ca.core.interfaces.container import Container, ContainerSpec

PYTHON_COMMAND = '"$(command -v python3 || command -v python)"'
"""A shell word that expands to the Python interpreter of a workspace."""


class Workspace(ABC):
    """An isolated directory in which commands run.

    Every method raises `InfrastructureError` if the workspace itself fails.
    """

    path: str
    """The directory's absolute path, as seen by commands."""
    supports_fork: ClassVar[bool] = False
    """Whether `fork` is implemented. If so, `close` must set `closed`."""
    closed: bool = False
    path_aliases: Mapping[str, str] = MappingProxyType({})
    """Stable names for directories whose actual path differs between workspaces, by that path."""

    @abstractmethod
    async def run(self, command: str, *, timeout: float = 60) -> CommandResult:
        """Run a command in a new shell. None of its processes outlives the call.

        Args:
            command: The shell command. Its working directory is `path`.
            timeout: Seconds after which the command is killed.

        Returns:
            The result. A nonzero exit code or a timeout is reported here, not raised.
        """

    async def run_keeping_background(self, command: str, *, timeout: float = 60) -> CommandResult:
        """Run a command, and let its background processes run until the workspace is closed.

        Their later output is discarded. A command that times out is killed with its own processes
        only. The default implementation calls `run`, so it keeps no process.

        Args:
            command: The shell command. Its working directory is `path`.
            timeout: Seconds after which the command is killed.

        Returns:
            The result, as from `run`.
        """
        return await self.run(command, timeout=timeout)

    async def has_background_processes(self) -> bool:
        """Return whether a process started by `run_keeping_background` is still running."""
        return False

    async def fork(self) -> "Workspace":
        """Create a workspace with the same files. Later changes are separate.

        Returns:
            A new workspace with no processes, which the caller closes. It may outlive this one.

        Raises:
            BadInput: `supports_fork` is False.
        """
        raise BadInput(f"{type(self).__name__} does not support forks: choose another executor")

    async def run_internal_script(self, script: str, *, timeout: float) -> CommandResult:
        """Run one of si2ca's trusted scripts. Override this to reuse a running shell.

        Args:
            script: A POSIX shell script.
            timeout: Seconds after which the script is killed.

        Returns:
            The result, as from `run`, which the default implementation calls.
        """
        return await self.run(script, timeout=timeout)

    @abstractmethod
    async def write(self, path: str, data: bytes) -> None:
        """Create or overwrite a file, and create its parent directories.

        Args:
            path: An absolute path, or a path relative to the workspace directory.
            data: The file's contents.
        """

    @abstractmethod
    async def read(self, path: str) -> bytes:
        """Read a file.

        Args:
            path: An absolute path, or a path relative to the workspace directory.

        Returns:
            The file's contents.

        Raises:
            FileNotFoundError: The file does not exist.
        """

    @abstractmethod
    async def close(self) -> None:
        """Kill the workspace's processes and delete its files."""


class Executor(Plugin):
    """Runs untrusted code. Register subclasses with the `si2ca_executors` hook.

    Only `open` is required. An instance starts on first use, serves concurrent calls, and is bound
    to one event loop. Test a subclass with `si2ca.core.conformance.ExecutorConformance`.
    """

    calls_per_job_slot: ClassVar[int] = 1
    """How many calls of `verify` a caller should keep pending for each concurrent job. It is above
    1 if the executor limits its own concurrency, and serves waiting calls in batches."""

    @abstractmethod
    async def open(self, *, image: str | None = None, workdir: str | None = None) -> Workspace:
        """Create a workspace in which `hidden_paths` are unreadable.

        Args:
            image: The container image to start from, or None for an empty workspace.
            workdir: The directory in `image` that becomes the workspace directory.

        Returns:
            A new workspace, which the caller closes.

        Raises:
            BadInput: The executor cannot run as configured, or does not support images.
            InfrastructureError: The workspace could not be started.
        """

    async def open_with_defaults(
        self, defaults: Mapping[str, int], *, image: str | None = None, workdir: str | None = None
    ) -> Workspace:
        """Like `open`, with other default limits. The default implementation ignores them.

        Args:
            defaults: Values for options such as `memory_mb`, used unless the user set the option.
            image: See `open`.
            workdir: See `open`.

        Returns:
            A new workspace, which the caller closes.
        """
        arguments = {"image": image, "workdir": workdir}
        return await self.open(**{name: value for name, value in arguments.items() if value})

    @property
    def supports_containers(self) -> bool:
        """Whether `open_container` is implemented. By default, whether it is overridden."""
        return type(self).open_container is not Executor.open_container

    async def open_container(self, spec: "ContainerSpec") -> "Container":
        """Start a container, for a task whose solution is the container's whole state.

        Args:
            spec: Its image, user, variables and resources.

        Returns:
            A new container, which the caller closes.

        Raises:
            BadInput: `supports_containers` is False.
            InfrastructureError: The image could not be built, pulled or started.
        """
        raise BadInput(f"{type(self).__name__} does not run containers: use --executor docker")

    async def verify(self, code: str, tests: Tests) -> Grade:
        """Grade Python code or a C++ program, isolated from every workspace and from other calls.

        The default implementation starts the verifier in a new workspace, which needs Python 3.8
        or later. It uses this instance's limits if the class also inherits from `Limits`.

        Args:
            code: The source code of the solution.
            tests: The tests to run on it.

        Returns:
            The grade. Code that crashes or exceeds a limit gets a failing grade.

        Raises:
            InfrastructureError: The verifier failed, so there is no grade.
        """
        from si2ca.core.verifier.cpp import prepare_solution

        if isinstance(solution := await prepare_solution(self.run_program, code, tests), Grade):
            return solution
        limits = self if isinstance(self, Limits) else Limits()
        workspace = await self.open()
        try:
            return await _verify_in_workspace(workspace, solution, tests, limits)
        finally:
            await workspace.close()

    def verify_from_thread(self, code: str, tests: Tests) -> Grade | None:
        """Optionally do what `verify` does, blocking a thread other than the event loop's.

        `Sandbox.verify` tries this first, because it saves handing a coroutine to the loop.

        Args:
            code: See `verify`.
            tests: See `verify`.

        Returns:
            The grade, or None if `verify` must be called. The default implementation returns None.

        Raises:
            InfrastructureError: The verifier failed, or the executor was closed during the call.
        """
        return None

    @property
    def max_concurrent_jobs(self) -> int:
        """How many solutions are graded at the same time. Further calls of `verify` wait."""
        return 256

    async def run_program(
        self, code: str, stdin: str = "", *, timeout: float = 60, memory_mb: int | None = None
    ) -> CommandResult:
        """Run a Python script, isolated from every workspace and from other calls.

        Args:
            code: The script's source code.
            stdin: Its standard input.
            timeout: Seconds after which it is killed.
            memory_mb: A memory limit below the executor's. The default implementation, which runs
                the script in a new workspace, ignores it.

        Returns:
            The result. A nonzero exit code or a timeout is reported here, not raised.

        Raises:
            InfrastructureError: The executor failed.
        """
        workspace = await self.open()
        try:
            await workspace.write("main.py", code.encode(errors="replace"))
            await workspace.write("stdin", stdin.encode(errors="replace"))
            return await workspace.run(f"exec {PYTHON_COMMAND} main.py <stdin", timeout=timeout)
        finally:
            await workspace.close()

    async def describe_isolation(self) -> str | None:
        """Return the isolation in force for `si2ca doctor`: a phrase, "none", or None if unknown.

        Raises:
            InfrastructureError: The executor cannot start.
        """
        return None

    def hide(self, path: Path) -> None:
        """Make a host path unreadable to all code that this executor starts from now on.

        The default implementation only adds to `hidden_paths`. A subclass that exposes the host's
        file system must enforce it.

        Args:
            path: A file or directory, such as one that contains hidden tests.
        """
        self.hidden_paths.add(path)

    @cached_property
    def hidden_paths(self) -> set[Path]:
        """Every path that was passed to `hide`."""
        return set()

    @cached_property
    def templates(self) -> WorkspaceTemplates:
        """The prepared workspaces that tasks fork. `close` closes them like any other."""
        return WorkspaceTemplates()

    def clone(self) -> Self:
        """Return an unstarted instance with the same options and hidden paths."""
        executor = self.replace()
        executor.hidden_paths.update(self.hidden_paths)
        return executor

    async def close(self) -> None:
        """Release all processes and connections that the executor started."""

    def _apply_defaults(self, defaults: Mapping[str, int]) -> Self:
        """Return an unstarted copy in which `defaults` replace the options that were not set."""
        fields = type(self).model_fields
        # `replace` marks every option as set, so only the value shows what the user chose.
        set_options = set() if self.model_fields_set == set(fields) else self.model_fields_set
        changes = {
            name: value
            for name, value in defaults.items()
            if name not in set_options and getattr(self, name) == fields[name].default
        }
        return self.replace(**changes) if changes else self


async def _verify_in_workspace(
    workspace: Workspace, code: str, tests: Tests, limits: Limits
) -> Grade:
    """Grade `code` with a single-use verifier process in the new `workspace`."""
    from si2ca.core.verifier import bootstrap, framing, messages

    if not tests:
        return Grade.from_failure("no_tests", detail="there are no tests")
    program = bootstrap.build_program(
        f"{bootstrap.__package__}.worker.serve_once", limits.as_dict()
    )
    request = framing.encode_json(messages.build_grading_request(code, tests))
    await workspace.write("request", program + messages.encode_batch([request]))
    variables = " ".join(
        map("=".join, (bootstrap.BASE_ENVIRONMENT | bootstrap.EAGER_BINDING_ENVIRONMENT).items())
    )
    # `exec` replaces the shell, or the solution could read the tests from the shell's stdin.
    command = (
        f"exec <request && rm request && exec env {variables} "
        f"{PYTHON_COMMAND} -c {shlex.quote(bootstrap.BOOTSTRAP_SOURCE)}"
    )
    result = await workspace.run(command, timeout=120 * limits.wall_seconds)
    reply_offset = result.stdout.find('{"results":')
    if reply_offset < 0 or result.truncated:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.exit_code}"
        raise InfrastructureError(f"the verifier gave no grade: {reason}")
    return messages.decode_grade(messages.decode_reply(result.stdout[reply_offset:].encode()))
