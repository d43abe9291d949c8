"""The shell server: runs a workspace's commands sequentially, and reads and writes its files."""

from __future__ import annotations

import errno
import os
import resource
import stat
from contextlib import suppress
from typing import Any

from si2ca._plugins.executors.subprocess.command_runner import CommandRunner
from si2ca._plugins.executors.subprocess.isolation import Isolation
from si2ca.core.verifier import framing, syscalls
from si2ca.core.verifier.worker import WORKER_PROCESS_COUNT


def serve_requests(
    channel_fd: int, directory: str, limits: dict[str, Any], isolation: Isolation
) -> None:
    """Apply `limits`, then serve run, read, write and status requests on `channel_fd` until EOF."""
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    syscalls.limit_memory(limits["memory_mb"])
    syscalls.set_resource_limit(resource.RLIMIT_FSIZE, limits["file_size_mb"] << 20)
    if isolation.has_pid_namespace:
        syscalls.set_resource_limit(
            resource.RLIMIT_NPROC, limits["processes"] + WORKER_PROCESS_COUNT
        )
    runner = CommandRunner(channel_fd, limits, isolation)
    framing.send_message(channel_fd, {})
    try:
        while True:
            runner.wait_for_request()
            _serve_request(channel_fd, directory, runner)
    finally:
        runner.kill_all_processes()


def _serve_request(channel_fd: int, directory: str, runner: CommandRunner) -> None:
    operation, argument = framing.receive_message(channel_fd)
    data = framing.receive_frame(channel_fd)
    reply: dict[str, Any] = {}
    stdout = stderr = b""
    _enter_directory(directory)
    try:
        if operation == "run":
            reply, stdout, stderr = runner.run_command(data, *argument)
        elif operation == "read":
            stdout = _read_file(os.path.join(directory, argument))
        elif operation == "write":
            _write_file(os.path.join(directory, argument), data)
    except OSError as error:
        reply = {"errno": error.errno}
    reply["background"] = runner.has_background_processes()
    framing.send_message(channel_fd, reply, stdout, stderr)


def _enter_directory(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError:  # An earlier command has deleted the directory or changed its permissions.
        os.chdir("/")
        with suppress(OSError):
            os.makedirs(directory, exist_ok=True)
            os.chdir(directory)


def _open_file(path: str, flags: int) -> int:
    """Open a regular file. Reject FIFOs, which could block, and devices, which may be infinite."""
    fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        os.close(fd)
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, path)
    # A symbolic link into /proc could expose this process's memory.
    if status.st_dev == os.lstat("/proc/self").st_dev:
        os.close(fd)
        raise OSError(errno.EACCES, path)
    return fd


def _read_file(path: str) -> bytes:
    with open(path, "rb", opener=_open_file) as file:
        return file.read()


def _write_file(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb", opener=_open_file) as file:
        file.write(data)
