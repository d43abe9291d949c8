"""Runs a shell command in a workspace, under a memory limit and a timeout that ignores load."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
import time
from typing import NoReturn

from si2ca.core.verifier import processes, syscalls

TIMEOUT_MARKER_FILE = ".si2ca-timeout"
"""Created at a timeout, since a command can also exit with `TIMEOUT_EXIT_CODE` itself."""
_TICK_SECONDS = 0.05


class _CommandClock:
    """Estimates how long a process tree would have run if it never had to wait for a core."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._queue_seconds_by_thread: dict[str, float] = {}
        self._blocked_seconds = 0.0

    def measure_seconds(self, tree: processes.ProcessTree) -> float:
        """Return the estimate. Call this once per tick."""
        self._queue_seconds_by_thread.update(processes.get_queue_seconds(tree.pids))
        if not processes.has_runnable_thread(tree.pids):
            self._blocked_seconds += _TICK_SECONDS
        # Each bound can be too high. The first misses the waits of processes that live for less
        # than a tick, and the second includes waits for a busy process outside the tree.
        elapsed_seconds = time.monotonic() - self._start_time
        unqueued_seconds = elapsed_seconds - sum(self._queue_seconds_by_thread.values())
        sampled_seconds = tree.cpu_seconds + self._blocked_seconds
        return max(tree.cpu_seconds, min(unqueued_seconds, sampled_seconds))


def main() -> NoReturn:
    """Run `sys.argv`: a command, its timeout in seconds, and its memory limit in MB or 0.

    The exit code is the command's. The workspace then kills the remaining processes.
    """
    command, timeout, memory_mb = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
    clock, next_tick = _CommandClock(), time.monotonic() + _TICK_SECONDS
    command_pid = os.posix_spawnp(
        "sh",
        ["sh", "-c", command],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigmask=(),
        setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
    )
    while True:
        pid, status, usage = os.wait4(-1, os.WNOHANG)
        if pid and 0 < memory_mb < usage.ru_maxrss >> 10:
            _exit_at_memory_limit(memory_mb)
        if pid == command_pid:
            exit_code = processes.get_exit_code(status)
            os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
        if (delay := next_tick - time.monotonic()) <= 0:
            tree = processes.ProcessTree(os.getpid())
            if memory_mb and tree.exceeds_memory(memory_mb):
                _exit_at_memory_limit(memory_mb)
            if clock.measure_seconds(tree) > timeout:
                _exit_at_timeout()
            next_tick = time.monotonic() + _TICK_SECONDS
        elif not pid:
            _signal.sigtimedwait([_signal.SIGCHLD], delay)


def _exit_at_memory_limit(memory_mb: int) -> NoReturn:
    os.write(2, f"\nKilled: used more than {memory_mb} MB of memory\n".encode())
    os._exit(128 + _signal.SIGKILL)


def _exit_at_timeout() -> NoReturn:
    try:
        open(TIMEOUT_MARKER_FILE, "w").close()
    finally:
        os._exit(processes.TIMEOUT_EXIT_CODE)
