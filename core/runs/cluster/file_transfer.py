"""Copies files from the driver to a node, so that they need no shared file system."""

import io
import tarfile
from pathlib import Path

from si2ca.core.errors import BadInput

MAX_TRANSFER_BYTES = 1 << 30
"""A larger file or directory is not copied, and must exist at the same path on each node."""


def pack_files(path: Path) -> bytes | None:
    """Return a tar archive of a file or directory, or None above `MAX_TRANSFER_BYTES`."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    if sum(file.stat().st_size for file in files) > MAX_TRANSFER_BYTES:
        return None
    archive = io.BytesIO()
    try:
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            for file in files:
                tar.add(file, Path(path.name, file.relative_to(path)))
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None
    return archive.getvalue()


def unpack_files(archive: bytes, directory: Path) -> Path:
    """Extract `archive` into the empty `directory`, and return the path of its top-level entry."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")
    return next(directory.iterdir())
