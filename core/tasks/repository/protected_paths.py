"""Identifies the files that a submission may not change: the tests and the runner configuration."""

import re
import sys
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from si2ca.core.text.parsing import parse_toml

SHARED_CONFIG_FILES = frozenset({"pyproject.toml", "setup.cfg"})
"""Files in which only the pytest section is protected."""

IMPORT_ROOTS = ("", "src/", "lib/")

_MAKEFILES = {"GNUmakefile", "Makefile", "makefile"}
_TEST_DIRECTORY = re.compile(r"(.*[_-])?(unit_?)?test(s|ing|suite)?([_-].*)?", re.I | re.DOTALL)
_TEST_FILE = re.compile(r"(test.*|.*_tests?|unittest_.*)\.py")
_TEST_DATA_DIRECTORIES = ("test-data/", "test_data/", "testdata/")
# Modules of a project that provide assertions to its own tests, such as django.test.testcases.
_ASSERTION_HELPER = re.compile(
    r"(.*/)?(_?testing(/.*|\.py)|testutils(/.*|\.py)|test/testcases\.py|utilities/pytest\.py)"
)
# Matched against every component of a path.
_RUNNER_PATH_COMPONENT = re.compile(
    r"conftest(\..*)?|\.?pytest\.(ini|toml)|\.?tox\.(ini|toml)|noxfile\.py|runtests\.py|\.coveragerc"
    r"|(site|user)customize(\..*)?|.*\.(pth|pyc|pyo|dist-info|egg-info|egg-link)|__pycache__",
    re.IGNORECASE,
)
_RUNNER_IMPORTS = re.compile(
    r"_?pytest.*|si2ca_guard|py|pluggy|iniconfig|packaging|pygments|attrs?|tomli|exceptiongroup"
    r"|typing_extensions|more_itertools|six|xdist|execnet|anyio|_?hypothesis.*|coverage|nose2?"
)


def is_test_path(path: str) -> bool:
    """Return whether `path` follows a naming convention for tests. Doctests do not count."""
    *directories, name = path.split("/")
    return bool(_TEST_FILE.fullmatch(name)) or any(map(_TEST_DIRECTORY.fullmatch, directories))


class ProtectedPaths:
    """Decides for each changed path whether the change is discarded before grading.

    Args:
        graded_paths: The files that contain the graded tests.
        reference_paths: The files that the reference solution changes.
        command: The test command. Scripts that it names are protected.
        top_level_paths: The paths directly under the `IMPORT_ROOTS` in the initial tree.
    """

    def __init__(
        self,
        graded_paths: Collection[str],
        reference_paths: Collection[str],
        command: str,
        top_level_paths: Collection[str],
    ) -> None:
        self._graded_paths = graded_paths
        self._reference_paths = reference_paths
        # If the reference changes one of them, they are the subject of the task.
        self._protects_helpers = bool(reference_paths) and not any(
            map(_ASSERTION_HELPER.fullmatch, reference_paths)
        )
        words = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", command)}
        self._command_paths = words | (_MAKEFILES if "make" in words else set())
        self._existing_modules = {_strip_extensions(path) for path in top_level_paths}
        self._test_directories = tuple(find_test_directories(graded_paths, reference_paths))

    def is_protected(self, path: str) -> bool:
        """Return whether changes to `path` must be discarded."""
        if any(map(_RUNNER_PATH_COMPONENT.fullmatch, path.split("/"))):
            return True
        if path in self._reference_paths:
            return False
        # If the graded tests are in a test directory, other directories with similar names, such as
        # django/test, are source code.
        is_test = (
            path.startswith(self._test_directories)
            if self._test_directories
            else is_test_path(path)
        )
        return (
            is_test
            or (self._protects_helpers and _ASSERTION_HELPER.fullmatch(path) is not None)
            or path.startswith(_TEST_DATA_DIRECTORIES)
            # Adding this file would remove src from the import path, so an installed version of the
            # package would be tested.
            or (path == "src/__init__.py" and "src/__init__" not in self._existing_modules)
            or (path in self._graded_paths and not _is_source_module(path))
            or path in self._command_paths
            or self._shadows_runner_import(path)
        )

    def _shadows_runner_import(self, path: str) -> bool:
        for root in IMPORT_ROOTS:
            if path.startswith(root):
                module = _strip_extensions(root + path.removeprefix(root).partition("/")[0])
                name = module.removeprefix(root)
                is_imported = name in sys.stdlib_module_names or _RUNNER_IMPORTS.fullmatch(name)
                if is_imported and module not in self._existing_modules:
                    return True
        return False


def extract_pytest_settings(path: str, content: bytes) -> object:
    """Return the pytest settings in one of the `SHARED_CONFIG_FILES`, as a comparable value."""
    text = content.decode(errors="replace")
    if path.endswith(".toml"):
        try:
            return parse_toml(text).get("tool", {}).get("pytest")
        except (ValueError, AttributeError, RecursionError):
            return text
    # Be conservative: any line that resembles a pytest header starts the section, and only a
    # well-formed header ends it.
    lines, in_section = [], False
    for line in text.splitlines():
        if re.match(r"\ufeff?\[.*pytest", line):
            in_section = True
        elif re.fullmatch(r"\[[\w:. -]+\]\s*", line):
            in_section = False
        if in_section and line.strip():
            lines.append(line)
    return lines or None


def find_test_directories(test_paths: Iterable[str], reference_paths: Collection[str]) -> list[str]:
    """Return the outermost test directory of each of `test_paths`, with a trailing slash.

    An outer directory, such as `ab_test` in `ab_test/tests`, is source code if the reference
    changes a module in it that is in no inner test directory.
    """
    source_directories = {
        directory
        for path in reference_paths
        if _is_source_module(PurePosixPath(path).name)
        for directory in _list_test_directories(path)[-1:]
    }
    directories: set[str] = set()
    for candidates in map(_list_test_directories, test_paths):
        outer = [directory for directory in candidates[:-1] if directory not in source_directories]
        directories.update(outer[:1] or candidates[-1:])
    return sorted(directories)


def _list_test_directories(path: str) -> list[str]:
    outermost_first = reversed(PurePosixPath(path).parents)
    return [f"{parent}/" for parent in outermost_first if _TEST_DIRECTORY.fullmatch(parent.name)]


def _is_source_module(path: str) -> bool:
    return path.endswith(".py") and not is_test_path(path)


def _strip_extensions(path: str) -> str:
    return path.partition(".")[0]
