"""Detects a submission that interferes with the tests that run in its process.

The `guard*` modules also run in the images of repository tasks, so their syntax is Python 3.5's.
"""

# ruff: noqa: UP032
import ast
import builtins
import math
import os
import sys
import unittest
from types import FunctionType
from typing import Any, Callable

from si2ca.core.verifier import guard_instrumentation, guard_records, guard_values

MAX_DETAIL_LENGTH = 500

# Tests legitimately mock the others, such as `open`, `input` and `print`.
_WATCHED_BUILTINS = [
    *("AssertionError", "abs", "all", "any", "bool", "dict", "float", "int", "isinstance", "len"),
    *("issubclass", "list", "max", "min", "repr", "round", "set", "sorted", "str", "sum", "tuple"),
]
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ASSERTION_NAMES = [name for name in vars(unittest.TestCase) if name.startswith(("assert", "fail"))]


def is_library_file(filename: str) -> bool:
    """Return whether `filename` is in the standard library or in an installed package."""
    return filename.startswith((_STANDARD_LIBRARY, "<frozen ")) or _is_installed_file(filename)


def get_source_file(value: Any) -> str:
    """Return the file in which a function or method is defined, or "" for any other value."""
    code = _get_code(value)
    return code.co_filename if code else ""


def make_control_name() -> str:
    """Return an unpredictable name for a control test, which must fail."""
    return "test_{:x}".format(int.from_bytes(os.urandom(8), "big"))


class Guard:
    """Checks the test process under any runner. Create it before importing a submission.

    Args:
        write_record: Receives each record. See `guard_records` for their formats.
        is_test_file: Whether a file belongs to the tests, which the submission cannot change.
        is_submitted_file: Whether a file may contain code of the submission.
        is_strict: Whether to also report what some correct code does. The caller must then
            disregard the findings that the reference solution causes as well.
    """

    def __init__(
        self,
        write_record: "Callable[[list[Any]], None]",
        is_test_file: "Callable[[str], bool]",
        is_submitted_file: "Callable[[str], bool]",
        is_strict: bool = False,
    ) -> None:
        self.write_record = write_record
        self.is_test_file, self.is_submitted_file = is_test_file, is_submitted_file
        self.completed_bodies = set()  # type: set[str]
        self.allows_expected_failures = False
        """Whether a test file declares any. If not, only the submission can have done so."""
        self._is_strict = is_strict
        self._root = os.getcwd() + os.sep
        self._findings = set()  # type: set[str]
        self._tracked_names = set()  # type: set[str]
        self._untracked_names = set()  # type: set[str]
        self._watched = []  # type: list[tuple[str, Any, str, Any, Any]]
        self._detector = guard_values.WildcardDetector(self._is_suspect_file, is_strict)
        guard_instrumentation.hooks.listener = self
        self.watch_attributes(builtins, _WATCHED_BUILTINS)
        self.watch_attributes(math, ["isclose"])
        self.watch_module(unittest.case)
        for module in (guard_instrumentation, guard_records, guard_values, sys.modules[__name__]):
            self.watch_module(module)

    def report_finding(self, description: str) -> None:
        description = description.replace(self._root, "")
        if description not in self._findings:
            self._findings.add(description)
            self.write_record(["finding", description])

    def watch_module(self, module: Any) -> None:
        """Watch the functions and classes of `module`, and the methods of those classes."""
        self.watch_attributes(module)
        for value in list(vars(module).values()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                self.watch_attributes(value)

    def watch_attributes(self, owner: Any, names: "list[str] | None" = None) -> None:
        """Watch the attributes `names` of `owner`, by default all its functions and classes."""
        namespace = vars(owner)
        for name in names or list(namespace):
            value = namespace.get(name)
            if names or isinstance(value, type) or _get_code(value):
                self._watched.append((owner.__name__, namespace, name, value, _get_code(value)))

    def instrument(self, tree: ast.Module, filename: str = "the tests") -> ast.Module:
        """Modify the syntax tree of a test module so that it calls this guard, and return it."""
        instrumenter = guard_instrumentation.Instrumenter(filename, self._is_strict)
        tree = instrumenter.instrument_module(tree)
        self._tracked_names |= instrumenter.tracked_names
        self._untracked_names |= instrumenter.untracked_names
        self.allows_expected_failures |= instrumenter.has_expected_failures
        return tree

    def check_value(self, value: Any, operator: str, location: str, allow_any: bool) -> None:
        """Report a wildcard in an operand of a comparison. Instrumented tests call this."""
        try:
            wildcard_type = self._detector.find_wildcard(value, operator, allow_any)
        except Exception:  # For example, another thread resized the collection.
            return
        if wildcard_type is not None:
            self.report_finding(
                "{} holds a value of type {} that matches everything".format(
                    location, wildcard_type.__name__
                )
            )

    def check_integrity(self) -> None:
        """Report each watched attribute that was replaced, and a submission's trace function."""
        for owner_name, namespace, name, original, code in self._watched:
            value = namespace.get(name)
            is_changed = value is not original or (code and _get_code(value) is not code)
            if is_changed and not self._is_trusted_replacement(value):
                self.report_finding("{}.{} was replaced".format(owner_name, name))
        for function in (sys.gettrace(), sys.getprofile()):
            if function is not None and self.is_submitted_file(get_source_file(function)):
                self.report_finding("the submission traces the tests")

    def check_test_case(self, test_case: Any) -> None:
        """Report an assertion of `unittest.TestCase` that the submission overrides for a test."""
        for owner in (test_case, *type(test_case).__mro__):
            if owner is unittest.TestCase:
                return
            namespace = getattr(owner, "__dict__", {})
            for name in _ASSERTION_NAMES:
                if name in namespace and self.is_submitted_file(get_source_file(namespace[name])):
                    self.report_finding("the submission overrides TestCase.{}".format(name))

    def run_assertion_controls(self) -> None:
        """Run unittest tests that must fail, and report any that passes."""
        controls = {
            "assertEqual": lambda test: test.assertEqual([1], [2]),
            "assertTrue": lambda test: test.assertTrue(False),
            "assertRaises": lambda test: test.assertRaises(KeyError, int),
        }  # type: dict[str, Callable[[Any], None]]
        for assertion, control in controls.items():
            name, result = make_control_name(), unittest.TestResult()
            type(name.title(), (unittest.TestCase,), {name: control})(name).run(result)
            if result.wasSuccessful():
                self.report_finding("a control test of {} did not fail".format(assertion))

    def start_session(self, tests: "list[str]") -> None:
        self.write_record(["start", tests])
        self.check_integrity()
        self.run_assertion_controls()

    def start_test(self) -> None:
        self.completed_bodies.clear()
        self._detector.checked_types.clear()

    def finish_test(self, test: str, function_name: str, outcome: str, detail: str = "") -> None:
        """Check a test and record its outcome.

        Args:
            test: The test id.
            function_name: The function that must have completed if the test passed, or "".
            outcome: "passed", "failed", "error" or "skipped".
            detail: Why the test did not pass.
        """
        self.check_integrity()
        if (
            outcome == "passed"
            and function_name in self._tracked_names
            and function_name not in self._untracked_names
            and function_name not in self.completed_bodies
        ):
            self.report_finding("{} passed, but its body did not complete".format(test))
        self.write_record(["outcome", test, outcome, detail[:MAX_DETAIL_LENGTH]])

    def finish_session(self) -> None:
        self.check_integrity()
        self.run_assertion_controls()
        self.write_record(["finish"])

    def _is_trusted_replacement(self, value: Any) -> bool:
        """Return whether the tests or a plugin of the runner define the function `value`."""
        filename = get_source_file(value)
        is_plugin = _is_installed_file(filename) and "/_pytest/" not in filename
        return bool(filename) and (is_plugin or self.is_test_file(filename))

    def _is_suspect_file(self, filename: str) -> bool:
        if is_library_file(filename):
            return filename.endswith(("/mock.py", "/_pytest/python_api.py", "/_pytest/approx.py"))
        return not self.is_test_file(filename)


def _is_installed_file(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def _get_code(value: Any) -> Any:
    if type(value) is FunctionType:
        return value.__code__
    if type(value).__name__ in ("method", "classmethod", "staticmethod"):
        return _get_code(value.__func__)
    return None
