"""Copies a task's initial source tree into a workspace, without its git history."""

import asyncio
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from si2ca.core.environments.shell import CACHE_PATTERNS
from si2ca.core.errors import BadInput, InfrastructureError, Si2caError
from si2ca.core.interfaces.executor import CommandResult, Executor, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.tasks.repository.patches import get_changed_paths
from si2ca.core.values import FrozenModel

GIT_APPLY_COMMAND = "git apply --whitespace=nowarn --ignore-whitespace"
PATCH_REJECTED_EXIT_CODE = 3
"""The exit status of a script whose patch does not apply."""

REPOSITORY_LIMITS = {
    "memory_mb": 10240,
    "processes": 4096,
    "file_size_mb": 4096,
    "disk_mb": 10240,
    "output_mb": 64,
}
"""The defaults of the executor's limits in a repository, whose tests need more than a function."""

_SCRIPT_TIMEOUT_SECONDS = 600
_EXCLUDED_FILES_ARCHIVE = ".git/excluded.tar"
_ARCHIVE_FILE = ".si2ca-tree.tar.gz"
_BUG_PATCH_FILE = ".si2ca-bug.patch"

# Isolate these scripts from the git configuration of both the image and the agent.
_SCRIPT_PREAMBLE = """set -e
export HOME=/dev/null XDG_CONFIG_HOME=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null
export GIT_DIR="$PWD/.git" GIT_WORK_TREE="$PWD" GIT_LITERAL_PATHSPECS=1
"""
_UNPACK_SCRIPT = f"""tar -xzf {_ARCHIVE_FILE} --no-same-owner
rm {_ARCHIVE_FILE}
"""
# Save the latest tag, from which some packages read their version, and the tracked files that match
# an ignore rule.
_REMOVE_HISTORY_SCRIPT = """tag=$(git describe --tags --abbrev=0 2>/dev/null) || :
ignored=$(git ls-files --cached --ignored --exclude-standard 2>/dev/null) || :
find . -name .git -prune -exec rm -rf {} +
"""
_INITIAL_COMMIT_SCRIPT = f"""git init --quiet --template=
mkdir .git/info
printf '%%s\\n' {shlex.join((*CACHE_PATTERNS, ".si2ca-*"))} >.git/info/exclude
echo '* -text -ident -filter -working-tree-encoding !eol !diff' >.git/info/attributes
printf '[user]\\nname = agent\\nemail = agent@localhost\\n[gc]\\nauto = 0\\n' >>.git/config
echo 'ref: refs/heads/main' >.git/HEAD
%(bug)s
%(save)s
rm -f -- %(hidden)s
git -c core.bigFileThreshold=1 -c core.compression=1 -c core.multiPackIndex=false \\
    add --all %(force)s
[ -z "$ignored" ] || printf '%%s\\n' "$ignored" | git update-index --add --remove --stdin
export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
git -c maintenance.auto=false commit --quiet --allow-empty --message 'Initial commit'
[ -z "$tag" ] || git tag -- "$tag"
"""
_SAVE_EXCLUDED_FILES_SCRIPT = f"""set --
for path in %s; do [ ! -e "$path" ] || set -- "$@" "./$path"; done
tar -cf {_EXCLUDED_FILES_ARCHIVE} .git/HEAD "$@"\
"""
_RESTORE_EXCLUDED_FILES_SCRIPT = f"""tar -xf {_EXCLUDED_FILES_ARCHIVE} --no-same-owner
rm {_EXCLUDED_FILES_ARCHIVE}
git update-index --add --remove -- %s
GIT_COMMITTER_DATE='1700000000 +0000' git -c maintenance.auto=false commit --quiet --amend \\
    --allow-empty --no-edit
for tag in $(git tag); do git tag --force -- "$tag" >/dev/null; done
"""
# Modification times would reveal the location of the bug, and bytecode the original code.
_INJECT_BUG_SCRIPT = f"""touch -r %(first)s .git/time 2>/dev/null || touch .git/time
{GIT_APPLY_COMMAND} {_BUG_PATCH_FILE} || exit {PATCH_REJECTED_EXIT_CODE}
touch -c -r .git/time -- %(paths)s
rm {_BUG_PATCH_FILE} .git/time
find . -name __pycache__ -prune -exec rm -rf {{}} +"""

# A copied directory is not installed, so it must precede any installed version on the import path.
# If src is itself a package, its modules are not top-level modules.
_PYTHONPATH_EXPORTS = (
    'export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"; '
    '[ -e src/__init__.py ] || PYTHONPATH="$PWD/src:$PYTHONPATH"; '
)


class Repository(FrozenModel):
    """The source of a task's code: a local directory, or a directory in a container image."""

    path: Path | None = None
    commit: str | None = None
    """Used instead of the working tree if `path` contains this commit and HEAD is another one."""
    private: tuple[Path, ...] = ()
    """Files under `path` that are never copied to a workspace."""
    content: str = ""
    """The hash of the directory, which invalidates stored results when the code changes."""
    archive: bytes | None = Field(default=None, exclude=True, repr=False)
    """The archived directory, for a machine on which `path` does not exist."""
    image: str | None = None
    """With `path`, the image provides only the installed software, if the executor runs images."""
    workdir: str = "/testbed"
    bug_patch: str = ""
    env: dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    """Environment variables for the agent's commands and for the tests."""

    @model_validator(mode="after")
    def _require_path_or_image(self) -> Self:
        if self.path is None and not self.image:
            raise ValueError("either image or repo_path is required")
        return self

    @property
    def exports(self) -> str:
        """The shell commands that export the environment variables, each ending in a semicolon."""
        exports = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        python_path = _PYTHONPATH_EXPORTS if self.path and "PYTHONPATH" not in self.env else ""
        return python_path + "".join(f"export {export}; " for export in exports)

    def get_archive(self) -> bytes | None:
        """Return the local directory as an archive, or None if the code is in the image."""
        from si2ca.core.tasks.repository.archive import create_archive

        if self.path is None or self.archive is not None:
            return self.archive
        return create_archive(self.path, self.commit, self.private)

    async def open_workspace(
        self, executor: Executor, excluded_paths: Sequence[str] = ()
    ) -> Workspace:
        """Open a workspace that contains the source tree as its only commit.

        Args:
            executor: Creates the workspace.
            excluded_paths: Files to delete from the tree before it is committed.

        Returns:
            The workspace, which the caller must close.

        Raises:
            BadInput: If the local directory is unreadable, or the bug patch does not apply to it.
            InfrastructureError: If the setup fails, or the bug patch does not apply to the image.
        """
        return (await self._prepare_workspace(executor, excluded_paths))[0]

    async def fork_workspace(
        self, executor: Executor, hidden_paths: Sequence[str], *, restore_hidden: bool = False
    ) -> Workspace:
        """Like `open_workspace`, but all calls with the same `hidden_paths` share one setup.

        Args:
            executor: Creates the workspace.
            hidden_paths: Files that are not in the shared tree or its commit.
            restore_hidden: Whether to add those files to this workspace and its commit.
        """
        # Without `content`, only the archive shows whether the directory has changed.
        version = self.content or hash(await asyncio.to_thread(self.get_archive))
        workspace, hidden_files = await executor.templates.fork_template(
            (self.digest, version, tuple(hidden_paths)),
            partial(self._prepare_workspace, executor, hidden_paths),
        )
        if restore_hidden and hidden_paths:
            async with close_on_error(workspace):
                await workspace.write(_EXCLUDED_FILES_ARCHIVE, hidden_files)
                script = _RESTORE_EXCLUDED_FILES_SCRIPT % shlex.join(hidden_paths)
                await run_git_script(workspace, script)
        return workspace

    async def _prepare_workspace(
        self, executor: Executor, excluded_paths: Sequence[str]
    ) -> tuple[Workspace, bytes]:
        """Return the workspace, and a tar archive of the files that were excluded from it."""
        archive = await asyncio.to_thread(self.get_archive)
        if archive is None:
            workspace = await executor.open_with_defaults(
                REPOSITORY_LIMITS, image=self.image, workdir=self.workdir
            )
        else:
            workspace = await self._open_empty_workspace(executor)
        excluded_files = b""
        async with close_on_error(workspace):
            if archive is not None:
                await workspace.write(_ARCHIVE_FILE, archive)
            if self.bug_patch:
                await workspace.write(_BUG_PATCH_FILE, encode_patch(self.bug_patch))
            result = await run_git_script(
                workspace,
                self._build_setup_script(excluded_paths),
                allowed_exit_code=PATCH_REJECTED_EXIT_CODE,
            )
            if result.exit_code:
                raise self.make_error(f"the bug patch does not apply: {get_output_tail(result)}")
            if excluded_paths:
                excluded_files = await workspace.read(_EXCLUDED_FILES_ARCHIVE)
                await run_git_script(workspace, f"rm {_EXCLUDED_FILES_ARCHIVE}")
        return workspace, excluded_files

    def make_error(self, reason: str) -> Si2caError:
        """Return the error to raise when the source tree does not match its task."""
        if self.path is None:
            # One invalid image must fail only its own episodes, and not the whole run.
            return InfrastructureError(f"{self.image}: {reason}")
        return BadInput(f"{self.path}: {reason}")

    async def _open_empty_workspace(self, executor: Executor) -> Workspace:
        if self.image:
            try:
                return await executor.open_with_defaults(REPOSITORY_LIMITS, image=self.image)
            except BadInput:
                pass
        return await executor.open_with_defaults(REPOSITORY_LIMITS)

    def _build_setup_script(self, excluded_paths: Sequence[str]) -> str:
        paths = sorted(get_changed_paths(self.bug_patch))
        inject_script = _INJECT_BUG_SCRIPT % {
            "first": shlex.join(paths[:1]),
            "paths": shlex.join(paths or ["."]),
        }
        quoted_paths = shlex.join(excluded_paths)
        prepare_script = (
            _REMOVE_HISTORY_SCRIPT if self.path is None else "tag= ignored=\n" + _UNPACK_SCRIPT
        )
        return prepare_script + _INITIAL_COMMIT_SCRIPT % {
            "bug": inject_script if self.bug_patch else "",
            "save": _SAVE_EXCLUDED_FILES_SCRIPT % quoted_paths if excluded_paths else "",
            "hidden": quoted_paths,
            "force": "" if self.path is None else "--force",
        }


async def run_git_script(
    workspace: Workspace, script: str, allowed_exit_code: int = 0
) -> CommandResult:
    """Run an internal git script, and return its result.

    Raises:
        InfrastructureError: On a timeout, or an exit status other than 0 and `allowed_exit_code`.
    """
    result = await run_git_script_unchecked(workspace, script)
    if result.timed_out or result.exit_code not in (0, allowed_exit_code):
        hint = "; repository tasks need git, tar, gzip and find" * (result.exit_code == 127)
        raise InfrastructureError(
            f"preparing the repository failed: {get_output_tail(result)}{hint}"
        )
    return result


async def run_git_script_unchecked(workspace: Workspace, script: str) -> CommandResult:
    """Run an internal git script up to its first failing command, and return its result."""
    return await workspace.run_internal_script(
        _SCRIPT_PREAMBLE + script, timeout=_SCRIPT_TIMEOUT_SECONDS
    )


def encode_patch(patch: str) -> bytes:
    """Encode `patch` for git, restoring the final newline that datasets often strip."""
    return (patch if patch.endswith("\n") else patch + "\n").encode(errors="replace")


def get_output_tail(result: CommandResult) -> str:
    """Return the end of a failed command's output as one line."""
    lines = (result.stdout + result.stderr).strip().splitlines()[-2:]
    return "timed out" if result.timed_out else " ".join(lines)[-300:] or "no output"
