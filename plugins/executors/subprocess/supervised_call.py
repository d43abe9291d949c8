"""A system call that seccomp has suspended for a supervisor. See seccomp_unotify(2)."""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import Any, Callable, Optional

from si2ca._plugins.executors.subprocess.caller_memory import MemoryFiles

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
_RECEIVE, _SEND, _ID_VALID = 0xC0502100, 0xC0182101, 0x40082102
_ADD_FD, _SET_FLAGS = 0x40182103, 0x40082104
_FLAG_CONTINUE, _FLAG_SET_FD, _FLAG_SEND, _FLAG_SYNC_WAKE_UP = 1, 1, 2, 1
# The id, the thread id, flags, the call's number, the architecture, its address and its arguments.
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE, _NEW_DESCRIPTOR = struct.Struct("QqiI"), struct.Struct("QIIII")
_SHORT_PATH_BYTES, _MAX_PATH_BYTES = 256, 4096

CallHandler = Callable[["SupervisedCall"], Optional[int]]
"""Returns a call's result, or None to let the kernel run the call."""


def make_error(error_number: int) -> OSError:
    return OSError(error_number, os.strerror(error_number))


def enable_direct_switching(listener_fd: int) -> None:
    """Let callers and the supervisor hand a core to each other, which lowers the latency."""
    with suppress(OSError):  # Linux 6.6 added the flag.
        fcntl.ioctl(listener_fd, _SET_FLAGS, _FLAG_SYNC_WAKE_UP)


class SupervisedCall:
    """Receives one call from `listener_fd`. Raises `OSError` if its thread was interrupted."""

    def __init__(self, listener_fd: int, memory_files: MemoryFiles) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener_fd, _RECEIVE, notification)
        self._listener_fd, self._memory_files = listener_fd, memory_files
        fields = _NOTIFICATION.unpack(notification)
        self._id, self.thread_id, self.number = fields[0], fields[1], fields[3]
        self.original_arguments: tuple[int, ...] = fields[6:]
        self.arguments = self.original_arguments
        """The arguments of the call's newest form, such as `openat` for `open`."""
        self._is_answered = False
        self._owned_fds: list[int] = []

    def get_int(self, index: int) -> int:
        """Return an argument as the kernel reads a C `int`."""
        return (self.arguments[index] & 0xFFFFFFFF ^ 0x80000000) - 0x80000000

    def read_memory(self, address: int, size: int) -> bytes:
        """Read `size` bytes of the caller's memory, or fewer if the mapping ends."""
        data: bytes = self._access_memory(os.pread, size, address)
        return data

    def write_memory(self, address: int, data: bytes) -> None:
        self._access_memory(os.pwrite, data, address)

    def read_bytes(self, index: int, size: int) -> bytes:
        """Read exactly `size` bytes at the address in an argument."""
        data = self.read_memory(self.arguments[index], size)
        if len(data) < size:
            raise make_error(errno.EFAULT)
        return data

    def read_path(self, index: int) -> str:
        for size in (_SHORT_PATH_BYTES, _MAX_PATH_BYTES):
            data: bytes = self._access_memory(os.pread, size, self.arguments[index])
            if (length := data.find(0)) >= 0:
                return data[:length].decode("utf-8", "surrogateescape")
        raise make_error(errno.ENAMETOOLONG)

    def read_status(self, field: bytes) -> bytes:
        """Return a field of the caller's /proc/PID/status."""
        fd = self.open_temporarily(f"/proc/{self.thread_id}/status", os.O_RDONLY)
        return os.read(fd, 1024).partition(b"\n%b:\t" % field)[2].partition(b"\n")[0]

    def get_descriptor_path(self, fd: int) -> str:
        """Return the path in /proc of one of the caller's descriptors."""
        return f"/proc/{self.thread_id}/" + ("cwd" if fd == AT_FDCWD else f"fd/{fd}")

    def read_descriptor_info(self, fd: int) -> bytes:
        """Return the content of the caller's /proc/PID/fdinfo/FD."""
        try:
            with open(f"/proc/{self.thread_id}/fdinfo/{fd}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise make_error(errno.EBADF) from None

    def open_temporarily(self, path: str, flags: int, mode: int = 0) -> int:
        """Open a file, and close it after the response."""
        return self.close_afterward(os.open(path, flags, mode))

    def close_afterward(self, fd: int) -> int:
        """Return `fd`, and close it after the response."""
        self._owned_fds.append(fd)
        return fd

    def add_descriptor(self, fd: int, flags: int) -> int:
        """Copy `fd` into the caller, and return its number there. `flags` may have `O_CLOEXEC`."""
        return self._send_descriptor(0, fd, 0, flags)

    def replace_descriptor(self, replaced_fd: int, fd: int, flags: int) -> None:
        """Copy `fd` over one of the caller's descriptors. `flags` may have `O_CLOEXEC`."""
        self._send_descriptor(_FLAG_SET_FD, fd, replaced_fd, flags)

    def return_descriptor(self, fd: int, flags: int) -> int:
        """Copy `fd` into the caller as the call's result. `flags` may have `O_CLOEXEC`."""
        new_fd = self._send_descriptor(_FLAG_SEND, fd, 0, flags)
        self._is_answered = True
        return new_fd

    def send_response(self, result: int | None, error_number: int = 0) -> None:
        """Resume the caller. If `result` is None, the kernel runs the call."""
        self._is_answered = True
        flags = _FLAG_CONTINUE if result is None else 0
        response = _RESPONSE.pack(self._id, result or 0, -error_number, flags)
        try:  # noqa: SIM105
            fcntl.ioctl(self._listener_fd, _SEND, response)
        except OSError:  # The caller was killed.
            pass

    def respond(self, handle_call: CallHandler) -> None:
        """Return the result or the `OSError` of `handle_call`. None lets the kernel run the call.

        A decision to run the call must depend only on integer arguments or be safe regardless,
        because another thread can change the memory that an argument points to.
        """
        try:
            result, error_number = handle_call(self), 0
        except Exception as error:  # No argument may crash the supervisor and so avoid a grade.
            result, error_number = 0, getattr(error, "errno", None) or errno.EINVAL
        if not self._is_answered:
            self.send_response(result, error_number)
        while self._owned_fds:
            os.close(self._owned_fds.pop())

    def respond_in_thread(self, handle_call: CallHandler) -> None:
        """Move the call and its open files to a new thread, whose result is the response."""
        copy = object.__new__(SupervisedCall)
        vars(copy).update(vars(self))
        try:
            _thread.start_new_thread(copy.respond, (handle_call,))
        except RuntimeError:
            raise make_error(errno.EAGAIN) from None
        self._is_answered, self._owned_fds = True, []

    def _access_memory(self, access: Callable[..., Any], operand: int | bytes, address: int) -> Any:
        """Call `os.pread` with a size, or `os.pwrite` with data, on the caller's memory."""
        fd = self._memory_files.get_descriptor(self.thread_id)
        try:
            # This fails if the id now belongs to another thread of the process, after its `execve`.
            if fd is not None and (result := access(fd, operand, address)):
                return result
        except (OSError, OverflowError):
            pass
        fd = self._open_memory()
        try:
            return access(fd, operand, address)
        except (OSError, OverflowError):
            raise make_error(errno.EFAULT) from None

    def _open_memory(self) -> int:
        fd = os.open(f"/proc/{self.thread_id}/mem", self._memory_files.access_mode)
        try:
            # If the caller has exited, its id may now belong to a process outside the sandbox.
            fcntl.ioctl(self._listener_fd, _ID_VALID, self._id.to_bytes(8, "little"))
        except OSError:
            os.close(fd)
            raise
        self._memory_files.add_descriptor(self.thread_id, fd)
        return fd

    def _send_descriptor(self, request_flags: int, fd: int, new_fd: int, flags: int) -> int:
        request = _NEW_DESCRIPTOR.pack(self._id, request_flags, fd, new_fd, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener_fd, _ADD_FD, bytearray(request)))
