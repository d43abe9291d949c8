"""Runs a shell server's commands, enforces their limits, and owns their background processes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import time
from contextlib import suppress
from typing import Any

from si2ca._plugins.executors.subprocess import directory_renames
from si2ca._plugins.executors.subprocess.isolation import Isolation
from si2ca.core.verifier import processes

_POLL_INTERVAL_SECONDS = 0.1
_IDLE_POLL_INTERVAL_SECONDS = 0.25
_KILL_TIMEOUT_SECONDS = 10
_KILLED_EXIT_CODE = 128 + int(_signal.SIGKILL)
_MAX_ARGUMENT_BYTES = 100_000
_DEFAULT_SIGNALS = (_signal.SIGPIPE, _signal.SIGXFSZ)


class CommandRunner:
    """Runs one command at a time. The calling process must be a subreaper."""

    def __init__(self, channel_fd: int, limits: dict[str, Any], isolation: Isolation) -> None:
        self._channel_fd, self._limits, self._isolation = channel_fd, limits, isolation
        self._environment = dict(os.environb)
        self._buffers: dict[int, bytearray] = {}
        """The output of the current command, by pipe."""
        self._open_pipes: set[int] = set()
        """Includes pipes of earlier commands, which are drained so that no writer gets SIGPIPE."""
        self._next_limit_check = 0.0
        self._rename_listener_fd = isolation.intercept_renames()
        self._wakeup_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.siginterrupt(_signal.SIGCHLD, False)
        _signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)

    def has_background_processes(self) -> bool:
        """Reap the children that have exited, and return whether any remains."""
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    def wait_for_request(self) -> None:
        """Supervise the background processes, if there are any, until the channel is readable."""
        while self.has_background_processes():
            if self._poll_descriptors(select.POLLIN, _IDLE_POLL_INTERVAL_SECONDS):
                return
            if self._exceeds_limits():
                self.kill_all_processes()

    def run_command(
        self, command: bytes, timeout: float, keep_background: bool
    ) -> tuple[dict[str, Any], bytes, bytes]:
        """Return the fields of a `CommandResult`, its stdout and its stderr."""
        if b"\0" in command:
            return {"exit_code": 2}, b"", b"bash: a command cannot contain a NUL byte\n"
        earlier_tree = self._get_background_tree()
        (stdout_fd, stdout_write_fd), (stderr_fd, stderr_write_fd) = os.pipe(), os.pipe()
        buffers = self._buffers = {stdout_fd: bytearray(), stderr_fd: bytearray()}
        self._open_pipes.update(buffers)
        self._result: dict[str, Any] = {}
        try:
            try:
                pid = self._spawn_bash(command, stdout_write_fd, stderr_write_fd)
            finally:
                os.close(stdout_write_fd)
                os.close(stderr_write_fd)
            self._result["exit_code"] = self._wait_for_exit(pid, time.monotonic() + timeout)
            if "timed_out" in self._result or not keep_background:
                self._kill_new_processes(earlier_tree)
            for fd in self._open_pipes.intersection(buffers):
                os.set_blocking(fd, False)
                # The reads are bounded, because a background process may write without pause.
                with suppress(BlockingIOError):
                    all(self._read_pipe(fd) for _ in range(32))
        finally:
            self._buffers = {}
        return self._result, bytes(buffers[stdout_fd]), bytes(buffers[stderr_fd])

    def kill_all_processes(self) -> None:
        processes.kill_descendants(signals_isolated=self._isolation.has_pid_namespace)

    def _get_background_tree(self) -> processes.ProcessTree | None:
        """Return the background processes, unless they left no process slots for a command."""
        if not self.has_background_processes():
            return None
        tree = processes.ProcessTree(os.getpid())
        if tree.thread_count < self._limits["processes"]:
            return tree
        self.kill_all_processes()
        return None

    def _kill_new_processes(self, earlier_tree: processes.ProcessTree | None) -> None:
        """Kill all processes except those in `earlier_tree`, their groups and their descendants."""
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while earlier_tree and time.monotonic() < deadline:
            self.has_background_processes()
            tree = processes.ProcessTree(os.getpid())
            earlier_groups = set(earlier_tree.groups.values())
            spared_pids = set(earlier_tree.pids)
            for pid in tree.pids:  # Each parent precedes its children.
                if tree.parents[pid] in spared_pids or tree.groups[pid] in earlier_groups:
                    spared_pids.add(pid)
            if spared_pids.issuperset(tree.pids):
                return
            for pid in set(tree.pids) - spared_pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, _signal.SIGKILL)
            time.sleep(0.002)
        self.kill_all_processes()

    def _spawn_bash(self, command: bytes, stdout_fd: int, stderr_fd: int) -> int:
        arguments = [command]
        if len(command) > _MAX_ARGUMENT_BYTES:  # Linux limits the length of each argument.
            arguments = [b'IFS=; eval "unset IFS; set --; $*"', b"bash"]
            arguments += [
                command[start : start + _MAX_ARGUMENT_BYTES]
                for start in range(0, len(command), _MAX_ARGUMENT_BYTES)
            ]
        return os.posix_spawnp(
            "bash",
            [b"bash", b"-c", b"--", *arguments],
            self._environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, stdout_fd, 1), (os.POSIX_SPAWN_DUP2, stderr_fd, 2)],
            setpgroup=0,  # conda's Python is built without `setsid`
            setsigdef=_DEFAULT_SIGNALS,
        )

    def _wait_for_exit(self, pid: int, deadline: float) -> int:
        """Read output until bash exits, even if its children keep the pipes open."""
        self._next_limit_check = time.monotonic() + _POLL_INTERVAL_SECONDS
        while True:
            timeout = min(self._next_limit_check, deadline) - time.monotonic()
            if self._poll_descriptors(select.POLLRDHUP, timeout):
                raise EOFError
            exited_pid = -1
            while exited_pid:
                exited_pid, status = os.waitpid(-1, os.WNOHANG)
                if exited_pid == pid:
                    exit_code = processes.get_exit_code(status)
                    return exit_code if exit_code >= 0 else 128 - exit_code
            if time.monotonic() >= deadline:
                self._result["timed_out"] = True
                return processes.TIMEOUT_EXIT_CODE
            if self._exceeds_limits():
                self.kill_all_processes()
                return _KILLED_EXIT_CODE

    def _exceeds_limits(self) -> bool:
        if time.monotonic() < self._next_limit_check:
            return False
        self._next_limit_check = time.monotonic() + _POLL_INTERVAL_SECONDS
        tree = processes.ProcessTree(os.getpid())
        return tree.exceeds_memory(self._limits["memory_mb"]) or (
            not self._isolation.has_pid_namespace and tree.thread_count > self._limits["processes"]
        )

    def _poll_descriptors(self, channel_events: int, timeout: float) -> bool:
        """Wait for output or SIGCHLD, and return whether the channel has `channel_events`."""
        poll = select.poll()
        for fd in (*self._open_pipes, self._wakeup_fd):
            poll.register(fd, select.POLLIN)
        if self._rename_listener_fd is not None:
            poll.register(self._rename_listener_fd, select.POLLIN)
        poll.register(self._channel_fd, channel_events)
        for fd, _ in poll.poll(max(timeout, 0) * 1000):
            if fd == self._channel_fd:
                return True
            if fd == self._wakeup_fd:
                os.read(fd, 4096)
            elif fd == self._rename_listener_fd:
                directory_renames.serve_rename(fd)
            else:
                self._read_pipe(fd)
        return False

    def _read_pipe(self, fd: int) -> bool:
        """Read one chunk, and return False at EOF. Output of earlier commands is discarded."""
        chunk = os.read(fd, 1 << 16)
        if not chunk:
            self._open_pipes.remove(fd)
            os.close(fd)
        elif fd in self._buffers:
            remaining_bytes = (self._limits["output_mb"] << 20) - len(self._buffers[fd])
            self._buffers[fd] += chunk[:remaining_bytes]
            if len(chunk) > remaining_bytes:
                self._result["truncated"] = True
        return bool(chunk)
