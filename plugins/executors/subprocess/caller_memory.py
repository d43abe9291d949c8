"""Keeps /proc/PID/mem of recent callers open, because a thread makes many calls in a row.

A descriptor refers to the address space that the thread had when it was opened. It therefore
cannot reach a process outside the sandbox, whoever has the thread's id later.
"""

from __future__ import annotations

import os
import time

# Far too short for the kernel to reuse a thread id.
_MAX_AGE_SECONDS = 0.05
_MAX_OPEN_FILES = 32


class MemoryFiles:
    """The memory files of one supervisor, which opens them with `access_mode`."""

    def __init__(self, access_mode: int = os.O_RDWR) -> None:
        self.access_mode = access_mode
        self._fds_by_thread: dict[int, int] = {}
        self._expiry_time = 0.0

    def get_descriptor(self, thread_id: int) -> int | None:
        """Return the thread's descriptor, or None if it has none that is recent."""
        return self._fds_by_thread.get(thread_id) if time.monotonic() < self._expiry_time else None

    def add_descriptor(self, thread_id: int, fd: int) -> None:
        """Take ownership of `fd`. This may close all other descriptors."""
        fds, now = self._fds_by_thread, time.monotonic()
        if now >= self._expiry_time or thread_id in fds or len(fds) >= _MAX_OPEN_FILES:
            self.close()
            self._expiry_time = now + _MAX_AGE_SECONDS
        fds[thread_id] = fd

    def close(self) -> None:
        """Close all descriptors. Call this after `execve`, which replaces an address space."""
        while self._fds_by_thread:
            os.close(self._fds_by_thread.popitem()[1])
