"""Converts rows with Python test code to tasks."""

import ast

from pydantic import AliasChoices, Field

from si2ca._plugins.tasks.preambles import extract_preamble, uses_preamble_functions
from si2ca._plugins.tasks.row_model import DatasetRow, Text
from si2ca.core.files.reading import Row
from si2ca.core.grading import Tests
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python
from si2ca.core.text.templates import render_prompt

TEST_COLUMNS = ("tests", "test_list", "test", "challenge_test_list")


class FunctionRow(DatasetRow):
    """A row of the task bank, of upstream MBPP, or in HumanEval format."""

    instruction: Text = Field(validation_alias=AliasChoices("instruction", "text", "prompt"))
    input: Text = ""
    tests: Text | list[Text] = ""
    test_list: Text | list[Text] = ""
    test: Text | list[Text] = ""
    challenge_test_list: Text | list[Text] = ""
    examples: list[Text] | None = Field(
        None, validation_alias=AliasChoices("examples", "given_tests")
    )
    test_imports: list[Text] = []
    test_setup_code: Text = ""
    entry_point: str | None = None
    preamble: Text = ""


def parse_function_row(row: Row) -> CodeTask:
    """Convert a `FunctionRow` to a task, or raise `BadInput` with the row's location."""
    parsed = row.parse_as(FunctionRow)
    setup = "\n".join([*parsed.test_imports, parsed.test_setup_code]).strip()
    try:
        parse_python(setup)
        tests = _collect_tests(parsed)
        upstream_tests = _split_tests(parsed.test_list)
    except PYTHON_PARSE_ERRORS as error:
        raise row.make_error(f"the tests are not valid Python: {error}") from None
    if not tests:
        raise row.make_error("the task has no tests")
    instruction, examples = _build_instruction(parsed, upstream_tests)
    preamble = parsed.preamble or extract_preamble(parsed.instruction, parsed.entry_point)
    example_tests = Tests(code=tuple(examples), setup=setup, preamble=preamble)
    if uses_preamble_functions(preamble, tests):
        # The tests get their own copy of the helpers, or a solution could redefine them.
        setup = f"{preamble}\n{setup}"
    return CodeTask(
        id=parsed.task_id,
        instruction=instruction,
        tests=Tests(code=tuple(tests), setup=setup, preamble=preamble),
        examples=example_tests if examples else Tests(),
        reference=_get_full_reference(parsed),
        source="mbpp",
        flag=parsed.flag,
    )


def _collect_tests(row: FunctionRow) -> list[str]:
    """Return the tests of all columns, without those that an earlier column has."""
    # The generated `test` of MBPP+ starts with the cases of `test_list`.
    is_mbpp_plus = "def assertion(" in row.test and "\ninputs = " in row.test
    tests: list[str] = []
    for column in TEST_COLUMNS:
        if not (is_mbpp_plus and column == "test_list"):
            known_tests = set(tests)
            column_tests = _split_tests(_append_check_call(getattr(row, column), row.entry_point))
            tests += [test for test in column_tests if test not in known_tests]
    return tests


def _append_check_call(tests: str | list[str], entry_point: str | None) -> str | list[str]:
    """Append a call to HumanEval tests, which only define `check`."""
    if entry_point and isinstance(tests, str):
        body = parse_python(tests).body
        if body and isinstance(body[-1], ast.FunctionDef) and body[-1].name == "check":
            return f"{tests}\ncheck({entry_point})"
    return tests


def _get_full_reference(row: FunctionRow) -> str | None:
    """Return the reference, prepending the prompt if it is only a function body (HumanEval)."""
    if row.entry_point and row.reference and f"def {row.entry_point}" not in row.reference:
        return row.instruction + row.reference if row.reference[0].isspace() else row.reference
    return row.reference


def _build_instruction(row: FunctionRow, upstream_tests: list[str]) -> tuple[str, list[str]]:
    """Return the instruction and the public examples that it contains."""
    text = row.instruction
    if row.input.strip():
        text += f"\n\n{format_code_block(row.input)}"
    examples = row.examples
    if examples is None:
        # Upstream MBPP never names the function, so by convention the first test is shown.
        examples = _extract_example_asserts(text) or upstream_tests[:1]
    if missing_examples := [example for example in examples if example.strip() not in text]:
        text = render_prompt(
            __package__,
            "function",
            text=text.rstrip(),
            example=format_code_block("\n".join([row.test_setup_code, *missing_examples]).strip()),
        )
    return text, examples


def _extract_example_asserts(text: str) -> list[str]:
    return [
        line.strip()
        for line in text.split("\n")
        if line.startswith("assert ") and _contains_call(line)
    ]


def _contains_call(line: str) -> bool:
    """Return whether `line` is code with a call, as opposed to prose starting with "assert"."""
    try:
        return any(isinstance(node, ast.Call) for node in ast.walk(parse_python(line)))
    except PYTHON_PARSE_ERRORS:
        return False


def _split_tests(tests: str | list[str]) -> list[str]:
    """Return the non-empty tests. A string with one assert per line is split into its lines."""
    if isinstance(tests, str):
        body, lines = parse_python(tests).body, tests.rstrip().split("\n")
        assert_line_numbers = {node.lineno for node in body if isinstance(node, ast.Assert)}
        tests = (
            [line.strip() for line in lines]
            if assert_line_numbers == set(range(1, len(lines) + 1))
            else [tests]
        )
    return [test for test in tests if parse_python(test).body]
