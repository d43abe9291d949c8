"""Remote access to the driver's ledger: the client on a node, and the server on the driver.

A Ray actor cannot call the driver, so the client queues its requests and the driver polls them.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import count
from typing import Any, Literal, NamedTuple

from si2ca.core.events import emit_event
from si2ca.core.interfaces.usage import Usage
from si2ca.core.rollout.ledger import Ledger

RpcMethod = Literal[
    "get_record", "put_records", "lock_key", "reserve_budget", "release", "emit_event"
]


class RpcRequest(NamedTuple):
    """A request from a node to the driver."""

    request_id: int
    method: RpcMethod
    arguments: tuple[Any, ...]


class RemoteLedger(Ledger):
    """The client: forwards a node's ledger calls to the driver."""

    def __init__(self, has_budget: bool) -> None:
        self._has_budget = has_budget
        self._request_ids = count()
        self._queue: asyncio.Queue[RpcRequest] = asyncio.Queue()
        self._pending_responses: dict[int, asyncio.Future[Any]] = {}

    async def get_requests(self) -> list[RpcRequest]:
        """Wait until a request is queued, then dequeue and return all of them."""
        first = await self._queue.get()
        return [first, *(self._queue.get_nowait() for _ in range(self._queue.qsize()))]

    def deliver_response(self, request_id: int, response: object) -> None:
        """Complete a pending request with the driver's result or exception."""
        future = self._pending_responses.pop(request_id, None)
        if future is None or future.done():
            return
        if isinstance(response, Exception):
            future.set_exception(response)
        else:
            future.set_result(response)

    def send_request(self, method: RpcMethod, *arguments: Any) -> int:
        """Queue a request without waiting for a response, and return its id."""
        request_id = next(self._request_ids)
        self._queue.put_nowait(RpcRequest(request_id, method, arguments))
        return request_id

    async def get_record(self, key: str) -> str | None:
        record: str | None = await self._wait_for_response(self.send_request("get_record", key))
        return record

    async def put_records(
        self, records: Mapping[str, str], usage_by_purpose: Mapping[str, Usage] = {}
    ) -> None:
        await self._wait_for_response(self.send_request("put_records", records, usage_by_purpose))

    def lock_key(self, key: str) -> AbstractAsyncContextManager[None]:
        return self._enter_remote_context("lock_key", key)

    def reserve_budget(
        self, get_upper_bound: Callable[[], Usage]
    ) -> AbstractAsyncContextManager[None]:
        if not self._has_budget:
            return nullcontext()
        return self._enter_remote_context("reserve_budget", get_upper_bound())

    @asynccontextmanager
    async def _enter_remote_context(
        self, method: RpcMethod, argument: object
    ) -> AsyncIterator[None]:
        request_id = self.send_request(method, argument)
        try:
            await self._wait_for_response(request_id)
            yield
        finally:
            self._pending_responses.pop(request_id, None)
            self.send_request("release", request_id)

    def _wait_for_response(self, request_id: int) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        return self._pending_responses.setdefault(request_id, future)


class LedgerServer:
    """The server: executes one node's requests on the driver's ledger."""

    def __init__(self, ledger: Ledger, send_response: Callable[[int, object], object]) -> None:
        self._ledger = ledger
        self._send_response = send_response
        self._handlers: dict[int, asyncio.Task[None]] = {}

    def dispatch_request(self, request: RpcRequest) -> None:
        """Start handling a request, without waiting for it."""
        if request.method == "emit_event":
            event, fields = request.arguments
            emit_event(event, **fields)
        elif request.method == "release":
            if handler := self._handlers.get(request.arguments[0]):
                handler.cancel()
        else:
            handler = asyncio.create_task(self._handle_request(request))
            self._handlers[request.request_id] = handler
            handler.add_done_callback(lambda _: self._handlers.pop(request.request_id))

    def close(self) -> None:
        """Release the node's locks and reservations, so that a lost node blocks no other node."""
        for handler in self._handlers.values():
            handler.cancel()

    async def _handle_request(self, request: RpcRequest) -> None:
        request_id, method, arguments = request
        try:
            if method in ("get_record", "put_records"):
                self._send_response(request_id, await getattr(self._ledger, method)(*arguments))
                return
            (argument,) = arguments
            if method == "lock_key":
                context = self._ledger.lock_key(argument)
            else:
                context = self._ledger.reserve_budget(lambda: argument)
            async with context:
                self._send_response(request_id, None)
                await asyncio.Event().wait()  # A `release` request cancels this wait.
        except Exception as error:
            self._send_response(request_id, error)
