"""Starts and terminates jobs, and enforces their limits from the tester's process."""

from __future__ import annotations

import _socket
import marshal
import os
import signal
import time
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any, Callable, Iterator, Tuple

from si2ca.core.verifier import framing, processes, syscalls
from si2ca.core.verifier.verdicts import VerdictError
from si2ca.core.verifier.zygote import EXIT_REPORT, PRELOAD_TAG

SolutionCode = Tuple[CodeType, ...]
"""The task's preamble, if it has one, followed by the solution."""

_MFD_CLOEXEC = 1
# conda's Python has no `os.memfd_create`.
_create_memfd: Callable[[bytes, int], int] = getattr(
    os, "memfd_create", partial(syscalls.call_libc, "memfd_create")
)
_TICK_SECONDS = 0.05
# How long test code may keep running after a limit was exceeded, before the tester is terminated.
_MAX_TICKS_AFTER_FAILURE = 100
# Time in the run queue does not count toward the wall limit, up to this multiple of the limit.
_MAX_WALL_TIME_FACTOR = 10
# The job cannot be trusted to measure its own serialization time. It mirrors the tester's work,
# and decoding costs more than encoding, so the total is bounded by this multiple of the tester's.
_SERIALIZATION_TIME_FACTOR = 3
_LIMIT_OPTIONS_AND_DETAILS = {
    "cpu_limit": ("cpu_seconds", "used more than {:g} s of CPU time"),
    "wall_limit": ("wall_seconds", "ran for more than {:g} s"),
    "memory_limit": ("memory_mb", "used more than {} MB of memory"),
    "process_limit": ("processes", "started more than {} processes and threads"),
    "output_limit": ("output_mb", "produced more than {} MB of output"),
}


def create_memory_file(data: bytes = b"") -> int:
    """Create an anonymous file that contains `data`, and return its descriptor."""
    try:
        fd = _create_memfd(b"si2ca", _MFD_CLOEXEC)
    except (AttributeError, OSError):  # An old C library, or a sandbox that blocks the call.
        import tempfile

        fd, path = tempfile.mkstemp()
        os.unlink(path)
    _write_and_rewind(fd, data)
    return fd


def _write_and_rewind(fd: int, data: bytes) -> None:
    if data:
        framing.write_all(fd, data)
        os.lseek(fd, 0, os.SEEK_SET)


def _get_file_size(fd: int) -> int:
    return os.fstat(fd).st_size


class JobRunner:
    """Runs one job at a time. A timer checks the limits, so a short job has no polling overhead."""

    def __init__(
        self,
        zygote_pid: int,
        control_socket: _socket.socket,
        limits: dict[str, Any],
        send_heartbeat: Callable[[], None],
    ) -> None:
        self.limits = limits
        self.hard_timeout_seconds: float = _MAX_WALL_TIME_FACTOR * limits["wall_seconds"]
        self.failure: VerdictError | None = None
        """The first limit that the current job exceeded, or the reason why it exited."""
        self.interruptible = False
        """Whether test code is running, which the timer may interrupt with an exception."""
        self._zygote_pid, self._control_socket = zygote_pid, control_socket
        self._send_heartbeat = send_heartbeat
        self._stdio_fds: list[int] = []
        self._job_socket: _socket.socket | None = None
        self._exit_report: tuple[int, float, int, int] | None = None
        self._terminating = self._job_is_idle = self._is_enforcing_limits = False
        self._restart_budget_seconds = self._deadline = 0.0
        self._baseline: tuple[float, float, float] | None = None
        """The monotonic time, CPU time and run queue time at the current test's first tick."""
        self._queue_seconds_by_thread: dict[str, float] = {}
        self._ticks_after_failure = 0
        self._serialization_seconds = 0.0
        signal.signal(signal.SIGALRM, self._handle_tick)

    def __enter__(self) -> None:
        """Start the timers for grading one solution."""
        self._restart_budget_seconds = self.limits["patience_seconds"]
        self._deadline = time.monotonic() + 100 * self.limits["wall_seconds"]
        self.reset_limits()
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def __exit__(self, *exc_info: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)

    def reset_limits(self) -> None:
        """Clear `failure` and restart the time limits."""
        self.failure, self._ticks_after_failure = None, 0
        self.reset_test_timers()

    def reset_test_timers(self) -> None:
        """Restart the time limits, which apply to each test separately."""
        self._baseline, self._queue_seconds_by_thread = None, {}
        self._serialization_seconds = 0.0
        # SIGPROF terminates the tester if it hangs in C code, where `_handle_tick` cannot run.
        signal.setitimer(signal.ITIMER_PROF, 2 * self.limits["cpu_seconds"] + 1)

    @contextmanager
    def suspend_limits(self) -> Iterator[None]:
        """Enforce no limit in this context, in which the job must run only trusted code."""
        self._job_is_idle = True
        try:
            yield
        finally:
            self._job_is_idle = False
            self.reset_test_timers()

    @contextmanager
    def override_limits(self, **limits: float) -> Iterator[None]:
        """Enforce `limits` in this context, in place of the worker's limits of the same names."""
        original = self.limits, self.hard_timeout_seconds, self._deadline
        self.limits = {**self.limits, **limits}
        self.hard_timeout_seconds = _MAX_WALL_TIME_FACTOR * self.limits["wall_seconds"]
        self._deadline = time.monotonic() + self.hard_timeout_seconds
        try:
            yield
        finally:
            self.limits, self.hard_timeout_seconds, self._deadline = original

    def preload_script_modules(self) -> None:
        """Have the zygote import more of the standard library, for the jobs that it forks later."""
        self._control_socket.send(PRELOAD_TAG)

    def run_serialization(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`, and exclude its CPU time, and the job's share, from the limits."""
        if not self._baseline:  # The test's first tick has not come, so no time counts yet.
            return function(*arguments)
        start_time = time.process_time()
        result = function(*arguments)
        cpu_seconds = time.process_time() - start_time
        self._serialization_seconds += _SERIALIZATION_TIME_FACTOR * cpu_seconds
        remaining_seconds = signal.getitimer(signal.ITIMER_PROF)[0]
        signal.setitimer(signal.ITIMER_PROF, remaining_seconds + cpu_seconds)
        return result

    def prefork_job(self) -> int:
        """Have the zygote fork an idle job, unless a job exists; return its socket descriptor."""
        if self._job_socket is None:
            self._exit_report, self._terminating, self._job_is_idle = None, False, True
            parent_socket, child_socket = _socket.socketpair()
            self._stdio_fds = [create_memory_file(), create_memory_file(), create_memory_file()]
            fds = [*self._stdio_fds, child_socket.fileno()]
            framing.send_descriptors(self._control_socket, b"j", fds)
            self._job_socket = parent_socket
            child_socket.close()
        return self._job_socket.fileno()

    def start_job(self, code: SolutionCode, request: Any, stdin: bytes = b"") -> int:
        """Send a solution to a job.

        Args:
            code: The compiled solution.
            request: A tuple of the names that two-process tests refer to and, for a
                `LiteralSuite`, its length; a dict with the arguments of `pytest_job.run_pytest`;
                None to run `code` as a program, or its source to also print a traceback.
            stdin: The job's standard input.

        Returns:
            The descriptor of the socket that is connected to the job.
        """
        if self._job_socket and processes.is_peer_closed(self._job_socket.fileno()):
            self.release_job()  # The job was killed while idle, which must not fail this solution.
        fd = self.prefork_job()
        self.reset_limits()
        self._job_is_idle = False
        _write_and_rewind(self._stdio_fds[0], stdin)
        with suppress(ConnectionError):
            framing.write_all(fd, framing.encode_frame(marshal.dumps((code, request))))
        return fd

    def wait_for_exit(self, *, terminate: bool = False) -> int:
        """Wait until all processes of the job have exited, and return its exit code."""
        if self._exit_report is None:
            if terminate and self._job_socket:
                self._terminating = True
                self._job_socket.shutdown(_socket.SHUT_RDWR)
            report = self._control_socket.recv(EXIT_REPORT.size)
            if not report:
                os._exit(1)
            self._exit_report = EXIT_REPORT.unpack(report)
            _, cpu_seconds, peak_memory_kib, leftover_count = self._exit_report
            if leftover_count >= self.limits["processes"]:
                self._record_exceeded_limit("process_limit")
            if peak_memory_kib >> 10 > self.limits["memory_mb"]:
                self._record_exceeded_limit("memory_limit")
            if not terminate and cpu_seconds > self.limits["cpu_seconds"]:
                self._record_exceeded_limit("cpu_limit")
            self.check_output_limit()
        return processes.get_exit_code(self._exit_report[0])

    def read_output(self, stream_fd: int = 1) -> bytes:
        """Return the job's stdout (1) or stderr (2), up to `output_mb`."""
        fd = self._stdio_fds[stream_fd]
        return os.pread(fd, min(_get_file_size(fd), self.limits["output_mb"] << 20), 0)

    def release_job(self) -> None:
        """Terminate the job, if there is one, and close its descriptors."""
        if self._job_socket:
            self._job_is_idle = False
            self.wait_for_exit(terminate=True)
            job_socket, stdio_fds = self._job_socket, self._stdio_fds
            self._job_socket, self._stdio_fds = None, []
            job_socket.close()
            for fd in stdio_fds:
                os.close(fd)

    def check_output_limit(self) -> None:
        max_bytes = min(self.limits["output_mb"], self.limits["file_size_mb"]) << 20
        output_fds = self._stdio_fds[1:]
        for fd in output_fds:
            # `pread` is much cheaper than `fstat`, and one stream must have half of the bytes.
            if os.pread(fd, 1, max_bytes // 2) and sum(map(_get_file_size, output_fds)) > max_bytes:
                self._record_exceeded_limit("output_limit")

    def consume_restart_budget(self, failure: VerdictError) -> bool:
        """Subtract a failed job's cost from `patience_seconds`; return whether any is left."""
        # The costs are fixed rather than measured, so that system load cannot change a grade.
        timeout_costs = {
            "cpu_limit": self.limits["cpu_seconds"],
            "wall_limit": self.limits["wall_seconds"],
        }
        default_cost = 1 if failure.verdict in _LIMIT_OPTIONS_AND_DETAILS else 0.05
        self._restart_budget_seconds -= timeout_costs.get(failure.verdict, default_cost)
        return bool(self._restart_budget_seconds > 0)

    def _record_exceeded_limit(self, verdict: str) -> None:
        option, template = _LIMIT_OPTIONS_AND_DETAILS[verdict]
        self.failure = self.failure or VerdictError(verdict, template.format(self.limits[option]))

    def _handle_tick(self, *_: object) -> None:
        # Measuring many processes can outlast the interval, and nested handlers would never end.
        if self._is_enforcing_limits:
            return
        self._send_heartbeat()
        if not self._job_is_idle:
            try:
                self._is_enforcing_limits = True
                self._enforce_limits()
            finally:
                self._is_enforcing_limits = False

    def _enforce_limits(self) -> None:
        is_running = self._job_socket is not None and self._exit_report is None
        tree = processes.ProcessTree(self._zygote_pid)
        if self.failure:
            self._ticks_after_failure += 1
        else:
            self._check_limits(tree)
        if self.failure or (is_running and self._terminating):
            tree.kill()
        if self.failure and self._ticks_after_failure and self.interruptible:
            if self._ticks_after_failure > _MAX_TICKS_AFTER_FAILURE:
                os.kill(os.getpid(), signal.SIGPROF)
            raise self.failure

    def _check_limits(self, tree: processes.ProcessTree) -> None:
        now = time.monotonic()
        total_cpu_seconds = tree.cpu_seconds + time.process_time()
        self._queue_seconds_by_thread.update(processes.get_queue_seconds([os.getpid(), *tree.pids]))
        totals = (now, total_cpu_seconds, sum(self._queue_seconds_by_thread.values()))
        self._baseline = self._baseline or totals
        elapsed, cpu_seconds, queue_seconds = (a - b for a, b in zip(totals, self._baseline))
        cpu_seconds -= self._serialization_seconds
        excused_seconds = queue_seconds + self._serialization_seconds
        self.check_output_limit()
        if tree.thread_count >= self.limits["processes"]:
            self._record_exceeded_limit("process_limit")
        if tree.exceeds_memory(self.limits["memory_mb"]):
            self._record_exceeded_limit("memory_limit")
        if cpu_seconds > self.limits["cpu_seconds"]:
            self._record_exceeded_limit("cpu_limit")
        wall_limit = self.limits["wall_seconds"]
        # The kernel has not yet accounted for the wait of a thread that is in the run queue now.
        if (
            (
                elapsed - excused_seconds > wall_limit
                and not processes.has_runnable_thread(tree.pids)
            )
            or cpu_seconds > wall_limit
            or elapsed > self.hard_timeout_seconds
            or now > self._deadline
        ):
            self._record_exceeded_limit("wall_limit")


def convert_exit_code(exit_code: int) -> VerdictError:
    """Build the failure of a job that exited without reporting an exception."""
    if exit_code == -signal.SIGXFSZ:
        return VerdictError("file_size_limit", "wrote too large a file")
    if exit_code < 0:
        return VerdictError("runtime_error", f"the solution was killed by signal {-exit_code}")
    return VerdictError("runtime_error", f"the solution exited with status {exit_code}")
