"""The workspace of a code task in `shell` mode: a directory with one solution file."""

from typing import Self

from si2ca.core.environments.shell import (
    CACHE_PATTERNS,
    ShellEnvironment,
    TrackedWorkspace,
    WorkspaceSnapshot,
)
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash

SOLUTION_FILE = "solution.py"

# Slim Python images have no git, and the directory is small enough to checksum on every turn.
_CHECKSUM_COMMAND = (
    "find . \\( {} \\) -prune -o -type f -exec cksum {{}} + -o -type l -print".format(
        " -o ".join(f"-name '{name}'" for name in (".git", *CACHE_PATTERNS))
    )
)


def create_solution_environment(
    instruction: str, reads_stdin: bool, config: EpisodeConfig, executor: Executor
) -> ShellEnvironment:
    """Return a shell environment whose submission is the content of `solution.py`."""
    task_prompt = render_prompt(
        __package__, "solution_task", instruction=instruction, stdin=reads_stdin, file=SOLUTION_FILE
    )
    return ShellEnvironment(task_prompt, config, lambda: _SolutionWorkspace.open(executor))


class _SolutionWorkspace(TrackedWorkspace):
    @classmethod
    async def open(cls, executor: Executor) -> Self:
        workspace = await executor.open()
        async with close_on_error(workspace):
            await workspace.write(SOLUTION_FILE, b"")
        return cls(workspace)

    async def take_snapshot(self) -> WorkspaceSnapshot:
        result = await self.workspace.run_internal_script(_CHECKSUM_COMMAND, timeout=60)
        checksums = sorted(result.stdout.splitlines())
        solution_checksums = (line for line in checksums if line.endswith(f" ./{SOLUTION_FILE}"))
        return WorkspaceSnapshot(compute_hash(*checksums), compute_hash(*solution_checksums))

    async def get_submission(self) -> str:
        try:
            return (await self.workspace.read(SOLUTION_FILE)).decode("utf-8-sig", "replace")
        except OSError:
            return ""
