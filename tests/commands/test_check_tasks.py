import json
from collections import Counter
from pathlib import Path

import pytest

from si2ca._plugins.tasks.contests import Contests
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca._plugins.tasks.starter import Starter
from si2ca.cli import run_command_line
from si2ca.commands.check_tasks import check_tasks
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.deduplication import find_duplicate_tasks
from si2ca.core.tasks.task_list import TaskList
from support.json_lines import write_rows

pytestmark = pytest.mark.usefixtures("working_directory")

CORRECT_SOLUTION = "def f(x): return 2 * x"


def make_row(name, **fields):
    instruction = f"Solve {name}.\nassert f(1) == 2"
    tests = f"assert f(2) == 4, {name!r}"
    return {
        "task_id": name,
        "instruction": instruction,
        "tests": tests,
        "reference": CORRECT_SOLUTION,
    } | fields


def write_tasks(name, *rows):
    return f"mbpp:{write_rows(name, rows)}"


def get_flags(result):
    return {finding.task_id: finding.flag for finding in result.findings}


def load_task_list(name):
    tasks = TaskList(Mbpp(rows=name))
    return [task.id for task in tasks], tasks.flag_counts


def test_each_kind_of_invalid_task_is_detected_by_execution():
    flaky_tests = [f"import os; assert f(1) and os.urandom(1)[0] % 2, {n}" for n in range(30)]
    spec = write_tasks(
        "tasks.jsonl",
        make_row("valid"),
        make_row("unknown", reference=None),
        make_row("wrong", reference="def f(x): return x"),
        make_row("vacuous", tests="assert True"),
        make_row("flaky", tests=flaky_tests),
        make_row("public", tests="assert f(1) == 2"),
        make_row("no_bug", input=CORRECT_SOLUTION),
        make_row("misleading", instruction="Double.\nassert f(1) == 3"),
        make_row("marked", flag="disputed"),
    )
    result = check_tasks(spec)
    assert get_flags(result) == {
        "wrong": "reference fails: wrong answer",
        "vacuous": "empty answer passes",
        "flaky": "results vary",
        "public": "no hidden test",
        "no_bug": "code in the instruction passes",
        "misleading": "reference fails the example",
        "marked": "disputed",
    }
    assert (result.tasks, result.fair, result.without_reference) == (9, 2, 1)


def test_a_flagged_task_is_excluded_from_later_runs_until_it_is_fixed():
    spec = write_tasks("tasks.jsonl", make_row("valid"), make_row("vacuous", tests="assert True"))
    check_tasks(spec)
    check_tasks(write_tasks("other.jsonl", make_row("other", reference="f = 1")))
    assert load_task_list("tasks.jsonl") == (["valid"], {"empty answer passes": 1})
    write_tasks("tasks.jsonl", make_row("valid"), make_row("vacuous"))
    assert load_task_list("tasks.jsonl") == (["valid", "vacuous"], {})


def test_out_cannot_overwrite_the_task_file_and_only_filters_the_tasks():
    spec = write_tasks("tasks.jsonl", make_row("a"), make_row("b"))
    assert run_command_line(["tasks", "check", spec, "--out", "tasks.jsonl"]) == 2
    assert check_tasks(spec, only="b", out="report.jsonl").tasks == 1
    assert json.loads(Path("report.jsonl").read_text())["task_id"] == "b"


def test_a_failing_executor_flags_nothing(capsys):
    Path("unavailable.py").write_text(
        "from si2ca import Executor, InfrastructureError, hookimpl\n"
        "class Unavailable(Executor):\n"
        "    async def open(self, **_): raise InfrastructureError('unavailable')\n"
        "    async def verify(self, code, tests): raise InfrastructureError('unavailable')\n"
        "@hookimpl\n"
        "def si2ca_executors(): return {'unavailable': Unavailable}\n"
    )
    spec = write_tasks("tasks.jsonl", make_row("valid"))
    arguments = [
        "tasks",
        "check",
        spec,
        "--plugin",
        "unavailable.py",
        "--executor",
        "unavailable",
        "--json",
    ]
    assert run_command_line(arguments) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["errors"], result["fair"], result["flagged"]) == (1, 0, {})
    assert load_task_list("tasks.jsonl") == (["valid"], {})


def test_a_held_out_problem_is_excluded_from_training(capsys):
    spec = write_tasks("train.jsonl", make_row("mbpp601_a"), make_row("mbpp602_a"))
    heldout = write_tasks("heldout.jsonl", make_row("mbpp601_b"))
    arguments = ["tasks", "check", spec, "--heldout", heldout, "--out", "report.jsonl"]
    assert run_command_line(arguments) == 0
    assert "same id as mbpp601_b" in capsys.readouterr().out
    assert len(Path("report.jsonl").read_text().splitlines()) == 2
    check_tasks(spec)
    assert load_task_list("train.jsonl") == (["mbpp602_a"], {"also held out": 1})


def test_a_duplicate_is_detected_with_a_different_id_and_prompt_template():
    def make_tasks(template, *verbs):
        text = "Write a function to {} the items of a list."
        return [
            CodeTask(
                id=f"{template[0]}{verb}",
                instruction=template.format(text.format(verb), verb),
                tests=f"assert {verb}({len(template)})",
            )
            for verb in verbs
        ]

    training = make_tasks("A task. {}\n\nMatch this:\nassert {}(1)", "sort", "count", "add")
    heldout = make_tasks("Fix the code. Problem: {}\n```\n{}\n```", "SORT", "mix", "drop")
    assert find_duplicate_tasks(training, heldout) == {"Asort": "same text as FSORT"}


def test_the_starter_tasks_are_valid_and_the_first_ten_include_both_kinds():
    result = check_tasks("starter", repeats=2)
    assert (result.fair, result.findings, result.without_reference) == (75, [], 0)
    tasks = list(Starter().tasks())
    assert Counter(bool(task.tests.io) for task in tasks[:10]) == {False: 8, True: 2}
    for task in tasks:
        assert len(task.examples.code + task.examples.io) == 1
        assert not any(test in task.instruction for test in task.tests.code)


def test_accepted_solutions_with_rounded_output_pass(shared_data):
    source = Contests(rows=str(shared_data / "contests/solved_150.jsonl.gz"))
    rows = [
        {"task_id": task.id, "instruction": task.instruction, "reference": task.reference}
        | {"tests_io": task.tests.io}
        for task in source.tasks()
        if task.tests.tolerance
    ]
    write_tasks("rounded.jsonl", *rows[:3])
    assert check_tasks("contests:rounded.jsonl", repeats=2).fair == 3
