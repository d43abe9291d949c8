"""Makes `rename` work for the directories of an overlayfs's lower layers.

In a user namespace, overlayfs fails such a call with EXDEV. A seccomp filter passes each `rename`
to the shell server, which first replaces the directory with one of the upper layer. The shell
server has the same privileges as the caller, so it needs no checks.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import closing, suppress

from si2ca._plugins.executors.subprocess import file_trees, syscall_policy
from si2ca._plugins.executors.subprocess.caller_memory import MemoryFiles
from si2ca._plugins.executors.subprocess.supervised_call import (
    AT_FDCWD,
    SupervisedCall,
    enable_direct_switching,
)
from si2ca.core.verifier import syscalls

_NO_BLOCKED_NUMBER = 0xFFFFFFFF
# The shell server's own calls bypass the filter with this value as an unused sixth argument.
_BYPASS_MARKER = 0x51CA2BAD


def intercept_renames() -> int | None:
    """Intercept the renames of this process's descendants, and return the listener descriptor."""
    check_marker = [syscalls.load_argument(5), (syscalls.BPF_JEQ, 0, 1, _BYPASS_MARKER)]
    branch = [*check_marker, syscalls.ALLOW, syscall_policy.NOTIFY]
    branches = dict.fromkeys(syscall_policy.get_call_forms("renameat2"), branch)
    try:
        listener_fd = syscalls.install_seccomp_filter(branches, _NO_BLOCKED_NUMBER, True)
    except OSError:  # A process can have only one listener, and some containers install one.
        return None
    enable_direct_switching(listener_fd)
    return listener_fd


def serve_rename(listener_fd: int) -> None:
    """Receive one call, prepare its directories, and let the kernel run it."""
    # /proc is mounted read-only.
    with suppress(OSError), closing(MemoryFiles(os.O_RDONLY)) as memory_files:
        SupervisedCall(listener_fd, memory_files).respond(_prepare_directories)


def _prepare_directories(call: SupervisedCall) -> None:
    convert_arguments = syscall_policy.get_supervised_calls()[call.number][1]
    if convert_arguments:
        call.arguments = convert_arguments(*call.arguments)
    # With RENAME_EXCHANGE, the target moves too.
    for index in (0, 2) if call.get_int(4) & 2 else (0,):
        with suppress(OSError):
            directory = call.get_descriptor_path(call.get_int(index))
            path = os.path.join(directory, call.read_path(index + 1).rstrip("/"))
            if stat.S_ISDIR(os.lstat(path).st_mode) and os.path.basename(path).strip("."):
                _make_renamable(path)


def _make_renamable(path: str) -> None:
    temporary_path = f"{os.path.dirname(path)}/.si2ca-{os.urandom(8).hex()}"
    _move_entry(path, temporary_path, 0)
    _rename_entry(temporary_path, path)


def _move_entry(source: str, target: str, depth: int) -> None:
    """Move a file or a tree to the new name `target`. On an error, `source` keeps its entries."""
    status = os.lstat(source)
    if not stat.S_ISDIR(status.st_mode):
        _rename_entry(source, target)
        return
    path = source
    os.chmod(path, status.st_mode | 0o700)
    try:
        try:
            _rename_entry(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV or depth > file_trees.MAX_DEPTH:
                raise
            _recreate_directory(source, target, depth)
        path = target
    finally:
        os.chmod(path, stat.S_IMODE(status.st_mode))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _recreate_directory(source: str, target: str, depth: int) -> None:
    os.mkdir(target)
    try:
        for name in os.listdir(source):
            _move_entry(f"{source}/{name}", f"{target}/{name}", depth + 1)
        file_trees.copy_attributes(source, target)
        os.rmdir(source)
    except OSError:
        for name in os.listdir(target):
            _move_entry(f"{target}/{name}", f"{source}/{name}", depth + 1)
        os.rmdir(target)
        raise


def _rename_entry(source: str, target: str) -> None:
    paths = AT_FDCWD, os.fsencode(source), AT_FDCWD, os.fsencode(target)
    syscall_policy.call_kernel("renameat2", *paths, 0, _BYPASS_MARKER)
