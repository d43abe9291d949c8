"""The agent's workspace for a repository task, which tracks changes and produces the patch."""

import re
import shlex
from collections.abc import Sequence
from typing import Self

from si2ca.core.environments.shell import TrackedWorkspace, WorkspaceSnapshot
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.executor import CommandResult, Executor, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.tasks.repository.checkout import (
    Repository,
    get_output_tail,
    run_git_script,
    run_git_script_unchecked,
)
from si2ca.core.values import compute_hash

MAX_PATCH_BYTES = 32 << 20

# Changes are tracked in a second git directory outside the workspace, so that the agent's git
# commands do not affect it.
_CREATE_TRACKING_REPOSITORY_SCRIPT = """tracking=$(mktemp -d "${TMPDIR:-/tmp}/.si2ca-XXXXXX")
cp -R .git/. "$tracking"
git rev-parse 'HEAD^{tree}'
echo "${tracking##*/}"
"""
# `git add --verbose` lists the changed files, so a read-only turn needs only one process.
_SNAPSHOT_SCRIPT = """added=$(git add --all --verbose --ignore-errors 2>/dev/null) || added=unknown
[ -n "$added" ] || exit 0
echo "$start"
exec git diff-index --cached --no-renames "$start"
"""
# An ignored file is included in the patch if the agent's repository tracks it.
_ADD_IGNORED_TRACKED_FILES_SCRIPT = """\
GIT_DIR=.git git ls-files -z --cached --ignored --exclude-standard 2>/dev/null |
    git update-index -z --add --remove --stdin || :
"""
_DROP_LARGE_FILES_SCRIPT = """git diff-index -z --cached --name-only --diff-filter=A "$start" |
    xargs -0 -r sh -c 'for f; do find "./$f" -size +1024k -print0; done' sh |
    git update-index -z --force-remove --stdin
"""
_PATCH_FILE = ".si2ca-patch"
_DIFF_SCRIPT = f"""rm -rf {_PATCH_FILE} "$GIT_DIR/patch"
git diff-index --cached --patch --binary --no-renames "$start" >"$GIT_DIR/patch"
head -c {MAX_PATCH_BYTES + 1} "$GIT_DIR/patch" >{_PATCH_FILE}
"""
_FORCE_BINARY_DIFF_SCRIPT = """echo '* -diff' >>"$GIT_DIR/info/attributes"
trap 'sed -i \\$d "$GIT_DIR/info/attributes"' EXIT
"""


class RepositoryWorkspace(TrackedWorkspace):
    """Compares the workspace with the initial tree, which a separate git directory stores.

    An agent that corrupts that directory submits an empty patch. It gains nothing by forging the
    contents, because the grader receives only the patch.
    """

    def __init__(
        self, workspace: Workspace, exports: str, git_directory: str, initial_tree: str
    ) -> None:
        super().__init__(workspace, exports)
        # A fork may have another temporary directory.
        quoted_path = '"${TMPDIR:-/tmp}"/' + shlex.quote(git_directory)
        self._variables = f"GIT_DIR={quoted_path} start={initial_tree}\n"
        self._snapshot = _make_snapshot([initial_tree])

    @classmethod
    async def open(
        cls, repository: Repository, executor: Executor, hidden_paths: Sequence[str]
    ) -> Self:
        """Open a workspace with the initial tree of `repository`, without `hidden_paths`."""
        workspace = await repository.fork_workspace(executor, hidden_paths)
        async with close_on_error(workspace):
            result = await run_git_script(workspace, _CREATE_TRACKING_REPOSITORY_SCRIPT)
            initial_tree, git_directory = result.stdout.splitlines()
            self = cls(workspace, repository.exports, git_directory, initial_tree)
            # Check now, because later a missing directory would be attributed to the agent.
            await run_git_script(workspace, self._variables + 'test -d "$GIT_DIR"')
        return self

    async def take_snapshot(self) -> WorkspaceSnapshot:
        result = await self._run_tracking_script(_SNAPSHOT_SCRIPT)
        if result.stdout or result.exit_code:
            self._snapshot = _make_snapshot(result.stdout.splitlines())
        return self._snapshot

    async def get_submission(self) -> str:
        patch = await self._compute_diff(_ADD_IGNORED_TRACKED_FILES_SCRIPT)
        if len(patch) > MAX_PATCH_BYTES:
            patch = await self._compute_diff(_DROP_LARGE_FILES_SCRIPT)
        if len(patch) > MAX_PATCH_BYTES:
            return ""
        diffs = _split_patch_by_file(patch)
        if not all(map(_is_text, diffs)):
            binary_diffs = _split_patch_by_file(await self._compute_diff(_FORCE_BINARY_DIFF_SCRIPT))
            diffs = [
                text_diff if _is_text(text_diff) else binary_diff
                for text_diff, binary_diff in zip(diffs, binary_diffs, strict=False)
            ]
        return b"".join(diffs).decode(errors="replace")

    async def _compute_diff(self, preparation_script: str) -> bytes:
        if (await self._run_tracking_script(preparation_script + _DIFF_SCRIPT)).exit_code:
            return b""
        return await self.workspace.read(_PATCH_FILE)

    async def _run_tracking_script(self, script: str) -> CommandResult:
        result = await run_git_script_unchecked(self.workspace, self._variables + script)
        if result.timed_out or result.exit_code > 128 or "No space left" in result.stderr:
            raise InfrastructureError(
                f"reading the agent's changes failed: {get_output_tail(result)}"
            )
        return result


def _make_snapshot(lines: list[str]) -> WorkspaceSnapshot:
    """Hash the id of the initial tree and git's raw diff against it, which lists blob hashes."""
    return WorkspaceSnapshot(
        compute_hash(*lines),
        compute_hash(*(line for line in lines if not line.startswith(":000000"))),
    )


def _split_patch_by_file(patch: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", patch)


def _is_text(diff: bytes) -> bool:
    return b"\0" not in diff and diff.decode(errors="replace").encode() == diff
