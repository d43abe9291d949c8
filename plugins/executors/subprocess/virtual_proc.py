"""A view of /proc with only the processes that a PID namespace would show."""

from __future__ import annotations

import errno
import os

from si2ca._plugins.executors.subprocess import file_trees
from si2ca._plugins.executors.subprocess.supervised_call import SupervisedCall, make_error
from si2ca.core.verifier import processes

_SYSTEM_PATHS = (
    "cpuinfo filesystems loadavg meminfo self stat sys/kernel sys/vm thread-self uptime version"
)
_SYSTEM_PREFIXES = tuple(f"/proc/{path}/" for path in _SYSTEM_PATHS.split())
_PUBLIC_ENTRIES = {"children", "cmdline", "comm", "schedstat", "stat", "statm", "status", "task"}
# Only for the root's descendants, which are no more trusted than the caller.
_PRIVATE_ENTRIES = {"auxv", "cwd", "environ", "exe", "fd", "fdinfo", "io", "limits", "maps", "root"}
_PRIVATE_ENTRIES |= {"oom_score", "oom_score_adj", "smaps", "smaps_rollup", "wchan"}
# These would describe the host.
_EMPTY_ENTRIES = {"cgroup", "mountinfo", "mounts"}
_MAX_TRACKED_THREADS = 4096


class VirtualProc:
    """Shows `root_pid` and its descendants.

    Args:
        root_pid: The process that stands for PID 1.
        directory: A new directory, which the sandbox lists in place of /proc.
        empty_file: The host path of an empty file.
    """

    def __init__(self, root_pid: int, directory: str, empty_file: str) -> None:
        self._root_pid, self.directory, self._empty_file = root_pid, directory, empty_file
        self._delay_by_thread: dict[int, int] = {}

    def get_host_path(self, call: SupervisedCall, path: str) -> str:
        """Map a normalized path under /proc. Raises `FileNotFoundError` if it is invisible."""
        names = path.split("/")[2:]
        if not names:
            return self._update_directory()
        if names[0].isdigit():
            pid = int(names[0])
            entry = names[3:4] if names[1:2] == ["task"] else names[1:2]
            is_public = _PUBLIC_ENTRIES.issuperset(entry)
            if (
                pid == call.thread_id
                or (pid == self._root_pid and is_public)
                or processes.is_descendant(pid, self._root_pid)
            ):
                if is_public or entry[0] in _PRIVATE_ENTRIES:
                    return path
                if entry[0] in _EMPTY_ENTRIES:
                    return self._empty_file
        elif names[0] in _EMPTY_ENTRIES:
            return self._empty_file
        elif path == "/proc/sys" or f"{path}/".startswith(_SYSTEM_PREFIXES):
            return path
        raise make_error(errno.ENOENT)

    def get_self_target(self, call: SupervisedCall, path: str) -> str | None:
        """Return the target of /proc/self or /proc/thread-self, or None for any other path."""
        if path not in ("/proc/self", "/proc/thread-self"):
            return None
        pid = call.read_status(b"Tgid").decode()
        return pid if path == "/proc/self" else f"{pid}/task/{call.thread_id}"

    def add_queue_delay(self, thread_id: int, nanoseconds: int) -> None:
        """Record that a thread waited for the supervisor. Time limits exclude that."""
        delays = self._delay_by_thread
        delays[thread_id] = delays.pop(thread_id, 0) + nanoseconds
        if len(delays) > _MAX_TRACKED_THREADS:
            del delays[next(iter(delays))]

    def read_schedstat(self, path: str) -> bytes:
        """Read a `schedstat` file, and add the recorded delay to its time in the run queue."""
        with open(path, "rb", buffering=0) as file:
            run_time, queue_time, run_count = map(int, file.read().split())
        queue_time += self._delay_by_thread.get(int(path.split("/")[-2]), 0)
        return b"%d %d %d\n" % (run_time, queue_time, run_count)

    def remove_directory(self) -> None:
        if os.path.isdir(self.directory):
            file_trees.remove_tree(self.directory)

    def _update_directory(self) -> str:
        os.makedirs(self.directory, 0o755, exist_ok=True)
        pids = [self._root_pid, *processes.ProcessTree(self._root_pid).pids]
        names, old_names = set(map(str, pids)), set(os.listdir(self.directory))
        for name in names - old_names:
            os.mkdir(f"{self.directory}/{name}")
        for name in old_names - names:
            os.rmdir(f"{self.directory}/{name}")
        return self.directory
