"""Converts rows with pairs of standard input and expected output to tasks."""

from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, field_validator

from si2ca._plugins.tasks.contest_statement import ContestStatement
from si2ca._plugins.tasks.row_model import DatasetRow, Text
from si2ca.core.files.reading import Row
from si2ca.core.grading import Tests
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.test_formats import terminate_line

_PYTHON_3_LANGUAGE_IDS = (3, "PYTHON3")


IoPairs = list[tuple[Annotated[Text, AfterValidator(terminate_line)], Text]]


class SolutionColumns(BaseModel, defer_build=True):
    """CodeContests' accepted solutions, as two columns."""

    language: list[int | str] = []
    solution: list[Text] = []


class ContestRow(DatasetRow):
    """A row of the task bank, or of upstream CodeContests."""

    instruction: Text = Field(validation_alias=AliasChoices("instruction", "description"))
    tests_io: IoPairs = []
    public_tests: IoPairs = []
    private_tests: IoPairs = []
    generated_tests: IoPairs = []
    examples: IoPairs = []
    solutions: SolutionColumns | None = None
    input_file: str | None = None
    output_file: str | None = None
    tolerance: float | None = Field(None, ge=0, lt=1)
    ignore_case: bool | None = None
    checker: Text | None = None

    @field_validator(
        "tests_io", "public_tests", "private_tests", "generated_tests", "examples", mode="before"
    )
    @classmethod
    def _parse_pairs(cls, tests: Any) -> Any:
        if isinstance(tests, dict):
            inputs, outputs = tests.get("input"), tests.get("output")
            if isinstance(inputs, list) and isinstance(outputs, list):
                if len(inputs) != len(outputs):
                    raise ValueError(f"{len(inputs)} inputs, but {len(outputs)} outputs")
                return list(zip(inputs, outputs, strict=True))
        return [_parse_pair(test) for test in tests] if isinstance(tests, list) else tests

    @property
    def python_solution(self) -> str | None:
        solutions = self.solutions or SolutionColumns()
        columns = zip(solutions.language, solutions.solution, strict=False)
        return next(
            (code for language, code in columns if language in _PYTHON_3_LANGUAGE_IDS), None
        )


def _parse_pair(test: Any) -> Any:
    if not isinstance(test, dict):
        return test
    fields = {key.lower(): value for key, value in test.items()}
    for stdin, stdout in (("stdin", "stdout"), ("input", "output")):
        if stdin in fields and stdout in fields:
            return fields[stdin], fields[stdout]
    raise ValueError("a test needs `stdin` and `stdout`")


def parse_contest_row(row: Row) -> CodeTask:
    """Convert a `ContestRow` to a task, or raise `BadInput` with the row's location."""
    parsed = row.parse_as(ContestRow)
    io = parsed.tests_io + parsed.public_tests + parsed.private_tests + parsed.generated_tests
    # CodeContests has problems without tests, which must not prevent a split from loading.
    if not io and "public_tests" not in row.fields:
        raise row.make_error("the task has no tests in `tests_io`")
    statement = ContestStatement(parsed.instruction, io)
    tests = Tests(
        io=tuple(io),
        tolerance=_get_or_default(parsed.tolerance, statement.tolerance),
        ignore_case=_get_or_default(parsed.ignore_case, statement.ignores_case),
        checker=parsed.checker,
    )
    examples = parsed.examples or parsed.public_tests or statement.example_tests
    return CodeTask(
        id=parsed.task_id,
        instruction=parsed.instruction,
        tests=tests,
        examples=tests.replace(io=tuple(examples)) if examples else Tests(),
        reference=parsed.reference or parsed.python_solution,
        source="contests",
        flag=parsed.flag or _detect_flag(parsed, statement, tests),
    )


def _get_or_default(value: Any, default: Any) -> Any:
    return default if value is None else value


def _detect_flag(row: ContestRow, statement: ContestStatement, tests: Tests) -> str | None:
    if not tests:
        return "no tests"
    if row.input_file or row.output_file:
        return "reads or writes files"
    if statement.is_interactive:
        return "interactive"
    if tests.checker:
        return None
    if statement.allows_several_answers:
        return "several answers"
    if any(
        statement.contradicts_example(test, bool(tests.tolerance))
        for test in statement.example_tests
    ):
        return "tests contradict the example"
    return None
