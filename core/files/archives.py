"""Creates, reads and transforms tar archives in memory."""

import copy
import io
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class ArchiveMember(NamedTuple):
    """An entry of a tar archive. `content` is empty unless it is a regular file."""

    header: tarfile.TarInfo
    content: bytes = b""

    @classmethod
    def from_content(cls, name: str, content: bytes, mode: int = 0o644) -> "ArchiveMember":
        """Create a regular file that belongs to root."""
        header = tarfile.TarInfo(name)
        header.mode = mode
        return cls(header, content)


def write_archive(members: Iterable[ArchiveMember], directory: str = "") -> bytes:
    """Return a tar archive of `members`, with `directory` prepended to their names."""
    buffer, prefix = io.BytesIO(), directory.strip("/")
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for header, content in members:
            header = copy.copy(header)
            header.name = posixpath.join(prefix, header.name)
            header.size, header.pax_headers = len(content), {}
            if header.islnk():
                header.linkname = posixpath.join(prefix, header.linkname)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def read_archive(data: bytes) -> Iterator[ArchiveMember]:
    """Yield the members of a tar archive, which may be compressed."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for header in archive:
            file = archive.extractfile(header) if header.isreg() else None
            yield ArchiveMember(header, file.read() if file else b"")


def read_directory(directory: Path, prefix: str = "") -> Iterator[ArchiveMember]:
    """Yield the tree under `directory` in sorted order, owned by root. Links are not followed."""
    for path in sorted(directory.iterdir()):
        metadata = path.lstat()
        header = tarfile.TarInfo(prefix + path.name)
        header.mode, header.mtime = metadata.st_mode & 0o777, int(metadata.st_mtime)
        if path.is_symlink():
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(path)
            yield ArchiveMember(header)
        elif path.is_dir():
            header.type = tarfile.DIRTYPE
            yield ArchiveMember(header)
            yield from read_directory(path, f"{header.name}/")
        elif path.is_file():
            yield ArchiveMember(header, path.read_bytes())


def drop_unsafe_members(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    """Omit device files, and links that may lead out of their top-level directory."""
    for member in members:
        header = member.header
        if header.issym():
            target = header.linkname
            # After normalization, `..` is only a prefix, so another link cannot redirect it.
            if posixpath.isabs(target) or posixpath.normpath(target) != target.removeprefix("./"):
                continue
            if target.split("/").count("..") >= header.name.count("/"):
                continue
        if header.isreg() or header.isdir() or header.issym() or header.islnk():
            yield member
