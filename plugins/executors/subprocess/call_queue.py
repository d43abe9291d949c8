"""Orders the calls that wait for the supervisor, so that code cannot delay its own limits."""

from __future__ import annotations

import time
from collections import deque
from typing import Callable

_SLOW_CALL_SECONDS = 0.001
_BURST_GAP_SECONDS, _MAX_BURST_SECONDS = 0.005, 1


class CallQueue:
    """Serves the processes that enforce limits first.

    They make many calls in a row to measure a process tree. After a slow untrusted call, the queue
    waits for each next one of them, for a bounded time, instead of serving an untrusted call.
    """

    def __init__(self) -> None:
        self._trusted_calls: deque[Callable[[], None]] = deque()
        self._untrusted_calls: deque[Callable[[], None]] = deque()
        self._burst_deadline = self._resume_time = 0.0

    def add_call(self, serve_call: Callable[[], None], is_trusted: bool) -> None:
        (self._trusted_calls if is_trusted else self._untrusted_calls).append(serve_call)

    def get_wait_seconds(self, max_seconds: float) -> float:
        """Return how long the supervisor may sleep before `serve_next` has a call to serve."""
        if self._trusted_calls:
            return 0
        if self._untrusted_calls:
            return max(self._resume_time - time.monotonic(), 0)
        return max_seconds

    def serve_next(self) -> None:
        """Serve one call, if any is due."""
        start_time = time.monotonic()
        if self._untrusted_calls and start_time >= self._resume_time and not self._trusted_calls:
            self._untrusted_calls.popleft()()
            end_time = time.monotonic()
            is_slow = end_time - start_time > _SLOW_CALL_SECONDS
            self._burst_deadline = end_time + _MAX_BURST_SECONDS * is_slow
        elif self._trusted_calls:
            self._trusted_calls.popleft()()
            self._resume_time = min(time.monotonic() + _BURST_GAP_SECONDS, self._burst_deadline)
