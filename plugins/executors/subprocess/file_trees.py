"""Copies, measures and removes directory trees that untrusted code controls.

Every path is resolved one component at a time from a descriptor, so no symbolic link is followed.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
MAX_DEPTH = 256
MIN_FILE_BYTES = 4096


class TreeCopier:
    """Copies a tree with its modes, times, extended attributes, hard links and holes.

    Args:
        source_path: The absolute path of the source. Symbolic links into it are redirected.
        target_path: An existing, empty directory.
    """

    def __init__(self, source_path: str, target_path: str) -> None:
        self._source_path, self._target_path = source_path, target_path
        self._paths_by_inode: dict[int, str] = {}

    def copy_tree(self, source_fd: int) -> None:
        """Copy the entries of the directory `source_fd`, which may be an `O_PATH` descriptor."""
        fd = os.open(".", os.O_RDONLY, dir_fd=source_fd)
        try:
            self._copy_entries(fd, self._target_path, 0)
        finally:
            os.close(fd)

    def _copy_entries(self, directory_fd: int, target: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise OSError(errno.ELOOP, f"directories are nested more than {MAX_DEPTH} deep")
        for name in os.listdir(directory_fd):
            with suppress(FileNotFoundError):  # A background process deleted it.
                self._copy_entry(directory_fd, name, f"{target}/{name}", depth)

    def _copy_entry(self, directory_fd: int, name: str, target: str, depth: int) -> None:
        status = os.stat(name, dir_fd=directory_fd, follow_symlinks=False)
        mode = status.st_mode
        if stat.S_ISREG(mode) and status.st_nlink > 1:
            first_path = self._paths_by_inode.setdefault(status.st_ino, target)
            if first_path != target:
                os.link(first_path, target)
                return
        if stat.S_ISLNK(mode):
            link = os.readlink(name, dir_fd=directory_fd)
            if f"{link}/".startswith(f"{self._source_path}/"):
                link = self._target_path + link[len(self._source_path) :]
            os.symlink(link, target)
        elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            with ReadableFile(directory_fd, name, mode) as fd:
                if stat.S_ISDIR(mode):
                    os.mkdir(target)
                    self._copy_entries(fd, target, depth + 1)
                else:
                    _copy_content(fd, target, status.st_size)
                copy_attributes(fd, target)
            os.chmod(target, stat.S_IMODE(mode))
        else:  # A FIFO, a socket, or a whiteout of overlayfs.
            os.mknod(target, mode, status.st_rdev)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def copy_attributes(source: int | str, target: str) -> None:
    """Copy the extended attributes of a file, if its file system has them."""
    with suppress(OSError):
        for attribute in os.listxattr(source):
            os.setxattr(target, attribute, os.getxattr(source, attribute))


class ReadableFile:
    """Opens a file or directory, and lets its owner read it until the block exits."""

    def __init__(self, directory_fd: int, name: str, mode: int) -> None:
        required_bits = 0o500 if stat.S_ISDIR(mode) else 0o400
        self._original_mode = None
        if mode & required_bits != required_bits:
            try:
                _change_mode(directory_fd, name, stat.S_IMODE(mode) | required_bits)
                self._original_mode = stat.S_IMODE(mode)
            except OSError as error:
                if error.errno != errno.EROFS:  # Such a mount is read with CAP_DAC_OVERRIDE.
                    raise
        self._fd = os.open(name, _OPEN_FLAGS, dir_fd=directory_fd)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *exc_info: object) -> None:
        if self._original_mode is not None:
            os.fchmod(self._fd, self._original_mode)
        os.close(self._fd)


def _change_mode(directory_fd: int, name: str, mode: int) -> None:
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory_fd)
    try:
        os.chmod(f"/proc/self/fd/{fd}", mode)
    finally:
        os.close(fd)


def _copy_content(source_fd: int, target: str, size: int) -> None:
    target_fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        offset = 0
        while offset < size:
            try:
                offset = os.lseek(source_fd, offset, os.SEEK_DATA)
                end = os.lseek(source_fd, offset, os.SEEK_HOLE)
            except OSError as error:
                if error.errno != errno.ENXIO:  # ENXIO means that the rest is a hole.
                    raise
                os.ftruncate(target_fd, size)
                return
            os.lseek(target_fd, offset, os.SEEK_SET)
            offset += os.sendfile(target_fd, source_fd, offset, end - offset) or size
    finally:
        os.close(target_fd)


def measure_tree(directory_fd: int, depth: int = 0) -> int:
    """Return the bytes allocated to the entries of a directory, counting at least 4 KiB each."""
    if depth > MAX_DEPTH:
        return 1 << 60
    total_bytes = 0
    for name in os.listdir(directory_fd):
        with suppress(OSError):  # The tree may change during the traversal.
            status = os.stat(name, dir_fd=directory_fd, follow_symlinks=False)
            total_bytes += max(status.st_blocks * 512 // (status.st_nlink or 1), MIN_FILE_BYTES)
            if stat.S_ISDIR(status.st_mode):
                with ReadableFile(directory_fd, name, status.st_mode) as fd:
                    total_bytes += measure_tree(fd, depth + 1)
    return total_bytes


def remove_tree(path: str) -> None:
    """Remove a tree of any depth and permissions, which no process may be modifying."""
    os.chdir(os.path.dirname(path))
    # For each directory from the parent of `path` down, the subdirectories that remain in it.
    stack = [[os.path.basename(path)]]
    while stack[0]:
        if stack[-1]:
            os.chmod(stack[-1][-1], 0o700)
            os.chdir(stack[-1][-1])
            stack.append([])
            for entry in list(os.scandir()):
                if entry.is_dir(follow_symlinks=False):
                    stack[-1].append(entry.name)
                else:
                    os.unlink(entry.name)
        else:
            stack.pop()
            os.chdir("..")
            os.rmdir(stack[-1].pop())
