"""The zygote process, which forks each job. It reads no request, so a job inherits no test data."""

from __future__ import annotations

import _socket
import atexit
import gc
import importlib
import os
import resource
import struct
import sys
from contextlib import suppress
from typing import Any

from si2ca.core.verifier import framing, processes, solution, syscalls
from si2ca.core.verifier.verdicts import SOLUTION_FILENAME

EXIT_REPORT = struct.Struct("idqi")
"""A finished job's wait status, CPU seconds, peak memory in KiB and leftover process count."""
# Commonly imported modules, except `random` and `threading`, whose at-fork hooks slow every fork.
_PRELOADED_MODULES = (
    "bisect collections copy functools heapq itertools math operator re string typing"
)
PRELOAD_TAG = b"p"
"""Requests the import of `_SCRIPT_MODULES` instead of a job."""
# verl's wrapper for function calls imports these too, which takes longer than a typical test.
_SCRIPT_MODULES = "datetime random statistics traceback"
# Added to the recursion limit, so that the verifier's frames do not reduce the solution's depth.
_VERIFIER_FRAME_COUNT = 40
# The layout of CPython's allocator. With another one, filling its pools only wastes some memory.
_POOL_BYTES, _POOL_HEADER_BYTES, _MAX_FILLERS_PER_SIZE = 16 << 10, 48, 1000

_fillers: list[bytes] = []


def serve_fork_requests(
    control_socket: _socket.socket, limits: dict[str, Any], *, signals_isolated: bool
) -> None:
    """Fork a job for each set of descriptors, and report when all of its processes have exited."""
    _initialize_zygote(limits)
    endpoint = solution.SolutionEndpoint()
    _fill_allocator_pools()
    control_fd, effective_uid = control_socket.fileno(), os.geteuid()
    has_different_real_uid = os.getuid() != effective_uid
    while True:
        tag, fds = framing.receive_descriptors(control_socket)
        if not tag:
            return
        if tag == PRELOAD_TAG:
            _preload_modules(_SCRIPT_MODULES)
            gc.freeze()
            continue
        job_pid = os.fork()
        if job_pid == 0:
            try:
                os.close(control_fd)
                if has_different_real_uid:
                    os.setresuid(effective_uid, effective_uid, effective_uid)
                os.setpgid(0, 0)
                os.register_at_fork(before=_expose_memory_maps)
                for stdio_fd in range(3):
                    os.dup2(fds[stdio_fd], stdio_fd)
                    os.close(fds[stdio_fd])
                endpoint.run_job(fds[3])
                os._exit(0)
            finally:
                os._exit(1)
        for fd in fds:
            os.close(fd)
        exited_pid = None
        while exited_pid != job_pid:
            exited_pid, wait_status, usage = os.wait4(-1, 0)
        leftover_count = processes.kill_descendants(signals_isolated=signals_isolated)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        control_socket.send(
            EXIT_REPORT.pack(wait_status, cpu_seconds, usage.ru_maxrss, leftover_count)
        )


def _preload_modules(names: str) -> None:
    for name in names.split():
        importlib.import_module(name)


def _fill_allocator_pools() -> None:
    """Use up the scattered free blocks of Python's allocator, so that jobs copy fewer pages.

    Each size class then continues at the start of a pool, and new objects share that page.
    """
    for block_bytes in range(48, 513, 16):
        for _ in range(_MAX_FILLERS_PER_SIZE):
            _fillers.append(bytes(block_bytes - sys.getsizeof(b"")))
            if id(_fillers[-1]) % _POOL_BYTES == _POOL_HEADER_BYTES:
                break
    gc.freeze()


def _expose_memory_maps() -> None:
    """Let the tester read the job's PSS, so that pages shared with its forks are counted once."""
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)


def _initialize_zygote(limits: dict[str, Any]) -> None:
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    syscalls.limit_memory(limits["memory_mb"])
    # stdout is a file too. One extra byte lets it exceed the output limit, which is then reported.
    syscalls.set_resource_limit(resource.RLIMIT_FSIZE, (limits["file_size_mb"] << 20) + 1)
    _preload_modules(_PRELOADED_MODULES)
    devnull_fd = os.open(os.devnull, os.O_RDWR)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(devnull_fd, fd)
        errors = "backslashreplace" if name == "stderr" else "surrogateescape"
        stream = open(fd, "w" if fd else "r", -1, "utf-8", errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.close(devnull_fd)
    solution.warm_up()
    with suppress(TypeError):  # The first call builds a keyword parser, which jobs then inherit.
        os.register_at_fork(before=None)
    sys.argv = [SOLUTION_FILENAME]
    sys.setrecursionlimit(sys.getrecursionlimit() + _VERIFIER_FRAME_COUNT)
    atexit._clear()
    gc.collect()
    gc.freeze()
