"""A failure counts only if the reference passes, and correct patches are not failed."""

import asyncio
import os
import subprocess
import sys

import pytest

from si2ca.core.errors import InfrastructureError
from si2ca.core.task_generation.validation import validate_task
from si2ca.core.tasks.repository import watchdog
from si2ca.core.tasks.repository.baseline import Baseline
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.results import SuiteResult
from support.small_repository import TASK_ROW, make_append_patch, make_task

PRICE_MODULE = "src/shop/price.py"
BINARY_STUB = """diff --git a/plot.png b/plot.png
new file mode 100644
index 0000000000..20e248b2bd
Binary files /dev/null and b/plot.png differ
"""
DEMANDING_TEST = """import mmap, threading
def test_half():
    barrier = threading.Barrier(201)
    for _ in range(200):
        threading.Thread(target=barrier.wait, daemon=True).start()
    barrier.wait()
    with open("large", "wb") as file:
        file.truncate(300 << 20)
    mmap.mmap(-1, 2200 << 20, flags=mmap.MAP_PRIVATE)
"""


def grade_outcomes(outcomes, reference_outcomes, fail_to_pass, pass_to_pass):
    reference_result = SuiteResult.from_outcomes(reference_outcomes.items())
    baseline = Baseline.from_result(reference_result, is_reference=True)
    return baseline.grade_result(
        SuiteResult.from_outcomes(outcomes.items()), fail_to_pass, pass_to_pass
    )


@pytest.mark.parametrize(
    ("reference_outcome", "outcome", "expected"),
    [("skipped", "skipped", True), ("passed", "skipped", False), ("skipped", "failed", False)],
)
@pytest.mark.parametrize("listed_id", ["t::a[x 2]", "t::a[x"])
def test_skip_passes_only_if_the_reference_also_skips(
    reference_outcome, outcome, expected, listed_id
):
    sibling = {"t::a[x 1]": "passed"}
    grade = grade_outcomes(
        sibling | {"t::a[x 2]": outcome},
        sibling | {"t::a[x 2]": reference_outcome},
        [],
        [listed_id],
    )
    assert grade.passed == expected


def test_skipped_fail_to_pass_test_never_passes():
    assert not grade_outcomes({"t::a": "skipped"}, {"t::a": "skipped"}, ["t::a"], []).passed


def test_failing_reference_gives_no_grade_and_is_checked_once(
    tmp_path, run_in_subprocess, monkeypatch
):
    task = make_task(tmp_path, {"tests/test_half.py": "def test_half(): import not_installed\n"})
    opened = []
    fork_workspace = Repository.fork_workspace

    def count_and_fork(*arguments, **options):
        opened.append(True)
        return fork_workspace(*arguments, **options)

    monkeypatch.setattr(Repository, "fork_workspace", count_and_fork)

    async def grade_twice(executor):
        grades = [task.grade_submission(patch, executor) for patch in ("", "not a patch")]
        return await asyncio.gather(*grades, return_exceptions=True)

    for error in run_in_subprocess(grade_twice):
        assert isinstance(error, InfrastructureError)
        assert "test_half" in str(error) and "not_installed" in str(error)
    assert len(opened) == 2 + len([task.suite, *task.suite.list_fallbacks()])
    flag = run_in_subprocess(lambda executor: validate_task(task, executor, repeats=1))
    assert flag.flag == "reference fails: runtime error"


def test_patch_with_a_binary_stub_and_stripped_context_applies(tmp_path, run_in_subprocess):
    not_tests = ["[100%]-----", "test_nested_session.py::test_hello"]
    task = make_task(tmp_path, PASS_TO_PASS=TASK_ROW["PASS_TO_PASS"] + not_tests)
    patch = f"{BINARY_STUB}diff --git a/{PRICE_MODULE} b/{PRICE_MODULE}\n{task.reference.rstrip()}"
    assert run_in_subprocess(lambda executor: task.grade_submission(patch, executor)).passed


def test_default_limits_allow_many_threads_a_large_file_and_much_memory(
    tmp_path, run_in_subprocess
):
    task = make_task(tmp_path, {"tests/test_half.py": DEMANDING_TEST})
    assert run_in_subprocess(
        lambda executor: task.grade_submission(task.reference, executor)
    ).passed


def test_eval_cmd_decides_together_with_the_listed_tests(tmp_path, run_in_subprocess):
    task = make_task(
        tmp_path,
        {"conftest.py": "import os; os.environ['PREPARED']\n"},
        eval_cmd="export PREPARED=1\npython -m pytest -q >/dev/null\n! grep -r TODO src",
    )
    patches = [task.reference, "", make_append_patch(PRICE_MODULE, "total = int.__add__  # TODO")]
    grades = [
        run_in_subprocess(lambda executor, patch=patch: task.grade_submission(patch, executor))
        for patch in patches
    ]
    assert [grade.verdict for grade in grades] == ["passed", "wrong_answer", "runtime_error"]


def test_test_cmd_is_used_if_the_reference_fails_eval_cmd(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, eval_cmd="git checkout HEAD~1 tests && python -m pytest")
    assert run_in_subprocess(
        lambda executor: task.grade_submission(task.reference, executor)
    ).passed


def test_tests_that_inspect_their_bytecode_run_without_instrumentation(tmp_path, run_in_subprocess):
    test = "def test_half(): assert not (lambda a, b: a < b).__code__.co_names\n"
    task = make_task(tmp_path, {"tests/test_half.py": test})
    assert run_in_subprocess(
        lambda executor: task.grade_submission(task.reference, executor)
    ).passed


def test_timeout_excludes_time_spent_waiting_for_a_core(tmp_path):
    core = min(os.sched_getaffinity(0))

    def start_process(code):
        prefix = f"import os, time; os.sched_setaffinity(0, [{core}])\n"
        return subprocess.Popen([sys.executable, "-S", "-c", prefix + code])

    competitors = [start_process("while True: pass") for _ in range(7)]
    try:
        process = start_process("while time.process_time() < 0.25: pass")
        arguments = [watchdog.__file__, str(process.pid), "1.2", tmp_path / "seconds"]
        with subprocess.Popen([sys.executable, "-I", "-S", *arguments]):
            assert process.wait() == 0
    finally:
        for competitor in competitors:
            competitor.kill()
            competitor.wait()
