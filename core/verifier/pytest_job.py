"""The job of the pytest runner: runs the solution and its tests in one process, under a guard."""

from __future__ import annotations

import ast
import inspect
import os
import sys
import tempfile
from importlib.util import find_spec
from typing import Any, Callable

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from si2ca.core.verifier import guard, guard_pytest, guard_records
from si2ca.core.verifier.pytest_module import MODULE_NAME, TestModuleBuilder
from si2ca.core.verifier.suite_compiler import CompiledTests
from si2ca.core.verifier.verdicts import (
    SOLUTION_FILENAME,
    convert_exception,
    get_solution_line_number,
)

_TEST_FILENAME = f"{MODULE_NAME}.py"
_OPTIONS = (
    "-q --tb=line --show-capture=no --assert=plain --noconftest --rootdir=. -c pytest.ini "
    "-p no:cacheprovider -p no:faulthandler"
)


def run_pytest(
    fd: int,
    load_solution: Callable[[], Any],
    solution_source: str | None,
    test_sources: tuple[str, ...],
    key: bytes,
) -> None:
    """Run the tests, and write an empty line and then the guard's records to `fd`.

    Args:
        fd: The socket that is connected to the tester.
        load_solution: Executes the solution, and returns its module.
        solution_source: The solution's source. If it is None, the tests are collected and their
            fixtures resolved against a mock, but they do not run.
        test_sources: The setup code, followed by the snippets.
        key: Signs the records.
    """
    tests = CompiledTests(test_sources[0], test_sources[1:])
    encoder, write = guard_records.RecordEncoder(key), os.write

    def write_record(record: list[Any]) -> None:
        line = encoder.encode_record(record)
        while line:
            line = line[write(fd, line) :]

    directory = _enter_test_directory(solution_source)
    test_path = os.path.join(directory, _TEST_FILENAME)

    def is_submitted_file(filename: str) -> bool:
        is_local = filename.startswith(directory) and filename != test_path
        return is_local or filename in (SOLUTION_FILENAME, "<string>")

    test_guard = guard.Guard(write_record, test_path.__eq__, is_submitted_file)
    if solution_source is None:
        load_solution = _create_mock_solution
    collector = _CollectorPlugin(tests, load_solution, test_guard, fd)
    options = [*_OPTIONS.split(), *_get_plugin_options("\n".join(test_sources))]
    if solution_source is None:
        options.append("--setup-plan")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest.main([*options, _TEST_FILENAME], [guard_pytest.GuardPlugin(test_guard), collector])


def _enter_test_directory(solution_source: str | None) -> str:
    """Create and enter a directory with the solution's file, and an empty test file."""
    # A path can appear in a detail, so the solution's is fixed.
    directory = os.path.abspath("tests") if solution_source is not None else tempfile.mkdtemp()
    os.makedirs(directory, exist_ok=True)
    os.chdir(directory)
    files = {SOLUTION_FILENAME: solution_source or "", _TEST_FILENAME: "", "pytest.ini": "[pytest]"}
    for name, text in files.items():
        with open(name, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    sys.path.insert(0, directory)
    return directory


def _get_plugin_options(test_source: str) -> list[str]:
    """Load the installed plugins that the tests use. Any other could change their results."""
    options = []
    if "mocker" in test_source and find_spec("pytest_mock"):
        options += ["-p", "pytest_mock"]
    if "async def" in test_source and "fixture" in test_source and find_spec("pytest_asyncio"):
        options += ["-p", "pytest_asyncio.plugin", "--asyncio-mode=auto"]
    return options


def _create_mock_solution() -> Any:
    from unittest.mock import MagicMock

    solution = sys.modules["solution"] = MagicMock(unsafe=True, __spec__=None)
    return solution


class _CollectorPlugin:
    """Loads the solution, supplies the test module, and runs `async def` tests."""

    def __init__(
        self,
        tests: CompiledTests,
        load_solution: Callable[[], Any],
        test_guard: guard.Guard,
        fd: int,
    ) -> None:
        self._tests, self._load_solution = tests, load_solution
        self._guard, self._fd = test_guard, fd
        self._builder: TestModuleBuilder | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_pycollect_makemodule(self) -> Any:
        collector = (yield).get_result()
        collector._getobj = lambda: self._build_module(collector)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> Any:
        is_global = isinstance(collector, pytest.Module)
        if is_global and self._builder and not self._builder.is_collectable(name, obj):
            return []
        return None

    def pytest_itemcollected(self, item: Any) -> None:
        # unittest skips a test only when it runs, which `--setup-plan` would not show.
        owners = (getattr(item, "cls", None), getattr(item, "obj", None))
        if any(getattr(owner, "__unittest_skip__", False) is True for owner in owners):
            item.add_marker(pytest.mark.skip)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        if pyfuncitem.config.pluginmanager.has_plugin("pytest_asyncio.plugin"):
            return None
        import asyncio

        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        asyncio.run(pyfuncitem.obj(**arguments))
        return True

    def _build_module(self, collector: Any) -> Any:
        path = os.path.abspath(_TEST_FILENAME)

        def instrument(tree: ast.Module, source: str) -> ast.Module:
            rewrite_asserts(tree, source.encode("utf-8", "replace"), path, collector.config)
            for node in ast.walk(tree):  # pytest leaves out the end of the nodes that it adds.
                if hasattr(node, "lineno") and getattr(node, "end_lineno", 0) is None:
                    vars(node).update(
                        end_lineno=node.lineno, end_col_offset=vars(node)["col_offset"]
                    )
            return self._guard.instrument(tree, _TEST_FILENAME)

        os.write(self._fd, b"\n")
        try:
            solution = self._load_solution()
        except BaseException as error:
            detail = convert_exception(error, "", 0).detail
            line_number = get_solution_line_number(error)
            self._guard.check_integrity()
            self._guard.write_record(["outcome", SOLUTION_FILENAME, str(line_number), detail])
            os._exit(0)
        self._builder = TestModuleBuilder(self._tests, solution, instrument)
        try:
            return self._builder.build_module(path)
        except BaseException as error:
            if not isinstance(solution, type(sys)) and solution.mock_calls:
                os._exit(0)  # The mock's return values may have caused the error.
            if isinstance(error, pytest.skip.Exception):
                raise
            detail = convert_exception(error, "", 0).detail
            self._guard.write_record(["outcome", _TEST_FILENAME, "error", detail])
            os._exit(0)
