"""The supervisor process, which starts the zygote and restarts the tester, and its entry points."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import sys
from contextlib import suppress
from typing import Any, Callable, Sequence

from si2ca.core.verifier import framing, processes, syscalls, zygote

WORKER_PROCESS_COUNT = 4
"""The worker's own processes, which are added to the process limit of the code that it runs."""


def serve_requests(
    stream_fds: tuple[int, int],
    limits: dict[str, Any],
    writable_directories: Sequence[str],
    *,
    fork_zygote: Callable[[Callable[[], object]], int] = processes.fork_child,
    drop_privileges: Callable[[bool], None],
    signals_isolated: bool,
    annotate_detail: Callable[[str], str] = str,
) -> None:
    """Grade requests until the request stream is closed or the tester crashes.

    Args:
        stream_fds: The descriptors for reading requests and for writing responses.
        limits: The fields of a `Limits`.
        writable_directories: The directories that a job can modify.
        fork_zygote: Calls its argument in a child process, and returns the child's PID.
        drop_privileges: Called with False in the zygote, and with True in the supervisor, from
            which each tester is forked.
        signals_isolated: Whether the zygote can signal only its own descendants.
        annotate_detail: Extends the detail of a failure that the isolation caused.
    """
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    control_socket, zygote_socket = _socket.socketpair()

    def run_zygote() -> None:
        control_socket.close()
        for fd in set(stream_fds):
            os.close(fd)
        drop_privileges(False)
        if signals_isolated:
            max_processes = limits["processes"] + WORKER_PROCESS_COUNT
            syscalls.set_resource_limit(resource.RLIMIT_NPROC, max_processes)
        zygote.serve_fork_requests(zygote_socket, limits, signals_isolated=signals_isolated)

    zygote_pid = fork_zygote(run_zygote)
    zygote_socket.close()
    drop_privileges(True)
    syscalls.limit_memory(limits["memory_mb"])
    # Imported after the fork, to keep the zygote's memory small.
    from si2ca.core.verifier.tester import Tester

    def run_tester() -> None:
        _redirect_to_devnull(2)
        tester = Tester(
            stream_fds, zygote_pid, control_socket, limits, writable_directories, annotate_detail
        )
        tester.serve_requests()

    framing.send_message(stream_fds[1], {})
    exit_code = 0
    while exit_code == 0:
        exit_code = processes.get_exit_code(os.waitpid(processes.fork_child(run_tester), 0)[1])
    # A returned value can make the tests hang or overflow the stack, which fails the solution.
    crash_verdicts = {-_signal.SIGPROF: "cpu_limit", -_signal.SIGSEGV: "runtime_error"}
    if exit_code in crash_verdicts:
        detail = "the tests could not finish with what the solution returned"
        results = [[crash_verdicts[exit_code], detail]]
        framing.send_message(stream_fds[1], {"crash": {"results": results}, "state": "dirty"})


def serve_container(limits: dict[str, Any], base_uid: int) -> None:
    """Run a worker as PID 1 of a container, isolated from the solution by user ids.

    All processes have the effective id `base_uid`, so they can access the same files. Permission to
    signal depends on the target's real id, so the tester and the zygote can kill a job, but a job
    cannot signal them.
    """
    if os.getpid() != 1:
        raise SystemExit("the verifier must be the container's first process (PID 1)")

    def drop_privileges(is_tester: bool) -> None:
        real_uid = base_uid + 1 + is_tester
        os.setgroups([])
        os.setresgid(base_uid, base_uid, base_uid)
        os.setresuid(real_uid, base_uid, real_uid)
        syscalls.drop_privileges(allow_memfd=is_tester)

    os.chdir("/tmp")
    os.environ["HOME"] = "/tmp"
    serve_requests(
        _detach_stdio(),
        limits,
        ["/tmp", "/dev/shm"],
        drop_privileges=drop_privileges,
        signals_isolated=True,
    )


def serve_once(limits: dict[str, Any]) -> None:
    """Grade the requests on standard input, relying on the workspace for isolation."""

    def drop_privileges(is_tester: bool) -> None:
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        with suppress(OSError):  # Not every sandbox supports seccomp.
            syscalls.drop_privileges(allow_memfd=is_tester)

    serve_requests(
        _detach_stdio(), limits, [], drop_privileges=drop_privileges, signals_isolated=False
    )


def _detach_stdio() -> tuple[int, int]:
    """Move stdin and stdout to new descriptors, so that test code does not use them by accident."""
    stream_fds = os.dup(0), os.dup(1)
    _redirect_to_devnull(0, 1)
    return stream_fds


def _redirect_to_devnull(*fds: int) -> None:
    devnull_fd = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(devnull_fd, fd)
    os.close(devnull_fd)
