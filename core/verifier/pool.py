"""The si2ca side of the verifier: a queue of jobs, and the pool of workers that serves it."""

from __future__ import annotations

import asyncio
import os
import sys
from collections import deque
from contextlib import suppress
from typing import Any, Awaitable, Callable, Coroutine

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import CommandResult, Grade, Limits, Tests
from si2ca.core.verifier import messages
from si2ca.core.verifier.connection import Job, WorkerChannel, WorkerConnection
from si2ca.core.verifier.cpp import is_cpp_program, prepare_solution

_MAX_BATCH_SIZE = 16
_MAX_BATCH_BYTES = 256 << 10
CLOSED_MESSAGE = "the executor was closed during the call"


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class VerifierPool:
    """Grades solutions concurrently on reusable workers, which are started on demand.

    Jobs that wait for a worker are sent in batches, which share the cost of two messages. A worker
    hands the rest of a batch back as soon as one job is slow, so no job waits behind a slow one.

    Args:
        start_worker: Starts a worker, and returns the channel to it.
        limits: The workers' limits, which determine how long to wait for a heartbeat.
        max_workers: The maximum number of workers.
    """

    def __init__(
        self, start_worker: Callable[[], Awaitable[WorkerChannel]], limits: Limits, max_workers: int
    ) -> None:
        self._start_worker, self._max_workers = start_worker, max_workers
        self._loop: asyncio.AbstractEventLoop | None = None
        """None before the first job, and after `close`."""
        self._queue: deque[Job] = deque()
        self._connections: set[WorkerConnection] = set()
        self._idle_connections: list[WorkerConnection] = []
        self._worker_count = 0
        """Includes the workers that are starting or terminating."""
        self._starting_jobs: dict[asyncio.Task[None], Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # A worker that hangs in C code sends no heartbeat until it reaches its CPU limit.
        self._heartbeat_timeout = 60 + 20 * limits.cpu_seconds

    async def verify(self, code: str, tests: Tests) -> Grade:
        """Grade `code` on a worker. Raises `InfrastructureError` if the worker fails."""
        if not tests:
            return Grade.from_failure("no_tests", detail="there are no tests")
        if is_cpp_program(code):
            if isinstance(solution := await prepare_solution(self.run_program, code, tests), Grade):
                return solution
            code = solution
        request = messages.build_grading_request(code, tests)
        grade: Grade = await self._run_job(request, messages.decode_grade)
        return grade

    async def run_program(
        self, code: str, stdin: str = "", *, timeout: float = 60, memory_mb: int | None = None
    ) -> CommandResult:
        """Run a Python script on a worker. See `Executor.run_program`."""
        request = {"code": code, "stdin": stdin, "timeout": timeout, "memory_mb": memory_mb}
        result: CommandResult = await self._run_job(request, messages.decode_output)
        return result

    async def close(self) -> None:
        """Terminate all workers. Pending jobs raise `InfrastructureError`."""
        self._loop = None
        jobs = list(self._starting_jobs.values())
        for task in self._starting_jobs:
            task.cancel()
        for connection in list(self._connections):
            jobs += self._retire_worker(connection)
        while self._queue:
            jobs.append(self._queue.popleft())
        for job in jobs:
            job.set_error(InfrastructureError(CLOSED_MESSAGE))
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run_job(self, request: dict[str, Any], decode: Callable[..., Any]) -> Any:
        self._loop = self._loop or asyncio.get_running_loop()
        future = self._loop.create_future()
        job = Job(request, decode, future)
        if not self._queue and (connection := self._pop_idle_connection()):
            self._send_jobs(connection, [job])
        else:
            self._queue.append(job)
            self._dispatch_jobs()
        try:
            return await future
        except asyncio.CancelledError:
            self._cancel_job(job)
            raise

    def _cancel_job(self, job: Job) -> None:
        job.set_error(InfrastructureError("the call was canceled"))
        if job.connection:
            self._retire_if_abandoned(job.connection)

    def _retire_if_abandoned(self, connection: WorkerConnection) -> None:
        if connection.jobs and all(job.future.done() for job in connection.jobs):
            self._retire_worker(connection)

    def _dispatch_jobs(self) -> None:
        """Send queued jobs to idle workers, and start more workers if the limit allows it."""
        while self._queue and self._loop:
            if self._queue[0].future.done():
                self._queue.popleft()
            elif connection := self._pop_idle_connection():
                self._send_jobs(connection, self._pop_batch())
            elif self._worker_count < self._max_workers:
                self._add_worker(self._queue.popleft())
            else:
                return

    def _pop_idle_connection(self) -> WorkerConnection | None:
        try:
            return self._idle_connections.pop() if self._idle_connections else None
        except IndexError:  # Another thread took the last one.
            return None

    def _send_jobs(self, connection: WorkerConnection, jobs: list[Job]) -> None:
        connection.send_jobs(jobs)

    def _release_connection(self, connection: WorkerConnection, last_job: Job) -> None:
        self._idle_connections.append(connection)

    def _pop_batch(self) -> list[Job]:
        """Remove jobs from the queue, at most one worker's share of them."""
        queue = self._queue
        max_size = min(len(queue) // self._max_workers, _MAX_BATCH_SIZE)
        jobs = [queue.popleft()]
        total_bytes = len(jobs[0].encode_request())
        while len(jobs) < max_size and jobs[0].may_share_batch and queue[0].may_share_batch:
            total_bytes += len(queue[0].encode_request())
            if total_bytes > _MAX_BATCH_BYTES or queue[0].future.done():
                break
            jobs.append(queue.popleft())
        return jobs

    def _handle_reply(self, connection: WorkerConnection, reply: dict[str, Any]) -> None:
        """Finish the jobs that `reply` answers, and requeue those that the worker handed back."""
        if "error" in reply:
            raise InfrastructureError(f"the verifier could not start: {reply['error']}")
        jobs, responses = connection.jobs, reply.get("responses")
        if "crash" in reply:
            responses = [reply["crash"]] if len(jobs) == 1 else []
            for job in jobs:  # The reply does not say which job of a batch is the cause.
                job.may_share_batch = False
        if not jobs or type(responses) is not list:
            raise InfrastructureError(messages.MALFORMED_REPLY_MESSAGE)
        state, answered_count = reply.get("state"), len(responses)
        retained_end = answered_count + (state == "busy")
        connection.jobs = jobs[answered_count:retained_end]
        self._queue.extendleft(reversed(jobs[retained_end:]))
        if state == "idle":
            self._release_connection(connection, jobs[-1])
        elif connection.jobs:
            self._retire_if_abandoned(connection)
        else:
            self._retire_worker(connection)
        self._dispatch_jobs()
        for job, response in zip(jobs, responses):
            job.set_response(response)

    def _handle_failure(self, connection: WorkerConnection, error: Exception) -> None:
        jobs = self._retire_worker(connection)
        if len(jobs) > 1:
            for job in jobs:
                job.may_share_batch = False
            self._queue.extendleft(reversed(jobs))
            self._dispatch_jobs()
        elif jobs and not isinstance(error, EOFError):
            jobs[0].set_error(error)
        elif jobs and connection.has_replied and self._loop:
            self._add_worker(jobs[0])  # The worker may have exited while it was idle.
        elif jobs:
            jobs[0].set_error(InfrastructureError("the verifier exited before it returned a grade"))

    def _add_worker(self, job: Job) -> None:
        """Start a worker whose first job is `job`. That job fails if the worker cannot start."""

        async def start_worker() -> None:
            try:
                channel = await self._start_worker()
            except OSError as error:
                job.set_error(InfrastructureError(f"the verifier could not start: {error}"))
                return
            except Exception as error:
                job.set_error(error)
                return
            self._worker_count += 1
            connection = WorkerConnection(
                channel, self._heartbeat_timeout, self._handle_reply, self._handle_failure
            )
            self._connections.add(connection)
            if job.future.done():
                self._idle_connections.append(connection)
            else:
                connection.send_jobs([job])

        self._worker_count += 1
        self._starting_jobs[self._create_task(start_worker())] = job

    def _retire_worker(self, connection: WorkerConnection) -> list[Job]:
        """Terminate a worker in the background, unless that has begun, and return its jobs."""
        if not connection.is_detached:
            connection.detach()
            self._connections.remove(connection)
            with suppress(ValueError):
                self._idle_connections.remove(connection)
            self._create_task(connection.channel.close())
        jobs, connection.jobs = connection.jobs, []
        return jobs

    def _create_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine`, and release one unit of `_worker_count` when it ends."""

        def release_worker(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self._starting_jobs.pop(task, None)
            self._worker_count -= 1
            self._dispatch_jobs()

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(release_worker)
        return task
