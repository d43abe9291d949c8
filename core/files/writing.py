"""Writes files atomically."""

import fcntl
import glob
import gzip
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic_core import to_json

from si2ca.core.errors import BadInput


@contextmanager
def write_atomically(path: Path, *, remove_abandoned: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` only if the `with` block succeeds.

    `remove_abandoned` also deletes the temporary files of killed writers, by a directory scan.
    """
    if path.is_dir():
        raise BadInput(f"{path}: is a directory; name a file")
    if path.exists() and not path.is_file():
        yield path  # A pipe or a device, such as /dev/stdout, must not be replaced.
        return
    target_path = path.expanduser().resolve()
    temporary_path = target_path.with_name(f".{target_path.name}.{os.getpid()}.partial")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if remove_abandoned:
            remove_abandoned_files(target_path.parent, glob.escape(target_path.name))
        temporary_file = temporary_path.open("wb")
    except OSError as error:
        raise BadInput(f"{path}: cannot write here: {error.strerror}") from None
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(temporary_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield temporary_path
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
        temporary_file.close()


def remove_abandoned_files(directory: Path, name_pattern: str) -> None:
    """Delete the unlocked temporary files of the targets that match the glob `name_pattern`."""
    for path in directory.glob(f".{name_pattern}.*.partial"):
        if path.name.split(".")[-2].isdigit():
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def write_json_lines(path: Path, records: Iterable[object]) -> int:
    """Stream `records` to `path`, gzipped if it ends in `.gz`, and return the record count."""
    record_count = 0
    is_gzipped = path.suffix.lower() == ".gz"
    with (
        write_atomically(path) as temporary_path,
        gzip.open(temporary_path, "wb", 4) if is_gzipped else temporary_path.open("wb") as file,
    ):
        for record in records:
            file.write(to_json(record) + b"\n")
            record_count += 1
    return record_count
