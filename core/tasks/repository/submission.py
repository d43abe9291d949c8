"""Applies a submission and then the hidden tests in the grading workspace.

Patches are first applied to a temporary git index, so a discarded change is never written to the
working tree.
"""

import os
import posixpath
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from si2ca.core.interfaces.executor import Workspace
from si2ca.core.tasks.repository.checkout import (
    GIT_APPLY_COMMAND,
    PATCH_REJECTED_EXIT_CODE,
    encode_patch,
    get_output_tail,
    run_git_script,
)
from si2ca.core.tasks.repository.patches import repair_patch
from si2ca.core.tasks.repository.protected_paths import (
    IMPORT_ROOTS,
    SHARED_CONFIG_FILES,
    ProtectedPaths,
    extract_pytest_settings,
)

_USE_TEMPORARY_INDEX_SCRIPT = """cp .git/index .git/temporary-index
export GIT_INDEX_FILE="$GIT_DIR/temporary-index"
"""
# The second attempt accepts a hunk without trailing context, or whose outer context differs.
_LIST_CHANGES_SCRIPT = f"""\
{GIT_APPLY_COMMAND} --cached .git/patch 2>/dev/null ||
    {GIT_APPLY_COMMAND} --cached --unidiff-zero -C1 .git/patch || exit {PATCH_REJECTED_EXIT_CODE}
git diff-index -z --cached --no-renames HEAD >.git/changes
"""
_CHECK_OUT_SCRIPT = """git update-index -z --index-info <.git/changes
tree=$(git write-tree)
unset GIT_INDEX_FILE
git read-tree --reset -u "$tree"
rm .git/temporary-index .git/changes .git/patch
"""
_REGULAR_OR_ABSENT_MODES = ("000000", "100644", "100755")


class PatchRejectedError(Exception):
    """A patch does not apply. The message is the output of git."""


class FileChange(NamedTuple):
    """The change to one file in git's index. Mode 000000 means that the file does not exist."""

    path: str
    old_mode: str
    new_mode: str
    old_blob: str
    new_blob: str


async def list_changes(
    workspace: Workspace, patch: str, excluded_paths: Sequence[str] = ()
) -> list[FileChange]:
    """Return the changes that `patch` makes to the initial tree without `excluded_paths`.

    Raises:
        PatchRejectedError: If `patch` does not apply.
    """
    patch = repair_patch(patch)
    if not patch.strip():
        return []
    await workspace.write(".git/patch", encode_patch(patch))
    remove_script = f"git update-index --force-remove -- {shlex.join(excluded_paths)}\n"
    result = await run_git_script(
        workspace,
        _USE_TEMPORARY_INDEX_SCRIPT + remove_script + _LIST_CHANGES_SCRIPT,
        allowed_exit_code=PATCH_REJECTED_EXIT_CODE,
    )
    if result.exit_code:
        raise PatchRejectedError(get_output_tail(result))
    fields = os.fsdecode(await workspace.read(".git/changes")).split("\0")
    return [
        FileChange(path, *entry[1:].split()[:4])
        for entry, path in zip(fields[:-1:2], fields[1::2], strict=True)
    ]


async def list_top_level_paths(workspace: Workspace) -> list[str]:
    """Return the paths directly under the `IMPORT_ROOTS` in the initial commit."""
    roots = shlex.join(root or "." for root in IMPORT_ROOTS)
    listing = await run_git_script(workspace, f"git ls-tree -z --name-only HEAD -- {roots}")
    return listing.stdout.split("\0")


async def filter_protected_changes(
    workspace: Workspace, changes: list[FileChange], protected_paths: ProtectedPaths
) -> list[FileChange]:
    """Return the changes that affect neither the tests nor the test runner."""
    discarded = {
        change.path
        for change in changes
        if protected_paths.is_protected(change.path)
        or await _changes_pytest_settings(workspace, change)
    }
    # A file that replaces a parent directory of a protected file would delete that file, and so
    # would a directory that replaces the file.
    parent_directories = {
        directory for path in discarded for directory in _get_parent_directories(path)
    }
    return [
        change
        for change in changes
        if change.path not in parent_directories
        and discarded.isdisjoint([change.path, *_get_parent_directories(change.path)])
    ]


async def apply_changes(workspace: Workspace, changes: Sequence[FileChange]) -> None:
    """Write `changes` to the working tree. If two conflict, the later one takes precedence."""
    if changes:
        entries = "".join(
            f"{change.new_mode} {change.new_blob}\t{change.path}\0" for change in changes
        )
        await workspace.write(".git/changes", os.fsencode(entries))
        await run_git_script(workspace, _USE_TEMPORARY_INDEX_SCRIPT + _CHECK_OUT_SCRIPT)


def _get_parent_directories(path: str) -> list[str]:
    return [str(directory) for directory in PurePosixPath(path).parents]


async def _changes_pytest_settings(workspace: Workspace, change: FileChange) -> bool:
    if posixpath.basename(change.path) not in SHARED_CONFIG_FILES:
        return False
    if change.new_mode not in _REGULAR_OR_ABSENT_MODES:
        return True
    settings = []
    for blob in (change.old_blob, change.new_blob):
        content = b""
        if blob.strip("0"):
            await run_git_script(workspace, f"git cat-file blob {blob} >.git/blob")
            content = await workspace.read(".git/blob")
        settings.append(extract_pytest_settings(change.path, content))
    return settings[0] != settings[1]
