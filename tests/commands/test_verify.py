import json

import pytest

from si2ca import Sandbox, Tests
from si2ca.cli import run_command_line
from si2ca.core.files.reading import read_rows
from support.json_lines import write_rows

TASKS = [
    {"task_id": 1, "instruction": "Write f.", "tests": "assert f(1) == 1\nassert f(-1) == 1"},
    {"task_id": "unreliable", "instruction": "Guess.", "tests": "assert f() == 7", "flag": "vague"},
    {
        "task_id": "body",
        "prompt": "def g(x):\n    'Double x.'\n",
        "entry_point": "g",
        "test": "def check(candidate):\n    assert candidate(2) == 4",
    },
]
FAILING_EXECUTOR_SOURCE = """
from si2ca import Executor, InfrastructureError, hookimpl
class FailingExecutor(Executor):
    async def open(self, **options): raise InfrastructureError("executor unavailable")
@hookimpl
def si2ca_executors(): return {"failing": FailingExecutor}
"""


@pytest.fixture
def run_verify(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_verify(solutions, *options, output_path="out.jsonl"):
        write_rows("tasks.jsonl", TASKS)
        write_rows("solutions.jsonl", solutions)
        files = ["mbpp:tasks.jsonl", "solutions.jsonl", "--out", output_path]
        exit_code = run_command_line(["verify", *files, "--json", *options])
        captured = capsys.readouterr()
        if exit_code == 2:
            return exit_code, captured.err, None
        return exit_code, json.loads(captured.out), [row.fields for row in read_rows(output_path)]

    return run_verify


def test_results_are_in_input_order_for_every_solution_format(run_verify):
    exit_code, summary, rows = run_verify(
        [
            {"task_id": 1, "solution": "import time; time.sleep(0.2); f = abs"},
            {"task_id": "MBPP/1", "completion": "Try:\n```python\nf = int\n```\nDone."},
            {"task_id": "1", "solution": "'''\n```python\nf(1)\n```\n'''\nf = abs"},
            {"task_id": "body", "completion": "    return 2 * x\n"},
            {"task_id": "1", "solution": None},
            {"task_id": "unreliable", "solution": "def f(): return 7"},
        ]
    )
    assert [tuple(row.values())[:5] for row in rows] == [
        (1, True, "passed", 2, 2),
        ("MBPP/1", False, "wrong_answer", 1, 2),
        ("1", True, "passed", 2, 2),
        ("body", True, "passed", 1, 1),
        ("1", False, "no_submission", 0, 2),
        ("unreliable", None, "flagged", None, None),
    ]
    assert (exit_code, summary["passed"], summary["failed"]) == (0, 3, 2)
    assert summary["flagged"] == {"vague": 1}


def test_executor_failure_counts_as_an_error_not_as_a_failed_solution(run_verify, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_EXECUTOR_SOURCE)
    solutions = [{"task_id": 1, "solution": "f = abs"}]
    exit_code, summary, [row] = run_verify(
        solutions, "--plugin", "failing.py", "--executor", "failing"
    )
    assert (exit_code, summary["errors"], summary["failed"]) == (1, 1, 0)
    assert (row["passed"], row["verdict"]) == (None, "error")


@pytest.mark.parametrize(
    ("second_row", "output_path", "message"),
    [
        ({"task_id": 9, "solution": ""}, "out.jsonl", "solutions.jsonl:2: mbpp:tasks.jsonl has no"),
        ({"task_id": 1}, "out.jsonl", "solutions.jsonl:2: solution"),
        ({"task_id": 1, "solution": ""}, "solutions.jsonl", "would change"),
        ({"task_id": 1, "solution": ""}, ".", "is a directory"),
    ],
)
def test_invalid_input_is_reported_and_existing_output_is_preserved(
    run_verify, tmp_path, second_row, output_path, message
):
    (tmp_path / "out.jsonl").write_text("earlier results")
    exit_code, error, _ = run_verify(
        [{"task_id": 1, "solution": "f = abs"}, second_row], output_path=output_path
    )
    assert exit_code == 2
    assert message in error
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"


def test_mbpp_reference_solutions_pass(shared_data):
    """Runs a sample and all tasks with setup code. benchmarks/verify_agreement.py runs all."""
    rows = [row.fields for row in read_rows(shared_data / "mbpp/mbpp.jsonl")]
    rows = [row for row in rows if row["task_id"] % 10 == 1 or row["test_setup_code"]]
    with Sandbox() as sandbox:
        grades = sandbox.verify_many(
            (row["code"], Tests(code=row["test_list"], setup=row["test_setup_code"]))
            for row in rows
        )
    assert [row["task_id"] for row, g in zip(rows, grades, strict=True) if not g.passed] == []
