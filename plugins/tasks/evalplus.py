"""Reads EvalPlus's release files of HumanEval+ and MBPP+, which store inputs but no outputs."""

from collections.abc import Callable, Container
from typing import Annotated, Any

from pydantic import Field

from si2ca._plugins.tasks.function_rows import parse_function_row
from si2ca._plugins.tasks.row_model import SparseRow, Text
from si2ca.core.files.reading import JsonText, Row
from si2ca.core.tasks.call_tests import format_value
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.templates import render_prompt

_EQUAL = "is_equal(actual, expected, tolerance)"
_SAME_ITEMS = "set(actual) == set(expected)"
_SAME_MATCH = (
    "(actual if isinstance(actual, bool) else actual is not None) == (expected is not None)"
)
# The functions that have several right answers, with the condition that an answer must meet.
_HUMANEVAL_CONDITIONS = {
    "find_zero": "abs(sum(c * float(actual) ** i for i, c in enumerate(arguments[0]))) <= tolerance"
}
_MBPP_CONDITIONS = {
    **dict.fromkeys(["check_str", "text_match_three", "text_starta_endb"], _SAME_MATCH),
    **dict.fromkeys(["Diff", "common_in_nested_lists", "extract_singly"], _SAME_ITEMS),
    **dict.fromkeys(["find_char_long", "find_dissimilar", "intersection_array"], _SAME_ITEMS),
    **dict.fromkeys(["larg_nnum", "similar_elements"], _SAME_ITEMS),
    "surface_Area": f"{_EQUAL} or actual == round(arguments[0] * "
    "(arguments[0] + 2 * hypot(arguments[0] / 2, arguments[1])))",
    "digit_distance_nums": f"{_EQUAL} or actual == sum(abs(int(a) - int(b)) for a, b in "
    "zip_longest(*(str(n)[::-1] for n in arguments), fillvalue=0))",
}
# JSON has no tuples. Each entry has the indices of arguments, the depths at which their lists are
# tuples, and the MBPP task numbers.
_ALL = range(100)
_TUPLE_ARGUMENTS: list[tuple[Container[int], Container[int], str]] = [
    (_ALL, [0], "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740"),
    (_ALL, [0], "744 809"),
    (_ALL, [1], "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780"),
    (_ALL, [0, 1], "259 278 401 445"),
    (_ALL, _ALL, "580 615 791"),
    ([0], [0], "250 307 405 446 617 720 763 808"),
    ([0], [1], "75 413 444 722 753"),
    ([1], [0], "106 750"),
]
_OTHER_CONVERTERS: dict[str, Callable[[list[Any]], list[Any]]] = {
    "115": lambda values: [[set(item) if item else {} for item in values[0]]],
    "124": lambda values: [float(values[0]), complex(values[1])],
    "252": lambda values: [complex(values[0])],
}


class EvalPlusRow(SparseRow):
    """A row of `HumanEvalPlus.jsonl` or `MbppPlus.jsonl`."""

    task_id: str
    prompt: Text
    entry_point: str = Field(pattern=r"^\w+$")
    canonical_solution: Text
    base_input: Annotated[list[list[Any]], JsonText]
    plus_input: Annotated[list[list[Any]] | dict[str, None], JsonText] = []
    """An empty object stands for no inputs."""
    atol: float = Field(0, ge=0, allow_inf_nan=False)


def parse_evalplus_row(row: Row) -> CodeTask:
    """Return a task that compares the solution with the reference on every input."""
    parsed = row.parse_as(EvalPlusRow)
    inputs = [*parsed.base_input, *map(list, parsed.plus_input)]
    dataset, _, number = parsed.task_id.lower().partition("/")
    if dataset == "mbpp":
        try:
            inputs = [_restore_types(arguments, number) for arguments in inputs]
        except (TypeError, ValueError, IndexError) as error:
            raise row.make_error(f"an input does not fit {parsed.task_id}: {error}") from None
    conditions = _MBPP_CONDITIONS if dataset == "mbpp" else _HUMANEVAL_CONDITIONS
    # The cases of the columns `test` and `assertion` are those of `base_input`.
    tests = (
        f"for arguments in {format_value(inputs)}:\n"
        f"    assert_matches_reference({parsed.entry_point}(*deepcopy(arguments)), arguments)"
    )
    task = parse_function_row(Row(row.location, row.fields | {"test": [tests]}))
    setup = render_prompt(
        __package__,
        "reference_comparison_setup",
        reference=repr(parsed.prompt + parsed.canonical_solution),
        entry_point=parsed.entry_point,
        tolerance=parsed.atol,
        condition=conditions.get(parsed.entry_point, _EQUAL),
    )
    return task.replace(tests=task.tests.replace(setup=setup))


def _restore_types(arguments: list[Any], task_number: str) -> list[Any]:
    if task_number in _OTHER_CONVERTERS:
        return _OTHER_CONVERTERS[task_number](arguments)
    for indices, depths, task_numbers in _TUPLE_ARGUMENTS:
        if task_number in task_numbers.split():
            return [
                _convert_lists(argument, depths) if index in indices else argument
                for index, argument in enumerate(arguments)
            ]
    return arguments


def _convert_lists(value: Any, depths: Container[int], depth: int = 0) -> Any:
    """Convert the lists in `value` that are nested at one of `depths` to tuples."""
    if isinstance(value, dict):
        return {key: _convert_lists(item, depths, depth + 1) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_convert_lists(item, depths, depth + 1) for item in value]
    return tuple(items) if depth in depths else items
