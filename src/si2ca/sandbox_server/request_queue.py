"""Bounds the requests that wait and run, and keeps their connections from timing out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from si2ca.core.errors import InfrastructureError
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import make_json_response
from si2ca.core.verifier.cpp import CompilerUnavailableError

T = TypeVar("T")

RETRY_STATUS = 504
"""The only status that verl's client retries. It scores any other error as a failed test."""
KEEPALIVE_INTERVAL_SECONDS = 5.0
_MAX_PENDING_BYTES = 1 << 30


class RequestQueue:
    """Runs jobs in order of arrival, `worker_count` at a time, and holds `max_pending` at most."""

    def __init__(self, worker_count: int, max_pending: int) -> None:
        self.completed_count = self.rejected_count = 0
        self._semaphore = asyncio.Semaphore(worker_count)
        self._max_pending = max_pending
        self._pending_count = self._pending_bytes = 0

    async def run_job(self, request: web.Request, job: Callable[[], Awaitable[T]]) -> T:
        """Wait for a worker, and run `job`. It is repeated once if the executor fails.

        Raises:
            HttpError: The queue is full, or the client has disconnected.
            InfrastructureError: The executor failed twice.
        """
        if self._pending_count >= self._max_pending or self._pending_bytes > _MAX_PENDING_BYTES:
            self.rejected_count += 1
            raise HttpError(RETRY_STATUS, "the server is overloaded; retry the request")
        body_bytes = request.content.total_bytes
        self._pending_count += 1
        self._pending_bytes += body_bytes
        try:
            async with self._semaphore:
                if request.transport is None:
                    raise HttpError(RETRY_STATUS, "the client disconnected")
                try:
                    result = await job()
                except CompilerUnavailableError:
                    raise
                except InfrastructureError:
                    result = await job()
                self.completed_count += 1
                return result
        finally:
            self._pending_count -= 1
            self._pending_bytes -= body_bytes


async def respond_with_keepalive(
    request: web.Request, result: Awaitable[object], format_error: Callable[[str], object]
) -> web.StreamResponse:
    """Send `result` as JSON, preceded by a space for every interval in which it is not ready.

    verl's timeout applies to each read, so it never expires while a request is queued. The first
    space commits the status 200, so a later `HttpError` is sent as `format_error(message)`.
    """
    task = asyncio.ensure_future(result)
    try:
        if (await asyncio.wait([task], timeout=KEEPALIVE_INTERVAL_SECONDS))[0]:
            return make_json_response(task.result())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        with suppress(ConnectionError):
            await response.prepare(request)
            while not task.done():
                await response.write(b" ")
                await asyncio.wait([task], timeout=KEEPALIVE_INTERVAL_SECONDS)
            error = task.exception()
            body = format_error(error.message) if isinstance(error, HttpError) else task.result()
            await response.write_eof(to_json(body))
        return response
    finally:
        task.cancel()
