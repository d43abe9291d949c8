"""Grades a program by its standard output for each input."""

from __future__ import annotations

import os
import re
import signal
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

from si2ca.core.verifier import framing, processes
from si2ca.core.verifier.job_runner import (
    JobRunner,
    SolutionCode,
    convert_exit_code,
    create_memory_file,
)
from si2ca.core.verifier.verdicts import VerdictError, format_location, truncate_detail

BYTE_ORDER_MARK = "\ufeff"

_INTEGER_PATTERN = re.compile(rb"[+-]?\d+")
_DECIMAL_PATTERN = re.compile(rb"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
# A job is untrusted, so it may report only these verdicts.
_REPORTABLE_VERDICTS = ("runtime_error", "memory_limit", "process_limit", "file_size_limit")


def grade_program(
    runner: JobRunner, code: SolutionCode, source: str, tests: dict[str, Any]
) -> list[VerdictError | None]:
    """Run a program once for each input.

    Args:
        runner: Starts the program's process and enforces the limits.
        code: The compiled program.
        source: The program's source, which details quote.
        tests: The fields of a `Tests`.

    Returns:
        The result for each pair in `tests["io"]`, which is None if the test passed.
    """
    checker = None
    if tests["checker"] is not None:
        try:
            checker = compile(
                tests["checker"].lstrip(BYTE_ORDER_MARK), "checker.py", "exec", dont_inherit=True
            )
        except (SyntaxError, ValueError) as error:
            detail = truncate_detail(f"the checker does not parse: {error}")
            return [VerdictError("no_tests", detail)]
    results: list[VerdictError | None] = []
    for pair in tests["io"]:
        stdin, expected = map(_encode_stream, pair)
        failure, output = _run_program(runner, code, source, stdin)
        if failure is None:
            if checker:
                passed = _run_checker(runner, checker, [stdin, output, expected])
            else:
                passed = is_output_equal(output, expected, tests["tolerance"], tests["ignore_case"])
            if not passed:
                detail = f"printed {_format_excerpt(output)}, expected {_format_excerpt(expected)}"
                failure = VerdictError("wrong_answer", detail)
        results.append(failure)
        if runner.failure and not runner.consume_restart_budget(runner.failure):
            return results + [failure] * (len(tests["io"]) - len(results))
    return results


def _encode_stream(text: str) -> bytes:
    """Encode a test's input or output, without what an editor on Windows adds to a file."""
    return text.lstrip(BYTE_ORDER_MARK).replace("\r\n", "\n").encode("utf-8", "replace")


def is_output_equal(
    output: bytes, expected: bytes, tolerance: float | None, ignore_case: bool
) -> bool:
    """Compare whitespace-separated tokens. `tolerance` never makes two integers equal."""
    if ignore_case:
        output, expected = (t.decode(errors="replace").lower().encode() for t in (output, expected))
    tokens, expected_tokens = output.split(), expected.split()
    if tokens == expected_tokens or tolerance is None or len(tokens) != len(expected_tokens):
        return tokens == expected_tokens
    return all(a == b or _is_close(a, b, tolerance) for a, b in zip(tokens, expected_tokens))


def _is_close(token: bytes, expected_token: bytes, tolerance: float) -> bool:
    if not (_DECIMAL_PATTERN.fullmatch(token) and _DECIMAL_PATTERN.fullmatch(expected_token)):
        return False
    from decimal import Decimal

    try:
        actual, expected = Decimal(token.decode()), Decimal(expected_token.decode())
        # An expected 2 may mean 2.0, but the tolerance must not extend to the next integer.
        expects_integer = _INTEGER_PATTERN.fullmatch(expected_token)
        if expects_integer and actual == actual.to_integral_value():
            return actual == expected
        max_error = Decimal(repr(tolerance)) * max(Decimal(1), abs(expected))
        if expects_integer:
            max_error = min(max_error, Decimal("0.5"))
        return abs(actual - expected) <= max_error
    except ArithmeticError:
        return False


def _format_excerpt(text: bytes) -> str:
    return repr(truncate_detail(text[:2000].decode(errors="replace")))


def _run_program(
    runner: JobRunner, code: SolutionCode, source: str, stdin: bytes
) -> tuple[VerdictError | None, bytes]:
    """Return the failure of one run, if any, and its standard output."""
    fd = runner.start_job(code, None, stdin)
    try:
        exit_code = runner.wait_for_exit()
        if runner.failure or not exit_code:
            return runner.failure, b"" if runner.failure else runner.read_output()
        with suppress(Exception):
            verdict, detail, line_number = framing.decode_json(framing.receive_frame(fd, 4096))
            location = format_location(source, line_number)
            if verdict in _REPORTABLE_VERDICTS:
                return VerdictError(verdict, truncate_detail(detail, 210) + location), b""
        return convert_exit_code(exit_code), b""
    finally:
        runner.release_job()


def _run_checker(runner: JobRunner, checker: CodeType, file_contents: list[bytes]) -> bool:
    """Return whether `checker` accepts the output. If it crashes or hangs, the output is wrong."""

    def execute_checker() -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, runner.hard_timeout_seconds)
        signal.setitimer(signal.ITIMER_PROF, runner.limits["cpu_seconds"])
        paths = [f"/proc/self/fd/{create_memory_file(content)}" for content in file_contents]
        sys.argv = ["checker.py", *paths]
        try:
            exec(checker, {"__name__": "__main__"})
        except BaseException as stop:
            os._exit(not isinstance(stop, SystemExit) or stop.code not in (0, None))

    runner.reset_test_timers()
    return os.waitpid(processes.fork_child(execute_checker), 0)[1] == 0
