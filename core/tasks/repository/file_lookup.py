"""Finds the files that contain the tests that a task lists."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from si2ca.core.interfaces.executor import Workspace
from si2ca.core.tasks.repository.checkout import run_git_script
from si2ca.core.tasks.repository.protected_paths import is_test_path
from si2ca.core.tasks.repository.results import get_test_file

_UNITTEST_ID = re.compile(r"\w+ \(([\w.]+)\)")
_UNITTEST_ROOTS = ("", "tests/", "test/", "src/")
_PATHS_FILE = ".git/test-paths"
_LIST_EXISTING_SCRIPT = f"""while IFS= read -r path; do
    [ ! -e "$path" ] || printf '%s\\n' "$path"
done <{shlex.quote(_PATHS_FILE)}
"""


class LocatedTestFiles(NamedTuple):
    """The files of a task's tests."""

    pytest_files: tuple[str, ...]
    modules: tuple[str, ...]
    """The files of the tests that have unittest ids."""
    nonexistent_tests: frozenset[str]
    """The ids without a file. Datasets took them from the output of nested pytest sessions."""


async def locate_test_files(
    workspace: Workspace,
    fail_to_pass: Sequence[str],
    pass_to_pass: Sequence[str],
    patched_paths: Collection[str],
) -> LocatedTestFiles:
    """Look for the files of the tests in the initial tree, and in `patched_paths`."""
    tests = [*fail_to_pass, *pass_to_pass]
    pytest_files = get_pytest_files(tests)
    modules = sorted({path for test in tests for path in _guess_module_paths(test)})
    listing = "".join(f"{path}\n" for path in (*pytest_files, *modules))
    await workspace.write(_PATHS_FILE, listing.encode(errors="replace"))
    result = await run_git_script(workspace, _LIST_EXISTING_SCRIPT)
    existing_paths = {*result.stdout.splitlines(), *patched_paths}
    # If even these files are missing, the ids are relative to another directory.
    if not existing_paths.issuperset(get_pytest_files(fail_to_pass)):
        existing_paths.update(pytest_files)
    return LocatedTestFiles(
        pytest_files=tuple(path for path in pytest_files if path in existing_paths),
        modules=tuple(path for path in modules if path in existing_paths),
        nonexistent_tests=frozenset(
            test
            for test in pass_to_pass
            if "::" in test and get_test_file(test) not in existing_paths
        ),
    )


def get_pytest_files(tests: Sequence[str]) -> tuple[str, ...]:
    """Return the sorted files of the pytest node ids in `tests`."""
    return tuple(sorted({get_test_file(test) for test in tests if "::" in test}))


def _guess_module_paths(test: str) -> Iterator[str]:
    if match := _UNITTEST_ID.fullmatch(test):
        components = match[1].split(".")
        # The module is followed by the class and, since Python 3.11, by the method.
        for module in filter(None, (components[:-1], components[:-2])):
            paths = (f"{root}{'/'.join(module)}.py" for root in _UNITTEST_ROOTS)
            yield from filter(is_test_path, paths)
