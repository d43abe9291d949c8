"""Starts, measures and kills process trees."""

from __future__ import annotations

import os
import select
import sys
from _signal import SIGKILL  # type: ignore[import-not-found]
from contextlib import suppress
from typing import Callable, Iterator

TIMEOUT_EXIT_CODE = 124
"""The exit code of a command that exceeded its timeout, as in timeout(1)."""

ALL_DESCENDANTS_PID = 0x7FFFFFFF
"""No process has this PID. Under Landlock, the supervisor signals all descendants in its place."""

_CLOCK_TICKS_PER_SECOND, _PAGE_BYTES = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")


def fork_child(target: Callable[[], object]) -> int:
    """Call `target` in a child process that exits afterward, and return the child's PID."""
    pid = os.fork()
    if pid == 0:
        exit_code = 1
        try:
            target()
            exit_code = 0
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(exit_code)
    return pid


def get_exit_code(wait_status: int) -> int:
    """Convert a wait status to an exit code, which is -N if signal N killed the process."""
    if os.WIFSIGNALED(wait_status):
        return -os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


def is_peer_closed(fd: int) -> bool:
    """Return whether the other end of a socket or pipe has been closed."""
    poll = select.poll()
    poll.register(fd, select.POLLRDHUP)
    return bool(poll.poll(0))


class ProcessTree:
    """A snapshot of the descendants of a process and of their resource usage.

    Attributes:
        pids: The descendants. Each parent precedes its children.
        parents: The parent of each descendant.
        groups: The process group of each descendant.
    """

    def __init__(self, root_pid: int) -> None:
        list_children = _list_children if _HAS_CHILDREN_FILES else _scan_all_processes()
        stats = {root_pid: _read_proc_fields(root_pid, "stat")}
        visited_pids = [root_pid]
        for parent_pid in visited_pids:
            for pid in list_children(parent_pid):
                fields = _read_proc_fields(pid, "stat")
                if fields and pid not in stats:
                    stats[pid] = fields
                    visited_pids.append(pid)
        self.pids = visited_pids[1:]
        self.parents = {pid: int(stats[pid][1]) for pid in self.pids}
        self.groups = {pid: int(stats[pid][2]) for pid in self.pids}
        descendant_stats = [stats[pid] for pid in self.pids]
        reaped_ticks = stats[root_pid][13:15]
        live_ticks = [ticks for fields in descendant_stats for ticks in fields[11:15]]
        self.cpu_seconds = sum(map(int, reaped_ticks + live_ticks)) / _CLOCK_TICKS_PER_SECOND
        self.thread_count = sum(int(fields[17]) for fields in descendant_stats)
        self._resident_bytes = [int(fields[21]) * _PAGE_BYTES for fields in descendant_stats]
        self.memory_mb = sum(self._resident_bytes) >> 20

    def exceeds_memory(self, memory_mb: int) -> bool:
        """Return whether resident memory exceeds `memory_mb`, counting shared pages once."""
        if self.memory_mb <= memory_mb:
            return False
        total_bytes = 0
        for pid, resident_bytes in zip(self.pids, self._resident_bytes):
            fields = _read_proc_fields(pid, "smaps_rollup")
            if b"Pss:" in fields:
                total_bytes += int(fields[fields.index(b"Pss:") + 1]) << 10
            elif _read_proc_fields(pid, "statm")[:1] > [
                b"0"
            ]:  # Running, but its PSS is unreadable.
                total_bytes += resident_bytes
        return total_bytes >> 20 > memory_mb

    def kill(self) -> None:
        for pid in self.pids:
            # Under Landlock, a timer can interrupt `kill`. The next tick then repeats it.
            with suppress(ProcessLookupError, InterruptedError):
                os.kill(pid, SIGKILL)


def is_descendant(pid: int, ancestor_pid: int) -> bool:
    """Return whether the process or thread `pid` descends from the process `ancestor_pid`."""
    while pid > 1:
        fields = _read_proc_fields(pid, "stat")
        pid = int(fields[1]) if fields else 0
        if pid == ancestor_pid:
            return True
    return False


def _list_children(pid: int) -> list[int]:
    threads = _iterate_threads([pid])
    return [int(child) for thread in threads for child in _read_proc_fields(thread, "children")]


def _scan_all_processes() -> Callable[[int], list[int]]:
    """Return a replacement for `_list_children`, for kernels without CONFIG_PROC_CHILDREN."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        for parent_pid in _read_proc_fields(name, "stat")[1:2]:
            children.setdefault(int(parent_pid), []).append(int(name))
    return lambda pid: children.get(pid, [])


def get_queue_seconds(pids: list[int]) -> dict[str, float]:
    """Return the time that each thread of `pids` spent in the run queue, up to its last run."""
    stats = {thread: _read_proc_fields(thread, "schedstat") for thread in _iterate_threads(pids)}
    return {thread: int(fields[1]) / 1e9 for thread, fields in stats.items() if fields}


def has_runnable_thread(pids: list[int]) -> bool:
    return any(_read_proc_fields(thread, "stat")[:1] == [b"R"] for thread in _iterate_threads(pids))


def _iterate_threads(pids: list[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(OSError):
            yield from (f"{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task"))


def kill_descendants(*, signals_isolated: bool) -> int:
    """Kill and reap all descendants of this process, a subreaper, and return their number.

    Args:
        signals_isolated: Whether this process can signal only its descendants. If so, `kill(-1)`
            is safe, and replaces a scan of /proc.
    """
    reaped_count = 0
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                try:
                    os.kill(-1 if signals_isolated else ALL_DESCENDANTS_PID, SIGKILL)
                except ProcessLookupError:
                    ProcessTree(os.getpid()).kill()
                os.wait()
            reaped_count += 1
    except ChildProcessError:
        return reaped_count


def _read_proc_fields(pid: object, filename: str) -> list[bytes]:
    """Return the fields of a file in /proc/PID that follow the command name; [] on an error."""
    content = b""
    try:
        # `open` would also call `fstat` twice, which is slow under Landlock.
        fd = os.open(f"/proc/{pid}/{filename}", os.O_RDONLY)
        try:
            while chunk := os.read(fd, 1 << 16):
                content += chunk
        finally:
            os.close(fd)
    except OSError:
        return []
    return content.rpartition(b")")[2].split()
