"""Generated test modules get the verdicts of plain pytest, on either runner."""

import random
import subprocess
import sys
from textwrap import indent
from xml.etree import ElementTree

SOLUTION = """
import dataclasses, os, random
def double(x):
    if x < 0: raise ValueError(x)
    return 2 * x
def roll(): return random.randint(0, 10**6)
def get_home(): return os.getcwd()
@dataclasses.dataclass
class Point:
    x: int
    def shift(self): return self.x + 1
"""
BUGS = [
    ("2 * x", "2 * x + (x % 3 == 0)"),
    ("2 * x", "2 * x * (x % 2) // (x % 2)"),
    ("raise ValueError(x)", "return 0"),
    ("self.x + 1", "self.x"),
    ("def double", "def triple"),
]
IMPORTS = [
    ("from solution import double, roll, get_home, Point", ""),
    ("from solution import *", ""),
    ("import solution", "solution."),
]
# In each template, `@@` is the prefix of the solution's names, and N is a number.
BASIC_CHECKS = [
    "assert @@double(N) == 2 * N, 'NAME failed'",
    "# NAME checks two values\nassert @@double(N) > N\nassert @@double(N + 1) == 2 * N + 2",
    "with pytest.raises(ValueError):\n    @@double(-N)",
    "for x in range(N, N + 2):\n    assert @@double(x) == pytest.approx(x + x)",
    "point = @@Point(N)\nassert point.shift() == N + 1",
]
STATEFUL_CHECKS = [
    "import random\nrandom.seed(N)\nfirst = @@roll()\nrandom.seed(N)\nassert @@roll() == first",
    "from unittest import mock\nwith mock.patch('os.getcwd', return_value='/N'):\n"
    "    assert @@get_home() == '/N'",
    "import dataclasses\nassert dataclasses.asdict(@@Point(@@double(N))) == {'x': 2 * N}",
    "class Child(@@Point): pass\nassert Child(N).shift() == N + 1",
]
BASIC_DEFINITIONS = [
    "def NAME():\nBODY1",
    "class TestN:\n    def NAME(self):\nBODY2",
    "class TestN:\n    @staticmethod\n    def NAME():\nBODY2",
    "class BaseN:\n    def NAME(self):\nBODY2\nclass TestN(BaseN): pass",
    "class CaseN(unittest.TestCase):\n    def setUp(self): self.n = @@double(N)\n"
    "    def NAME(self):\nBODY2",
]
ADVANCED_DEFINITIONS = [
    "@pytest.mark.parametrize('n', [N, N + 1])\ndef NAME(n):\n"
    "    assert @@double(n) == 2 * n\nBODY1",
    "@pytest.fixture\ndef valueN():\n    yield @@double(N)\ndef NAME(valueN, tmp_path):\nBODY1",
    "@pytest.mark.skip\ndef NAME_skipped():\n    assert False\ndef NAME():\nBODY1",
    "class TestN:\n    @classmethod\n    def setup_class(cls): cls.n = N\n"
    "    def NAME(self):\n        assert self.n\nBODY2",
    "class CaseN(unittest.TestCase):\n    @unittest.skip('')\n"
    "    def test_skipped(self): assert 0\n"
    "    def tearDown(self): self.assertEqual(@@double(N), 2 * N)\n    def NAME(self):\nBODY2",
]
ENDINGS = ["", "if __name__ == '__main__':\n    pytest.main([__file__])"]


def generate_module(generator):
    is_basic = generator.random() < 0.6
    checks = BASIC_CHECKS if is_basic else BASIC_CHECKS + STATEFUL_CHECKS
    definitions = BASIC_DEFINITIONS if is_basic else BASIC_DEFINITIONS + ADVANCED_DEFINITIONS
    import_line, prefix = generator.choice(IMPORTS)
    parts = ["import pytest, unittest", import_line]
    for number in generator.sample(range(1, 30), generator.randint(1, 5)):
        body = generator.choice(checks)
        definition = generator.choice(definitions).replace("BODY1", indent(body, " " * 4))
        definition = definition.replace("BODY2", indent(body, " " * 8)).replace("NAME", "test_N")
        parts.append(definition.replace("N", str(number)).replace("@@", prefix))
    return "\n".join([*parts, generator.choice(ENDINGS)])


def run_plain_pytest(jobs, directory):
    """Return whether each test of each job passes, or None for a job that fails to import."""
    for index, (code, tests) in enumerate(jobs):
        (directory / f"solution{index}.py").write_text(code)
        (directory / f"test_{index}.py").write_text(tests.replace("solution", f"solution{index}"))
    options = "--continue-on-collection-errors --disable-plugin-autoload --tb=no --junitxml=out.xml"
    subprocess.run([sys.executable, "-m", "pytest", *options.split()], cwd=directory)
    results = [{} for _ in jobs]
    for case in ElementTree.parse(directory / "out.xml").iter("testcase"):
        class_name, name = case.get("classname"), case.get("name")
        index = int((class_name or name).partition(".")[0].removeprefix("test_"))
        if not class_name:
            results[index] = None
        elif case.find("skipped") is None:
            results[index][class_name, name] = results[index].get((class_name, name), True) and (
                len(case) == 0
            )
    return [None if result is None else list(result.values()) for result in results]


def compare_with_pytest(sandbox, directory, seed, module_count):
    generator = random.Random(seed)
    jobs = [
        (code, tests)
        for tests in (generate_module(generator) for _ in range(module_count))
        for code in (SOLUTION, SOLUTION.replace(*generator.choice(BUGS)))
    ]
    grades = sandbox.verify_many(jobs)
    for job, grade, expected in zip(jobs, grades, run_plain_pytest(jobs, directory), strict=True):
        passes = [result.verdict == "passed" for result in grade.results]
        assert passes == (expected or [False] * len(passes)), (*job, grade)
        assert grade.verdict not in ("no_tests", "tampered"), (*job, grade)
    for right, wrong in zip(grades[::2], grades[1::2], strict=True):
        assert right.passed
        assert (right.runner, right.tests_total) == (wrong.runner, wrong.tests_total), wrong
    return grades


def test_generated_modules_get_the_verdicts_of_pytest(sandbox, tmp_path):
    grades = compare_with_pytest(sandbox, tmp_path, seed=0, module_count=12)
    assert len({(grade.runner, grade.passed) for grade in grades}) == 4
