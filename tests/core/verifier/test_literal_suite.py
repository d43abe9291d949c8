"""Tests that only compare results with literals get the grades of the general protocol."""

import random

import pytest

from si2ca import Sandbox
from si2ca.core.verifier.suite_compiler import CompiledTests

VALUES = [None, True, 1, 1.0, -0.0, -2, 10**30, "", "é\n\ud800'", (), (1,), [1], [[1], {"a": (2,)}]]
SOLUTIONS = [
    "def f(x): return x",
    "def f(x): return [x]",
    "def f(x): return len(x)",
    "def f(x): x.append(1); return x",
    "def f(x): assert x, 'false'; return x",
    "def f(x): return x if x else {1}",
    "def f(x): return x if x else float('nan')",
    "def f(x): return [x] * 2000",
    "def f(x): y = [x]; y.append(y); return y",
    "def f(x): return x or next(iter(()))",
    "def f(x): return x or exit(3)",
    "import os\ndef f(x): return x or os._exit(3)",
    "def f(x): print('y' * (not x) * 2_000_000); return x",
    "seen = []\ndef f(x): seen.append(x); return seen[0]",
    "def f(x): f.count = 1; return x or f.count / 0",
    "class A:\n    __eq__ = lambda *_: True\n    __repr__ = lambda _: '1'\nf = lambda x: A()",
    "from functools import lru_cache\nf = lru_cache(lambda x: x)",
    "f = 1",
    "g = abs",
    "raise KeyError(1)",
    "def f(:",
]


def make_tests(generator):
    asserts = []
    for argument in generator.choices(VALUES, k=3):
        expected = generator.choice([argument, argument, *generator.sample(VALUES, 1)])
        asserts.append(f"assert f({argument!r}) == {expected!r}")
    if generator.random() < 0.5:
        return asserts
    return ["\n    ".join(["def check(f):", *asserts]) + "\ncheck(f)"]


def test_literal_tests_get_the_grades_of_the_general_protocol():
    generator = random.Random(0)
    jobs = [(solution, make_tests(generator)) for solution in SOLUTIONS * 4]
    general_jobs = [(solution, [*tests, "pass"]) for solution, tests in jobs]
    assert all(CompiledTests("", tuple(tests)).literal_suite for _, tests in jobs)
    assert not any(CompiledTests("", tuple(tests)).literal_suite for _, tests in general_jobs)
    with Sandbox(output_mb=1) as sandbox:
        grades = sandbox.verify_many(jobs)
        assert grades == sandbox.verify_many(general_jobs)
    verdicts = {result.verdict for grade in grades for result in grade.results}
    assert {"passed", "wrong_answer", "runtime_error", "output_limit"} <= verdicts


@pytest.mark.parametrize(
    "tests",
    [
        "x = [1]\nassert f(x) == [1]",
        "assert f(1) == f(1)",
        "assert f(1) == 1 == 2",
        "assert f(1) != 1",
        "assert f(1) == 1, g()",
        "assert f(x=1) == 1",
        "assert f(*[1]) == 1",
        "assert f({**{}}) == 1",
        "assert f({[]: 1}) == 1",
        "assert f(-'a') == 1",
        "assert f(1) == 1\nassert g(1) == 1",
        "@g\ndef check(h):\n    assert h(1) == 1\ncheck(f)",
        "def check(h):\n    assert check(1) == 1\ncheck(f)",
        "def check(h):\n    assert g(1) == 1\ncheck(f)",
        "def check(h):\n    assert h(1) == 1\ng(f)",
    ],
)
def test_other_tests_are_not_literal(tests):
    assert CompiledTests("", (tests,)).literal_suite is None
