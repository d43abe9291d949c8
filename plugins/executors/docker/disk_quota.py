"""Limits a container's disk usage by polling, since Docker has quotas only on some file systems."""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic

from si2ca._plugins.executors.docker.driver import ShellDriver
from si2ca.core.errors import InfrastructureError

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 2
# A measurement traverses the changed files, so the interval grows with its duration.
_INTERVAL_PER_MEASUREMENT_SECOND = 5
# While the limit is exceeded, jobs can still create empty files and directories.
_GROWTH_TOLERANCE_BYTES = 1 << 20


class DiskQuota:
    """Kills a workspace's processes when it grows past `disk_mb`, and then makes writes fail.

    Args:
        disk_mb: The limit.
        get_size: Returns the bytes in the container's writable layer.
        driver: The container's shell.
    """

    def __init__(
        self, disk_mb: int, get_size: Callable[[], Awaitable[int]], driver: ShellDriver
    ) -> None:
        self._max_bytes, self._get_size, self._driver = disk_mb << 20, get_size, driver
        self._inherited_bytes = self._used_bytes = 0
        self._is_full = False
        self._interval_seconds = _MIN_INTERVAL_SECONDS
        self._active_job_count = 0
        self._has_unmeasured_job = False
        self._monitor: asyncio.Task[None] | None = None

    def inherit_usage(self, parent: "DiskQuota") -> None:
        """Count the files of the workspace that this one was forked from."""
        self._inherited_bytes = self._used_bytes = parent._used_bytes

    def get_warning(self) -> str:
        """Return the line that is appended to a command's stderr while the limit is exceeded."""
        limit = f"disk_mb={self._max_bytes >> 20}"
        return f"No space left on device: the workspace exceeds {limit}\n" * self._is_full

    @asynccontextmanager
    async def monitor_job(self) -> AsyncIterator[None]:
        """Measure the usage periodically during the block, and once after it."""
        if self._monitor is None or self._monitor.done():
            self._monitor = asyncio.create_task(self._poll_usage())
        self._active_job_count += 1
        start_time = monotonic()
        try:
            yield
        finally:
            self._active_job_count -= 1
            self._has_unmeasured_job = True
        # After a short job, the monitor measures it, so that the job is not delayed.
        if self._is_full or monotonic() - start_time > self._interval_seconds:
            await self.measure_usage()

    async def reserve_bytes(self, byte_count: int, path: str) -> None:
        """Account for a write to `path`. Raises `OSError` if it would exceed the limit."""
        if self._used_bytes + byte_count > self._max_bytes:
            await self.measure_usage()
            if self._used_bytes + byte_count > self._max_bytes:
                raise OSError(errno.ENOSPC, f"exceeds disk_mb={self._max_bytes >> 20}", path)
        self._used_bytes += byte_count

    async def measure_usage(self) -> None:
        """Measure the usage now, and enforce the limit."""
        start_time = monotonic()
        size = await self._get_size()
        interval = (monotonic() - start_time) * _INTERVAL_PER_MEASUREMENT_SECOND
        self._interval_seconds = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        was_full, previous_bytes = self._is_full, self._used_bytes
        # The engine reports a negative size if a file disappeared during its traversal.
        self._used_bytes = self._inherited_bytes + size if size >= 0 else previous_bytes
        self._is_full = self._used_bytes > self._max_bytes
        if self._is_full != was_full:
            self._driver.evaluate_script(b"_si2ca_disk_full=" + b"1" * self._is_full)
        if self._is_full and (
            not was_full or self._used_bytes > previous_bytes + _GROWTH_TOLERANCE_BYTES
        ):
            self._driver.kill_all_processes()

    async def stop_monitor(self) -> None:
        if self._monitor:
            self._monitor.cancel()
            await asyncio.wait([self._monitor])

    async def _poll_usage(self) -> None:
        idle_deadline = 0.0
        while self._active_job_count or self._has_unmeasured_job or self._driver.allows_background:
            await asyncio.sleep(self._interval_seconds)
            if self._active_job_count or self._has_unmeasured_job or monotonic() > idle_deadline:
                self._has_unmeasured_job = False
                with suppress(InfrastructureError):  # The next job reports an engine failure.
                    await self.measure_usage()
                idle_deadline = monotonic() + _MAX_INTERVAL_SECONDS
