"""A pytest plugin that records the library lines that tests execute and the calls that they make.

It is copied into the workspace, so it uses only the standard library and supports old versions of
Python.
"""

from __future__ import annotations

import dis
import inspect
import json
import os
import re
import sys
from types import FrameType
from typing import Any

MAX_CALLS, MAX_TEXT_LENGTH, MAX_ITEMS = 100, 160, 12

_NOT_LIBRARY = re.compile(
    r"(^|/)(\.[^/]*|tests?|testing|docs?|examples?|site-packages)/"
    r"|(^|/)(test_[^/]*|[^/]*_test|tests?|conftest|setup)\.py$"
)


def _is_library_path(path: str) -> bool:
    """Return whether a repository path is code under test, rather than a test or support file."""
    return path.endswith(".py") and not _NOT_LIBRARY.search(path)


class CallTracer:
    """Traces each test, and records only the calls that enter the library from outside it."""

    def __init__(self, config: Any, output_path: str, with_lines: bool) -> None:
        self._config = config
        self._output_path = output_path
        self._with_lines = with_lines
        self._root = os.path.realpath(".") + os.sep
        self._paths: dict[str, str] = {}
        self._lines: dict[str, set[tuple[str, int]]] = {}
        self._calls: dict[str, list[dict[str, Any]]] = {}
        self._unportable: list[str] = []
        self._test = self._file = ""
        self._entry_frame: FrameType | None = None
        self._error: BaseException | None = None
        self._call = self._receiver = ""

    def pytest_itemcollected(self, item: Any) -> None:
        # The ids of long parameters and of repeated numbers differ between versions of pytest.
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_long = any(isinstance(value, (str, bytes)) and len(value) > 100 for value in values)
        if is_long or re.search(r"\d_\d+[-\]]", item.name.partition("[")[2]):
            self._unportable.append(self._config.cwd_relative_nodeid(item.nodeid))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = self._config.cwd_relative_nodeid(nodeid)
        self._file, self._entry_frame = self._test.partition("::")[0], None
        self._calls[self._test] = []
        self._lines.setdefault(self._file, set())
        sys.settrace(self._trace_call)

    def pytest_runtest_logfinish(self) -> None:
        sys.settrace(None)

    def pytest_sessionfinish(self) -> None:
        lines = {file: sorted(lines) for file, lines in self._lines.items()}
        with open(self._output_path, "w") as file:
            json.dump({"lines": lines, "calls": self._calls, "unportable": self._unportable}, file)

    def _get_library_path(self, name: str) -> str:
        if name not in self._paths:
            real_path = os.path.realpath(name)
            path = real_path[len(self._root) :] if real_path.startswith(self._root) else ""
            self._paths[name] = path if _is_library_path(path) else ""
        return self._paths[name]

    def _trace_call(self, frame: FrameType, event: str, value: Any) -> Any:
        if not self._get_library_path(frame.f_code.co_filename):
            return None
        frame.f_trace_lines = self._with_lines
        has_capacity = len(self._calls[self._test]) < MAX_CALLS
        if self._entry_frame is None and has_capacity:
            self._entry_frame, self._error = frame, None
            self._receiver, self._call = _format_call(frame)
        return self._trace_frame if self._with_lines or frame is self._entry_frame else None

    def _trace_frame(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "line":
            self._lines[self._file].add(
                (self._get_library_path(frame.f_code.co_filename), frame.f_lineno)
            )
        elif frame is self._entry_frame and event == "exception":
            self._error = value[1]
        elif frame is self._entry_frame and event == "return":
            if not frame.f_code.co_name.startswith("<"):
                is_standalone = not self._receiver and frame.f_code.co_name in frame.f_globals
                call = {
                    "call": self._call,
                    "outcome": self._format_outcome(frame, value),
                    "is_standalone": is_standalone,
                }
                self._calls[self._test].append(call)
            self._entry_frame = self._error = None
        return self._trace_frame

    def _format_outcome(self, frame: FrameType, value: Any) -> str:
        last_opcode = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if self._error is not None and not last_opcode.startswith(("RETURN", "YIELD", "RESUME")):
            return "raises " + _format_value(self._error)
        receiver_after = _format_value(frame.f_locals["self"]) if "self" in frame.f_locals else ""
        if frame.f_code.co_name == "__init__":
            return "makes " + receiver_after
        verb = "yields " if frame.f_code.co_flags & inspect.CO_GENERATOR else "returns "
        changed = self._receiver and receiver_after != self._receiver
        return verb + _format_value(value) + (" and leaves " + receiver_after if changed else "")


def _format_call(frame: FrameType) -> tuple[str, str]:
    """Return the receiver of a method call (empty for a function), and the call as source code."""
    names, varargs_name, kwargs_name, values = inspect.getargvalues(frame)
    name, receiver = _get_public_name(frame), ""
    owner = frame.f_globals.get("__name__", "")
    is_bound = names[:1] in (["self"], ["cls"])
    if is_bound:
        first, names = values.get(names[0]), names[1:]
        if name == "__init__":
            name = type(first).__name__
        else:
            owner = receiver = _format_value(first)
    varargs = values.get(varargs_name or "")
    kwargs = values.get(kwargs_name or "")
    varargs = varargs[:MAX_ITEMS] if isinstance(varargs, tuple) else ()
    positional_names = names[: frame.f_code.co_argcount - is_bound] if varargs else []
    arguments = [_format_value(value) for value in (*map(values.get, positional_names), *varargs)]
    arguments += [
        f"{key}={_format_value(values.get(key))}" for key in names if key not in positional_names
    ]
    if isinstance(kwargs, dict):
        arguments += [f"{key}={_format_value(kwargs[key])}" for key in kwargs]
    return receiver, f"{owner}.{name}({', '.join(arguments)})"


def _get_public_name(frame: FrameType) -> str:
    """Return the name that callers use: for a decorator's wrapper, the wrapped function's name."""
    code, values = frame.f_code, frame.f_locals
    for wrapped in filter(inspect.isfunction, map(values.get, code.co_freevars)):
        name = wrapped.__name__
        method = inspect.getattr_static(values.get("self"), name, None)
        code_objects = (
            getattr(function, "__code__", None)
            for function in (method, wrapped.__globals__.get(name))
        )
        if "wrap" in code.co_name or code in code_objects:
            return str(name)
    return code.co_name


def _format_value(value: Any) -> str:
    """Return a one-line `repr` of `value` without memory addresses, which differ between runs."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__name__", "function"))
    try:
        is_large = type(value) in (list, tuple, set, dict) and len(value) > 10 * MAX_ITEMS
        text = "" if is_large else " ".join(repr(value).splitlines())
    except Exception:
        text = ""
    text = re.sub(r"<(?:[\w<>]+\.)*([^<>]*?)(?: object)? at 0x[0-9a-f]+>", r"<\1>", text[:2000])
    return text if 0 < len(text) <= MAX_TEXT_LENGTH else f"<{type(value).__name__}>"


def pytest_configure(config: Any) -> None:
    # Removing the variable disables tracing in nested pytest sessions that a test starts.
    output_path = os.environ.pop("SI2CA_TRACER_FILE", None)
    if output_path:
        config.pluginmanager.register(
            CallTracer(config, output_path, bool(os.environ["SI2CA_TRACER_LINES"]))
        )
