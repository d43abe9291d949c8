"""Detects the rows that cannot be graded reliably."""

import re
from pathlib import PurePosixPath

from si2ca._plugins.tasks.swe.schema import SweRow
from si2ca.core.tasks.repository.patches import BINARY_STUB, get_changed_paths
from si2ca.core.tasks.repository.suite import Suite

NETWORK_FLAG = "needs a network"

_OTHER_LANGUAGE_SUFFIXES = {
    *(".c", ".cc", ".cpp", ".cs", ".go", ".java", ".js", ".jsx", ".kt", ".php", ".rb", ".rs"),
    *(".scala", ".swift", ".ts", ".tsx"),
}
# For each repository: the tests that contact public hosts, and the first version that does not.
_NETWORK_TESTS = {
    "psf/requests": (re.compile(r"HTTP_200_OK|POSTBIN|DIGEST"), (2, 9)),
    "sphinx-doc/sphinx": (re.compile(r"test_build_linkcheck\.py::test_defaults"), (7, 0)),
}
_REQUIREMENT_FILES = re.compile(
    r"diff --git \S*/(setup\.(cfg|py)|pyproject\.toml|requirements\S*) "
)
_REQUIREMENT = r"""^{}\s*["']?([\w-]+)\s*(?:[<>~!=]=|[<>]|["',]*\s*$)"""


def detect_flag(row: SweRow, suite: Suite) -> str | None:
    """Return why `row` cannot be graded reliably, or None."""
    if not row.problem_statement.strip():
        return "no problem statement"
    if not row.fail_to_pass:
        return "no test fails at the start"
    has_pytest_ids = any("::" in test for test in row.fail_to_pass)
    if not _is_python(row) or (suite.is_pytest and not suite.script and not has_pytest_ids):
        return "unsupported test runner"
    if BINARY_STUB.search(row.test_patch):
        return "the test patch lacks a binary file"
    if _has_network_tests(row):
        return NETWORK_FLAG
    if not row.repo_path and _adds_dependency(row.gold_patch or row.patch):
        return "the reference adds a dependency"
    return None


def _is_python(row: SweRow) -> bool:
    if row.language.lower() != "python":
        return False
    if any(".py" in test for test in row.fail_to_pass):
        return True
    paths = get_changed_paths(row.gold_patch or row.patch) | get_changed_paths(row.test_patch)
    suffixes = {PurePosixPath(path).suffix for path in paths}
    return ".py" in suffixes or suffixes.isdisjoint(_OTHER_LANGUAGE_SUFFIXES)


def _has_network_tests(row: SweRow) -> bool:
    if row.repo not in _NETWORK_TESTS:
        return False
    pattern, first_offline_version = _NETWORK_TESTS[row.repo]
    version = tuple(map(int, re.findall(r"\d{1,9}", row.version)))
    tests = row.fail_to_pass + row.pass_to_pass
    return () < version < first_offline_version and any(map(pattern.search, tests))


def _adds_dependency(patch: str) -> bool:
    """Return whether `patch` imports a package that it also adds to the requirements."""
    diffs = "".join(filter(_REQUIREMENT_FILES.match, re.split(r"(?m)^(?=diff --git )", patch)))
    added, removed = (
        set(re.findall(_REQUIREMENT.format(sign), diffs, re.MULTILINE)) for sign in (r"\+", "-")
    )
    imported = re.findall(r"(?m)^\+(?:import|from) (\w+)", patch)
    return any(name.replace("-", "_") in imported for name in added - removed)
