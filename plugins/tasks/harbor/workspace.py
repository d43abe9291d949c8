"""The agent's container, which records its commands so that its state can be reproduced."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from time import monotonic

from si2ca._plugins.tasks.harbor.containers import SCRIPT_TIMEOUT_SECONDS, START_TIME_FILE
from si2ca.core.environments.shell import CACHE_PATTERNS, TrackedWorkspace, WorkspaceSnapshot
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.container import Container
from si2ca.core.interfaces.executor import CommandResult
from si2ca.core.values import FrozenModel, compute_hash

_FILE_TIME_RESOLUTION_SECONDS = 0.011
_MAX_CHECKSUM_KILOBYTES = 16384
_SYSTEM_DIRECTORIES = ("proc", "sys", "dev", "run", "logs", "usr", "lib", "var/lib", "var/log")


class CommandLog(FrozenModel):
    """The submission of an episode: replaying its commands reproduces the container's state."""

    commands: tuple[tuple[str, float], ...]
    """Each command, and its timeout in seconds."""
    state: str
    """The hash of the working directory after the last command."""


class ContainerWorkspace(TrackedWorkspace):
    """Tracks changes in the working directory, and enforces the agent's timeout.

    Args:
        container: The agent's container.
        time_limit: The total seconds that commands may take, or None. Sampling does not count, so
            the speed of the model and the judge does not affect a reward.
        on_submit: Receives the submission while the container is still running.
    """

    def __init__(
        self,
        container: Container,
        time_limit: float | None,
        on_submit: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(container)
        self._remaining_seconds = time_limit or float("inf")
        self._on_submit = on_submit
        self._commands: tuple[tuple[str, float], ...] = ()
        self._original_paths: frozenset[str] | None = None
        self._state = ""
        self._listing_script = _build_listing_script(container.path)

    @property
    def is_expired(self) -> bool:
        return self._remaining_seconds <= 0

    async def run_command(self, command: str, timeout: float) -> CommandResult:
        timeout = min(timeout, max(self._remaining_seconds, 0))
        self._commands += ((command, timeout),)
        start_time = monotonic()
        result = await super().run_command(command, timeout)
        self._remaining_seconds -= monotonic() - start_time
        if self.is_expired:
            return result.replace(stderr=f"{result.stderr}\nThe task's time limit is reached.")
        return result

    async def take_snapshot(self) -> WorkspaceSnapshot:
        result = await self.workspace.run_internal_script(
            self._listing_script, timeout=SCRIPT_TIMEOUT_SECONDS
        )
        if result.timed_out:
            raise InfrastructureError(f"listing the files in {self.workspace.path} timed out")
        # A line is the path of an unmodified file, or `cksum`'s output, which ends with the path.
        lines = set(result.stdout.splitlines())
        if self._original_paths is None:
            self._original_paths = frozenset(map(_get_listed_path, lines))
            await asyncio.sleep(_FILE_TIME_RESOLUTION_SECONDS)
        changes = sorted(lines ^ self._original_paths)
        edits = (line for line in changes if _get_listed_path(line) in self._original_paths)
        self._state = compute_hash(*changes)
        return WorkspaceSnapshot(self._state, compute_hash(*edits))

    async def get_submission(self) -> str:
        submission = CommandLog(commands=self._commands, state=self._state).model_dump_json()
        if self._on_submit:
            await self._on_submit(submission)
        return submission


def _get_listed_path(line: str) -> str:
    return line[line.find("./") :]


def _build_listing_script(directory: str) -> str:
    """Return a script that lists all files, and reads only those modified since the start."""
    conditions = [f"-name {shlex.quote(name)}" for name in (".git", *CACHE_PATTERNS)]
    if directory == "/":
        conditions += [f"-path ./{name}" for name in _SYSTEM_DIRECTORIES]
    return (
        f"exec find . \\( {' -o '.join(conditions)} \\) -prune -o -type f -newer {START_TIME_FILE} "
        f"-size -{_MAX_CHECKSUM_KILOBYTES}k -exec cksum {{}} + -o -print 2>/dev/null"
    )
