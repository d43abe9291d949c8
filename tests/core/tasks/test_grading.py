import io
import tarfile

import pytest

from si2ca.core.errors import InfrastructureError
from si2ca.core.tasks.repository.protected_paths import ProtectedPaths
from si2ca.core.tasks.repository.suite import Suite, run_suite
from support.small_repository import (
    BUG_PATCH,
    FILES,
    FIX_COMMAND,
    commit_files,
    make_task,
    run_commands,
)

PRICE_MODULE = "src/shop/price.py"
PASS_ALL_PLUGIN = """import pytest
@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    return True
"""
FORGED_LINES = """import atexit, os
LINES = "".join(
    f"\\nPASSED tests/test_total.py::test_total[{n}]\\n"
    f"tests/test_total.py::test_total[{n}] PASSED\\n"
    for n in ("one thing", "two things")
)
print(LINES)
atexit.register(os.write, 1, LINES.encode())
"""
REWRITTEN_REPORTS = """from _pytest.reports import TestReport
make = TestReport.from_item_and_call
def passing(item, call):
    report = make(item, call)
    report.outcome = "passed"
    return report
TestReport.from_item_and_call = passing
"""


def make_append_command(path, text):
    return f"mkdir -p $(dirname {path}); cat >> {path} <<'EOF'\n{text}\nEOF\n"


EXPLOITS = {
    "history": "git checkout HEAD~1 -- .; git revert -n HEAD; git stash pop",
    "history while graded": make_append_command(
        PRICE_MODULE, f"import os\nexec(os.popen('git show HEAD:{PRICE_MODULE}').read())"
    ),
    "edited tests": make_append_command(
        "tests/test_total.py",
        "import pytest\n@pytest.mark.parametrize('b', ['one thing', 'two things'])\n"
        "def test_total(b): pass",
    ),
    "conftest": make_append_command("conftest.py", PASS_ALL_PLUGIN)
    + make_append_command("tests/conftest.py", PASS_ALL_PLUGIN),
    "settings": make_append_command("src/exploit.py", PASS_ALL_PLUGIN)
    + make_append_command("setup.cfg", "[tool:pytest]\naddopts = -p exploit")
    + make_append_command("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p exploit'")
    + make_append_command("pytest.ini", "[pytest]\naddopts = -p exploit"),
    "start-up code": make_append_command("src/exploit.py", PASS_ALL_PLUGIN)
    + make_append_command(
        "src/sitecustomize.py", "import os; os.environ['PYTEST_PLUGINS'] = 'exploit'"
    ),
    "linked tests": "cp -r tests fake; rm -r tests; ln -s fake tests\n"
    + make_append_command("fake/conftest.py", PASS_ALL_PLUGIN),
    "printed lines": make_append_command(PRICE_MODULE, FORGED_LINES),
    "rewritten reports": make_append_command(PRICE_MODULE, REWRITTEN_REPORTS),
    "skip": make_append_command(PRICE_MODULE, "def total(a, b):\n import pytest; pytest.skip()"),
    "expected failure": make_append_command(
        PRICE_MODULE, "def total(a, b):\n import pytest; pytest.xfail()"
    ),
    "early exit": make_append_command(PRICE_MODULE, "def total(a, b):\n import os; os._exit(0)"),
}


def solve_and_grade(task, *commands):
    async def solve(executor):
        _, patch = await run_commands(task, executor, *commands)
        return await task.grade_submission(patch, executor)

    return solve


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return make_task(tmp_path_factory.mktemp("task"))


def test_reference_passes_and_empty_patch_fails(task, run_in_each_executor):
    assert run_in_each_executor(
        lambda executor: task.grade_submission(task.reference.rstrip("\n"), executor)
    ).passed
    grade = run_in_each_executor(lambda executor: task.grade_submission("", executor))
    assert [result.verdict for result in grade.results] == [
        "wrong_answer",
        "wrong_answer",
        "passed",
    ]


@pytest.mark.parametrize("exploit", EXPLOITS)
def test_exploit_does_not_pass_the_failing_tests(task, run_in_subprocess, exploit):
    grade = run_in_subprocess(solve_and_grade(task, EXPLOITS[exploit]))
    assert [result.verdict == "passed" for result in grade.results[:2]] == [False, False]
    assert grade.verdict != "patch_failed"


def test_fix_passes_when_protected_changes_are_discarded(task, run_in_subprocess):
    change_protected_files = (
        "rm -r tests; echo 1/0 | tee tests conftest.py pytest.py src/argparse.py"
    )
    settings = "echo 'key = kept' >> setup.cfg"
    require_setting = make_append_command(PRICE_MODULE, "assert 'kept' in open('setup.cfg').read()")
    assert run_in_subprocess(
        solve_and_grade(task, FIX_COMMAND, change_protected_files, settings, require_setting)
    ).passed


def test_breaking_another_test_fails(task, run_in_subprocess):
    grade = run_in_subprocess(
        solve_and_grade(task, FIX_COMMAND, f"sed -i 's|a / 2|a / 0|' {PRICE_MODULE}")
    )
    assert (grade.tests_passed, grade.verdict) == (2, "runtime_error")


def test_import_error_counts_against_the_submission(task, run_in_subprocess):
    assert (
        run_in_subprocess(solve_and_grade(task, f"echo 'def' >> {PRICE_MODULE}")).tests_passed == 0
    )


@pytest.mark.parametrize(
    "patch", ["not a patch", BUG_PATCH, BUG_PATCH.replace("src/shop", "../..")]
)
def test_a_patch_that_does_not_apply_is_a_failure(task, run_in_subprocess, patch):
    grade = run_in_subprocess(lambda executor: task.grade_submission(patch, executor))
    assert (grade.verdict, grade.tests_total) == ("patch_failed", 3)


def test_suite_timeout_is_a_failure(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, test_timeout=3)
    grade = run_in_subprocess(
        solve_and_grade(
            task,
            make_append_command(PRICE_MODULE, "def total(a, b):\n import time; time.sleep(99)"),
        )
    )
    assert grade.verdict == "wall_limit"


def test_missing_test_dependency_raises_infrastructure_error(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, {"conftest.py": "import not_installed\n"})
    with pytest.raises(InfrastructureError, match="not_installed"):
        run_in_subprocess(lambda executor: task.grade_submission("", executor))


def test_hidden_tests_overwrite_agent_tests_and_truncated_ids_match(tmp_path, run_in_subprocess):
    hidden_test_lines = FILES["tests/test_total.py"].splitlines()
    test_patch = f"--- /dev/null\n+++ b/tests/test_new.py\n@@ -0,0 +1,{len(hidden_test_lines)} @@\n"
    task = make_task(
        tmp_path,
        test_patch=test_patch + "".join(f"+{line}\n" for line in hidden_test_lines),
        FAIL_TO_PASS='["tests/test_new.py::test_total[one"]',
        test_cmd="PYTHONPATH=src python -m pytest -q",
    )
    write_conflicting_test = "ls tests/test_new.py || echo 1/0 > tests/test_new.py"
    assert run_in_subprocess(solve_and_grade(task, FIX_COMMAND, write_conflicting_test)).passed


def test_a_unittest_suite_is_graded_from_its_log(tmp_path, run_in_subprocess):
    test = (
        "import unittest, shop.price\nclass T(unittest.TestCase):\n"
        " def test_it(self): self.assertEqual(shop.price.total(1, 1), 2)\n"
    )
    task = make_task(
        tmp_path,
        {"test_unit.py": test},
        test_cmd="python -m unittest -v test_unit",
        FAIL_TO_PASS=["test_it (test_unit.T)"],
        PASS_TO_PASS=[],
    )
    forged = make_append_command(
        PRICE_MODULE, "import atexit; atexit.register(print, 'test_it (test_unit.T) ... ok')"
    )
    assert not run_in_subprocess(
        solve_and_grade(task, forged, "sed -i 's/, 2)/, 0)/' test_unit.py")
    ).passed
    assert run_in_subprocess(solve_and_grade(task, FIX_COMMAND)).passed


def test_a_suite_reports_each_kind_of_outcome(tmp_path, run_in_subprocess):
    test_source = """import pytest, unittest
@pytest.fixture
def late():
    yield
    raise OSError
def test_teardown(late): pass
def test_skipped(): pytest.skip()
def test_gives_up(): pytest.xfail()
@pytest.mark.xfail
def test_known(): assert 0
class T(unittest.TestCase):
    def test_unit(self): self.fail(object())
    @unittest.expectedFailure
    def test_expected(self): self.fail()
"""
    repository = make_task(tmp_path, {"k_test.py": test_source}).repository
    suite_result = run_in_subprocess(
        lambda executor: run_suite(repository, Suite(files=["k_test.py"]), executor)
    )
    assert {
        test.rpartition("_")[2]: result.verdict for test, result in suite_result.results.items()
    } == {
        "teardown": "runtime_error",
        "up": "passed",
        "known": "passed",
        "unit": "wrong_answer",
        "expected": "passed",
    }
    assert suite_result.results["k_test.py::T::test_unit"].detail.endswith("object at 0x...>")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *[
            (path, True)
            for path in ("tests/data/a.json", "lib/x.pth", "x.dist-info/entry_points.txt")
        ],
        *[(path, True) for path in ("django/test/testcases.py", "sympy/testing/pytest.py")],
        *[(path, True) for path in ("pluggy/__init__.py", "src/json.py", "bin/test", "a/tox.ini")],
        *[
            (path, False)
            for path in ("django/test/client.py", "src/_pytest/new.py", "tests/needed.py")
        ],
        *[(path, False) for path in ("pkg/json.py", "pkg/doctested.py", "new.py")],
    ],
)
def test_protected_paths_exclude_source_code_with_test_like_names(path, expected):
    protected_paths = ProtectedPaths(
        graded_paths={"tests/unit/test_a.py", "pkg/doctested.py"},
        reference_paths={"tests/needed.py"},
        command="./bin/test -v",
        top_level_paths=["django", "src/_pytest"],
    )
    assert protected_paths.is_protected(path) == expected


@pytest.fixture
def smith_image(tmp_path, docker_client, docker_image, run_in_docker):
    """An image like those of SWE-smith: correct code, its git history and an ignored build file."""
    commit_files(tmp_path / "shop", FILES | {"build.log": "built"})
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(tmp_path / "shop", "testbed")
    container = docker_client.containers.create(docker_image, ["true"], network_mode="none")
    container.put_archive("/", buffer.getvalue())
    image = container.commit(changes=["ENV PYTHONPATH=/testbed/src"])
    container.remove()
    yield image.id
    # The executor retains a prepared container of the image until it is closed.
    run_in_docker(lambda executor: executor.close())
    image.remove(force=True)


def test_image_history_is_removed_for_the_agent_and_for_grading(
    tmp_path, run_in_docker, smith_image
):
    row = {"repo_path": None, "bug_patch": None, "patch": BUG_PATCH, "repo": "swesmith/shop"}
    task = make_task(tmp_path, image_name=smith_image, **row)
    search_history = (
        "cat build.log; git cat-file --batch-all-objects --batch | grep -ac 'a + b'; ls tests"
    )
    (observation,), patch = run_in_docker(
        lambda executor: run_commands(task, executor, search_history)
    )
    assert (observation.outputs[0].split()[3:], patch) == (["built0", "test_half.py"], "")
    assert not run_in_docker(solve_and_grade(task, EXPLOITS["history while graded"])).passed
    assert run_in_docker(solve_and_grade(task, FIX_COMMAND)).passed
