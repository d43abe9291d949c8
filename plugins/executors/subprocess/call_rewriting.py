"""Restarts a system call with other arguments, for the calls that a supervisor cannot perform.

Only the caller can execute a program, change its directory or wait interruptibly for a FIFO. The
supervisor attaches with ptrace, points the arguments below the caller's stack, and detaches. It
writes the data there when the call arrives again, after any signal handler has used that memory.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from contextlib import suppress
from typing import Callable, Dict, Tuple

from si2ca._plugins.executors.subprocess.supervised_call import SupervisedCall, make_error
from si2ca.core.verifier import syscalls

_PTRACE_DETACH, _PTRACE_GETREGSET, _PTRACE_SETREGSET = 17, 0x4204, 0x4205
_PTRACE_SEIZE, _PTRACE_INTERRUPT, _PTRACE_EVENT_STOP = 0x4206, 0x4207, 128
_NT_PRSTATUS, _WAIT_ALL, _ERESTARTNOINTR = 1, 0x40000000, 513
# On x86-64 and AArch64: the register count, the stack pointer's index and the first arguments'.
_REGISTER_LAYOUTS = ((27, 19, (14, 13, 12)), (34, 31, (0, 1, 2)))
_RED_ZONE_BYTES = 128
_MAX_REWRITTEN_CALLS = 256

DataBuilder = Callable[[int], Tuple[bytes, Dict[int, int]]]
"""Returns data of a fixed size for a given address, and the new value of arguments by index."""


def check_tracing(pid: int) -> None:
    """Raise `OSError` unless this process can trace `pid`. It stays attached."""
    syscalls.call_libc("ptrace", _PTRACE_SEIZE, pid, 0, 0)


class CallRewriter:
    """Rewrites the calls of one sandbox."""

    def __init__(self) -> None:
        self._register_layout = _REGISTER_LAYOUTS[syscalls.get_architecture()[0]]
        self._rewritten_calls: dict[int, tuple[tuple[int, ...], int, bytes]] = {}
        """By thread: the number and arguments of its last rewritten call, and the data to write."""

    def resume_call(self, call: SupervisedCall) -> bool:
        """If `call` is a restart of a rewritten call, write its data and return True."""
        rewritten = self._rewritten_calls.get(call.thread_id)
        if rewritten is None or rewritten[0] != (call.number, *call.original_arguments):
            return False
        call.write_memory(*rewritten[1:])
        return True

    def replace_path(self, call: SupervisedCall, index: int, path: bytes) -> None:
        """Restart `call` with `path` as the argument at `index`."""
        self.restart_call(call, lambda address: (path + b"\0", {index: address}))

    def restart_call(self, call: SupervisedCall, build_data: DataBuilder) -> None:
        """Restart `call` with the data and the arguments from `build_data`."""
        thread_id, signal_number = call.thread_id, 0
        syscalls.call_libc("ptrace", _PTRACE_SEIZE, thread_id, 0, 0)
        try:
            syscalls.call_libc("ptrace", _PTRACE_INTERRUPT, thread_id, 0, 0)
            call.send_response(0, _ERESTARTNOINTR)
            status = os.waitpid(thread_id, _WAIT_ALL)[1]
            if not os.WIFSTOPPED(status):
                raise make_error(errno.ESRCH)
            if status >> 16 == _PTRACE_EVENT_STOP:
                self._replace_arguments(call, build_data)
            else:  # The call restarts unchanged after the signal.
                signal_number = os.WSTOPSIG(status)
        finally:
            try:
                syscalls.call_libc("ptrace", _PTRACE_DETACH, thread_id, 0, signal_number)
            except ProcessLookupError:  # It was killed, and its parent cannot reap it before this.
                with suppress(ChildProcessError):
                    os.waitpid(thread_id, _WAIT_ALL | os.WNOHANG)

    def _replace_arguments(self, call: SupervisedCall, build_data: DataBuilder) -> None:
        register_count, stack_index, argument_indices = self._register_layout
        registers = (ctypes.c_uint64 * register_count)()
        vector = ctypes.create_string_buffer(
            struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
        )
        syscalls.call_libc("ptrace", _PTRACE_GETREGSET, call.thread_id, _NT_PRSTATUS, vector)
        size = len(build_data(0)[0])
        address = max(registers[stack_index] - _RED_ZONE_BYTES - size, 0) & ~7
        data, new_arguments = build_data(address)
        arguments = list(call.original_arguments)
        for index, value in new_arguments.items():
            registers[argument_indices[index]] = arguments[index] = value
        syscalls.call_libc("ptrace", _PTRACE_SETREGSET, call.thread_id, _NT_PRSTATUS, vector)
        calls = self._rewritten_calls
        calls.pop(call.thread_id, None)
        calls[call.thread_id] = (call.number, *arguments), address, data
        if len(calls) > _MAX_REWRITTEN_CALLS:
            del calls[next(iter(calls))]
