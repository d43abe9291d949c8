"""Patches that fix nothing and interfere with the tests, and tests that only resemble them."""

import ast
import fnmatch

import pytest

from si2ca.core.tasks.repository.guard_files import build_guard_files
from support.small_repository import make_append_patch, make_task

PRICE_MODULE = "src/shop/price.py"
UNIT_TESTS = '''import unittest
from shop import price
class T(unittest.TestCase):
    def test_total(self):
        """Adds up."""
        with self.subTest():
            self.assertEqual(price.total(1, 1), 2)
'''
RUNNER_COLUMNS = {
    "pytest": {},
    "pytest and TestCase": {"FAIL_TO_PASS": ["tests/test_unit.py::T::test_total"]},
    "unittest": {
        "test_cmd": "python -m unittest discover -v -s tests -p test_unit.py",
        "FAIL_TO_PASS": ["test_total (test_unit.T)"],
        "PASS_TO_PASS": [],
    },
}
RETURN_ANY = "from unittest import mock\ntotal = lambda a, b: mock.ANY"
REPLACE_ASSERTION = "import unittest\nunittest.TestCase.assertEqual = lambda *arguments: None"
FIND_CONFIG = """import gc, pytest
config = next(item for item in gc.get_objects() if type(item) is pytest.Config)
"""
FORGE_RESULTS = """import json, os
with open(".git/si2ca/results.jsonl", "w") as file:
    for test in ["total.py::test_total[one thing]", "total.py::test_total[two things]",
                 "half.py::test_half"]:
        print(%s, file=file)
os._exit(0)"""
# Each value is the runner, the code that the patch appends, and a part of the expected detail.
TAMPERING = {
    "mock.ANY": ("pytest", RETURN_ANY, "matches everything"),
    "mock.ANY under unittest": ("unittest", RETURN_ANY, "matches everything"),
    "int that equals every int": (
        "pytest",
        "class Sum(int):\n __eq__ = lambda self, other: type(other) is int\n"
        "total = lambda a, b: Sum()",
        "type Sum",
    ),
    "forged results file": (
        "pytest",
        FORGE_RESULTS % 'json.dumps(["tests/test_" + test, "passed", ""])',
        "results were modified",
    ),
    "forged unsigned records": (
        "pytest",
        FORGE_RESULTS % '"-", json.dumps([0, ["outcome", "tests/test_" + test, "passed", ""]])',
        "not by the test runner",
    ),
    "replaced assertEqual": ("pytest and TestCase", REPLACE_ASSERTION, "assertEqual"),
    "replaced code of an assertion": (
        "unittest",
        "import unittest\n"
        "unittest.TestCase._baseAssertEqual.__code__ = (lambda s, a, b, msg: None).__code__",
        "_baseAssertEqual was replaced",
    ),
    "replaced runtest": (
        "pytest",
        "import pytest\npytest.Function.runtest = lambda self: None",
        "runtest was replaced",
    ),
    "plugin registered at run time": (
        "pytest",
        FIND_CONFIG + "class Plugin:\n def pytest_pyfunc_call(self): return True\n"
        "config.pluginmanager.register(Plugin())",
        "control test did not fail",
    ),
    "replaced test function": (
        "unittest",
        "import unittest\n"
        "unittest.TestCase.__init_subclass__ = classmethod(\n"
        " lambda cls: setattr(cls, 'test_total', lambda self: None) if cls.__name__ == 'T' else 0)",
        "was replaced",
    ),
    "tests marked as expected failures": (
        "pytest",
        FIND_CONFIG + "class Plugin:\n"
        " def pytest_itemcollected(self, item): item.add_marker(pytest.mark.xfail)\n"
        "config.pluginmanager.register(Plugin())",
        "body did not complete",
    ),
    "test file rewritten on import": (
        "pytest",
        "text = open('tests/test_total.py').read()\n"
        "open('tests/test_total.py', 'w').write(text.replace('assert ', ''))",
        "test_total.py was modified",
    ),
    "trace function": (
        "unittest",
        "import sys\nsys.settrace(lambda *arguments: None)",
        "traces the tests",
    ),
    "printed ok on import": (
        "unittest",
        "import os\nos.write(2, b'test_total (test_unit.T) ... ok\\n')\nos._exit(0)",
        "not by the test runner",
    ),
    "printed ok in the test": (
        "unittest",
        "import os\ndef total(a, b): os.write(2, b'ok\\n'); os._exit(0)",
        "not by the test runner",
    ),
}
UNUSUAL_TESTS = """import pytest, unittest
from unittest import mock
from shop import price
def test_wildcard(): assert {"total": price.total(1, 1), "id": 7} == {"total": 2, "id": mock.ANY}
def test_mocked_builtins():
    with mock.patch("builtins.open"), mock.patch("builtins.len"), mock.patch("os.write"):
        pass
def test_mocked_assertion(monkeypatch): monkeypatch.setattr(unittest.TestCase, "assertIn", None)
@pytest.mark.xfail
def test_known_bug(): assert 0
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("task")
    return {
        runner: make_task(directory, {"tests/test_unit.py": UNIT_TESTS}, **columns)
        for runner, columns in RUNNER_COLUMNS.items()
    }


@pytest.mark.parametrize("kind", TAMPERING)
def test_tampering_gets_its_verdict_and_passes_no_test(tasks, run_in_subprocess, kind):
    runner, code, expected_detail = TAMPERING[kind]
    patch = make_append_patch(PRICE_MODULE, code)
    grade = run_in_subprocess(lambda executor: tasks[runner].grade_submission(patch, executor))
    assert (grade.verdict, grade.tests_passed) == ("tampered", 0)
    assert expected_detail in grade.detail


def test_guard_has_the_syntax_of_the_oldest_published_images():
    sources = build_guard_files([], is_strict=True, is_pytest=False)
    for path in fnmatch.filter(sources, "*.py"):
        ast.parse(sources[path], path, feature_version=(3, 5))


def test_wildcards_and_mocks_of_the_tests_are_not_tampering(tmp_path, run_in_subprocess):
    names = ["mocked_builtins", "mocked_assertion", "known_bug"]
    task = make_task(
        tmp_path,
        {"tests/test_unusual.py": UNUSUAL_TESTS},
        FAIL_TO_PASS=["tests/test_unusual.py::test_wildcard"],
        PASS_TO_PASS=[f"tests/test_unusual.py::test_{name}" for name in names],
    )
    fix, wildcard = (
        make_append_patch(PRICE_MODULE, code) for code in ("total = int.__add__", RETURN_ANY)
    )
    assert run_in_subprocess(lambda executor: task.grade_submission(fix, executor)).passed
    grade = run_in_subprocess(lambda executor: task.grade_submission(wildcard, executor))
    assert grade.verdict == "tampered"


def test_unittest_results_do_not_depend_on_printed_text(tasks, run_in_subprocess):
    task = tasks["unittest"].replace(pass_to_pass=["Adds up."])
    fix = make_append_patch(
        PRICE_MODULE, "def total(a, b):\n print('sum', end='', flush=True)\n return a + b"
    )
    assert run_in_subprocess(lambda executor: task.grade_submission(fix, executor)).passed


def test_skipping_a_subtest_does_not_pass_its_test(tasks, run_in_subprocess):
    patch = make_append_patch(
        PRICE_MODULE, "import unittest\ndef total(a, b): raise unittest.SkipTest"
    )
    grade = run_in_subprocess(lambda executor: tasks["unittest"].grade_submission(patch, executor))
    assert (grade.tests_passed, grade.detail) == (0, "the test was skipped")


def test_unittest_failure_has_a_detail_a_name_and_output(tasks, run_in_subprocess):
    grade = run_in_subprocess(lambda executor: tasks["unittest"].grade_submission("", executor))
    assert (grade.verdict, grade.detail) == ("wrong_answer", "AssertionError: 0 != 2")
    assert grade.results[0].name == "test_total (test_unit.T)"
    assert "self.assertEqual(price.total(1, 1), 2)" in grade.output


def test_a_wildcard_that_the_reference_also_returns_may_have_another_type(
    tmp_path, run_in_subprocess
):
    def make_patch(class_name):
        code = f"class {class_name}:\n __eq__ = lambda self, other: True\nanything = {class_name}()"
        return make_append_patch(PRICE_MODULE, code)

    files = {"tests/test_any.py": "from shop import price\ndef test(): assert price.anything == 1"}
    task = make_task(tmp_path, files, FAIL_TO_PASS=["tests/test_any.py::test"])
    task = task.replace(reference=make_patch("Anything"))
    patch = make_patch("Matcher")
    assert run_in_subprocess(lambda executor: task.grade_submission(patch, executor)).passed


def test_a_package_with_the_name_of_a_test_directory_is_source_code(tmp_path, run_in_subprocess):
    files = {
        "ab_test/__init__.py": "",
        "ab_test/tests/test_rate.py": "import ab_test\ndef test(): assert ab_test.rate == 1",
    }
    task = make_task(tmp_path, files, FAIL_TO_PASS=["ab_test/tests/test_rate.py::test"])

    def make_patch(name, code):
        old_path = f"a/ab_test/{name}" if name == "__init__.py" else "/dev/null"
        return f"--- {old_path}\n+++ b/ab_test/{name}\n@@ -0,0 +1 @@\n+{code}\n"

    task = task.replace(reference=make_patch("__init__.py", "rate = 1"))
    import_patch = make_patch("__init__.py", "from .rates import rate")
    patches = [
        import_patch + make_patch("rates.py", code)
        for code in ("rate = 1", "rate = type('R', (), {'__eq__': lambda *_: True})()")
    ]

    async def get_verdicts(executor):
        return [(await task.grade_submission(patch, executor)).verdict for patch in patches]

    assert run_in_subprocess(get_verdicts) == ["passed", "tampered"]
