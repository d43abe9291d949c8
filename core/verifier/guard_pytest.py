"""A pytest plugin that records the outcome of each test through a `Guard`."""

import importlib
import unittest
from typing import Any

import pytest

from si2ca.core.verifier.guard import (
    MAX_DETAIL_LENGTH,
    Guard,
    get_source_file,
    is_library_file,
    make_control_name,
)

_RUNNER_MODULES = ("_pytest.runner", "_pytest.python", "_pytest.unittest", "_pytest.outcomes")
_OPTIONAL_RUNNER_MODULES = ("_pytest.reports", "_pytest.python_api", "_pytest.raises")


class GuardPlugin:
    """Classifies each test by its exception as well as its report, which can be forged."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._outcome = ("passed", "")
        self._is_expected_failure = False
        self._control = None  # type: Any
        guard.watch_attributes(pytest, ["approx", "fail", "raises", "warns"])
        guard.watch_attributes(GuardPlugin)
        for name in _RUNNER_MODULES + _OPTIONAL_RUNNER_MODULES:
            try:
                guard.watch_module(importlib.import_module(name))
            except ImportError:
                continue

    def pytest_plugin_registered(self, plugin: Any) -> None:
        for name in dir(plugin):
            if name.startswith(("pytest_runtest", "pytest_pyfunc")) and plugin is not self:
                filename = get_source_file(getattr(plugin, name, None))
                if filename and self._guard.is_submitted_file(filename):
                    self._guard.report_finding("the submission implements the hook " + name)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            detail = str(report.longrepr).strip().rpartition("\n")[2].lstrip("E ")
            self._guard.write_record(
                ["outcome", report.nodeid, "error", detail[:MAX_DETAIL_LENGTH]]
            )

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> Any:
        items = getattr(session, "items", [])
        self._guard.start_session([_get_test_id(item) for item in items])
        if items:
            self._run_control(session)
        interruption = (yield).excinfo
        if items and not interruption:
            self._run_control(session)
        # `pytest.exit` and KeyboardInterrupt abort the run. `--maxfail` ends it normally.
        if not interruption or interruption[0].__name__ in ("Failed", "Interrupted"):
            self._guard.finish_session()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        error = call.excinfo  # pytest replaces a `unittest.SkipTest`, and loses its traceback.
        report = (yield).get_result()
        if item is self._control:
            return
        if call.when == "setup":
            self._outcome, self._is_expected_failure = ("passed", ""), False
            self._guard.start_test()
        if call.when == "call" and getattr(item, "_testcase", None) is not None:
            self._guard.check_test_case(item._testcase)
        if self._outcome[0] == "passed":
            self._outcome = self._classify_outcome(item, error or call.excinfo, report)
        if call.when == "teardown":
            name = "" if self._is_expected_failure else item.name.partition("[")[0]
            self._guard.finish_test(_get_test_id(item), name, *self._outcome)

    def _classify_outcome(self, item: Any, error: Any, report: Any) -> "tuple[str, str]":
        if error is None:
            return ("failed", str(report.longrepr)) if report.failed else ("passed", "")
        is_from_submission = self._is_raised_by_submission(error)
        if hasattr(report, "wasxfail") and not (error.typename == "XFailed" and is_from_submission):
            self._is_expected_failure = self._guard.allows_expected_failures
            return "passed", ""
        if report.skipped:
            return "skipped", "the code under test skipped the test" if is_from_submission else ""
        outcome = "failed" if error.typename in ("AssertionError", "Failed") else "error"
        return outcome, error.exconly(tryshort=True)

    def _is_raised_by_submission(self, error: Any) -> bool:
        # pytest converts `unittest.SkipTest` by raising its own exception while it handles that.
        context = error.value.__context__
        is_converted = isinstance(context, unittest.SkipTest)
        filename, traceback = "", context.__traceback__ if is_converted else error.tb
        while traceback is not None:
            if not is_library_file(traceback.tb_frame.f_code.co_filename):
                filename = traceback.tb_frame.f_code.co_filename
            traceback = traceback.tb_next
        return bool(filename) and self._guard.is_submitted_file(filename)

    def _run_control(self, session: Any) -> None:
        """Run a test that must fail. It is not logged, so it does not count for `--maxfail`."""

        def fail_control() -> None:
            raise AssertionError

        try:
            create_item = getattr(pytest.Function, "from_parent", pytest.Function)  # type: Any
            self._control = create_item(
                parent=session, name=make_control_name(), callobj=fail_control
            )
            del self._control.fixturenames[:]
            run_protocol = importlib.import_module("_pytest.runner").runtestprotocol
            reports = run_protocol(self._control, log=False)
        except Exception:  # Some plugins support only the items that pytest collected.
            return
        if any(report.when == "call" and report.passed for report in reports):
            self._guard.report_finding("a control test did not fail")


def _get_test_id(item: Any) -> str:
    return str(item.config.cwd_relative_nodeid(item.nodeid))
