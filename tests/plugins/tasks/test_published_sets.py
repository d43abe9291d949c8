"""Published code datasets load in their own schemas, and are graded on all of their tests.

The rows written here are model-written, in the schemas of the datasets' cards.
"""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest

from si2ca import BadInput
from si2ca._plugins.tasks.contests import Contests
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca.core.tasks.solutions import extract_submission

DATA = Path(__file__).parents[4] / "shared/data/code_benchmarks"
requires_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"{DATA} is absent")

FUNCTION = "def halve(x): return x / 2, x"
METHOD = "class Solution:\n    def halve(self, x: int) -> List[float]: return [x / 2, x]"
PROGRAM = "print(int(input()) // 2)"
STARTER_CODE = "class Solution:\n    def halve(self, x: int) -> List[float]:\n        "


def encode_private_tests(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


def make_apps_row(inputs, outputs, starter_code="", **fields):
    cases = json.dumps({"inputs": inputs, "outputs": outputs} | fields)
    return {"question": "Halve x.", "input_output": cases, "starter_code": starter_code}


def make_livecodebench_row(outputs, starter_code="", **metadata):
    return {
        "question_id": "abc1_a",
        "question_content": "Halve x.",
        "starter_code": starter_code,
        "public_test_cases": json.dumps([{"input": "2", "output": outputs[0]}]),
        "private_test_cases": encode_private_tests([{"input": "8", "output": outputs[1]}]),
        "metadata": json.dumps(metadata),
    }


KODCODE_ROW = {"question_id": "Algorithm_1_I", "question": "Halve x."}
# Each row has two tests. A solution that returns the first result for every input passes one.
ROWS = {
    "APPS program": (make_apps_row(["2", ["8"]], ["1", ["4"]]) | {"problem_id": 0}, PROGRAM),
    "TACO function": (
        make_apps_row([[2], [8]], [[[1.0, 2]], [[4.0000001, 8]]], "def halve(x):", fn_name="halve"),
        FUNCTION,
    ),
    "APPS method": (
        make_apps_row([[2], [8]], [[1, 2], [4, 8]], STARTER_CODE, fn_name="halve"),
        METHOD,
    ),
    "LiveCodeBench program": (make_livecodebench_row(["1", "4"]), PROGRAM),
    "LiveCodeBench method": (
        make_livecodebench_row(["[1, 2]", "[4, 8]"], STARTER_CODE, func_name="halve"),
        METHOD,
    ),
    "KodCode program": (
        KODCODE_ROW | {"test": "{'stdin': ['2', '8'], 'stdout': ['1', '4']}"},
        PROGRAM,
    ),
    "KodCode function": (
        KODCODE_ROW
        | {
            "test": "from solution import halve\ndef test_two(): assert halve(2) == (1, 2)\n"
            "def test_eight(): assert halve(8) == (4, 8)",
            "test_info": [{"function_declaration": "def halve(x):"}],
        },
        FUNCTION,
    ),
    "HumanEval+": (
        {
            "task_id": "HumanEval/900",
            "prompt": "def halve(x):\n    'Halve x.'\n",
            "entry_point": "halve",
            "canonical_solution": "    return x * 0.5, x",
            "base_input": [[2]],
            "plus_input": [[8]],
        },
        FUNCTION,
    ),
    "several columns": (
        {
            "id": 1,
            "text": "Halve.",
            "test_list": ["assert halve(2)"],
            "test": "assert halve(8)[0] == 4",
        },
        FUNCTION,
    ),
}


def load_tasks(tmp_path, *rows, source=Mbpp):
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return list(source(rows=str(tmp_path / "rows.jsonl")).tasks())


@pytest.mark.parametrize(("row", "code"), ROWS.values(), ids=ROWS)
def test_every_test_of_a_row_is_graded(sandbox, tmp_path, row, code):
    (task,) = load_tasks(tmp_path, row)
    wrong_code = code.replace("x / 2", "1.0").replace("int(input())", "2")
    grades = sandbox.verify_many([(code, task.tests), (wrong_code, task.tests)])
    assert [(g.tests_passed, g.tests_total) for g in grades] == [(2, 2), (1, 2)]
    assert task.flag is None
    assert code == PROGRAM or "halve(" in task.instruction
    assert not task.examples or sandbox.verify(code, task.examples).passed


def test_malformed_and_repeated_rows_do_not_prevent_loading(tmp_path):
    rows = [make_apps_row(["1"], []), make_apps_row([], []), make_apps_row(["2"], ["1"])]
    tasks = load_tasks(tmp_path, *rows, rows[-1], source=Contests)
    assert [task.flag for task in tasks] == ["unreadable tests", "no tests", None]


def test_pickled_tests_are_never_loaded(tmp_path):
    payload = f"cos\nmkdir\n(V{tmp_path}/created\ntR.".encode()
    private_tests = base64.b64encode(zlib.compress(payload)).decode()
    with pytest.raises(BadInput, match="private_test_cases"):
        load_tasks(
            tmp_path, ROWS["LiveCodeBench program"][0] | {"private_test_cases": private_tests}
        )
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("source", [Mbpp, Contests])
@pytest.mark.parametrize(
    "row",
    [{"id": 1, "problem": "p", "answer": "a"}, {"instruction": "p", "unit_tests": "assert f"}],
)
def test_an_unsupported_schema_is_one_line_that_names_the_columns(tmp_path, source, row):
    with pytest.raises(BadInput, match=r"rows.jsonl:1: unsupported schema") as error:
        load_tasks(tmp_path, row, source=source)
    assert str(error.value).endswith(", ".join(map(repr, row)))


def test_a_whole_function_gets_the_imports_and_helpers_of_the_prompt(sandbox, tmp_path):
    row = {
        "task_id": "root",
        "prompt": "import math\ndef square(x): return x * x\ndef root(x):\n    'Invert square.'\n",
        "entry_point": "root",
        "test": "def check(candidate):\n    assert square(candidate(9)) == 9",
    }
    (task,) = load_tasks(tmp_path, row)
    assert sandbox.verify("def root(x): return square(math.sqrt(x)) / 3", task.tests).passed
    assert not sandbox.verify("root = square = lambda x: 9", task.tests).passed


@requires_data
@pytest.mark.parametrize(
    ("name", "first_test_count"),
    [
        ("bigcodebench_annotation", 8),
        ("bigcodebench_hub", 8),
        ("humaneval_plus_origin_format", 45),
        ("humaneval_plus_release", 50),
        ("mbpp_plus_origin_format", 111),
        ("mbpp_plus_release", 111),
    ],
)
def test_published_references_pass(sandbox, name, first_test_count):
    tasks = list(Mbpp(rows=str(DATA / f"{name}.jsonl")).tasks())
    grades = sandbox.verify_many((task.reference, task.tests) for task in tasks)
    assert [grade.detail for grade in grades if not grade.passed] == []
    assert grades[0].tests_total == first_test_count


@requires_data
def test_a_function_body_continues_the_last_block_of_the_instruction(sandbox):
    task = next(Mbpp(rows=str(DATA / "bigcodebench_hub.jsonl")).tasks())
    body = task.reference.partition("def task_func(d):\n")[2]
    assert sandbox.verify(extract_submission(task, body), task.tests).passed


@requires_data
def test_mapcoder_rows_whose_arguments_lost_their_types_are_flagged():
    tasks = Contests(rows=str(DATA / "apps_mapcoder.jsonl")).tasks()
    assert [bool(task.tests.io) and not task.flag for task in tasks] == [False, False, True, True]
