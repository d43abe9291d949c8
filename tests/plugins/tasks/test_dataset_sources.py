import gzip
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca._plugins.tasks.contests import Contests
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca.core.errors import BadInput
from si2ca.core.files.reading import Row
from support.json_lines import write_rows

pytestmark = pytest.mark.usefixtures("working_directory")

FUNCTION_ROW = {
    "task_id": "mbpp7_a",
    "instruction": "Write a function that doubles.\n\nassert double(1) == 2",
    "input": "",
    "tests": "assert double(2) == 4\nassert double(3) == 6",
}
EXAMPLE = "\n\nExample\n\nInput\n\n2\n\n\nOutput\n\n4\n\nNote\n\n3 gives more."
CONTEST_ROW = {
    "task_id": "cc_double",
    "instruction": "Print twice n." + EXAMPLE,
    "tests_io": [["2\n", "4\n"], ["3\n", "6\n"]],
}


@pytest.fixture
def write_task_file(tmp_path):
    def write_file(*rows, name="tasks.jsonl"):
        return str(write_rows(tmp_path / name, rows))

    return write_file


def make_function_task(**fields):
    return Mbpp().parse_task(Row("here", FUNCTION_ROW | fields))


def make_contest_task(text="", **fields):
    return Contests().parse_task(
        Row("here", CONTEST_ROW | {"instruction": text + EXAMPLE} | fields)
    )


def test_assert_in_the_instruction_is_the_example_and_other_tests_are_hidden():
    task = make_function_task()
    assert task.examples.code == ("assert double(1) == 2",)
    assert task.tests.code == ("assert double(2) == 4", "assert double(3) == 6")
    assert task.instruction == FUNCTION_ROW["instruction"]
    assert make_function_task(tests=list(task.tests.code)) == task


def test_a_bugfix_shows_its_code_and_has_no_example():
    task = make_function_task(
        instruction="Fix it.\nassert that it works", input="def f():\r\n  pass"
    )
    assert task.instruction.endswith("```python\ndef f():\n  pass\n```")
    assert not task.examples


def test_every_format_gives_the_same_tasks(tmp_path, write_task_file):
    rows = [FUNCTION_ROW, FUNCTION_ROW | {"task_id": "mbpp8_a"}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "a.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = list(Mbpp(rows=write_task_file(*rows)).tasks())
    assert len(expected) == 2
    for name in ("a.json", "a.gz", "a.parquet"):
        assert list(Mbpp(rows=str(tmp_path / name)).tasks()) == expected


def test_upstream_mbpp_shows_its_first_test_and_keeps_its_setup():
    row = {"task_id": 7, "text": "Double.", "code": "x = 1\r\n", "test_setup_code": "one = 1"}
    row |= {"test_imports": ["import math"], "test_list": ["assert f(one)", "assert f(22)"]}
    task = Mbpp().parse_task(Row("here", row))
    assert (task.id, task.reference) == ("7", "x = 1\n")
    assert task.tests.setup == task.examples.setup == "import math\none = 1"
    assert "assert f(one)" in task.instruction and "22" not in task.instruction


def test_a_check_function_is_called_and_a_body_gets_its_signature():
    row = {"task_id": "H/0", "prompt": "def f(x):\n", "canonical_solution": "    return x\n"}
    row |= {"entry_point": "f", "test": "def check(c):\n    assert c(1) == 1\n"}
    task = Mbpp().parse_task(Row("here", row))
    assert task.tests.code[-1].endswith("\ncheck(f)")
    assert task.reference == "def f(x):\n    return x\n"


STATEMENTS = ["assert f(1)", "x = '''a\nassert b'''", "assert (\n  f(2)\n)", "assert g(); y = 2"]


@given(st.lists(st.sampled_from(STATEMENTS), min_size=1))
def test_splitting_test_code_preserves_every_statement(statements):
    tests = make_function_task(tests="\n".join(statements)).tests.code
    assert "\n".join(tests) == "\n".join(statements)
    for test in tests:
        compile(test, "piece", "exec")


def test_references_match_by_the_number_in_the_id(write_task_file):
    references = write_task_file({"task_id": 7, "code": "seven"}, name="references.jsonl")
    rows = write_task_file(FUNCTION_ROW, FUNCTION_ROW | {"task_id": "mbpp7_b", "reference": "own"})
    source = Mbpp(rows=rows, references=references)
    assert [task.reference for task in source.tasks()] == ["seven", "own"]
    assert {str(path) for path in source.files()} == {rows, references}
    with pytest.raises(BadInput, match="no task_id matches"):
        list(
            Mbpp(
                rows=write_task_file(FUNCTION_ROW | {"task_id": "x"}), references=references
            ).tasks()
        )


@pytest.mark.parametrize(
    ("source", "second_row", "message"),
    [
        (Mbpp, FUNCTION_ROW, r"already used at .*tasks.jsonl:1"),
        (Mbpp, FUNCTION_ROW | {"tests": "# none"}, "no tests"),
        (Mbpp, FUNCTION_ROW | {"tests": []}, "no tests"),
        (Mbpp, FUNCTION_ROW | {"tests": "assert f("}, "not valid Python"),
        (Mbpp, {"task_id": "x", "tests": "assert f()"}, "instruction"),
        (Mbpp, CONTEST_ROW, "contests:FILE"),
        (Mbpp, {"instance_id": "x"}, "swe:FILE"),
        (Contests, FUNCTION_ROW, "mbpp:FILE"),
        (Contests, CONTEST_ROW | {"tests_io": []}, "no tests"),
        (Contests, CONTEST_ROW | {"tests_io": [{"stdin": "1"}]}, "needs `stdin` and `stdout`"),
    ],
)
def test_invalid_row_is_reported_with_file_and_line(write_task_file, source, second_row, message):
    rows = write_task_file(FUNCTION_ROW if source is Mbpp else CONTEST_ROW, second_row)
    with pytest.raises(BadInput, match=rf"tasks.jsonl:2: .*{message}"):
        list(source(rows=rows).tasks())


def test_a_contest_example_is_the_test_that_the_statement_shows():
    task = make_contest_task()
    assert task.examples.io == (("2\n", "4\n"),)
    assert len(task.tests.io) == 2 and task.flag is None
    assert (
        make_contest_task(
            tests_io=[
                {"stdin": stdin, "stdout": stdout} for stdin, stdout in CONTEST_ROW["tests_io"]
            ]
        )
        == task
    )


def test_upstream_code_contests_loads_by_difficulty(write_task_file):
    row = {"name": "1_A. Twice", "description": "Print twice n.", "difficulty": 7, "source": 2}
    row["public_tests"] = {"input": ["2"], "output": ["4"]}
    row["generated_tests"] = {"input": ["3"], "output": ["6"]}
    row["solutions"] = {"language": [2, 3], "solution": ["int main() {}", "print(4)"]}
    empty = {"input": [], "output": []}
    untested = row | {"name": "b", "public_tests": empty, "generated_tests": empty}
    rows = write_task_file(row, untested, row | {"name": "c", "difficulty": 12})
    task, other = Contests(rows=rows, max_difficulty=9).tasks()
    assert (task.examples.io, task.tests.io) == ((("2\n", "4"),), (("2\n", "4"), ("3\n", "6")))
    assert (task.reference, other.flag) == ("print(4)", "no tests")


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("If several routes are shortest, you may print any of them.", "several answers"),
        ("Output the chosen cells in any order.", "several answers"),
        ("This is an interactive problem.", "interactive"),
        ("You may visit the towns in any order. Print the least cost.", None),
        ("Do not print any other text.", None),
        ("You may print the word in any case.", None),
    ],
)
def test_contests_that_output_comparison_cannot_grade_are_flagged(text, flag):
    assert make_contest_task(text).flag == flag


def test_test_that_contradicts_the_example_is_flagged_unless_there_is_a_checker():
    tests = [["2", "-4"]]
    assert make_contest_task(tests_io=tests).flag == "tests contradict the example"
    assert make_contest_task("Print any root.", tests_io=tests, checker="pass").flag is None


@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        ("The absolute or relative error may be 10^{-4} at most.", 1e-4),
        ("Keep the relative error under 10 - 9.", 1e-9),
        ("An error of 0.005 is allowed.", 0.005),
        ("Give at least 3 digits after the point.", 1e-3),
        ("Give exactly one digit after the point.", None),
    ],
)
def test_tolerance_comes_from_the_statement(text, tolerance):
    assert make_contest_task(text, tests_io=[["5", "2.5"]]).tests.tolerance == tolerance
    assert make_contest_task(text).tests.tolerance is None


def test_ignore_case_is_inferred_from_the_statement_unless_the_row_sets_it():
    text = "You may print the word in any case."
    assert (
        make_contest_task(text).tests.ignore_case and make_contest_task(text).examples.ignore_case
    )
    assert not make_contest_task().tests.ignore_case
    assert make_contest_task(
        instruction="Input\n1\nOutput\nYES", tests_io=[["1", "Yes"]]
    ).tests.ignore_case
    assert not make_contest_task(text, ignore_case=False).tests.ignore_case


def test_released_task_bank_files_load(shared_data):
    directory = shared_data / "taskbank"
    source = Mbpp(
        rows=str(directory / "taskbank_full.jsonl"), references=shared_data / "mbpp/mbpp.jsonl"
    )
    shapes = Counter((len(task.examples.code), bool(task.reference)) for task in source.tasks())
    assert shapes == {(1, True): 120, (0, True): 80}
    contests = list(Contests(rows=str(directory / "taskbank_contests_heldout.jsonl")).tasks())
    assert all(task.examples for task in contests)
    assert Counter(task.flag for task in contests) == {
        None: 50,
        "several answers": 16,
        "tests contradict the example": 2,
    }
