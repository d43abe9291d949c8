"""Runs a command in any executor's workspace, with limits like those of `Executor.run_program`."""

import shlex
from contextlib import suppress
from functools import cache

from si2ca.core.grading import CommandResult
from si2ca.core.interfaces.executor import PYTHON_COMMAND, Workspace
from si2ca.core.verifier import bootstrap, command_supervisor
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE

_PROGRAM_FILE = ".si2ca-supervisor"
# The workspace's own timeout is for a command that has stopped its supervisor, or gets no CPU time.
_HARD_TIMEOUT_FACTOR, _HARD_TIMEOUT_MARGIN_SECONDS = 10, 30


async def run_supervised_command(
    workspace: Workspace, command: str, timeout: float, memory_mb: int | None = None
) -> CommandResult:
    """Run a POSIX shell command. Time spent waiting for a core does not count toward `timeout`."""
    await workspace.write(_PROGRAM_FILE, _build_supervisor_program())
    arguments = [bootstrap.BOOTSTRAP_SOURCE, command, str(timeout), str(memory_mb or 0)]
    result = await workspace.run(
        f"exec <{_PROGRAM_FILE} && rm {_PROGRAM_FILE} && "
        f"exec {PYTHON_COMMAND} -S -c {shlex.join(arguments)}",
        timeout=_HARD_TIMEOUT_FACTOR * timeout + _HARD_TIMEOUT_MARGIN_SECONDS,
    )
    if result.exit_code == TIMEOUT_EXIT_CODE:
        with suppress(OSError):
            await workspace.read(command_supervisor.TIMEOUT_MARKER_FILE)
            return result.replace(timed_out=True)
    return result


@cache
def _build_supervisor_program() -> bytes:
    return bootstrap.build_program(f"{command_supervisor.__name__}.main")
