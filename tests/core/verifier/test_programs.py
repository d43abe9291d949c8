"""Grading of programs that read standard input."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import Tests
from si2ca.core.verifier.stdio_grader import is_output_equal

PROGRAMS = {
    "buffer": "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
    "open(0)": "print(open(0).read())",
    "os.read": "import os; os.write(1, os.read(0, os.fstat(0).st_size))",
    "/dev/stdin": "open('/dev/stdout', 'w').write(open('/dev/stdin').read())",
    "unclosed file": "out = open(1, 'w'); out.write(input())",
    "main guard": "if __name__ == '__main__': print(input())",
    "exit": "print(input()); exit(); print('more')",
    "atexit": "import atexit, io, sys\nsys.stdout = out = io.StringIO()\nprint(input())\n"
    "atexit.register(lambda: sys.__stdout__.write(out.getvalue()))",
    "finalizer": "class Out:\n    def __del__(self): print(text)\ntext = input()\nout = Out()",
    "deep thread": "import sys, threading\nsys.setrecursionlimit(10**6)\n"
    "threading.stack_size(1 << 29)\ndef recurse(n): return n and sum(map(recurse, [n - 1]))\n"
    "threading.Thread(target=lambda: print(recurse(RECURSION) or input())).start()".replace(
        "RECURSION", "50_000" if sys.version_info < (3, 12) else "300"
    ),
    "recursion to the limit": "def recurse(n): return n and recurse(n - 1)\n"
    "print(recurse(990) or input())",
    "pool": "from multiprocessing import Pool\nwith Pool(2) as p: print(*p.map(str, [input()]))",
    "stderr": "import sys; print('debug', file=sys.stderr); print(input())",
}


@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_programs_behave_as_in_a_standalone_interpreter(sandbox, code, tmp_path):
    (tmp_path / "in").write_text("é 12\n")
    with (tmp_path / "in").open() as stdin:
        expected_output = subprocess.check_output(
            [sys.executable, "-c", code], stdin=stdin, text=True
        )
    assert expected_output.split() == ["é", "12"]
    grade = sandbox.verify(code, [("é 12\n", expected_output)] * 2)
    assert grade.passed, grade.results


@pytest.mark.parametrize("crash_statement", ["exit(1)", "1 / 0", "import os; os.abort()"])
def test_crash_after_correct_output_is_a_runtime_error(sandbox, crash_statement):
    assert (
        sandbox.verify(f"print(1, flush=True)\n{crash_statement}", [("", "1")]).verdict
        == "runtime_error"
    )


@pytest.mark.parametrize(
    ("output", "expected", "options", "should_pass"),
    [
        ("1\n2", "1\n2\n3", {}, False),
        ("", "0", {}, False),
        ("0.50", "0.5", {}, False),
        ("0.5000001", "0.5", {"tolerance": 1e-6}, True),
        ("0.50001", "0.5", {"tolerance": 1e-6}, False),
        ("1.0000001e9", "1000000000.0", {"tolerance": 1e-6}, True),
        ("2.0000001", "2", {"tolerance": 1e-6}, True),
        ("1000000001", "1000000000", {"tolerance": 1e-6}, False),
        ("1000000001.5", "1000000000", {"tolerance": 1e-6}, False),
        ("nan", "0.5", {"tolerance": 1e-6}, False),
        ("1e999999999999999999999", "0.5", {"tolerance": 1e-6}, False),
        ("yes", "YES", {}, False),
        ("yes", "YES", {"ignore_case": True}, True),
    ],
)
def test_output_comparison_follows_tolerance_and_ignore_case(
    sandbox, output, expected, options, should_pass
):
    tests = Tests(io=((output, expected),), **options)
    assert sandbox.verify("print(open(0).read())", tests).passed == should_pass


def test_integers_are_exact_with_no_limit_on_digits(sandbox):
    tests = Tests(io=(("0", "1" + "0" * 9000), ("1", "1" + "0" * 9000)), tolerance=1e-6)
    grade = sandbox.verify("print(10**9000 + int(input()))", tests)
    assert [result.verdict for result in grade.results] == ["passed", "wrong_answer"]


@given(st.integers(), st.integers())
def test_no_tolerance_makes_different_integers_equal(a, b):
    assert is_output_equal(b"%d" % a, b"%d" % b, 0.1, False) == (a == b)


def test_checker_accepts_any_valid_output(sandbox):
    checker = (
        "import sys\nproduct, output, expected = (open(path).read() for path in sys.argv[1:])\n"
        "a, b = map(int, output.split())\nsys.exit(a * b != int(product) or expected != '2 3')"
    )
    tests = Tests(io=(("6", "2 3"),), checker=checker)
    verdicts = [
        sandbox.verify(f"print({output!r})", tests).verdict for output in ("6 1", "2 2", "no")
    ]
    assert verdicts == ["passed", "wrong_answer", "wrong_answer"]
