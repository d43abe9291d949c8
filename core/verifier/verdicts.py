"""Converts exceptions to verdicts with deterministic details."""

from __future__ import annotations

import errno
import re

SOLUTION_FILENAME = "solution.py"

_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-f]+")
_LINE_END_PATTERN = re.compile(r"\r\n?|\n")


class VerdictError(BaseException):
    """The verdict and detail of a failed test. `except Exception` in a test does not catch it."""

    def __init__(self, verdict: str, detail: str = "") -> None:
        self.verdict, self.detail = verdict, detail


def truncate_detail(text: str, max_length: int = 200) -> str:
    """Remove memory addresses and surrogates from `text`, and truncate it to `max_length`."""
    text = _ADDRESS_PATTERN.sub("", text[: 4 * max_length]).strip()
    text = text.encode("utf-8", "replace").decode()
    return text if len(text) <= max_length else text[:max_length] + "..."


def get_solution_line_number(error: BaseException) -> int:
    """Return the line number of the innermost solution frame in the traceback, or 0."""
    line_number, traceback = 0, error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code.co_filename == SOLUTION_FILENAME:
            line_number = traceback.tb_lineno
        traceback = traceback.tb_next
    return line_number


def get_source_line(source: str, line_number: int) -> str:
    """Return a truncated line of `source`, or "" if the 1-based `line_number` is out of range."""
    lines = _LINE_END_PATTERN.split(source)
    return truncate_detail(lines[line_number - 1]) if 0 < line_number <= len(lines) else ""


def format_location(source: str, line_number: int | None) -> str:
    """Format the suffix of a detail that quotes a line of `source`; "" if there is no line."""
    if not line_number:
        return ""
    return f"\n  line {line_number:d}: {get_source_line(source, line_number)}"


def classify_exception(error: BaseException) -> str:
    """Return the verdict for `error`: the resource limit that caused it, or `runtime_error`."""
    if isinstance(error, MemoryError):
        return "memory_limit"
    if isinstance(error, OSError):
        if error.errno in (errno.EFBIG, errno.ENOSPC):
            return "file_size_limit"
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            return "process_limit" if error.errno == errno.EAGAIN else "memory_limit"
    if type(error) is RuntimeError and error.args == ("can't start new thread",):
        return "process_limit"
    return "runtime_error"


def convert_exception(error: BaseException, source: str, line_number: int) -> VerdictError:
    """Build a failure whose detail gives `error` and the line of `source` that raised it."""
    try:
        message = str(error)
    except Exception:
        message = ""
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    detail = truncate_detail(summary) + format_location(source, line_number)
    return VerdictError(classify_exception(error), detail)
