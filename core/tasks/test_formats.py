"""Converts the test formats of RL datasets, such as the ground truth of verl, to `Tests`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from si2ca.core.errors import BadInput, format_validation_error
from si2ca.core.grading import AnyTests, Tests
from si2ca.core.tasks.call_tests import Call, build_call_tests, get_apps_calls

# These formats have no starter code, so only the solution shows whether the function is a method.
_DISPATCHER_SOURCE = """
def call_solution(name, *arguments):
    is_method = hasattr(globals().get("Solution"), name)
    return (getattr(Solution(), name) if is_method else globals()[name])(*arguments)"""


class _GroundTruth(BaseModel, defer_build=True):
    """The tests of APPS, TACO and the datasets that are derived from them."""

    inputs: list[Any] = []
    outputs: list[Any] = []
    fn_name: str | None = None
    assert_case: list[str] | None = None


def parse_tests(tests: AnyTests) -> Tests:
    """Convert any supported test format, or its JSON text, to `Tests`.

    Args:
        tests: A value that `Tests.of` accepts, the fields of a `Tests`, `{"assert_case": [...]}`,
            or `{"inputs": [...], "outputs": [...]}`. With `fn_name`, the latter describes calls.

    Returns:
        The equivalent `Tests`.

    Raises:
        BadInput: `tests` has none of these formats.
    """
    if isinstance(tests, (list, tuple)) or type(tests) is Tests:  # The cheapest checks come first.
        return Tests.of(tests)
    if isinstance(tests, str) and (text := tests.lstrip("\ufeff")).lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            tests = json.loads(text)
    if not isinstance(tests, Mapping):
        return Tests.of(tests)
    try:
        if tests.keys().isdisjoint(_GroundTruth.model_fields):
            return Tests.model_validate(tests)
        return _convert_ground_truth(_GroundTruth.model_validate(tests))
    except ValidationError as error:
        raise BadInput(
            f"tests must be in a supported format: {format_validation_error(error)}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"tests must be in a supported format: {error}") from None


def _convert_ground_truth(cases: _GroundTruth) -> Tests:
    if cases.assert_case:
        if any(cases.inputs) or any(cases.outputs):
            raise ValueError("assert_case cannot be combined with inputs or outputs")
        return Tests(code=tuple(cases.assert_case))
    if len(cases.inputs) != len(cases.outputs):
        raise ValueError(f"{len(cases.inputs)} inputs, but {len(cases.outputs)} outputs")
    pairs = list(zip(cases.inputs, cases.outputs, strict=True))
    if not cases.fn_name:
        if None in cases.outputs:
            raise ValueError("an item of outputs is null")
        streams = ((join_lines("" if a is None else a), join_lines(b)) for a, b in pairs)
        return Tests(io=tuple((terminate_line(stdin), stdout) for stdin, stdout in streams))
    if all(isinstance(arguments, str) for arguments in cases.inputs):
        calls = [_parse_text_call(*pair) for pair in pairs]
    else:
        calls = get_apps_calls(pairs, is_leetcode=True)
    named_calls = [([cases.fn_name, *arguments], results) for arguments, results in calls]
    tests = build_call_tests("call_solution", "", named_calls)
    return tests.replace(preamble=tests.preamble + _DISPATCHER_SOURCE)


def _parse_text_call(arguments: str, output: Any) -> Call:
    """Parse one JSON argument per line. A string result may be stored with or without quotes."""
    results = [output]
    if isinstance(output, str):
        with suppress(ValueError):
            results.insert(0, json.loads(output))
    return [json.loads(line) for line in arguments.split("\n") if line.strip()], results


def terminate_line(stdin: str) -> str:
    """Terminate the last line, as online judges do and accepted solutions expect."""
    return stdin if stdin.endswith("\n") or not stdin else stdin + "\n"


def join_lines(text: Any) -> str:
    """Return a stream that a dataset stores as a string or as a list of lines."""
    return "\n".join(map(str, text)) if isinstance(text, list) else str(text)
