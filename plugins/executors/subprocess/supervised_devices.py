"""Pseudoterminals and inotify instances, which the supervisor creates for a sandbox."""

from __future__ import annotations

import errno
import fcntl
import os
import sys

from si2ca._plugins.executors.subprocess.supervised_call import SupervisedCall, make_error
from si2ca.core.verifier import syscalls

_MASTER_PATH, _TIOCGPTN = "/dev/pts/ptmx", 0x80045430
_IN_ALL_EVENTS, _IN_DONT_FOLLOW = 0xFFF, 0x2000000
_MAX_TERMINALS = _MAX_INOTIFY_INSTANCES = 16


class PseudoTerminals:
    """Gives a sandbox access to the terminals that it created, and to none of the host's."""

    def __init__(self) -> None:
        self._slave_fds: dict[str, int] = {}
        """An `O_PATH` descriptor by path. A later terminal may reuse the path, not the inode."""

    def get_host_path(self, path: str) -> str | None:
        """Return the host path of a terminal device, or None if the sandbox has no such device."""
        if path == _MASTER_PATH:
            return os.path.realpath("/dev/ptmx")
        is_open = path in self._slave_fds and os.fstat(self._slave_fds[path]).st_nlink
        return path if is_open else None

    def open_device(self, call: SupervisedCall, host_path: str, flags: int) -> int:
        """Open a result of `get_host_path` for the duration of `call`."""
        flags = flags & ~(os.O_NOFOLLOW | os.O_CREAT) | os.O_NOCTTY
        if host_path in self._slave_fds:
            return call.open_temporarily(f"/proc/self/fd/{self._slave_fds[host_path]}", flags)
        if not host_path.endswith("/ptmx"):
            raise make_error(errno.EACCES)
        for path in [path for path in self._slave_fds if not self.get_host_path(path)]:
            os.close(self._slave_fds.pop(path))
        if len(self._slave_fds) >= _MAX_TERMINALS:
            raise make_error(errno.ENOSPC)
        master_fd = call.open_temporarily(host_path, flags)
        number = int.from_bytes(fcntl.ioctl(master_fd, _TIOCGPTN, bytes(4)), sys.byteorder)
        self._slave_fds[f"/dev/pts/{number}"] = os.open(f"/dev/pts/{number}", os.O_PATH)
        return master_fd


class InotifyInstances:
    """Keeps a copy of each inotify descriptor, to add watches on resolved paths.

    All instances share one inode. Each is identified by the event mask of its first watch, which
    is on `marker_path`, a new directory that nothing uses.
    """

    def __init__(self, marker_path: str) -> None:
        self._marker_path = marker_path
        self._fds_by_mask: dict[int, int] = {}
        self._last_mask = 0

    def create_instance(self, call: SupervisedCall) -> int:
        """Handle `inotify_init1`. Only the most recently used instances accept new watches."""
        flags, mask = call.get_int(0), self._last_mask % _IN_ALL_EVENTS + 1
        if mask in self._fds_by_mask or len(self._fds_by_mask) >= _MAX_INOTIFY_INSTANCES:
            oldest_mask = mask if mask in self._fds_by_mask else next(iter(self._fds_by_mask))
            os.close(self._fds_by_mask.pop(oldest_mask))
        os.makedirs(self._marker_path, exist_ok=True)
        fd = self._fds_by_mask[mask] = syscalls.call_libc("inotify_init1", flags | os.O_CLOEXEC)
        self._last_mask = mask
        syscalls.call_libc("inotify_add_watch", fd, os.fsencode(self._marker_path), mask)
        return call.return_descriptor(fd, flags)

    def add_watch(self, call: SupervisedCall, host_path: bytes) -> int:
        """Handle `inotify_add_watch`, whose path argument resolves to `host_path`."""
        first_watch = call.read_descriptor_info(call.get_int(0)).partition(b"inotify wd:1 ")[2]
        mask = int(first_watch.partition(b"mask:")[2].partition(b" ")[0], 16)
        if mask not in self._fds_by_mask:
            raise make_error(errno.EBADF)
        fd = self._fds_by_mask[mask] = self._fds_by_mask.pop(mask)
        return syscalls.call_libc("inotify_add_watch", fd, host_path, call.get_int(2))

    @staticmethod
    def follows_symlinks(call: SupervisedCall) -> bool:
        return not call.get_int(2) & _IN_DONT_FOLLOW
