"""Reads the published schemas of EvalPlus, BigCodeBench, KodCode, APPS, TACO and LiveCodeBench.

Several of these sets mix functions and programs, so both `mbpp` and `contests` read all of them.
"""

import ast
import base64
import pickletools
import zlib
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from pydantic_core import from_json

from si2ca._plugins.tasks.contest_rows import parse_contest_row
from si2ca._plugins.tasks.evalplus import parse_evalplus_row
from si2ca._plugins.tasks.function_rows import parse_function_row
from si2ca._plugins.tasks.preambles import extract_preamble
from si2ca._plugins.tasks.row_model import SparseRow, Text, check_columns
from si2ca.core.files.reading import MAX_TEXT_BYTES, JsonText, Row, TaskId
from si2ca.core.grading import Tests
from si2ca.core.tasks.call_tests import Call, build_call_tests, get_apps_calls
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.test_formats import join_lines
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash

HASHED_ID_PREFIX = "hash-"
"""Starts the id of a row that has none, as in TACO."""

_ID_COLUMNS = AliasChoices("task_id", "question_id", "problem_id", "id")
_STATEMENT_COLUMNS = ("question", "question_content", "description", "instruct_prompt", "prompt")


class ProblemRow(SparseRow):
    """The columns that describe a problem of KodCode, APPS, TACO or LiveCodeBench."""

    task_id: TaskId | None = Field(None, validation_alias=_ID_COLUMNS)
    statement: Text = Field(validation_alias=AliasChoices(*_STATEMENT_COLUMNS))
    starter_code: Text = ""
    solution: Text | None = None
    solutions: Annotated[list[Text], JsonText] = []
    flag: str | None = None


class BigCodeBenchRow(SparseRow):
    """A row on the hub, or in the annotation repository."""

    instruction: Text = Field(validation_alias=AliasChoices("instruct_prompt", "instruction"))
    code_prompt: Text = Field(validation_alias=AliasChoices("code_prompt", "prompt_wo_doc"))
    canonical_solution: Text | None = None
    entry_point: str | None = None


class KodCodeRow(ProblemRow):
    """A row whose tests are a pytest module, or a Python dict of `stdin` and `stdout` lists."""

    test: Text = Field("", validation_alias=AliasChoices("test", "test_code"))
    test_info: Annotated[list[dict[str, Any]], JsonText] = []


class InputOutput(BaseModel, defer_build=True):
    """The column `input_output` of APPS and TACO."""

    inputs: list[Any] = []
    outputs: list[Any] = []
    fn_name: str | None = None


class IoCase(BaseModel, defer_build=True):
    """A test of LiveCodeBench, or of MapCoder's copy of APPS."""

    input: Any
    output: Any


class MapCoderRow(ProblemRow):
    """A row of MapCoder's copy of APPS."""

    test_list: list[IoCase]
    sample_io: list[IoCase] = []


def _decode_private_tests(value: Any) -> Any:
    """Decode JSON that may be pickled, compressed and in Base64. The pickle is never loaded."""
    if not isinstance(value, str) or value.lstrip().startswith("["):
        return value
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(value), MAX_TEXT_BYTES)
    except zlib.error as error:
        raise ValueError(f"neither JSON nor compressed JSON: {error}") from None
    for opcode, argument, _ in pickletools.genops(pickled):
        if "UNICODE" in opcode.name:
            return argument
    raise ValueError("the pickle contains no text")


class LiveCodeBenchRow(ProblemRow):
    """A row of the code generation scenario."""

    public_test_cases: Annotated[list[IoCase], JsonText] = []
    private_test_cases: Annotated[
        list[IoCase], JsonText, BeforeValidator(_decode_private_tests)
    ] = []
    metadata: Annotated[dict[str, Any], JsonText] = {}


def parse_published_row(row: Row) -> CodeTask | None:
    """Return the task of a row in a published schema, or None for any other row."""
    for has_schema, test_columns, parse_row in _SCHEMAS:
        if has_schema(row.fields):
            check_columns(row, _STATEMENT_COLUMNS, test_columns)
            return parse_row(row)
    return None


def _parse_bigcodebench_row(row: Row) -> CodeTask:
    parsed = row.parse_as(BigCodeBenchRow)
    fields = {
        "instruction": parsed.instruction,
        "reference": parsed.canonical_solution and parsed.code_prompt + parsed.canonical_solution,
        "preamble": extract_preamble(parsed.code_prompt, parsed.entry_point),
    }
    return parse_function_row(Row(row.location, row.fields | fields))


def _parse_kodcode_row(row: Row) -> CodeTask:
    parsed = row.parse_as(KodCodeRow)
    try:
        if parsed.test.lstrip().startswith("{"):
            streams = ast.literal_eval(parsed.test.strip())
            pairs = list(zip(streams["stdin"], streams["stdout"], strict=True))
            return _build_program_task(row, parsed, pairs)
        has_tests = bool(parse_python(parsed.test).body)
    except (*PYTHON_PARSE_ERRORS, KeyError, TypeError):
        return _build_function_task(row, parsed, flag="unreadable tests")
    # A question need not name the functions that the tests import.
    declarations = [str(info.get("function_declaration") or "") for info in parsed.test_info]
    parsed.starter_code = "\n".join(line for line in declarations if line not in parsed.statement)
    return _build_function_task(row, parsed, Tests(code=(parsed.test,) if has_tests else ()))


def _parse_apps_row(row: Row) -> CodeTask:
    parsed, value = row.parse_as(ProblemRow), row.fields["input_output"] or {}
    try:
        cases = InputOutput.model_validate(from_json(value) if isinstance(value, str) else value)
        pairs = list(zip(cases.inputs, cases.outputs, strict=True))
        if not cases.fn_name:
            return _build_program_task(row, parsed, pairs)
        calls = get_apps_calls(pairs, "class Solution" in parsed.starter_code)
        tests = build_call_tests(cases.fn_name, parsed.starter_code, calls)
    except ValueError:  # A few malformed rows must not prevent a split from loading.
        return _build_function_task(row, parsed, flag="unreadable tests")
    return _build_function_task(row, parsed, tests)


def _parse_mapcoder_row(row: Row) -> CodeTask:
    parsed = row.parse_as(MapCoderRow)
    if parsed.starter_code.strip():  # The arguments 54 and "54" are both stored as "54".
        return _build_function_task(row, parsed, flag="test inputs have no types")
    tests, examples = (_get_pairs(cases) for cases in (parsed.test_list, parsed.sample_io))
    return _build_program_task(
        row, parsed, tests + [e for e in examples if e not in tests], examples
    )


def _parse_livecodebench_row(row: Row) -> CodeTask:
    parsed = row.parse_as(LiveCodeBenchRow)
    examples = _get_pairs(parsed.public_test_cases)
    pairs = examples + _get_pairs(parsed.private_test_cases)
    if not (function_name := parsed.metadata.get("func_name")):
        return _build_program_task(row, parsed, pairs, examples)
    try:
        calls: list[Call] = [
            (list(map(from_json, arguments.strip().split("\n"))), [from_json(result)])
            for arguments, result in pairs
        ]
        tests = build_call_tests(str(function_name), parsed.starter_code, calls)
    except (ValueError, TypeError, AttributeError):
        return _build_function_task(row, parsed, flag="unreadable tests")
    task = _build_function_task(row, parsed, tests)
    return task.replace(examples=tests.replace(code=tests.code[: len(examples)]))


def _get_pairs(cases: list[IoCase]) -> list[tuple[Any, Any]]:
    return [(case.input, case.output) for case in cases]


def _get_common_fields(row: Row, problem: ProblemRow) -> dict[str, Any]:
    instruction = problem.statement
    if problem.starter_code.strip():
        code = format_code_block(problem.starter_code.strip("\n"))
        instruction = render_prompt(
            __package__, "starter_code", text=instruction.rstrip(), code=code
        )
    return {
        "id": problem.task_id
        or HASHED_ID_PREFIX + compute_hash(instruction, str(row.fields.get("input_output")))[:16],
        "instruction": instruction,
        "reference": problem.solution or next(iter(problem.solutions), None),
    }


def _build_function_task(
    row: Row, problem: ProblemRow, tests: Tests | None = None, flag: str = "no tests"
) -> CodeTask:
    """Build a task, which gets `flag` if it has no tests."""
    return CodeTask(
        **_get_common_fields(row, problem),
        tests=tests or Tests(),
        source="mbpp",
        flag=problem.flag or (None if tests else flag),
    )


def _build_program_task(
    row: Row,
    problem: ProblemRow,
    pairs: Iterable[tuple[Any, Any]],
    examples: Iterable[tuple[Any, Any]] = (),
) -> CodeTask:
    fields = _get_common_fields(row, problem) | {
        "public_tests": [],
        "tests_io": [tuple(map(join_lines, pair)) for pair in pairs],
        "examples": [tuple(map(join_lines, pair)) for pair in examples],
        "flag": problem.flag,
    }
    return parse_contest_row(Row(row.location, fields))


_Schema = tuple[Callable[[dict[str, Any]], object], tuple[str, ...], Callable[[Row], CodeTask]]
# Each entry has a predicate on the row's fields, the columns of tests, and the parser.
_SCHEMAS: list[_Schema] = [
    (
        lambda fields: fields.get("base_input") is not None,
        ("base_input", "plus_input", "test", "assertion"),
        parse_evalplus_row,
    ),
    (
        lambda fields: fields.get("code_prompt") or fields.get("prompt_wo_doc"),
        ("test",),
        _parse_bigcodebench_row,
    ),
    (lambda fields: "input_output" in fields, ("input_output",), _parse_apps_row),
    (
        lambda fields: "public_test_cases" in fields,
        ("public_test_cases", "private_test_cases"),
        _parse_livecodebench_row,
    ),
    (
        lambda fields: {"sample_io", "test_list", "description"} <= fields.keys(),
        ("test_list",),
        _parse_mapcoder_row,
    ),
    (
        lambda fields: "question" in fields and not fields.keys().isdisjoint(("test", "test_code")),
        ("test", "test_code"),
        _parse_kodcode_row,
    ),
]
