"""The si2ca side of the connection to one worker, and the jobs that it carries."""

from __future__ import annotations

import asyncio
import time
from typing import Any, Callable, Protocol

from si2ca.core.errors import InfrastructureError
from si2ca.core.verifier import framing, messages


class FrameSource(Protocol):
    """A byte stream that a coroutine reads."""

    async def readexactly(self, size: int, /) -> bytes:
        """Read `size` bytes. Raises `EOFError` or `OSError` if the peer has exited."""


async def read_frame(source: FrameSource) -> bytes:
    """Read one length-prefixed frame from `source`."""
    size = int.from_bytes(await source.readexactly(framing.HEADER_BYTES), "big")
    return await source.readexactly(size)


class WorkerChannel(Protocol):
    """A byte stream that is connected to a worker, which has started and is idle."""

    def set_receiver(self, on_data: Callable[[bytes], None], on_eof: Callable[[], None]) -> None:
        """Have the event loop call `on_data` with all later bytes, and `on_eof` after them."""

    def send(self, data: bytes) -> None:
        """Send `data` without blocking. The worker has read all earlier data."""

    async def close(self) -> None:
        """Terminate the worker."""


class ResultReceiver(Protocol):
    """The methods of `asyncio.Future` that a job calls."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class Job:
    """A request, and the future of its decoded response. A job is canceled if that is done."""

    connection: WorkerConnection | None = None
    """The worker to which the job was last sent."""
    may_share_batch = True
    _encoded_request = b""

    def __init__(
        self,
        request: dict[str, Any],
        decode: Callable[[dict[str, Any]], Any],
        future: ResultReceiver,
    ) -> None:
        self._request, self._decode, self.future = request, decode, future

    def encode_request(self) -> bytes:
        """Encode the request on first use, so that queued jobs hold no copy of their tests."""
        self._encoded_request = self._encoded_request or framing.encode_json(self._request)
        return self._encoded_request

    def set_response(self, response: dict[str, Any]) -> None:
        try:
            if not self.future.done():
                self.future.set_result(self._decode(response))
        except InfrastructureError as error:
            self.set_error(error)

    def set_error(self, error: BaseException) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class WorkerConnection:
    """Sends batches of jobs to a worker, and reports its replies and its failure on the loop.

    Args:
        channel: The stream to the worker.
        heartbeat_timeout: The seconds without a message after which a busy worker has failed.
        on_reply: Called with this connection and each message other than a heartbeat.
        on_failure: Called with this connection and an `EOFError` if the worker exits, or with an
            `InfrastructureError` if it times out or sends a malformed message.
    """

    def __init__(
        self,
        channel: WorkerChannel,
        heartbeat_timeout: float,
        on_reply: Callable[[WorkerConnection, dict[str, Any]], None],
        on_failure: Callable[[WorkerConnection, Exception], None],
    ) -> None:
        self.jobs: list[Job] = []
        """The jobs that the worker has received, and has neither answered nor handed back."""
        self.has_replied = self.is_detached = False
        self.is_paused = False
        """Whether the event loop has stopped reading, so that a thread can."""
        self.channel, self._heartbeat_timeout = channel, heartbeat_timeout
        self._on_reply, self._on_failure = on_reply, on_failure
        self._buffer = bytearray()
        self._last_message_time = 0.0
        self._check_heartbeat()
        channel.set_receiver(self.receive_data, lambda: on_failure(self, EOFError()))

    def send_jobs(self, jobs: list[Job]) -> None:
        """Send `jobs` to the idle worker."""
        requests = []
        for job in jobs:
            job.connection = self
            requests.append(job.encode_request())
        self._last_message_time, self.jobs = time.monotonic(), jobs
        self.channel.send(messages.encode_batch(requests))

    def detach(self) -> None:
        """Stop reporting replies and timeouts."""
        self.is_detached = True
        self._heartbeat_timer.cancel()

    def receive_data(self, data: bytes) -> None:
        buffer, start = self._buffer, framing.HEADER_BYTES
        buffer += data
        self._last_message_time = time.monotonic()
        while buffer and not self.is_detached:
            end = start + int.from_bytes(buffer[:start], "big")
            if len(buffer) < end:
                return
            frame = bytes(buffer[start:end])
            del buffer[:end]
            try:
                if reply := messages.decode_reply(frame):
                    self._on_reply(self, reply)
                    self.has_replied = True
            except InfrastructureError as error:
                self._on_failure(self, error)

    def _check_heartbeat(self) -> None:
        silent_seconds = time.monotonic() - self._last_message_time if self.jobs else 0
        if (delay := self._heartbeat_timeout - silent_seconds) > 0:
            loop = asyncio.get_running_loop()
            self._heartbeat_timer = loop.call_later(delay, self._check_heartbeat)
        else:
            error = InfrastructureError("the verifier timed out before it returned a grade")
            self._on_failure(self, error)
