"""The tests, never the solution, determine the denominator of the reward."""

import pytest

from si2ca import Sandbox

CORRECT = "def f(n, out=[]):\n    items = [2] * n\n    out += items\n    return items"
SOLUTIONS = [
    CORRECT,
    CORRECT.replace("* n", "* 500"),
    "def f(n, out=None): return []",
    "def f(n, out=None): raise KeyError",
    "import os\ndef f(n, out=None): os._exit(0)",
    "",
    "def f(",
]
TEST_COUNTS = {
    "for x in f(3): assert x % 2 == 0": 1,
    "items = f(3)\nsize = len(items)\nfor i in range(size): assert items[i] == 2": 1,
    "out = []\nf(3, out)\nfor x in out: assert x == 2": 1,
    "out = []\nfor x in f(3): out.append(1)\nfor y in out: assert y": 1,
    "if f(3):\n    assert f(1)\n    assert f(2)": 1,
    "for n in range(9):\n    if not f(n): break\n    assert f(n)": 1,
    "def get(): return f(3)\nfor x in get(): assert x": 1,
    "def check(c):\n    for x in c(3): assert x\n    assert c(1)\ncheck(f)": 2,
    "def check(c):\n    if not c(1): return\n    assert c(1)\n    assert c(2)\ncheck(f)": 1,
    "def check(x):\n    assert x\n    assert x[0]\nfor n in (1, 2, 3): check(f(n))": 3,
    "def check(c):\n    assert c(1)\n    assert c(2)\ncheck(f.__call__)": 2,
    "first = f(1)\nsizes = [1, 2, 3]\nfor n in sizes: assert len(f(n)) == n\nf(4)": 3,
    "def test_items():\n    for x in f(3): assert x == 2\n    assert f(1)": 1,
}


@pytest.mark.parametrize(("tests", "count"), TEST_COUNTS.items())
def test_every_solution_has_the_same_number_of_tests(sandbox, tests, count):
    grades = sandbox.verify_many((code, ["assert len(f(1)) == 1", tests]) for code in SOLUTIONS)
    assert [grade.tests_total for grade in grades] == [count + 1] * len(SOLUTIONS)
    assert [grade.passed for grade in grades] == [True] + [False] * (len(SOLUTIONS) - 1)
    assert {grade.runner for grade in grades} == {"two_process"}


def test_a_failure_after_the_last_assert_fails_the_solution(sandbox):
    assert sandbox.verify("def f(x): return 1 / x", "assert f(1)\nf(0)").verdict == "runtime_error"


@pytest.mark.parametrize(
    ("data", "call_count"), [("list(range(100_000))", 1000), ("tuple(range(100_000))", 50)]
)
def test_serialization_does_not_count_as_cpu_time(data, call_count):
    tests = f"data = {data}\nassert all(f(data, n) == n for n in range({call_count}))"
    with Sandbox(cpu_seconds=0.5, workers=1) as sandbox:
        assert sandbox.verify("from bisect import bisect_left as f", tests).verdict == "passed"


def test_changes_to_long_lists_reach_the_other_process(sandbox):
    tests = (
        "flat, inner = [0] * 9000, [[0]] * 9000\nouter = [inner]\nfor n in range(1, 4):\n"
        "    flat[0] = inner[0] = n\n"
        "    assert f(flat, outer) == 2 * n and repr(flat[-1]) == repr(float(n))"
    )
    code = "def f(flat, outer):\n    flat[-1] = float(flat[0])\n    return flat[0] + outer[0][0]"
    assert sandbox.verify(code, tests).fraction == 1
