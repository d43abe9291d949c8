"""Replica selection, adaptive concurrency and retries. No other layer retries transient errors."""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import TypeVar

from si2ca._plugins.models.litellm.errors import TIMED_OUT, UNREACHABLE, RequestError
from si2ca.core.events import emit_event
from si2ca.core.values import compute_hash

T = TypeVar("T")

INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 30.0
_MAX_RETRY_AFTER_SECONDS = 600
_COOLDOWN_SECONDS = 30
_MAX_ATTEMPTS_WHEN_DOWN = 3
# How many attempts each error counts as. A rate limit can last minutes, so it gets more retries. A
# timeout has already taken minutes and may be billed, so it gets fewer.
_ATTEMPT_WEIGHTS = {429: 0.5, TIMED_OUT: 3.0}


class Replica:
    """One server. Its concurrency limit is halved on HTTP 429 and grows additively on success."""

    def __init__(self, base_url: str, max_concurrency: int) -> None:
        self.base_url = base_url
        self.concurrency_limit = float(max_concurrency)
        self.down_until = 0.0
        self._max_concurrency = max_concurrency
        self._in_flight = self._decrease_count = 0
        self._paused_until = 0.0
        self._slot_released = asyncio.Event()

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        await self._wait_for_slot()
        self._in_flight += 1
        decrease_count = self._decrease_count
        try:
            yield
            self.concurrency_limit = min(
                self._max_concurrency, self.concurrency_limit + 1 / self.concurrency_limit
            )
        except RequestError as error:
            if error.status == UNREACHABLE:
                self.down_until = monotonic() + _COOLDOWN_SECONDS
            if error.is_retryable and error.retry_after <= _MAX_RETRY_AFTER_SECONDS:
                self._paused_until = max(self._paused_until, monotonic() + error.retry_after)
            # Requests that started before the last decrease must not decrease the limit again.
            if error.status == 429 and decrease_count == self._decrease_count:
                self._decrease_count += 1
                self.concurrency_limit = max(1, min(self.concurrency_limit, self._in_flight) / 2)
            raise
        finally:
            self._in_flight -= 1
            self._slot_released.set()

    async def _wait_for_slot(self) -> None:
        while True:
            if (pause_seconds := self._paused_until - monotonic()) > 0:
                await asyncio.sleep(pause_seconds)
            elif self._in_flight >= math.floor(self.concurrency_limit):
                self._slot_released.clear()
                await self._slot_released.wait()
            else:
                return


class LoadBalancer:
    """Distributes requests over replicas. A task uses the same replica while it is reachable."""

    def __init__(self, base_urls: Sequence[str], max_concurrency: int, max_attempts: int) -> None:
        self._replicas = [Replica(base_url, max_concurrency) for base_url in base_urls or [""]]
        self._max_attempts = max_attempts
        self._success_count = 0
        self._success_count_at_last_failure: int | None = None

    async def send_with_retries(self, task_id: str, send: Callable[[str], Awaitable[T]]) -> T:
        """Await `send(base_url)`, retrying transient errors with exponential backoff."""
        attempts_used, previous_success_count, backoff_seconds = (
            0.0,
            self._success_count,
            INITIAL_BACKOFF_SECONDS,
        )
        while True:
            replica = self._select_replica(task_id)
            try:
                async with replica.acquire_slot():
                    response = await send(replica.base_url)
            except RequestError as error:
                if not error.is_retryable or error.retry_after > _MAX_RETRY_AFTER_SECONDS:
                    raise
                # HTTP 429 does not count as an attempt while other requests are succeeding.
                if error.status != 429 or previous_success_count == self._success_count:
                    attempts_used += _ATTEMPT_WEIGHTS.get(error.status, 1)
                previous_success_count = self._success_count
                if attempts_used >= self._get_max_attempts(error):
                    self._success_count_at_last_failure = self._success_count
                    raise
                emit_event(
                    "retry",
                    task_id=task_id,
                    status=error.status,
                    limit=int(replica.concurrency_limit),
                )
                await asyncio.sleep(backoff_seconds * random.uniform(0.5, 1))
                backoff_seconds = min(MAX_BACKOFF_SECONDS, 2 * backoff_seconds)
            else:
                self._success_count += 1
                return response

    def _select_replica(self, task_id: str) -> Replica:
        if len(self._replicas) == 1:
            return self._replicas[0]
        # Rendezvous hashing: adding or losing a replica reassigns only that replica's tasks.
        now = monotonic()
        return min(
            self._replicas,
            key=lambda replica: (
                max(replica.down_until, now),
                compute_hash(task_id, replica.base_url),
            ),
        )

    def _get_max_attempts(self, error: RequestError) -> int:
        never_reached = error.status == UNREACHABLE and not self._success_count
        if never_reached or self._success_count_at_last_failure == self._success_count:
            return min(self._max_attempts, _MAX_ATTEMPTS_WHEN_DOWN + len(self._replicas) - 1)
        return self._max_attempts
