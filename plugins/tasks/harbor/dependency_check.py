"""Finds changes to the programs that run the tests. It runs none of the container's programs.

A change is legitimate if a package manager recorded the file's checksum, or if the content is the
image's own.
"""

import asyncio
import base64
import hashlib
import posixpath
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from si2ca._plugins.tasks.harbor.containers import SCRIPT_TIMEOUT_SECONDS
from si2ca._plugins.tasks.harbor.dependency_paths import (
    PYTEST_CONFIG_PATHS,
    DependencyPaths,
    get_program_name,
)
from si2ca.core.files.archives import ArchiveMember, read_archive
from si2ca.core.interfaces.container import Container
from si2ca.core.interfaces.lifecycle import closing

_MAX_LINK_COUNT = 16
# The files in which dpkg, pip and uv, conda, apk and rpm record checksums.
_PACKAGE_MANIFEST = re.compile(
    r"/var/lib/dpkg/info/.*\.md5sums|.*\.dist-info/RECORD|.*/conda-meta/.*\.json"
    r"|.*/lib/apk/db/installed|.*/rpm/(rpmdb\.sqlite(-wal)?|Packages(\.db)?)"
)
# Python executes the lines of a .pth file that start with `import`. virtualenv and uv write one.
_PTH_CODE = re.compile(rb"^import[ \t](?!_virtualenv\s*$)", re.MULTILINE)


class _File(NamedTuple):
    """A regular file. `content` is None if it exceeds the executor's limit."""

    path: str
    content: bytes | None


async def find_changed_dependencies(
    container: Container,
    tests: Sequence[ArchiveMember],
    open_initial_container: Callable[[], Awaitable[Container]],
) -> dict[str, str]:
    """Return one changed path for each dependency of `tests` that has an illegitimate change.

    Args:
        container: The container after the solution has run.
        tests: The files of the tests.
        open_initial_container: Starts the task's container again. Few episodes need it.
    """
    changes = await container.list_changed_paths()
    result = await container.run_internal_script('echo "$PATH"', timeout=SCRIPT_TIMEOUT_SECONDS)
    paths = DependencyPaths(tests, result.stdout.strip().split(":"), container.path)
    components = {
        path: component
        for path in sorted(changes.added | changes.modified)
        if (component := paths.get_component(path, changes.added))
    }
    if not components:
        return {}
    manifests = await _read_manifests(container, changes.added | changes.modified)
    findings: dict[str, str] = {}
    async with closing(await open_initial_container()) as initial:
        for path, component in components.items():
            if component in findings:
                continue
            shadowed_paths = paths.list_shadowed_paths(path) if path in changes.added else []
            if shadowed_paths and not any([await _read_file(initial, p) for p in shadowed_paths]):
                continue
            file = await _read_file(container, path)
            if file and not await _is_legitimate(path, file, manifests, initial):
                findings[component] = path
    return findings


async def _is_legitimate(path: str, file: _File, manifests: bytes, initial: Container) -> bool:
    """Return whether `path`, which resolves to `file`, is harmless, packaged or unchanged."""
    if file.content is None:
        return False
    if path.endswith(".pth") and not _PTH_CODE.search(file.content):
        return True
    if path in PYTEST_CONFIG_PATHS and b"pytest" not in file.content:
        return True
    # Most manifests list an empty file, and an empty program always succeeds.
    has_content = bool(file.content) or path.endswith("/__init__.py")
    is_packaged = has_content and await asyncio.to_thread(_has_checksum, manifests, file.content)
    target_name = posixpath.basename(file.path)
    is_same_program = get_program_name(path) in target_name or target_name == "busybox"
    if is_packaged and is_same_program:
        return True
    # A package may link to its own file under any name, as from `cat` to `coreutils`.
    if file != await _read_file(initial, file.path):
        return is_packaged
    # A link may select another implementation, such as dash for sh, but not another program.
    return is_same_program or file == await _read_file(initial, path)


def _has_checksum(manifests: bytes, content: bytes) -> bool:
    sha256 = hashlib.sha256(content).digest()
    checksums = (
        hashlib.md5(content, usedforsecurity=False).hexdigest().encode(),
        base64.urlsafe_b64encode(sha256).rstrip(b"="),
        base64.b64encode(hashlib.sha1(content, usedforsecurity=False).digest()),
        # A page boundary in rpm's database can split a checksum, so either half suffices.
        sha256[:16].hex().encode(),
        sha256[16:].hex().encode(),
    )
    return any(checksum in manifests for checksum in checksums)


async def _read_manifests(container: Container, changed_paths: Collection[str]) -> bytes:
    paths = filter(_PACKAGE_MANIFEST.fullmatch, changed_paths)
    files = [await _read_file(container, path) for path in paths]
    return b"\n".join(file.content for file in files if file and file.content)


async def _read_file(container: Container, path: str) -> _File | None:
    """Follow symbolic links from `path`. Return None unless they end at a regular file."""
    for _ in range(_MAX_LINK_COUNT):
        try:
            header, content = next(read_archive(await container.download_archive(path)))
        except FileNotFoundError:
            return None
        except OSError:
            break
        if not header.issym():
            return _File(path, content) if header.isreg() else None
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), header.linkname))
    return _File(path, None)
