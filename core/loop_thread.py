"""The thread that runs a sandbox's event loop for blocking callers."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

from si2ca.core.async_sandbox import AsyncSandbox
from si2ca.core.errors import InfrastructureError

T = TypeVar("T")


class EventLoopThread:
    """Runs the event loop of an `AsyncSandbox` and its forks in a thread, for blocking callers."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._root_sandbox, self._sandboxes = sandbox, {sandbox}
        self.owner_pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._submit_lock = threading.RLock()
        self._pending_tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._thread = threading.Thread(target=self._run_loop, name="si2ca-sandbox", daemon=True)
        self._thread.start()

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the loop and return its result. `KeyboardInterrupt` cancels it."""
        if os.getpid() != self.owner_pid:
            coroutine.close()
            raise InfrastructureError(
                "a sandbox cannot be used after a fork: create one in each process"
            )
        with self._submit_lock:
            if self._closed:
                coroutine.close()
                raise InfrastructureError("the sandbox is closed")
            future = asyncio.run_coroutine_threadsafe(self._track_task(coroutine), self._loop)
        try:
            return future.result()
        except BaseException:
            if future.cancelled():
                raise InfrastructureError("the sandbox was closed during the call") from None
            future.cancel()
            raise

    def add_sandbox(self, sandbox: AsyncSandbox) -> None:
        """Keep the thread running until `sandbox` is closed too."""
        with self._submit_lock:
            self._sandboxes.add(sandbox)

    def close_sandbox(self, sandbox: AsyncSandbox) -> None:
        """Close `sandbox`, and stop the thread if it was the last one."""
        if os.getpid() != self.owner_pid:
            return
        future = None
        with self._submit_lock:
            if len(self._sandboxes) > 1:
                self._sandboxes.remove(sandbox)
                future = asyncio.run_coroutine_threadsafe(sandbox.close(), self._loop)
        if future is None:
            self.close()
        elif threading.current_thread() is not self._thread:  # The garbage collector runs anywhere.
            with suppress(CancelledError):  # Another thread closed the last sandbox.
                future.result()

    def close(self) -> None:
        """Cancel pending calls, close the sandboxes and stop the thread; a no-op after a fork."""
        if os.getpid() == self.owner_pid:
            with self._submit_lock:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    async def _track_task(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._pending_tasks.add(task)
        try:
            return await coroutine
        finally:
            self._pending_tasks.remove(task)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
            runner.run(self._shut_down())

    async def _shut_down(self) -> None:
        for task in self._pending_tasks:
            task.cancel()
        await asyncio.gather(*self._pending_tasks, return_exceptions=True)
        await self._root_sandbox.close_with_forks()
