"""Tests that need real pytest: correct code passes, and interference or a missing tool does not."""

import pytest

from si2ca import Sandbox, Tests

PARAMETRIZED_TESTS = """
import pytest, unittest
from solution import f
@pytest.mark.parametrize("x", [1, 2])
def test_function(x): assert f(x) == x + 41
class Case(unittest.TestCase):
    def test_method(self): self.assertEqual(f(3), 44)
"""


def get_verdicts(grade):
    return [result.verdict for result in grade.results]


def test_async_tests_run(sandbox):
    tests = "async def test_add(): assert await add(1, 2) == 3"
    grade = sandbox.verify("async def add(a, b): return a + b", tests)
    assert (grade.passed, grade.runner) == (True, "pytest")
    assert sandbox.verify("", tests).verdict == "runtime_error"


def test_checks_that_a_main_guard_runs_indirectly_are_not_dropped(sandbox):
    tests = (
        "import asyncio\nasync def main(): assert await f() == 1\ndef test_defined(): assert f\n"
        "if __name__ == '__main__': asyncio.run(main())"
    )
    assert sandbox.verify("async def f(): return 2", tests).verdict == "wrong_answer"


def test_a_class_may_compare_itself_with_plain_data(sandbox):
    code = "class Meters:\n    def __eq__(self, other): return other == 1"
    assert sandbox.verify(code, "from solution import Meters\nassert Meters() == 1").passed


def test_top_level_checks_are_separate_tests_and_use_the_solutions_names(sandbox):
    code = "import random\nimport pandas as pd\ndef f(): return pd.DataFrame([random.random()])"
    tests = [
        "random.seed(1)\nfirst = f()\nrandom.seed(1)",
        "pd.testing.assert_frame_equal(f(), first)",
        "assert len(f()) == 2",
    ]
    grade = sandbox.verify(f"{code}\nlen = lambda frame: 2", tests)
    assert get_verdicts(grade) == ["passed", "wrong_answer"]
    assert grade.detail.startswith("test_check_2\nassert 1 == 2")


def test_tests_that_are_written_to_follow_the_solution_can_patch_it(sandbox):
    tests = (
        "from unittest.mock import patch\n"
        "@patch('__main__.g', lambda: 1)\n@patch(__name__ + '.h', lambda: 2)\n"
        "def test_f(): assert f() == 3"
    )
    assert sandbox.verify("g = h = None\ndef f(): return g() + h()", tests).passed


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("from unittest.mock import ANY\ndef f(x): return ANY", "tampered"),
        ("import unittest\nunittest.TestCase.assertEqual = print\nf = int", "tampered"),
        ("import _pytest.python as p\np.Function.runtest = lambda s: None\nf = int", "tampered"),
        ("import pytest\ndef f(x): pytest.exit('', 0)", "runtime_error"),
        ("import unittest\ndef f(x): raise unittest.SkipTest", "runtime_error"),
        ("import no_such_library", "runtime_error"),
        (
            "def f(x): return int(open('test_solution.py').read().split('+')[1][:3]) + x",
            "runtime_error",
        ),
    ],
)
def test_a_solution_cannot_pass_remove_or_void_tests_by_interfering(sandbox, code, verdict):
    assert get_verdicts(sandbox.verify(code, PARAMETRIZED_TESTS)) == [verdict] * 3


def test_a_solution_cannot_add_tests(sandbox):
    tests = (
        "import pytest\nfrom solution import *\n@pytest.mark.parametrize('x', f(3))\n"
        "def test_even(x): assert x % 2 == 0\ndef test_length(): assert len(f(3)) == 3"
    )
    code = "def f(n): return [2] * 50\ndef test_own(): pass"
    assert get_verdicts(sandbox.verify(code, tests)) == ["passed", "wrong_answer"]


def test_a_solution_cannot_skip_the_tests_of_one_function(sandbox):
    tests = "def test_f(tmp_path): assert f(1)\ndef test_g(): assert g('a')"
    assert sandbox.verify("from pytest import skip as g\nf = abs", tests).fraction == 0.5


def test_limits_apply_under_pytest():
    with Sandbox(cpu_seconds=0.5, workers=1) as sandbox:
        grade = sandbox.verify(
            "def f(x):\n    while x > 1: pass\n    return 42", PARAMETRIZED_TESTS
        )
    assert get_verdicts(grade) == ["passed", "cpu_limit", "cpu_limit"]


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        ("def test_f():\n    assert f() == 2\n    yield", "contains `yield`"),
        ("import unittest\nclass T(unittest.TestCase):\n async def test(s): assert 0", "is async"),
        ("import no_such_library\nassert f()", "need no_such_library"),
        ("import pytest\ndef test_f(): pytest.skip()", "all skipped"),
        ("def test_f(database): assert f()", "undefined fixture database"),
        ("import pytest\n@pytest.mark.skip\ndef test_f(): assert f()", "all skipped"),
    ],
)
def test_tests_that_cannot_run_give_no_grade(sandbox, tests, reason):
    grade = sandbox.verify("def f(): return 1", tests)
    assert grade.verdict == "no_tests"
    assert reason in grade.detail


@pytest.mark.parametrize("mark", ["", "@pytest.mark.slow\n"])
def test_snippets_may_reuse_a_test_name_and_see_the_preamble(sandbox, mark):
    snippets = [f"import pytest\n{mark}def test_f(): assert f(4) == {n}" for n in (3, 2)]
    tests = Tests(code=snippets, preamble="from math import sqrt")
    grade = sandbox.verify("from __future__ import annotations\ndef f(x): return sqrt(x)", tests)
    assert sorted(get_verdicts(grade)) == ["passed", "wrong_answer"]
    assert grade.runner == ("pytest" if mark else "two_process")
