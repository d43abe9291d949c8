"""Performs the calls that read or change the metadata of files, which Landlock does not cover."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from functools import partial
from typing import Callable

from si2ca._plugins.executors.subprocess.supervised_call import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_SYMLINK_NOFOLLOW,
    SupervisedCall,
    make_error,
)
from si2ca._plugins.executors.subprocess.supervised_devices import InotifyInstances
from si2ca._plugins.executors.subprocess.supervised_files import check_writable
from si2ca._plugins.executors.subprocess.syscall_policy import (
    call_kernel,
    call_unchecked,
    get_call_number,
)
from si2ca._plugins.executors.subprocess.virtual_paths import (
    PathResolver,
    ResolvedPath,
    encode_path,
)
from si2ca.core.verifier import syscalls

_STAT_BYTES = (144, 128)  # On x86-64 and AArch64.
_STATX_BYTES, _STATFS_BYTES, _TIMESPEC_PAIR_BYTES, _MAX_ATTRIBUTE_BYTES = 256, 120, 32, 1 << 16


class MetadataSupervisor:
    """Handles the calls of the processes that share `resolver`.

    Args:
        resolver: Resolves their paths.
        inotify: The sandbox's inotify instances.
        record_change: Called after a file's metadata was changed.
    """

    def __init__(
        self, resolver: PathResolver, inotify: InotifyInstances, record_change: Callable[[], None]
    ) -> None:
        self._resolver, self._inotify, self._record_change = resolver, inotify, record_change
        self._stat_buffer = ctypes.create_string_buffer(_STAT_BYTES[syscalls.get_architecture()[0]])
        self.handlers: dict[str, Callable[[SupervisedCall], int]] = {
            "newfstatat": self._get_status,
            "statx": self._get_extended_status,
            "statfs": self._get_file_system_status,
            "faccessat2": self._check_access,
            "readlinkat": self._read_link,
            "getcwd": self._get_working_directory,
            "fchmodat": self._change_mode,
            "fchmod": self._change_descriptor_mode,
            "fchownat": self._change_owner,
            "utimensat": self._change_times,
            "inotify_init1": inotify.create_instance,
            "inotify_add_watch": self._add_watch,
        }
        for prefix in ("", "l", "f"):
            for verb in ("get", "list", "set", "remove"):
                access_attributes = partial(self._access_attributes, prefix, verb)
                self.handlers[f"{prefix}{verb}xattr"] = access_attributes

    def _resolve_file(self, call: SupervisedCall, flags: int) -> ResolvedPath:
        """Resolve the directory descriptor and the path that are a call's first two arguments."""
        path = call.read_path(1) if call.arguments[1] or not flags & AT_EMPTY_PATH else ""
        if not path and flags & AT_EMPTY_PATH:
            return self._resolver.resolve_descriptor(call, call.get_int(0))
        follow_symlinks = not flags & AT_SYMLINK_NOFOLLOW
        return self._resolver.resolve_path(call, call.get_int(0), path, follow_symlinks)

    def _resolve_for_status(self, call: SupervisedCall, flags: int) -> tuple[bytes, int]:
        """Return the host path, and the flags with which to look it up."""
        fd = call.get_int(0) if flags & AT_EMPTY_PATH else -1
        if fd >= 0 and not (call.arguments[1] and call.read_path(1)):
            # This is how the C library implements `fstat`, which needs no check.
            return b"/proc/%d/fd/%d" % (call.thread_id, fd), 0
        file = self._resolve_file(call, flags)
        return encode_path(file.host_path), _get_lookup_flags(file)

    def _get_status(self, call: SupervisedCall) -> int:
        path, flags = self._resolve_for_status(call, call.get_int(3))
        _call_on_status_path("newfstatat", path, flags, self._stat_buffer, flags)
        call.write_memory(call.arguments[2], self._stat_buffer.raw)
        return 0

    def _get_extended_status(self, call: SupervisedCall) -> int:
        path, flags = self._resolve_for_status(call, call.get_int(2))
        buffer = ctypes.create_string_buffer(_STATX_BYTES)
        _call_on_status_path("statx", path, flags, flags, call.get_int(3), buffer)
        call.write_memory(call.arguments[4], buffer.raw)
        return 0

    def _get_file_system_status(self, call: SupervisedCall) -> int:
        path, buffer = call.read_path(0), ctypes.create_string_buffer(_STATFS_BYTES)
        # Programs identify these two file systems by their type.
        if path not in ("/proc", "/dev/pts"):
            path = self._resolver.resolve_path(call, AT_FDCWD, path).host_path
        call_kernel("statfs", encode_path(path), buffer)
        call.write_memory(call.arguments[1], buffer.raw)
        return 0

    def _check_access(self, call: SupervisedCall) -> int:
        file, mode = self._resolve_file(call, call.get_int(3)), call.get_int(2)
        path = encode_path(file.host_path)
        call_kernel("faccessat2", AT_FDCWD, path, mode, _get_lookup_flags(file))
        if mode & os.W_OK and not (file.is_writable or stat.S_ISCHR(os.lstat(path).st_mode)):
            raise make_error(errno.EROFS)
        return 0

    def _read_link(self, call: SupervisedCall) -> int:
        if call.get_int(3) <= 0:
            raise make_error(errno.EINVAL)
        file = self._resolve_file(call, AT_SYMLINK_NOFOLLOW)
        target = encode_path(self._resolver.read_link(call, file.host_path))[: call.get_int(3)]
        call.write_memory(call.arguments[2], target)
        return len(target)

    def _get_working_directory(self, call: SupervisedCall) -> int:
        path = encode_path(self._resolver.get_directory(call, AT_FDCWD)) + b"\0"
        if len(path) > call.arguments[1]:
            raise make_error(errno.ERANGE)
        call.write_memory(call.arguments[0], path)
        return len(path)

    def _change_mode(self, call: SupervisedCall) -> int:
        return self._change_file("fchmodat", self._resolve_file(call, 0), call.get_int(2))

    def _change_descriptor_mode(self, call: SupervisedCall) -> int:
        file = self._resolver.resolve_descriptor(call, call.get_int(0))
        return self._change_file("fchmodat", file, call.get_int(1))

    def _change_owner(self, call: SupervisedCall) -> int:
        file = self._resolve_file(call, call.get_int(4))
        ids = call.get_int(2), call.get_int(3)
        return self._change_file("fchownat", file, *ids, _get_lookup_flags(file))

    def _change_times(self, call: SupervisedCall) -> int:
        file = self._resolve_file(call, call.get_int(3) if call.arguments[1] else AT_EMPTY_PATH)
        times = call.arguments[2] and call.read_bytes(2, _TIMESPEC_PAIR_BYTES)
        return self._change_file("utimensat", file, times, _get_lookup_flags(file))

    def _change_file(self, name: str, file: ResolvedPath, *arguments: object) -> int:
        check_writable(file)
        call_kernel(name, AT_FDCWD, encode_path(file.host_path), *arguments)
        self._record_change()
        return 0

    def _add_watch(self, call: SupervisedCall) -> int:
        follow_symlinks = self._inotify.follows_symlinks(call)
        file = self._resolver.resolve_path(call, AT_FDCWD, call.read_path(1), follow_symlinks)
        return self._inotify.add_watch(call, encode_path(file.host_path))

    def _access_attributes(self, prefix: str, verb: str, call: SupervisedCall) -> int:
        """Handle the extended attribute call whose name starts with `prefix` and `verb`."""
        if prefix == "f":
            file = self._resolver.resolve_descriptor(call, call.get_int(0))
        else:
            file = self._resolver.resolve_path(call, AT_FDCWD, call.read_path(0), not prefix)
        name = f"{'' if file.is_descriptor else 'l'}{verb}xattr"
        arguments = [encode_path(file.host_path)]
        if verb != "list":
            arguments.append(encode_path(call.read_path(1)))
        size = min(call.arguments[len(arguments) + 1], _MAX_ATTRIBUTE_BYTES + 1)
        if verb in ("get", "list"):
            buffer = ctypes.create_string_buffer(size)
            length = call_kernel(name, *arguments, buffer, size)
            call.write_memory(call.arguments[len(arguments)], buffer.raw[:length])
            return length
        check_writable(file)
        value = (call.read_bytes(2, size), size, call.get_int(4)) if verb == "set" else ()
        call_kernel(name, *arguments, *value)
        self._record_change()
        return 0


def _get_lookup_flags(file: ResolvedPath) -> int:
    return 0 if file.is_descriptor else AT_SYMLINK_NOFOLLOW


def _call_on_status_path(name: str, path: bytes, flags: int, *arguments: object) -> None:
    if call_unchecked(get_call_number(name), AT_FDCWD, path, *arguments):
        error_number = ctypes.get_errno()
        # Only the link to a descriptor is followed.
        is_closed = error_number == errno.ENOENT and not flags
        raise make_error(errno.EBADF if is_closed else error_number)
