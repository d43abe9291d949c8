"""Discovers the pytest-style and unittest tests that test code defines, by pytest's rules."""

from __future__ import annotations

import sys
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any, Callable, Iterator

from si2ca.core.verifier.suite_compiler import CompiledTests
from si2ca.core.verifier.verdicts import VerdictError


def disable_main_functions(names: set[str]) -> None:
    """Make `unittest.main` and `pytest.main` no-ops, if the tests refer to them by `names`."""
    for module in ("unittest", "pytest"):
        if module in names and "main" in names:
            vars(__import__(module))["main"] = lambda *args, **kwargs: None


def find_test_definitions(tests: CompiledTests, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the test functions and classes in `namespace` that the test code does not call."""
    for name, value in namespace.items():
        if type(value) is FunctionType:
            is_test = name.startswith("test") and name not in tests.script_functions
        else:
            is_test = type(value) is type and (_is_test_case(value) or _is_test_class(name, value))
        if is_test and value.__module__ == "__main__":
            yield value


def expand_definition(definition: Any) -> Iterator[Callable[[], object]]:
    """Yield a function that runs each test of a result of `find_test_definitions`."""
    if type(definition) is FunctionType:
        yield partial(_call_test, definition)
    elif _is_test_case(definition):
        for case in sys.modules["unittest"].defaultTestLoader.loadTestsFromTestCase(definition):
            yield partial(_run_test_case, case)
    else:
        names: list[str] = []
        for cls in definition.__mro__:
            names[:0] = [
                name for name in vars(cls) if name.startswith("test") and name not in names
            ]
        for name in names:
            if callable(getattr(definition, name)):
                yield partial(_run_method, definition, name)


def _is_test_case(cls: type) -> bool:
    return "unittest" in sys.modules and issubclass(cls, sys.modules["unittest"].TestCase)


def _is_test_class(name: str, cls: Any) -> bool:
    return name.startswith("Test") and cls.__init__ is object.__init__


def _call_test(test: Callable[[], object]) -> None:
    if type(test()) in (GeneratorType, CoroutineType, AsyncGeneratorType):
        raise VerdictError("no_tests", f"{test.__name__} returns without running its body")


def _run_test_case(case: Any) -> None:
    case.setUp()
    _call_test(getattr(case, case._testMethodName))


def _run_method(cls: type, name: str) -> None:
    instance = cls()
    method = getattr(instance, name)
    if setup_method := getattr(instance, "setup_method", None):
        setup_method(*[method][: setup_method.__code__.co_argcount - 1])
    _call_test(method)
