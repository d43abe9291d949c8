"""The tester process: receives requests from si2ca, holds the tests and decides the verdicts."""

from __future__ import annotations

import _socket
import os
import time
import warnings
from typing import Any, Callable, Sequence

from si2ca.core.verifier import framing, processes
from si2ca.core.verifier.function_grader import grade_functions
from si2ca.core.verifier.job_runner import JobRunner, SolutionCode
from si2ca.core.verifier.name_resolution import is_side_effect_free
from si2ca.core.verifier.runner_selection import select_runner
from si2ca.core.verifier.script_runner import run_script
from si2ca.core.verifier.stdio_grader import BYTE_ORDER_MARK, grade_program
from si2ca.core.verifier.suite_compiler import compile_prelude, compile_tests
from si2ca.core.verifier.verdicts import (
    SOLUTION_FILENAME,
    VerdictError,
    format_location,
    truncate_detail,
)

_HEARTBEAT_INTERVAL_SECONDS = 5
_MAX_BATCH_SECONDS = 0.1
# The responses must fit in a pipe's buffer, so that sending them from a timer tick cannot block.
_MAX_UNSENT_BYTES = 32 << 10


class Tester:
    """Grades requests until tests may have modified this process. The supervisor then replaces it.

    A message from the pool is a list of requests. A reply has the `responses` to a prefix of them,
    and a `state`: `idle`, `dirty` if a job modified a writable directory, or `busy` if the next
    request is still running. The pool resends all other requests, and closes a dirty worker.
    """

    def __init__(
        self,
        stream_fds: tuple[int, int],
        zygote_pid: int,
        control_socket: _socket.socket,
        limits: dict[str, Any],
        writable_directories: Sequence[str],
        annotate_detail: Callable[[str], str],
    ) -> None:
        self._request_fd, self._response_fd = stream_fds
        self._runner = JobRunner(zygote_pid, control_socket, limits, self._send_heartbeat)
        self._writable_directories, self._annotate_detail = writable_directories, annotate_detail
        self._initial_stats = self._stat_directories()
        self._is_reusable = True
        self._runner_name = "two_process"
        self._last_heartbeat_time = 0.0
        self._waiting_requests: list[dict[str, Any]] = []
        self._unsent_responses: list[bytes] = []
        warnings.simplefilter("ignore")

    def serve_requests(self) -> None:
        while self._is_reusable:
            # The fork runs concurrently with waiting for the request and compiling it.
            self._runner.prefork_job()
            self._waiting_requests = framing.receive_message(self._request_fd)[::-1]
            self._last_heartbeat_time = time.monotonic()
            self._send_responses(self._serve_batch())

    def _serve_batch(self) -> bytes:
        """Serve requests until one modifies the worker or is slow, and return the state."""
        deadline, response_bytes = time.monotonic() + _MAX_BATCH_SECONDS, 0
        while True:
            request = self._waiting_requests.pop()
            with self._runner:
                response = self._handle_request(request)
                self._runner.release_job()
            self._unsent_responses.append(framing.encode_json(response))
            response_bytes += len(self._unsent_responses[-1])
            if self._stat_directories() != self._initial_stats:
                return b"dirty"
            is_full = response_bytes > _MAX_UNSENT_BYTES or time.monotonic() > deadline
            if is_full or not self._waiting_requests or not self._is_reusable:
                return b"idle"
            self._runner.prefork_job()

    def _send_responses(self, state: bytes) -> None:
        reply = b'{"responses":[%b],"state":"%b"}' % (b",".join(self._unsent_responses), state)
        self._waiting_requests, self._unsent_responses = [], []
        framing.write_all(self._response_fd, framing.encode_frame(reply))

    def _handle_request(self, request: dict[str, Any]) -> dict[str, Any]:
        if "tests" not in request:
            code = _compile_solution(request["code"], "")
            return {"output": run_script(self._runner, code, request)}
        failures = self._grade_solution(request["code"], request["tests"])
        results = [[f.verdict, self._annotate_detail(f.detail)] if f else None for f in failures]
        return {"results": results, "runner": self._runner_name}

    def _grade_solution(self, source: str, tests: dict[str, Any]) -> list[VerdictError | None]:
        self._runner_name = "two_process"
        try:
            preamble, setup, *snippets = (
                text.lstrip(BYTE_ORDER_MARK)
                for text in (tests["preamble"], tests["setup"], *tests["code"])
            )
            code = _compile_solution(source, preamble)
            compiled_tests = compile_tests(setup, tuple(snippets))
            self._runner_name = select_runner(compiled_tests, preamble)
        except (SyntaxError, ValueError, RecursionError) as error:
            return [VerdictError("no_tests", truncate_detail(f"the tests do not parse: {error}"))]
        except VerdictError as reason:
            return [reason]
        results: list[VerdictError | None] = []
        if self._runner_name == "pytest":
            from si2ca.core.verifier.pytest_grader import grade_with_pytest

            results = grade_with_pytest(self._runner, code, source, compiled_tests)
        elif tests["code"]:
            results, exported_objects = grade_functions(self._runner, code, source, compiled_tests)
            self._is_reusable = not exported_objects and is_side_effect_free(compiled_tests)
        if isinstance(code, VerdictError):
            return results + [code] * len(tests["io"])
        return results + (grade_program(self._runner, code, source, tests) if tests["io"] else [])

    def _stat_directories(self) -> object:
        """Return a value that changes when a job modifies a writable directory."""
        try:
            stats = map(os.stat, self._writable_directories)
            return [(stat.st_ctime_ns, stat.st_size, stat.st_mode) for stat in stats]
        except OSError:
            return None

    def _send_heartbeat(self) -> None:
        """Hand back the rest of the batch, or send a heartbeat; exit if si2ca has disconnected."""
        if processes.is_peer_closed(self._request_fd):
            os._exit(1)
        if self._waiting_requests or self._unsent_responses:
            self._send_responses(b"busy")
        elif time.monotonic() - self._last_heartbeat_time > _HEARTBEAT_INTERVAL_SECONDS:
            self._last_heartbeat_time = time.monotonic()
            framing.send_message(self._response_fd, None)


def _compile_solution(source: str, preamble: str) -> SolutionCode | VerdictError:
    """Compile in the tester, which runs no untrusted code and is much faster than in a new fork."""
    parts = (compile_prelude(preamble, "preamble.py"),) if preamble else ()
    try:
        return *parts, compile(
            source.lstrip(BYTE_ORDER_MARK), SOLUTION_FILENAME, "exec", dont_inherit=True
        )
    except SyntaxError as error:
        summary = truncate_detail(f"{type(error).__name__}: {error.msg}")
        return VerdictError("syntax_error", summary + format_location(source, error.lineno))
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        return VerdictError("syntax_error", truncate_detail(f"{type(error).__name__}: {error}"))
