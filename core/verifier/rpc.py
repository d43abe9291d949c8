"""Remote procedure calls between the tester and the solution, nested in both directions."""

from __future__ import annotations

import _thread
import importlib
import sys
from typing import Any, Callable

from si2ca.core.verifier import framing, proxies
from si2ca.core.verifier.codec import ObjectCodec
from si2ca.core.verifier.verdicts import VerdictError, get_solution_line_number

_MAX_MESSAGE_BYTES = 128 << 20


def _raise_recursion_limit() -> int:
    """Allow serializing data that is nested as deeply as `==` supports; return the old limit."""
    limit = sys.getrecursionlimit()
    if limit < 1 << 30:
        sys.setrecursionlimit(limit + 5000)
    return limit


def _call_special_method(target: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "__call__":
        return target(*args, **dict(kwargs))
    if name not in proxies.SPECIAL_METHODS:
        raise AttributeError(name)
    return getattr(type(target), name)(target, *args)


def _is_always_true(target: Any, method: str) -> bool:
    """Return whether `method`, such as `__eq__`, is true even for a newly created `object()`."""
    try:
        return getattr(target, method)(object()) is True
    except Exception:
        return False


def _copy_object(target: Any, deep: bool) -> Any:
    return getattr(importlib.import_module("copy"), "deepcopy" if deep else "copy")(target)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, *args: target(*args),
    "special": _call_special_method,
    "get": getattr,
    "set": setattr,
    "delete": delattr,
    "data": proxies.to_builtin_collection,
    "copy": _copy_object,
    "is_always_true": _is_always_true,
    "resume": lambda it, method, value: it.send(value) if method == "send" else it.throw(value),
    "await": lambda coroutine: importlib.import_module("asyncio").run(coroutine),
}


class RpcEndpoint:
    """One end of a connection. The tester's end `is_guarded`: it does not trust its peer."""

    is_guarded = False

    def __init__(self, fd: int) -> None:
        self.closed = False
        self.codec = ObjectCodec(self)
        self.remote_error_lines: dict[int, int] = {}
        """For the `id` of each exception from the peer, the solution line that raised it."""
        self.request_depth = 0
        """The number of nested requests from this endpoint that await a response."""
        self._fd = fd
        self._lock = _thread.RLock()
        self._decoding = False

    def send_request(self, operation: str, target: Any, *arguments: Any) -> Any:
        """Run `operation` in the peer, on the object behind the proxy `target` or on no object."""
        handle = None if target is None else self.codec.get_handle(target)
        with self._lock:
            self._send_message(operation, handle, arguments)
            return self.wait_for_response()

    def wait_for_response(self) -> Any:
        """Handle the peer's requests until it sends a return value or an exception."""
        self.request_depth += 1
        try:
            while True:
                operation, handle_or_line, value = self._receive_message()
                if operation == "return":
                    return value
                if operation == "raise":
                    self.remote_error_lines[id(value)] = handle_or_line
                    raise value
                self.send_response(self.handle_request, operation, handle_or_line, value)
        finally:
            self.request_depth -= 1

    def send_response(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function`, and send its return value or exception to the peer."""
        try:
            self._send_message("return", None, function(*arguments))
        except BaseException as error:
            if self.closed or isinstance(error, VerdictError):
                raise
            self._send_message("raise", get_solution_line_number(error), error)

    def handle_request(self, operation: str, handle: int | None, arguments: Any) -> Any:
        """Run `operation` on the exported object that has this `handle`."""
        return _OPERATIONS[operation](self.codec.exported[handle or 0], *arguments)

    def may_send_operand(self, cls: type, method: str) -> bool:
        """Return whether `method` of the proxy class `cls` may receive local, non-proxy data."""
        return True

    def make_connection_error(self, error: BaseException) -> BaseException:
        """Return the exception to raise after the peer disconnected or sent a malformed message."""
        raise NotImplementedError

    def _send_message(self, operation: str, handle_or_line: int | None, value: Any) -> None:
        changes, evicted = [], []
        if self.codec.snapshots:
            changes = [] if self._decoding else self.codec.collect_changes()
            if self.is_guarded and not self.request_depth:
                evicted = self.codec.evict_containers()
        recursion_limit = _raise_recursion_limit()
        try:
            message = [operation, handle_or_line, changes, evicted, self.codec.encode_object(value)]
            data = framing.encode_json(message)
        finally:
            sys.setrecursionlimit(recursion_limit)
        self._send_frame(data)

    def _send_frame(self, data: bytes) -> None:
        try:
            framing.write_all(self._fd, framing.encode_frame(data))
        except OSError as error:
            self.closed = True
            raise self.make_connection_error(error) from None

    def _receive_message(self) -> tuple[str, Any, Any]:
        was_decoding, recursion_limit = self._decoding, _raise_recursion_limit()
        try:
            operation, handle_or_line, changes, evicted, encoded = framing.decode_json(
                framing.receive_frame(self._fd, _MAX_MESSAGE_BYTES)
            )
            # Hashing a proxy key sends a request, which must not include partly filled containers.
            self._decoding = True
            if changes:
                self.codec.apply_changes(changes)
            for handle in evicted:
                self.codec.release_container(handle)
            value = self.codec.decode_object(encoded)
            if operation == "raise" and not (
                type(handle_or_line) is int and proxies.is_exception_class(type(value))
            ):
                raise TypeError("a 'raise' message must contain a line number and an exception")
            return operation, handle_or_line, value
        except Exception as error:
            self.closed = True
            raise self.make_connection_error(error) from None
        finally:
            self._decoding = was_decoding
            sys.setrecursionlimit(recursion_limit)
