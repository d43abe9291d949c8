"""Archives a local directory for a workspace. The directory is never modified."""

import hashlib
import io
import os
import stat
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from si2ca.core.environments.shell import CACHE_PATTERNS
from si2ca.core.errors import BadInput

MAX_DIRECTORY_BYTES = 1 << 30

# All files get the same modification time, so listings are reproducible and no file appears newer.
_FIXED_MTIME = 1_700_000_000
# Episodes start concurrently. With this lock, only the first builds the archive, which is cached.
_archive_lock = threading.Lock()

_FileStats = tuple[tuple[str, int, int], ...]


def create_archive(directory: Path, commit: str | None, private_paths: Collection[Path]) -> bytes:
    """Return a gzipped tar archive of a directory.

    Args:
        directory: The directory to archive.
        commit: Archived instead of the working tree if it exists in `directory` and is not HEAD.
        private_paths: Files to omit from the working tree.

    Raises:
        BadInput: If `directory` is unreadable or larger than `MAX_DIRECTORY_BYTES`.
    """
    with _wrap_os_errors(directory), _archive_lock:
        if commit and _is_commit_other_than_head(directory, commit):
            return _archive_commit(directory, commit)
        return _archive_files(directory, _stat_public_files(directory, private_paths))


def compute_directory_fingerprint(
    directory: Path, commit: str | None, private_paths: Collection[Path]
) -> str:
    """Return a hash of the content that `create_archive` returns for the same arguments."""
    with _wrap_os_errors(directory):
        if commit and _is_commit_other_than_head(directory, commit):
            return commit
        return _hash_files(directory, _stat_public_files(directory, private_paths))


@contextmanager
def _wrap_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{error.filename or directory}: {error.strerror}") from None


def _stat_public_files(directory: Path, private_paths: Collection[Path]) -> _FileStats:
    return _stat_files(
        directory,
        (name for name in _list_files(directory) if directory / name not in private_paths),
    )


def _run_git(
    directory: Path, *arguments: str, **variables: str
) -> subprocess.CompletedProcess[bytes]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.run(
        ["git", "-C", directory, *arguments], capture_output=True, env=inherited | variables
    )


def _check_git_output(directory: Path, result: subprocess.CompletedProcess[bytes]) -> bytes:
    if result.returncode:
        raise BadInput(f"{directory}: git: {os.fsdecode(result.stderr).strip().splitlines()[0]}")
    return result.stdout


def _is_commit_other_than_head(directory: Path, commit: str) -> bool:
    if not (directory / ".git").exists():
        return False
    result = _run_git(
        directory, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}"
    )
    if result.returncode:
        return False
    return result.stdout != _run_git(directory, "rev-parse", "HEAD").stdout


@lru_cache(maxsize=4)
def _archive_commit(directory: Path, commit: str) -> bytes:
    # `git archive` would omit files marked export-ignore, which often include the tests.
    with tempfile.TemporaryDirectory() as temporary_directory:
        index, tree = f"{temporary_directory}/index", Path(temporary_directory, "tree")
        for step in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={tree}/")):
            _check_git_output(
                directory,
                _run_git(directory, "-c", "core.splitIndex=false", *step, GIT_INDEX_FILE=index),
            )
        names = (str(path.relative_to(tree)) for path in tree.rglob("*"))
        return _archive_files.__wrapped__(tree, _stat_files(tree, names))


def _list_files(directory: Path) -> Iterator[str]:
    """Yield the files that git does not ignore, or all files if git does not track `directory`."""
    if not (directory / ".git").exists() and not _run_git(directory, "ls-files").stdout:
        yield from _walk_directory(directory)
        return
    exclude_options = (f"--exclude={name}" for name in CACHE_PATTERNS)
    result = _run_git(
        directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *exclude_options
    )
    for name in os.fsdecode(_check_git_output(directory, result)).split("\0")[:-1]:
        if (directory / name / ".git").exists() and not (directory / name).is_symlink():
            yield from (
                os.path.join(name, relative_path) for relative_path in _list_files(directory / name)
            )
        else:
            yield name


def _walk_directory(directory: Path) -> Iterator[str]:
    for entry in list(os.scandir(directory)):
        if entry.name == ".git" or any(fnmatchcase(entry.name, name) for name in CACHE_PATTERNS):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield entry.name
        elif not _is_generated(Path(entry)):
            yield from (
                f"{entry.name}/{relative_path}" for relative_path in _walk_directory(Path(entry))
            )


def _is_generated(directory: Path) -> bool:
    """Return whether `directory` is a virtual environment or, like a run directory, ignores `*`."""
    gitignore = directory / ".gitignore"
    return (directory / "pyvenv.cfg").exists() or (
        gitignore.is_file() and gitignore.read_bytes().split() == [b"*"]
    )


def _stat_files(directory: Path, names: Iterator[str]) -> _FileStats:
    """Return the name, size and ctime of each regular file and symbolic link in `names`."""
    file_stats = []
    for name in sorted(set(names)):
        try:
            file_stat = os.lstat(os.path.join(directory, name))
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISREG(file_stat.st_mode) or stat.S_ISLNK(file_stat.st_mode):
            file_stats.append((name, file_stat.st_size, file_stat.st_ctime_ns))
    if sum(size for _, size, _ in file_stats) > MAX_DIRECTORY_BYTES:
        raise BadInput(
            f"{directory}: the files exceed {MAX_DIRECTORY_BYTES >> 30} GiB; "
            "add the large files to .gitignore"
        )
    return tuple(file_stats)


def _read_tar_members(
    directory: Path, file_stats: _FileStats
) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    for name, _, _ in file_stats:
        path, member, content = directory / name, tarfile.TarInfo(name), b""
        if path.is_symlink():
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        else:
            content = path.read_bytes()
            member.mode = 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644
        member.size, member.mtime = len(content), _FIXED_MTIME
        yield member, content


@lru_cache(maxsize=16)
def _hash_files(directory: Path, file_stats: _FileStats) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for member, content in _read_tar_members(directory, file_stats):
        hasher.update(member.tobuf() + content)
    return hasher.hexdigest()


@lru_cache(maxsize=4)
def _archive_files(directory: Path, file_stats: _FileStats) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for member, content in _read_tar_members(directory, file_stats):
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
