"""Performs the calls that open files or change directories' entries, on resolved paths."""

from __future__ import annotations

import errno
import os
import resource
import stat
from typing import Callable

from si2ca._plugins.executors.subprocess import file_trees
from si2ca._plugins.executors.subprocess.call_rewriting import CallRewriter
from si2ca._plugins.executors.subprocess.mounts import DEVICES
from si2ca._plugins.executors.subprocess.supervised_call import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    SupervisedCall,
    make_error,
)
from si2ca._plugins.executors.subprocess.syscall_policy import call_kernel, get_call_number
from si2ca._plugins.executors.subprocess.virtual_paths import (
    PathResolver,
    ResolvedPath,
    encode_path,
)

_AT_SYMLINK_FOLLOW = 0x400
_CREATE_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class FileSupervisor:
    """Handles the calls of the processes that share `resolver`. The process's umask must be 0.

    Args:
        resolver: Resolves their paths.
        rewriter: Restarts the calls that can block.
        record_change: Called after a file may have been created, changed or removed.
    """

    def __init__(
        self, resolver: PathResolver, rewriter: CallRewriter, record_change: Callable[[], None]
    ) -> None:
        self._resolver, self._rewriter, self._record_change = resolver, rewriter, record_change
        self.handlers = {
            "openat": self._open_file,
            "truncate": self._truncate_file,
            "mkdirat": self._create_directory,
            "mknodat": self._create_node,
            "symlinkat": self._create_symlink,
            "linkat": self._create_link,
            "unlinkat": self._remove_entry,
            "renameat2": self._rename_entry,
        }

    def _open_file(self, call: SupervisedCall) -> int | None:
        if self._rewriter.resume_call(call):
            return None
        flags = call.get_int(2)
        if flags & os.O_PATH:
            flags &= os.O_PATH | os.O_CLOEXEC | os.O_DIRECTORY | os.O_NOFOLLOW
        if flags & os.O_ACCMODE == os.O_ACCMODE:  # Landlock lets this mode open any file.
            raise make_error(errno.EINVAL)
        is_exclusive = flags & _CREATE_EXCLUSIVE == _CREATE_EXCLUSIVE
        file = self._resolver.resolve_path(
            call, call.get_int(0), call.read_path(1), not (flags & os.O_NOFOLLOW or is_exclusive)
        )
        try:
            mode = os.stat(file.host_path, follow_symlinks=file.is_descriptor).st_mode
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            mode = 0
        if mode and is_exclusive:
            raise make_error(errno.EEXIST)
        is_change = (flags & _WRITE_FLAGS or not mode) and not stat.S_ISCHR(mode)
        if is_change and not file.is_writable:
            os.stat(os.path.dirname(file.host_path))
            raise make_error(errno.EISDIR if stat.S_ISDIR(mode) else errno.EROFS)
        may_block = stat.S_ISFIFO(mode) and not flags & (os.O_NONBLOCK | os.O_PATH | os.O_DIRECTORY)
        if may_block and not file.is_descriptor:
            path_index = int(call.number == get_call_number("openat"))
            self._rewriter.replace_path(call, path_index, encode_path(file.host_path))
            return None
        fd = self._open_resolved_file(call, file, flags, mode)
        if is_change and not file.is_descriptor:
            self._record_change()
        return call.return_descriptor(fd, flags)

    def _open_resolved_file(
        self, call: SupervisedCall, file: ResolvedPath, flags: int, mode: int
    ) -> int:
        """Open a file whose mode is `mode`, or 0 if it does not exist."""
        path = file.host_path
        if flags & os.O_PATH:
            return _open_as_reference(call, file, flags, mode)
        if stat.S_ISCHR(mode) and path not in DEVICES:
            return self._resolver.terminals.open_device(call, path, flags)
        if path.endswith("/schedstat") and path.startswith("/proc/"):
            return _create_pipe(call, self._resolver.proc.read_schedstat(path))
        if stat.S_ISFIFO(mode):  # It may be a named pipe that was unlinked.
            fd = call.open_temporarily(path, flags | os.O_NONBLOCK)
            os.set_blocking(fd, not flags & os.O_NONBLOCK)
            return fd
        is_new = not mode or flags & os.O_TMPFILE == os.O_TMPFILE
        permissions = _apply_umask(call, 3) if is_new else 0
        return call.open_temporarily(
            path, flags if file.is_descriptor else flags | os.O_NOFOLLOW, permissions
        )

    def _truncate_file(self, call: SupervisedCall) -> int:
        file = self._resolver.resolve_path(call, AT_FDCWD, call.read_path(0))
        check_writable(file)
        max_bytes = resource.prlimit(call.thread_id, resource.RLIMIT_FSIZE)[0]
        if call.arguments[1] > max(max_bytes, os.stat(file.host_path).st_size) and max_bytes >= 0:
            raise make_error(errno.EFBIG)
        return self._change_files("truncate", encode_path(file.host_path), call.arguments[1])

    def _create_directory(self, call: SupervisedCall) -> int:
        path = self._resolve_new_entry(call, 0)
        return self._change_files("mkdirat", AT_FDCWD, path, _apply_umask(call, 2))

    def _create_node(self, call: SupervisedCall) -> int:
        path, file_type = self._resolve_new_entry(call, 0), stat.S_IFMT(call.get_int(2) & 0xFFFF)
        if file_type in (stat.S_IFCHR, stat.S_IFBLK):
            raise make_error(errno.EPERM)
        return self._change_files("mknodat", AT_FDCWD, path, file_type | _apply_umask(call, 2), 0)

    def _create_symlink(self, call: SupervisedCall) -> int:
        target, path = encode_path(call.read_path(0)), self._resolve_new_entry(call, 1)
        return self._change_files("symlinkat", target, AT_FDCWD, path)

    def _create_link(self, call: SupervisedCall) -> int:
        directory_fd, path, flags = call.get_int(0), call.read_path(1), call.get_int(4)
        if not path and flags & AT_EMPTY_PATH:
            source = self._resolver.resolve_descriptor(call, directory_fd)
        else:
            follow_symlinks = bool(flags & _AT_SYMLINK_FOLLOW)
            source = self._resolver.resolve_path(call, directory_fd, path, follow_symlinks)
        os.lstat(source.host_path)
        check_writable(source, errno.EXDEV)
        paths = AT_FDCWD, encode_path(source.host_path), AT_FDCWD, self._resolve_new_entry(call, 2)
        return self._change_files("linkat", *paths, _AT_SYMLINK_FOLLOW * source.is_descriptor)

    def _remove_entry(self, call: SupervisedCall) -> int:
        entry = self._resolve_entry(call, 0)
        check_writable(entry)
        path = encode_path(entry.host_path)
        return self._change_files("unlinkat", AT_FDCWD, path, call.get_int(2))

    def _rename_entry(self, call: SupervisedCall) -> int:
        source, target = self._resolve_entry(call, 0), self._resolve_entry(call, 2)
        check_writable(source, errno.EXDEV if target.is_writable else errno.EROFS)
        if not target.is_writable:
            os.stat(os.path.dirname(target.host_path))
            raise make_error(errno.EXDEV)
        paths = AT_FDCWD, encode_path(source.host_path), AT_FDCWD, encode_path(target.host_path)
        return self._change_files("renameat2", *paths, call.get_int(4))

    def _resolve_entry(self, call: SupervisedCall, index: int) -> ResolvedPath:
        return self._resolver.resolve_entry(call, call.get_int(index), call.read_path(index + 1))

    def _resolve_new_entry(self, call: SupervisedCall, index: int) -> bytes:
        entry = self._resolve_entry(call, index)
        if not entry.is_writable:
            if os.path.lexists(entry.host_path):
                raise make_error(errno.EEXIST)
            os.stat(os.path.dirname(entry.host_path))
            raise make_error(errno.EROFS)
        return encode_path(entry.host_path)

    def _change_files(self, name: str, *arguments: object) -> int:
        call_kernel(name, *arguments)
        self._record_change()
        return 0


def check_writable(file: ResolvedPath, error_number: int = errno.EROFS) -> None:
    """Raise `error_number` if `file` is read-only, or the lookup's error if it is missing."""
    if not file.is_writable:
        os.lstat(file.host_path)
        raise make_error(error_number)


def _apply_umask(call: SupervisedCall, mode_index: int) -> int:
    return call.get_int(mode_index) & 0o7777 & ~int(call.read_status(b"Umask"), 8)


def _open_as_reference(call: SupervisedCall, file: ResolvedPath, flags: int, mode: int) -> int:
    """Emulate `O_PATH` with a read-only descriptor, because seccomp cannot pass that kind."""
    if flags & os.O_DIRECTORY and not stat.S_ISDIR(mode):
        raise make_error(errno.ENOTDIR)
    if stat.S_ISLNK(mode) or stat.S_ISSOCK(mode) or file.host_path.startswith("/dev/pt"):
        raise make_error(errno.EOPNOTSUPP)  # The C library's `lchmod` reports this for a link too.
    if file.is_writable and not file.is_descriptor:
        with file_trees.ReadableFile(AT_FDCWD, file.host_path, mode) as fd:
            return call.close_afterward(os.dup(fd))
    return call.open_temporarily(file.host_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)


def _create_pipe(call: SupervisedCall, content: bytes) -> int:
    read_fd, write_fd = os.pipe()
    os.write(write_fd, content)
    os.close(write_fd)
    return call.close_afterward(read_fd)
