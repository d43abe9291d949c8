"""Applies `execve` and `chdir` to virtual paths. The kernel runs both, in the caller.

Another thread can change a path after it was checked. That gains nothing but an error number:
Landlock decides what may be executed, and no path resolves from an invisible working directory.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

from si2ca._plugins.executors.subprocess.call_rewriting import CallRewriter
from si2ca._plugins.executors.subprocess.supervised_call import AT_FDCWD, SupervisedCall, make_error
from si2ca._plugins.executors.subprocess.virtual_paths import PathResolver, encode_path

_MAX_SHEBANG_BYTES = 256
_POINTER_BYTES, _MAX_ARGUMENT_COUNT = 8, 1 << 18


class ProgramSupervisor:
    """Handles the calls of the processes that share `resolver`."""

    def __init__(self, resolver: PathResolver, rewriter: CallRewriter) -> None:
        self._resolver, self._rewriter = resolver, rewriter
        self.handlers = {
            "chdir": self._change_directory,
            "execve": lambda call: self._execute_program(call, AT_FDCWD, 0),
            "execveat": lambda call: self._execute_program(call, call.get_int(0), 1),
        }

    def _change_directory(self, call: SupervisedCall) -> int | None:
        if self._rewriter.resume_call(call):
            return None
        path = call.read_path(0)
        host_path = self._resolver.resolve_path(call, AT_FDCWD, path).host_path
        status = os.stat(f"{host_path}/.")
        if os.path.samestat(status, os.stat(call.get_descriptor_path(AT_FDCWD))):
            return 0
        if not _is_same_on_host(call, AT_FDCWD, path, status):
            self._rewriter.replace_path(call, 0, encode_path(host_path))
        return None

    def _execute_program(self, call: SupervisedCall, directory_fd: int, path_index: int) -> None:
        if self._rewriter.resume_call(call) or not (path := call.read_path(path_index)):
            return
        host_path, _, is_descriptor = self._resolver.resolve_path(call, directory_fd, path)
        status = os.stat(host_path)
        if is_descriptor:
            return
        if not stat.S_ISREG(status.st_mode) or not os.access(host_path, os.X_OK):
            raise make_error(errno.EACCES)
        is_unchanged = _is_same_on_host(call, directory_fd, path, status)
        shebang = _read_shebang(call, host_path)
        if shebang:
            # The kernel would look up the interpreter on the host, and pass it the host path.
            interpreter = os.fsdecode(shebang[0])
            host_path = self._resolver.resolve_path(call, AT_FDCWD, interpreter).host_path
            is_unchanged &= _is_same_on_host(call, AT_FDCWD, interpreter, os.stat(host_path))
        if is_unchanged:
            return
        if shebang:
            strings = [encode_path(host_path), *shebang, encode_path(path)]
            self._execute_interpreter(call, path_index, strings)
        else:
            self._rewriter.replace_path(call, path_index, encode_path(host_path))

    def _execute_interpreter(
        self, call: SupervisedCall, path_index: int, strings: list[bytes]
    ) -> None:
        """Execute `strings[0]`, with the other strings in place of the call's first argument."""
        pointers = _read_pointers(call, call.arguments[path_index + 1])[1:]

        def build_data(address: int) -> tuple[bytes, dict[int, int]]:
            addresses = [address + (len(strings) + len(pointers)) * _POINTER_BYTES]
            for string in strings[:-1]:
                addresses.append(addresses[-1] + len(string) + 1)
            vector = [*addresses[1:], *pointers, 0]
            data = struct.pack(f"{len(vector)}Q", *vector) + b"\0".join([*strings, b""])
            return data, {path_index: addresses[0], path_index + 1: address}

        self._rewriter.restart_call(call, build_data)


def _is_same_on_host(
    call: SupervisedCall, directory_fd: int, path: str, status: os.stat_result
) -> bool:
    """Return whether the kernel resolves the caller's `path` to the file that has `status`."""
    try:
        return os.path.samestat(
            status, os.stat(os.path.join(call.get_descriptor_path(directory_fd), path))
        )
    except OSError:
        return False


def _read_shebang(call: SupervisedCall, host_path: str) -> list[bytes]:
    """Return a script's interpreter and its optional argument, or [] for any other file."""
    try:
        header = os.read(call.open_temporarily(host_path, os.O_RDONLY), _MAX_SHEBANG_BYTES)
    except PermissionError:
        return []
    if not header.startswith(b"#!"):
        return []
    line = header[2:].partition(b"\n")[0].partition(b"\0")[0].strip(b" \t")
    interpreter = line.replace(b"\t", b" ").partition(b" ")[0]
    return list(filter(None, [interpreter, line[len(interpreter) :].lstrip(b" \t")]))


def _read_pointers(call: SupervisedCall, address: int) -> list[int]:
    """Read a NULL-terminated array of pointers."""
    pointers: list[int] = []
    while address and len(pointers) < _MAX_ARGUMENT_COUNT:
        data = call.read_memory(address + len(pointers) * _POINTER_BYTES, 4096)
        chunk = list(struct.unpack_from(f"{len(data) // _POINTER_BYTES or 1}Q", data))
        if 0 in chunk:
            return pointers + chunk[: chunk.index(0)]
        pointers += chunk
    if pointers:
        raise make_error(errno.E2BIG)
    return pointers
