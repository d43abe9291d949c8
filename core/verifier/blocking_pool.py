"""A verifier pool that also serves blocking threads, without running a coroutine for them."""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress
from typing import Any, Callable, Protocol, cast

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import Grade, Tests
from si2ca.core.verifier import framing, messages
from si2ca.core.verifier.connection import Job, WorkerChannel, WorkerConnection
from si2ca.core.verifier.cpp import is_cpp_program
from si2ca.core.verifier.pool import CLOSED_MESSAGE, VerifierPool

_DIRECT_READ_TIMEOUT_SECONDS = 1


class SharedChannel(WorkerChannel, Protocol):
    """A channel on which any thread may call `send`, and which the loop can stop reading."""

    def set_loop_reading(self, is_enabled: bool) -> None:
        """Pause or resume the calls of the receiver. Call this on the loop."""

    def receive_blocking(self, timeout: float) -> bytes:
        """Read while the loop does not. The result is empty at a timeout, an error or EOF."""


class BlockingVerifierPool(VerifierPool):
    """A pool of `SharedChannel`s, with one method that is called from other threads.

    A thread that finds an idle worker sends its job itself. If the worker's last job also came from
    a thread, it reads the reply too, so the event loop does not wake up. Every other case goes
    through the loop. No lock is needed: a thread only appends to the queue and pops from or appends
    to the idle list, which are atomic operations, and checks the other side's state afterward.
    """

    def verify_from_thread(self, code: str, tests: Tests) -> Grade | None:
        """Grade `code` while another thread runs the loop. See `Executor.verify_from_thread`."""
        loop = self._loop
        if loop is None or not tests or is_cpp_program(code):
            return None
        future = _BlockingFuture()
        job = Job(messages.build_grading_request(code, tests), messages.decode_grade, future)
        try:
            if connection := self._pop_idle_connection():
                self._send_from_thread(loop, connection, job)
            else:
                self._queue.append(job)
            if self._queue and (self._idle_connections or self._worker_count < self._max_workers):
                _call_on_loop(loop, self._dispatch_jobs)
            if self._loop is None and not future.done():
                raise InfrastructureError(CLOSED_MESSAGE)
            grade: Grade = future.wait_for_result()
        except BaseException:
            _call_on_loop(loop, self._cancel_job, job)
            raise
        return grade

    def _send_from_thread(
        self, loop: asyncio.AbstractEventLoop, connection: WorkerConnection, job: Job
    ) -> None:
        is_paused = connection.is_paused
        connection.send_jobs([job])
        if connection.is_detached:
            _call_on_loop(loop, self._handle_failure, connection, EOFError())
        elif is_paused:
            channel = cast(SharedChannel, connection.channel)
            data = channel.receive_blocking(_DIRECT_READ_TIMEOUT_SECONDS)
            if response := _extract_only_response(data):
                connection.jobs = []
                self._idle_connections.append(connection)
                job.set_response(response)
            else:
                _call_on_loop(loop, _resume_reading, connection, data)

    def _send_jobs(self, connection: WorkerConnection, jobs: list[Job]) -> None:
        if connection.is_paused:
            _resume_reading(connection, b"")
        connection.send_jobs(jobs)

    def _release_connection(self, connection: WorkerConnection, last_job: Job) -> None:
        if type(last_job.future) is _BlockingFuture and not self._queue:
            connection.is_paused = True
            cast(SharedChannel, connection.channel).set_loop_reading(False)
        self._idle_connections.append(connection)


class _BlockingFuture:
    """A future for one waiting thread, at a fraction of the cost of `concurrent.futures`."""

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._lock = threading.Lock()
        self._lock.acquire()

    def done(self) -> bool:
        return bool(self._outcomes)

    def set_result(self, result: Any, error: BaseException | None = None) -> None:
        """Store the outcome. If two threads do so, the first one counts."""
        self._outcomes.append(outcome := (result, error))
        if self._outcomes[0] is outcome:
            self._lock.release()

    def set_exception(self, error: BaseException) -> None:
        self.set_result(None, error)

    def wait_for_result(self) -> Any:
        self._lock.acquire()
        result, error = self._outcomes[0]
        if error:
            raise error
        return result


def _extract_only_response(data: bytes) -> Any:
    """Return the response in `data`, if that is exactly one reply from a reusable worker."""
    header, frame = data[: framing.HEADER_BYTES], data[framing.HEADER_BYTES :]
    if not frame or int.from_bytes(header, "big") != len(frame):
        return None
    reply = messages.decode_reply(frame)
    responses = reply.get("responses")
    is_complete = reply.get("state") == "idle" and type(responses) is list and len(responses) == 1
    return responses[0] if is_complete and responses else None


def _resume_reading(connection: WorkerConnection, data: bytes) -> None:
    if not connection.is_detached:
        connection.is_paused = False
        cast(SharedChannel, connection.channel).set_loop_reading(True)
        connection.receive_data(data)


def _call_on_loop(
    loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object
) -> None:
    with suppress(RuntimeError):  # The loop is closed, and so is the pool.
        loop.call_soon_threadsafe(function, *arguments)
