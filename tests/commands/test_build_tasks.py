from pathlib import Path

import pytest

from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca._plugins.tasks.contests import Contests
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca._plugins.tasks.starter import Starter
from si2ca._plugins.tasks.swe import Swe
from si2ca.cli import run_command_line
from si2ca.commands.build_tasks import build_tasks
from si2ca.commands.check_tasks import check_tasks
from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.task_generation.collector import TaskCollector
from support.json_lines import write_rows

pytestmark = pytest.mark.usefixtures("working_directory")

LIBRARY = b"""def logged(function):\r
    def wrapper(age):\r
        return function(age)\r
    return wrapper\r
@logged\r
def is_adult(age):\r
    return age == 18"""
TESTS = """import pytest
from ages import is_adult
def test_secret_name(): assert is_adult(18)
def test_unrelated(): pass
def test_always_fails(): assert False
@pytest.mark.parametrize("value", [0, 0, "long" * 30])
def test_with_ids_that_depend_on_the_version_of_pytest(value): pass
"""
FAST_PYTEST_COMMAND = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest"


def write_upstream_file(*rows):
    write_rows("upstream.jsonl", rows)


def make_upstream_row(number, **fields):
    return {
        "task_id": number,
        "text": f"Write a function to add {number} to the given number.",
        "code": f"def f(x):\r\n  return x + {number}",
        "test_list": [f"assert f({x}) == {x + number}" for x in (100, 200, 300)],
    } | fields


def interrupt_at_first_task(collector, outcome):
    if not isinstance(outcome, str):
        raise RunStoppedError("interrupted")


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.fixture
def repository():
    Path("ages-1.0/tests").mkdir(parents=True)
    Path("ages-1.0/ages.py").write_bytes(LIBRARY)
    Path("ages-1.0/tests/test_ages.py").write_text(TESTS)
    return "ages-1.0"


def test_function_dataset_gets_bugfix_tasks_and_a_disjoint_split():
    duplicate = make_upstream_row(
        9, text=make_upstream_row(1)["text"], code="def f(x): return 9 + x"
    )
    write_upstream_file(
        *map(make_upstream_row, range(1, 5)), make_upstream_row(5, code="f = 1"), duplicate
    )
    result = build_tasks("mbpp:upstream.jsonl", out="a.jsonl", heldout="b.jsonl", heldout_share=0.4)
    assert result.categories == {"algorithm": 5, "bugfix": 5}
    assert result.rejected == {"reference fails: runtime error": 1}
    train, heldout = (
        {task.id: task for task in Mbpp(rows=name).tasks()} for name in ("a.jsonl", "b.jsonl")
    )
    assert ("mbpp1_a" in train) == ("mbpp1_b" in train) == ("mbpp9_a" in train)
    assert len(heldout) == result.heldout >= 4
    bugfix_task = (train | heldout)["mbpp2_b"]
    assert (
        "def f(x)" in bugfix_task.instruction
        and bugfix_task.reference not in bugfix_task.instruction
    )
    assert "200" not in bugfix_task.instruction and bugfix_task.examples.code == (
        "assert f(100) == 102",
    )
    check_result = check_tasks(result.specs[0], heldout=result.specs[1], repeats=2)
    assert (check_result.fair, check_result.overlap) == (len(train), {})


def test_output_does_not_depend_on_the_worker_count(capsys):
    write_upstream_file(*map(make_upstream_row, range(1, 7)))
    for workers in "14":
        arguments = ["mbpp:upstream.jsonl", "--out", workers, "--workers", workers, "--limit", "5"]
        assert run_command_line(["tasks", "build", *arguments]) == 0
    assert Path("1").read_text() == Path("4").read_text()
    assert "5 tasks: mbpp:4" in capsys.readouterr().out


def test_contest_task_retains_its_first_tests_and_its_tolerance():
    row = {"name": "1_A. Half", "description": "Print n / 2 with an error of 1e-3 at most."}
    row["public_tests"] = {"input": ["1"], "output": ["0.5001"]}
    row["generated_tests"] = {"input": ["3", "5", "7"], "output": ["1.5", "2.5", "3.5"]}
    row["solutions"] = {"language": [3], "solution": ["print(int(input()) / 2)"]}
    write_upstream_file(row, row | {"name": "b", "description": "This is an interactive problem."})
    result = build_tasks("contests:upstream.jsonl", out="dataset.jsonl", max_tests=3)
    assert (result.specs, result.rejected) == (["contests:dataset.jsonl"], {"interactive": 1})
    (task,) = Contests(rows="dataset.jsonl").tasks()
    assert [stdin for stdin, _ in task.tests.io] == ["1\n", "3\n", "5\n"]
    assert (task.examples.io, task.tests.tolerance) == ((("1\n", "0.5001"),), 1e-3)


def test_repository_tasks_report_only_the_symptom(repository):
    before = read_directory(repository)
    result = build_tasks(
        repository, out="tasks.jsonl", test_cmd=FAST_PYTEST_COMMAND, limit=1, workers=1
    )
    (task,) = Swe(path="tasks.jsonl").tasks()
    assert read_directory(repository) == before
    assert task.fail_to_pass == ("tests/test_ages.py::test_secret_name",)
    assert task.pass_to_pass == ("tests/test_ages.py::test_unrelated",)
    assert "ages.is_adult(age=18)" in task.instruction
    assert "actual:   returns False\nexpected: returns True" in task.instruction
    assert not any(secret in task.instruction for secret in ("secret_name", "assert", "=="))
    assert check_tasks(result.specs[0], repeats=2).fair == 1


@pytest.mark.parametrize("source", ["ages-1.0", "mbpp:upstream.jsonl"])
def test_interrupted_build_resumes_without_running_tests_again(repository, source, monkeypatch):
    write_upstream_file(make_upstream_row(1))
    options = {"out": "tasks.jsonl", "test_cmd": FAST_PYTEST_COMMAND, "limit": 1, "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(RunStoppedError):
        patch.setattr(TaskCollector, "_add_outcome", interrupt_at_first_task)
        build_tasks(source, **options)
    for method in ("open", "verify"):
        monkeypatch.setattr(SubprocessExecutor, method, None)
    assert build_tasks(source, **options).tasks == 1
    assert not list(Path().glob(".*checkpoint"))


def test_error_for_unrunnable_tests_includes_their_output(repository):
    Path(repository, "ages.py").write_text("import absent_library")
    with pytest.raises(BadInput, match="absent_library"):
        build_tasks(repository, out="tasks.jsonl", test_cmd=FAST_PYTEST_COMMAND)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("ages-1.0", {"out": "ages-1.0/tasks.jsonl"}, "would change"),
        ("mbpp:upstream.jsonl", {"out": "upstream.jsonl"}, "would change"),
        ("mbpp:upstream.jsonl", {"out": "a", "heldout": "a"}, "would change"),
        ("mbpp:upstream.jsonl", {"out": "a", "heldout": "b"}, "too few problems"),
        ("./upstream.jsonl", {"out": "a"}, "not a directory"),
        ("ages-1.0", {"out": "a", "test_cmd": "make test"}, "must call pytest"),
    ],
)
def test_invalid_options_write_no_files(repository, source, options, message):
    write_upstream_file(make_upstream_row(1))
    before = read_directory(".")
    with pytest.raises(BadInput, match=message):
        build_tasks(source, **options)
    assert read_directory(".") == before


def test_starter_repository_tasks_are_valid():
    assert len(list(Starter(kind="repositories").tasks())) >= 10
    assert check_tasks("starter:repositories", limit=1, repeats=2).fair == 1
