"""Enforces a timeout that excludes the time spent waiting for a CPU core.

It runs in the grading workspace as `watchdog.py PID TIMEOUT FILE`, under Python 3.5 or later. It
keeps the seconds that the process tree of PID has used in FILE, and kills the tree at TIMEOUT.
"""

import os
import signal
import sys
import time
from contextlib import suppress

_POLL_INTERVAL_SECONDS = 0.2


def _read_fields(path: str) -> "list[bytes]":
    """Return the fields of a file in /proc that follow the command name; [] on an error."""
    try:
        with open("/proc/" + path, "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _read_process_tree(root_pid: str) -> "dict[str, list[bytes]]":
    """Return the fields of /proc/PID/stat by PID. Without /proc, only the root is known."""
    stats = {root_pid: []}  # type: dict[str, list[bytes]]
    with suppress(OSError):
        stats.update(
            (pid, _read_fields(pid + "/stat")) for pid in os.listdir("/proc") if pid.isdigit()
        )
    children = {}  # type: dict[str, list[str]]
    for pid, fields in stats.items():
        if fields and pid != str(os.getpid()):
            children.setdefault(fields[1].decode(), []).append(pid)
    pids = [root_pid]
    for pid in pids:
        pids += children.pop(pid, [])
    return {pid: stats[pid] for pid in pids}


def _read_queue_seconds(pids: "list[str]") -> "dict[str, float]":
    """Return the time that each thread of `pids` has spent in the run queue."""
    queue_seconds = {}
    for pid in pids:
        with suppress(OSError, IndexError):
            for thread in os.listdir("/proc/" + pid + "/task"):
                fields = _read_fields(pid + "/task/" + thread + "/schedstat")
                queue_seconds[thread] = int(fields[1]) / 1e9
    return queue_seconds


def enforce_timeout(root_pid: str, timeout: float, seconds_file: str) -> None:
    """Return when `root_pid` has exited, or after killing its process tree at `timeout`."""
    start, waiting_seconds = time.monotonic(), 0.0
    previous_queue_seconds = _read_queue_seconds(list(_read_process_tree(root_pid)))
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        try:
            os.kill(int(root_pid), 0)
        except OSError:
            return
        tree = _read_process_tree(root_pid)
        queue_seconds = _read_queue_seconds(list(tree))
        waiting_seconds += max(
            [0.0]
            + [
                seconds - previous_queue_seconds.get(thread, 0)
                for thread, seconds in queue_seconds.items()
            ]
        )
        previous_queue_seconds = queue_seconds
        ticks = sum(int(field) for fields in tree.values() for field in fields[11:15])
        elapsed_seconds = time.monotonic() - start
        # Waiting is not excluded while the tree's own processes occupy the cores.
        cpu_seconds = min(ticks / os.sysconf("SC_CLK_TCK"), elapsed_seconds)
        used_seconds = max(elapsed_seconds - waiting_seconds, cpu_seconds)
        with suppress(OSError):
            with open(seconds_file + ".new", "w") as file:
                file.write(repr(used_seconds))
            os.replace(seconds_file + ".new", seconds_file)
        if used_seconds >= timeout:
            # The root is last, because the executor kills this process once the root has exited.
            for pid in sorted(tree, key=lambda pid: pid == root_pid):
                with suppress(OSError):
                    os.kill(int(pid), signal.SIGKILL)
            return


if __name__ == "__main__":
    enforce_timeout(sys.argv[1], float(sys.argv[2]), sys.argv[3])
