"""Wrappers for the system calls that change a mount namespace."""

from __future__ import annotations

import os
import struct

from si2ca.core.verifier import syscalls

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOATIME, MS_BIND, MS_REC = 1, 2, 4, 1024, 4096, 16384
MS_PRIVATE, MS_SHARED = 1 << 18, 1 << 20
SCRATCH_FLAGS = MS_NOSUID | MS_NODEV | MS_NOATIME
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE, _MNT_DETACH = -100, 0x1000, 0x8000, 2
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 4
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


def mount_filesystem(filesystem_type: str, target: str, flags: int, options: str = "") -> None:
    """Mount a new file system, or with an empty `filesystem_type`, change the propagation."""
    encoded = map(os.fsencode, (filesystem_type, target, filesystem_type))
    syscalls.call_libc("mount", *encoded, flags, os.fsencode(options))


def bind_mount(source: str, target: str) -> None:
    """Mount `source` and its submounts on `target`, which is created if it is missing."""
    os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        os.mknod(target)
    syscalls.call_libc("mount", os.fsencode(source), os.fsencode(target), 0, MS_BIND | MS_REC, 0)


def detach_mount(path: str) -> None:
    syscalls.call_libc("umount2", os.fsencode(path), _MNT_DETACH)


def clone_read_only(directory_fd: int) -> int:
    """Return a descriptor of a read-only bind mount that any mount namespace can attach."""
    flags = _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC
    fd = syscalls.call_libc("syscall", _SYS_OPEN_TREE, directory_fd, b"", flags)
    make_read_only(fd)
    return fd


def attach_mount(mount_fd: int, target: str) -> None:
    """Mount a result of `clone_read_only` on `target`."""
    arguments = mount_fd, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH
    syscalls.call_libc("syscall", _SYS_MOVE_MOUNT, *arguments)


def make_read_only(mount_fd: int = _AT_FDCWD) -> None:
    """Make a mount, by default the working directory, and its submounts read-only and nosuid."""
    attributes = struct.pack("4Q", MS_RDONLY | MS_NOSUID, 0, 0, 0)
    flags = _AT_RECURSIVE | _AT_EMPTY_PATH
    syscalls.call_libc(
        "syscall", _SYS_MOUNT_SETATTR, mount_fd, b"", flags, attributes, len(attributes)
    )


def pivot_root() -> None:
    """Make the working directory the root directory, and detach the previous one."""
    syscalls.call_libc("syscall", _SYS_PIVOT_ROOT.get(os.uname().machine, -1), b".", b".")
    detach_mount(".")
    os.chdir("/")
