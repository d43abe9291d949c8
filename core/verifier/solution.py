"""The job process: runs the solution as a program, or imports it and serves the tests' calls."""

from __future__ import annotations

import _socket
import atexit
import builtins
import gc
import importlib
import marshal
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from sys import getsizeof
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

from si2ca.core.verifier import framing
from si2ca.core.verifier.rpc import RpcEndpoint
from si2ca.core.verifier.verdicts import (
    SOLUTION_FILENAME,
    convert_exception,
    get_solution_line_number,
)

_LITERAL_TYPES = frozenset({type(None), bool, int, float, str, list, tuple, dict})
# This also ends a cycle, and keeps the nesting depth within what the parser accepts.
_MAX_LITERAL_BYTES = 4000


def warm_up() -> None:
    """Serve a dummy solution, so that jobs inherit warm caches and copy fewer pages on write."""
    code = compile("def f(*items): return items", SOLUTION_FILENAME, "exec")
    items = ["container", 0, "builtins.list", [], [1, "a", 0.5, ["tuple", [None]]]]
    general_calls = [
        framing.encode_json(["call", 1, [], [], ["tuple", arguments]])
        for arguments in ([items], [1])
    ]
    literal_calls = [marshal.dumps(arguments) for arguments in (([1], "a"), (0.5,), (1j,))]
    for is_literal in (False, True) * 30:
        client_socket, server_socket = _socket.socketpair()
        frames = [
            marshal.dumps(((code,), (["f"], len(literal_calls)) if is_literal else (["f"],))),
            *(literal_calls if is_literal else general_calls),
            framing.encode_json(["return", None, [], [], None]),
        ]
        framing.write_all(client_socket.fileno(), b"".join(map(framing.encode_frame, frames)))
        SolutionEndpoint().run_job(server_socket.fileno())
        client_socket.close()
        server_socket.close()
    del sys.modules["solution"]


def _execute_module(name: str, code: tuple[CodeType, ...]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    namespace = module.__dict__
    namespace["__file__"], namespace["__builtins__"] = SOLUTION_FILENAME, builtins
    for part in code:
        exec(part, namespace)
    return module


class SolutionEndpoint(RpcEndpoint):
    """The job's end of the connection. The zygote creates it, so that no job has to."""

    def __init__(self) -> None:
        super().__init__(-1)

    def run_job(self, fd: int) -> None:
        """Receive a solution from the tester on `fd`, and run it. The caller must then exit."""
        self._fd = fd
        # `marshal` is unsafe for untrusted data, so only the tester's messages use it.
        code, request = marshal.loads(framing.receive_frame(fd))
        if type(request) is tuple:
            # A second item is the number of calls in a `LiteralSuite`.
            load = self._load_solution if len(request) == 1 else self._serve_literal_calls
            self.send_response(load, code, *request)
            self.wait_for_response()
        elif type(request) is dict:
            from si2ca.core.verifier.pytest_job import run_pytest

            run_pytest(fd, partial(_execute_module, "solution", code), **request)
        else:
            os._exit(_run_program(code, fd, request))

    def make_connection_error(self, error: BaseException) -> NoReturn:
        os._exit(0)

    def _load_solution(self, code: tuple[CodeType, ...], test_names: list[str]) -> tuple[Any, ...]:
        """Return each of `test_names` that `code` defines, with its value if that is callable."""
        namespace = self._namespace = _execute_module("solution", code).__dict__
        definitions = []
        for name in test_names:
            if name in namespace:
                definitions.append((name, namespace[name] if callable(namespace[name]) else None))
        return tuple(definitions)

    def _serve_literal_calls(
        self, code: tuple[CodeType, ...], test_names: list[str], call_count: int
    ) -> Any:
        """Serve `literal_rpc`, and return the first response that needs the general protocol."""
        try:
            definitions = self._load_solution(code, test_names)
            function = self._namespace.get(test_names[0])
            if type(function) is not FunctionType:
                return definitions
            self.codec.export_object(function)
            response = b"None"
            while response:
                self._send_frame(response)
                if not call_count:
                    os._exit(0)
                call_count -= 1
                try:
                    arguments = marshal.loads(framing.receive_frame(self._fd))
                except Exception:
                    os._exit(0)
                result = function(*arguments)
                response = _format_literal(result)
            return result
        finally:
            self._send_frame(b"")

    def handle_request(self, operation: str, handle: int | None, arguments: Any) -> Any:
        if operation == "call":
            return self.codec.exported[handle or 0](*arguments)
        if operation == "name":
            return (self._namespace[arguments[0]],) if arguments[0] in self._namespace else ()
        if operation == "define":
            name, value = arguments
            self._namespace.setdefault(
                name, importlib.import_module(value) if type(value) is str else value
            )
            return None
        if operation == "redirect_stdout":
            with redirect_stdout(arguments[0]):
                return self.handle_request(arguments[1], handle, arguments[2:])
        return super().handle_request(operation, handle, arguments)


def _format_literal(value: Any) -> bytes:
    """Return the `repr` of `value` if that is a small literal, and otherwise no bytes."""
    items, total_bytes = [value], 0
    for item in items:
        cls = type(item)
        if type(cls) is not type or cls not in _LITERAL_TYPES:
            return b""
        total_bytes += getsizeof(item)
        if total_bytes > _MAX_LITERAL_BYTES or (cls is float and item - item != 0):
            return b""
        if cls is list or cls is tuple:
            items += item
        elif cls is dict:
            items += (*item, *item.values())
    try:
        return repr(value).encode()
    except (ValueError, RecursionError):  # The solution has lowered a limit of the interpreter.
        return b""


def _run_program(code: tuple[CodeType, ...], fd: int, source: str | None) -> int:
    """Run `code` as `__main__`, report an uncaught exception on `fd`, and return the exit code.

    With `source`, the exception is also printed to stderr, as the interpreter would print it.
    """
    exit_code = 0
    try:
        _execute_module("__main__", code)
    except SystemExit as stop:
        exit_code = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
        if source is not None and not isinstance(stop.code, (int, type(None))):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        exit_code = 1
        if source is not None:
            with suppress(Exception):
                _print_traceback(error, source)
        failure = convert_exception(error, "", 0)
        report = [failure.verdict, failure.detail, get_solution_line_number(error)]
        with suppress(OSError):
            framing.send_message(fd, report)
    try:
        _finalize_program(vars(sys.modules["__main__"]))
    except BaseException:
        return exit_code or 120
    return exit_code


def _print_traceback(error: BaseException, source: str) -> None:
    import linecache
    import traceback

    lines = [f"{line}\n" for line in source.split("\n")]
    linecache.cache[SOLUTION_FILENAME] = (len(source), None, lines, SOLUTION_FILENAME)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != SOLUTION_FILENAME:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _finalize_program(namespace: dict[str, Any]) -> None:
    """Run the steps of interpreter shutdown that can produce output, and skip the slow rest."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    _flush_stream(sys.stdout)
    sys.stdout = sys.__stdout__
    # An unclosed file is flushed when it is released. A finalizer may use earlier globals.
    for name in reversed(list(namespace)):
        if name != "__builtins__" and not isinstance(namespace[name], (ModuleType, type)):
            namespace[name] = None
    gc.collect()
    _flush_stream(sys.stdout)
    _flush_stream(sys.__stderr__)


def _flush_stream(stream: Any) -> None:
    if stream is not None and not getattr(stream, "closed", False):
        stream.flush()
