"""Decides, from the tests alone, whether they need real pytest and whether they can run at all.

The two-process runner is faster and hides the expected values, but its processes share no module
state, and it implements only the basic rules of test discovery.
"""

from __future__ import annotations

import ast
import re
import sys
from functools import lru_cache
from typing import Any, Iterator

from si2ca.core.verifier import checks
from si2ca.core.verifier.dependence import SOLUTION_MODULE, SolutionDependence
from si2ca.core.verifier.name_resolution import MODULES_BY_ALIAS, STATELESS_MODULES
from si2ca.core.verifier.suite_compiler import CompiledTests, parse_snippets
from si2ca.core.verifier.verdicts import VerdictError

# The modules that two-process tests may import, unless they also use one of these names.
_UNSUPPORTED_NAMES_BY_MODULE = {
    **dict.fromkeys(STATELESS_MODULES, ""),
    **dict.fromkeys(["__future__", "array", "base64", "binascii", "colorsys", "doctest"], ""),
    **dict.fromkeys(["hashlib", "io", "numbers", "pathlib", "tempfile", "textwrap"], ""),
    **dict.fromkeys(["time", "types", "unicodedata", "uuid"], ""),
    "asyncio": "Event Lock Queue create_task gather get_event_loop new_event_loop wait_for",
    "contextlib": "chdir redirect_stderr",
    "decimal": "getcontext localcontext setcontext",
    "numpy": "datetime64 errstate ma matrix object_ seed seterr timedelta64",
    "os": "chdir environ getpid putenv umask",
    "pytest": "MonkeyPatch deprecated_call exit fixture importorskip mark skip warns xfail",
    "random": "getstate seed setstate",
    "sys": "argv getrefcount getsizeof modules setprofile setrecursionlimit settrace stderr stdin",
    "unittest": "IsolatedAsyncioTestCase SkipTest addCleanup assertLogs assertNoLogs assertWarns "
    "assertWarnsRegex enterContext mock skipTest subTest",
}
_PYTEST_ONLY_NAMES = frozenset(
    [
        "setUpClass",
        "setUpModule",
        "tearDown",
        "tearDownClass",
        "tearDownModule",
        "setup_class",
        "setup_function",
        "setup_module",
        "teardown_class",
        "teardown_function",
        "teardown_method",
        "teardown_module",
        "pytestmark",
        "pytest_generate_tests",
        "__test__",
        "__annotations__",
        "__bases__",
        "__code__",
        "__dataclass_fields__",
        "__defaults__",
        "__mro__",
        "__slots__",
    ]
)
# Test code without a match has no statement that `_needs_pytest` could reject.
_STRUCTURE_PATTERN = re.compile(r"import|class|def test")


@lru_cache(maxsize=64)
def select_runner(tests: CompiledTests, preamble: str) -> str:
    """Return `"pytest"` or `"two_process"`.

    Raises:
        VerdictError: The tests cannot run in this environment, whatever the solution.
    """
    modules = {MODULES_BY_ALIAS[name] for name in tests.names.intersection(MODULES_BY_ALIAS)}
    needs_pytest = not _PYTEST_ONLY_NAMES.isdisjoint(tests.names)
    if "import" in preamble:
        # The preamble's imports only indicate the types that the solution will return.
        modules |= _check_imports(ast.parse(preamble).body) - set(_get_standard_modules())
    if any(map(_STRUCTURE_PATTERN.search, tests.sources)):
        statements = [node for tree in parse_snippets(tests.sources) for node in tree.body]
        _check_test_functions(statements)
        modules |= _check_imports(statements)
        needs_pytest = needs_pytest or _needs_pytest(statements, tests)
    for module in modules:
        unsupported_names = _UNSUPPORTED_NAMES_BY_MODULE.get(module)
        if unsupported_names is None or not tests.names.isdisjoint(unsupported_names.split()):
            needs_pytest = True
    if needs_pytest:
        _require_module("pytest")
    return "pytest" if needs_pytest else "two_process"


def _get_standard_modules() -> Any:
    return getattr(sys, "stdlib_module_names", _UNSUPPORTED_NAMES_BY_MODULE)


def _require_module(name: str) -> None:
    from importlib.util import find_spec

    if name not in sys.modules and name != SOLUTION_MODULE and find_spec(name) is None:
        raise VerdictError("no_tests", f"the tests need {name}, which the executor does not have")


def _check_imports(statements: list[Any], is_required: bool = True) -> set[str]:
    """Return the imported packages. Raise `VerdictError` if one that is required is missing."""
    packages: set[str] = set()
    for node in statements:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                name = getattr(node, "module", None) or alias.name
                package = name.partition(".")[0]
                packages.add(name if name == "unittest.mock" else package)
                if is_required:
                    _require_module(package)
        elif hasattr(node, "body"):
            is_conditional = isinstance(node, (ast.If, ast.Try)) or bool(
                getattr(node, "decorator_list", None)
            )
            for body in checks.get_bodies(node):
                packages |= _check_imports(body, is_required and not is_conditional)
    return packages


def _iterate_test_functions(statements: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each test function, and whether it is a method."""
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from ((method, True) for method, _ in _iterate_test_functions(node.body))
        elif isinstance(node, checks.FUNCTION_NODES):
            if checks.is_test_definition(node):
                yield node, False
        else:
            for body in checks.get_bodies(node):
                yield from _iterate_test_functions(body)


def _check_test_functions(statements: list[Any]) -> None:
    for node in checks.iterate_statements(statements):
        if isinstance(node, ast.AsyncFunctionDef) and "'fixture'" in ast.dump(node):
            _require_module("pytest_asyncio")
        if any("'TestCase'" in ast.dump(base) for base in getattr(node, "bases", ())):
            for method in filter(checks.is_test_definition, node.body):
                if isinstance(method, ast.AsyncFunctionDef) and not method.decorator_list:
                    detail = f"{method.name} is async, so a TestCase would not run its body"
                    raise VerdictError("no_tests", detail)
    for function, _ in _iterate_test_functions(statements):
        if not function.decorator_list and checks.is_generator(function):
            detail = f"{function.name} contains `yield`, so pytest would not run its body"
            raise VerdictError("no_tests", detail)


def _needs_pytest(statements: list[Any], tests: CompiledTests) -> bool:
    for function, is_method in _iterate_test_functions(statements):
        decorators = {getattr(decorator, "id", "") for decorator in function.decorator_list}
        arguments = function.args
        required_count = len(arguments.args) - len(arguments.defaults)
        required_count += arguments.kw_defaults.count(None)
        if function.name not in tests.script_functions and (
            isinstance(function, ast.AsyncFunctionDef)
            or decorators - {"staticmethod", "classmethod"}
            or required_count > (is_method and "staticmethod" not in decorators)
        ):
            return True
    nodes = list(checks.iterate_statements(statements))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    imported_names = {
        alias.asname or alias.name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    solution_names = {
        alias.asname or alias.name
        for node in nodes
        if getattr(node, "module", None) == SOLUTION_MODULE
        for alias in node.names
    }
    return (
        any(_needs_pytest_for_class(node, statements) for node in classes)
        or any(_modifies_module(node, imported_names) for node in nodes)
        or any(_compares_instance_with_data(node, solution_names) for node in nodes)
    )


def _needs_pytest_for_class(cls: ast.ClassDef, statements: list[Any]) -> bool:
    if any(map(checks.is_test_definition, cls.body)) and (
        cls.decorator_list or any(isinstance(node, ast.ClassDef) for node in cls.body)
    ):
        return True
    bases = [*cls.bases, *(keyword.value for keyword in cls.keywords)]
    if all(getattr(base, "attr", "") == "TestCase" for base in bases):
        return False
    dependence = SolutionDependence(statements)
    return any(map(dependence.refers_to_solution, bases))


def _modifies_module(statement: Any, module_names: set[str]) -> bool:
    """Return whether `statement` sets an attribute of a module, other than `sys.stdout`."""
    if checks.get_called_name(statement) == "setattr":
        return any(getattr(node, "id", "") in module_names for node in statement.value.args[:1])
    for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
        root = target
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        if root is not target and getattr(root, "id", "") in module_names:
            return getattr(target, "attr", "") != "stdout"
    return False


def _compares_instance_with_data(statement: Any, solution_names: set[str]) -> bool:
    """Match `assert Vector(1, 2) == (1, 2)`, which tests a comparison method of the solution."""
    if not (isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Compare)):
        return False
    operands = [statement.test.left, *statement.test.comparators]
    callees = [getattr(node.func, "id", "") for node in operands if isinstance(node, ast.Call)]
    return len(callees) == 1 and callees[0][:1].isupper() and callees[0] in solution_names
