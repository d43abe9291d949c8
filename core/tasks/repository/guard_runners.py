"""Records the outcomes of unittest (including Django) and of SymPy's runner through the guard.

It is copied into the grading workspace, where `sitecustomize` calls `install_runner_hooks`.
"""

import functools
import importlib
import os
import sys
import traceback
import unittest
from typing import Any

from si2ca.core.tasks.repository.guard_startup import (
    ACTIVE_VARIABLE,
    PYTEST_OPTIONS,
    get_guarded_process,
)
from si2ca.core.verifier.guard import Guard

_UNITTEST_OUTCOMES = {
    "addSuccess": "passed",
    "addExpectedFailure": "passed",
    "addFailure": "failed",
    "addUnexpectedSuccess": "failed",
    "addSubTest": "failed",
    "addError": "error",
    "addSkip": "skipped",
}
_SEVERITIES = {"passed": 0, "skipped": 1, "failed": 2, "error": 2}
_SYMPY_OUTCOMES = {
    "test_pass": "passed",
    "test_xfail": "skipped",
    "test_xpass": "passed",
    "test_fail": "failed",
    "test_exception": "error",
    "test_skip": "skipped",
}


def install_runner_hooks() -> None:
    """Prepare to record whichever test runner this process starts."""
    if ACTIVE_VARIABLE in os.environ:
        return
    process = get_guarded_process()
    _observe_calls(unittest.TextTestRunner, "_makeResult", _UnittestRecorder(process.guard).attach)
    process.guard.watch_module(sys.modules[__name__])
    process.call_after_import("_pytest.config", _enable_pytest_plugin)
    for name in ("sympy.utilities.runtests", "sympy.testing.runtests"):
        process.call_after_import(name, _SympyRecorder(process.guard).attach)


def _enable_pytest_plugin(module: Any) -> None:
    if ACTIVE_VARIABLE not in os.environ:
        os.environ["PYTEST_ADDOPTS"] = PYTEST_OPTIONS + " " + os.environ.get("PYTEST_ADDOPTS", "")


class _UnittestRecorder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._test = None  # type: Any
        self._outcome = None  # type: tuple[str, str] | None
        self._function_name = ""

    def attach(self, result: Any, runner: Any) -> None:
        # Do not record a nested run that a test starts.
        if ACTIVE_VARIABLE in os.environ:
            return
        _observe_calls(result, "startTest", self._start_test)
        _observe_calls(result, "stopTest", self._stop_test)
        _observe_calls(result, "stopTestRun", self._stop_run)
        for method in _UNITTEST_OUTCOMES:
            _observe_calls(result, method, functools.partial(self._add_outcome, method))
        self._guard.start_session([])

    def _start_test(self, _: Any, test: Any) -> None:
        self._test, self._outcome = test, None
        self._function_name = getattr(test, "_testMethodName", "")
        self._guard.start_test()

    def _add_outcome(self, method: str, _: Any, test: Any, *args: Any, **kwargs: Any) -> None:
        if method == "addSubTest" and args[-1] is None:  # The subtest passed.
            return
        if type(test).__name__ == "_SubTest":
            test = test.test_case
        outcome = _UNITTEST_OUTCOMES[method]
        detail = _format_error(args[-1]) if args and outcome in ("failed", "error") else ""
        if method == "addExpectedFailure" and self._guard.allows_expected_failures:
            self._function_name = ""
        if test is not self._test:  # An error in `setUpClass`, or a skip without `startTest`.
            self._record_outcome(test, "", outcome, detail)
        elif self._outcome is None or _SEVERITIES[outcome] > _SEVERITIES[self._outcome[0]]:
            self._outcome = (outcome, detail)

    def _stop_test(self, _: Any, test: Any) -> None:
        self._guard.check_test_case(test)
        if self._outcome is not None:
            self._record_outcome(test, self._function_name, *self._outcome)
        self._test = self._outcome = None

    def _record_outcome(self, test: Any, function_name: str, outcome: str, detail: str) -> None:
        summary = test.shortDescription()
        if summary:
            self._guard.write_record(["alias", str(test), summary])
        self._guard.finish_test(str(test), function_name, outcome, detail)

    def _stop_run(self, _: Any) -> None:
        os.environ.pop(ACTIVE_VARIABLE, None)
        # The runner also calls `stopTestRun` while KeyboardInterrupt propagates.
        if sys.exc_info()[0] is None:
            self._guard.finish_session()


class _SympyRecorder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._reporter = None  # type: Any
        self._name = ""

    def attach(self, module: Any) -> None:
        # In recent versions, the older module only imports from the newer one.
        reporter_class = getattr(module, "PyTestReporter", None)
        if getattr(reporter_class, "__module__", None) != module.__name__:
            return
        get_guarded_process().instrument_compiler(module)
        _observe_calls(reporter_class, "start", self._start_run)
        _observe_calls(reporter_class, "entering_test", self._start_test)
        _observe_calls(reporter_class, "import_error", self._add_import_error)
        _observe_calls(reporter_class, "finish", self._stop_run)
        for method in _SYMPY_OUTCOMES:
            _observe_calls(reporter_class, method, functools.partial(self._add_outcome, method))

    def _start_run(self, _: Any, reporter: Any, *args: Any, **kwargs: Any) -> None:
        if self._reporter is None:
            self._reporter = reporter
            self._guard.start_session([])

    def _start_test(self, _: Any, reporter: Any, function: Any) -> None:
        if reporter is self._reporter:
            self._name = function.__name__
            self._guard.start_test()

    def _add_outcome(self, method: str, _: Any, reporter: Any, *args: Any, **kwargs: Any) -> None:
        if reporter is self._reporter:
            outcome = _SYMPY_OUTCOMES[method]
            detail = _format_error(args[0]) if outcome in ("failed", "error") else ""
            self._guard.finish_test(self._name, self._name, outcome, detail)

    def _add_import_error(self, _: Any, reporter: Any, filename: str, error: Any) -> None:
        self._guard.finish_test(os.path.relpath(filename), "", "error", _format_error(error))

    def _stop_run(self, _: Any, reporter: Any) -> None:
        if reporter is self._reporter:
            self._reporter = None
            self._guard.finish_session()


def _observe_calls(owner: Any, name: str, observer: Any) -> None:
    """After each call of a method, call `observer` with its return value and its arguments."""
    method = getattr(owner, name, None)
    if method is None:
        return

    def call_and_observe(*args: Any, **kwargs: Any) -> Any:
        return_value = method(*args, **kwargs)
        observer(return_value, *args, **kwargs)
        return return_value

    setattr(owner, name, call_and_observe)


def _format_error(error_info: Any) -> str:
    """Return the type and message of an exception, or its line if it has no message."""
    error_type, error, error_traceback = error_info
    message = "".join(traceback.format_exception_only(error_type, error)).strip()
    if message == error_type.__name__ and error_traceback is not None:
        return message + ": " + (traceback.extract_tb(error_traceback)[-1].line or "")
    return message


def import_original_sitecustomize(directory: str) -> None:
    """Import the `sitecustomize` module, if any, that the one in `directory` shadows."""
    machinery = importlib.import_module("importlib.machinery")
    paths = [path for path in sys.path if os.path.abspath(path) != directory]
    spec = machinery.PathFinder.find_spec("sitecustomize", paths)
    if spec is not None:
        spec.loader.exec_module(importlib.import_module("importlib.util").module_from_spec(spec))
