"""Measures a scratch directory that is on the host's file system, and has no quota there."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable

from si2ca._plugins.executors.subprocess import file_trees


class DiskMonitor:
    """Traverses the directory only when enough was written to its file system to reach the limit.

    Args:
        directory: The scratch directory.
        disk_mb: The limit.
        list_pids: Returns the processes that may hold deleted files open.
    """

    def __init__(self, directory: str, disk_mb: int, list_pids: Callable[[], list[int]]) -> None:
        self.max_bytes, self._list_pids = disk_mb << 20, list_pids
        self._directory_fd = os.open(directory, os.O_RDONLY)
        self._free_bytes = self._get_free_bytes()
        self.used_bytes = self._upper_bound = file_trees.measure_tree(self._directory_fd)

    @property
    def is_full(self) -> bool:
        return self.used_bytes > self.max_bytes

    def update_usage(self) -> None:
        """Set `used_bytes` to the current usage, unless that cannot exceed the limit."""
        previous_free_bytes, self._free_bytes = self._free_bytes, self._get_free_bytes()
        self._upper_bound += max(previous_free_bytes - self._free_bytes, 0)
        if self._upper_bound > self.max_bytes and previous_free_bytes != self._free_bytes:
            self.used_bytes = self._upper_bound = (
                file_trees.measure_tree(self._directory_fd) + self._measure_deleted_files()
            )

    def _get_free_bytes(self) -> int:
        usage = os.fstatvfs(self._directory_fd)
        return usage.f_bfree * usage.f_frsize + usage.f_ffree * file_trees.MIN_FILE_BYTES

    def _measure_deleted_files(self) -> int:
        device, sizes = os.fstat(self._directory_fd).st_dev, {}
        for pid in self._list_pids():
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/fd"):
                    status = os.stat(f"/proc/{pid}/fd/{name}")
                    if status.st_nlink == 0 and status.st_dev == device:
                        sizes[status.st_ino] = status.st_blocks * 512
        return sum(sizes.values())
