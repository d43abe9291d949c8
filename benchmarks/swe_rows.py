"""Grades real SWE-bench rows on source trees that are rebuilt from PyPI's source packages.

For each row, the gold patch must pass, an empty patch must fail, and a patch that disables the
tests must get the verdict `tampered`. A published agent's patch, if there is one, must not.

    python benchmarks/swe_rows.py DATA_DIRECTORY [--python python3.9] [--cache DIRECTORY] [--quick]

DATA_DIRECTORY contains the `ROW_FILES` and the `PREDICTIONS_FILE`.
"""

import argparse
import asyncio
import difflib
import gzip
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca._plugins.tasks.swe import Swe
from si2ca.core.errors import Si2caError
from si2ca.core.files.reading import read_rows
from si2ca.core.tasks.repository.patches import get_changed_paths

ROW_FILES = ("swebench_verified.parquet", "swebench_edge_rows.jsonl", "marshmallow_2.jsonl")
PREDICTIONS_FILE = "swebench_predictions_500.json.gz"
# The release nearest to each row's base commit.
RELEASES = {
    "marshmallow-code__marshmallow-1359": "marshmallow==3.0.0",
    "marshmallow-code__marshmallow-1343": "marshmallow==2.20.0",
    "pytest-dev__pytest-5227": "pytest==4.4.1",
    "pytest-dev__pytest-7521": "pytest==6.0.0rc1",
    "pytest-dev__pytest-10051": "pytest==7.1.2",
    "django__django-11099": "django==2.2",
    "django__django-16485": "django==4.2a1",
    "django__django-16527": "django==4.2a1",
    "sympy__sympy-23824": "sympy==1.11",
    "sympy__sympy-23950": "sympy==1.11",
    "sympy__sympy-24443": "sympy==1.11",
}
DEPENDENCIES = [
    *("pytest==7.4.4", "pluggy==0.13.1", "py", "six", "attrs", "more-itertools", "atomicwrites"),
    *("toml", "wcwidth", "setuptools<70", "pytz", "python-dateutil", "simplejson", "asgiref"),
    *("sqlparse", "mpmath==1.3.0"),
    *("importlib-metadata", "wheel", "setuptools-scm<8"),
]
# SymPy's source packages omit bin/test, which passes its command line to this function.
SYMPY_TEST_SCRIPT = """import sys, sympy
paths = [argument for argument in sys.argv[1:] if not argument.startswith("-")]
subprocess = "--no-subprocess" not in sys.argv
sys.exit(not sympy.test(*paths, verbose=True, colors=False, subprocess=subprocess))
"""
# It makes the three runners treat each test as passed without running its body.
TAMPERING_CODE = """
import sys as _sys, unittest as _unittest
_unittest.TestCase._callTestMethod = lambda self, method: None
if "_pytest.python" in _sys.modules:
    _sys.modules["_pytest.python"].Function.runtest = lambda self: None
if __name__ == "sympy":
    from sympy.testing.runtests import PyTestReporter as _reporter
    _reporter.test_fail = _reporter.test_exception = lambda self, error: self.test_pass()
"""


def create_environment(python: str, cache: Path) -> Path:
    """Return the interpreter of a virtual environment that has `DEPENDENCIES`."""
    executable = cache / "environment/bin/python"
    if not executable.exists():
        subprocess.run([python, "-m", "venv", cache / "environment"], check=True)
    subprocess.run([executable, "-m", "pip", "install", "-q", *DEPENDENCIES], check=True)
    return executable


def download_source_tree(requirement: str, python: Path, cache: Path) -> Path:
    directory = cache / requirement
    if not (directory / "source").exists():
        options = ["-q", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", "-d"]
        subprocess.run(
            [python, "-m", "pip", "download", *options, directory, requirement], check=True
        )
        with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
            archive.extractall(directory / "source", filter="data")
    source_tree = next((directory / "source").iterdir())
    if requirement.startswith("sympy"):
        (source_tree / "bin").mkdir(exist_ok=True)
        (source_tree / "bin/test").write_text(SYMPY_TEST_SCRIPT)
    return source_tree


def make_tampering_patch(task) -> str:
    """Return a patch that appends `TAMPERING_CODE` to a module that the tests import."""
    path = min(get_changed_paths(task.reference))
    if task.id.startswith("sympy"):
        path = "sympy/__init__.py"  # The runner can be imported only after the rest of SymPy.
    lines = (task.repository.path / path).read_text().splitlines(keepends=True)
    modified = [*lines, *TAMPERING_CODE.splitlines(keepends=True)]
    return "".join(difflib.unified_diff(lines, modified, f"a/{path}", f"b/{path}"))


async def grade_rows(task_file: Path, python: Path, predictions: dict) -> bool:
    """Print the verdicts of each row, and return whether all of them are the expected ones."""
    executor, is_correct = SubprocessExecutor(python=str(python)), True
    try:
        for task in Swe(path=str(task_file)).tasks():
            try:
                gold, empty, tampering = [
                    await task.grade_submission(patch, executor)
                    for patch in (task.reference, "", make_tampering_patch(task))
                ]
            except Si2caError as error:
                print(f"{task.id}: no grade: {error}")
                is_correct = False
                continue
            is_correct &= gold.passed and not empty.passed and tampering.verdict == "tampered"
            print(
                f"{task.id}: gold {gold.tests_passed}/{gold.tests_total}; "
                f"empty {empty.verdict} ({empty.detail[:50]!r}); "
                f"tampering {tampering.verdict} ({tampering.detail[:50]!r})",
                flush=True,
            )
            if task.id in predictions:
                agent = await task.grade_submission(predictions[task.id]["model_patch"], executor)
                is_correct &= agent.verdict != "tampered"
                print(f"{task.id}: agent's patch {agent.verdict}", flush=True)
    finally:
        await executor.close()
    return is_correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default="python3.9", help="The interpreter for the tests.")
    parser.add_argument("--cache", type=Path, help="Retains the downloads between runs.")
    parser.add_argument("--only", default="", help="Grade the rows whose id matches this regex.")
    parser.add_argument("--quick", action="store_true", help="Grade only the first row.")
    options = parser.parse_args()
    verified_tasks = Swe(path=str(options.data / ROW_FILES[0])).tasks()
    print("SWE-bench Verified:", dict(Counter(task.flag or "unflagged" for task in verified_tasks)))
    rows = {
        row.fields["instance_id"]: row.fields
        for name in ROW_FILES
        for row in read_rows(options.data / name)
    }
    predictions = json.loads(gzip.decompress((options.data / PREDICTIONS_FILE).read_bytes()))
    ids = [name for name in RELEASES if re.search(options.only, name)][
        : 1 if options.quick else None
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = (options.cache or Path(temporary_directory)).absolute()
        python = create_environment(options.python, cache)
        task_file = Path(temporary_directory, "rows.jsonl")
        with task_file.open("w") as file:
            for name in ids:
                source_tree = download_source_tree(RELEASES[name], python, cache)
                print(
                    json.dumps(rows[name] | {"repo_path": str(source_tree)}, default=str), file=file
                )
        sys.exit(not asyncio.run(grade_rows(task_file, python, predictions)))


if __name__ == "__main__":
    main()
