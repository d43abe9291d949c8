"""Encodes the requests that si2ca sends to a worker, and decodes the worker's replies."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import CommandResult, Grade, TestResult, Tests
from si2ca.core.verifier import framing

MALFORMED_REPLY_MESSAGE = "the verifier's reply is malformed and cannot be read"

_DECODE_ERRORS = (ValueError, TypeError, LookupError, RecursionError)


def build_grading_request(code: str, tests: Tests) -> dict[str, Any]:
    return {"code": code, "tests": tests.__dict__}


def encode_batch(requests: list[bytes]) -> bytes:
    """Build the frame for one or more requests, each of which is JSON."""
    return framing.encode_frame(b"[%b]" % b",".join(requests))


def decode_reply(frame: bytes) -> dict[str, Any]:
    """Parse a worker's message. Raises `InfrastructureError` if it is malformed."""
    try:
        return {**(framing.decode_json(frame) or {})}
    except _DECODE_ERRORS as error:
        raise InfrastructureError(MALFORMED_REPLY_MESSAGE) from error


def decode_grade(response: dict[str, Any]) -> Grade:
    """Convert a worker's response to a `Grade`. Each result is [verdict, detail], or None."""
    try:
        items, runner = response["results"], response.get("runner", "two_process")
        if not any(items):
            return _get_passed_grade(len(items), runner)
        passed = _get_passed_grade(1, runner).results[0]
        results = [{"verdict": r[0], "detail": r[1]} if r else passed for r in items]
        # pydantic would deep-copy the default of `rewards`, which takes longer than validation.
        return Grade.model_validate({"results": results, "runner": runner, "rewards": {}})
    except _DECODE_ERRORS as error:
        raise InfrastructureError(MALFORMED_REPLY_MESSAGE) from error


def decode_output(response: dict[str, Any]) -> CommandResult:
    try:
        return CommandResult(**response["output"])
    except _DECODE_ERRORS as error:
        raise InfrastructureError(MALFORMED_REPLY_MESSAGE) from error


@lru_cache(maxsize=64)
def _get_passed_grade(test_count: int, runner: Any) -> Grade:
    return Grade(results=(TestResult(verdict="passed"),) * test_count, runner=runner)
