"""Decides which names in the tests refer to the solution, and which tests have side effects."""

from __future__ import annotations

import ast
import builtins
import importlib
import re
from typing import Any, Callable

from si2ca.core.verifier.dependence import SOLUTION_MODULE
from si2ca.core.verifier.suite_compiler import CompiledTests

_BUILTINS = dict(vars(builtins))
STATELESS_MODULES = frozenset(
    {"bisect", "cmath", "collections", "copy", "datetime", "fractions", "functools", "heapq"}
    | {"itertools", "json", "math", "numpy", "operator", "re", "statistics", "string", "typing"}
    | {"pytest", "unittest", SOLUTION_MODULE}  # Their stateful parts need the pytest runner.
)
_STATEFUL_MODULES = ("decimal", "os", "random", "sys", "time")
MODULES_BY_ALIAS = {
    **{name: name for name in (*STATELESS_MODULES, *_STATEFUL_MODULES) if name != SOLUTION_MODULE},
    "np": "numpy",
    "pd": "pandas",
}
_SIDE_EFFECT_NAMES = frozenset(
    {"compile", "delattr", "eval", "exec", "getattr", "globals", "locals", "open", "setattr"}
    | {"vars", "__builtins__", "__dict__", "__globals__", "__import__", "__subclasses__"}
    | {"register", "seterr", "set_printoptions"}
)
_IMPORT_PATTERN = re.compile(r"\bfrom\s+(\S+)\s+import\b|\bimport\b([^\n;#]*)")
_ATTRIBUTE_STORE_PATTERN = re.compile(r"\.\s*\w+\s*(=[^=]|[-+*/|&]=)|\bdel\b")


class FallbackBuiltins(dict):  # type: ignore[type-arg]
    """The `__builtins__` of the tests. A missing name is looked up in the solution."""

    def __init__(self, resolve_name: Callable[[str], Any]) -> None:
        super().__init__(_BUILTINS)
        self._resolve_name = resolve_name

    def __missing__(self, name: str) -> Any:
        return self._resolve_name(name)


class SolutionModule:
    """What `import solution` gives the tests.

    Args:
        resolve_name: Returns the value of a name in the solution, or raises `KeyError`.
        public_names: The names that `from solution import *` binds.
    """

    def __init__(self, resolve_name: Callable[[str], Any], public_names: list[str]) -> None:
        self.__name__, self.__all__, self.__resolve_name = (
            SOLUTION_MODULE,
            public_names,
            resolve_name,
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__resolve_name(name)
        except KeyError:
            raise AttributeError(f"module 'solution' has no attribute {name!r}") from None


def is_side_effect_free(tests: CompiledTests) -> bool:
    """Return whether the tester process can be reused after `tests`. The check is conservative."""
    if not _SIDE_EFFECT_NAMES.isdisjoint(tests.names):
        return False
    text = "\n".join(tests.sources)
    imports = _IMPORT_PATTERN.findall(text) if "import" in text else []
    modules = {n.strip().partition(" ")[0] for pair in imports for n in "".join(pair).split(",")}
    modules |= {MODULES_BY_ALIAS[name] for name in tests.names.intersection(MODULES_BY_ALIAS)}
    return not modules or (
        modules <= STATELESS_MODULES and not _ATTRIBUTE_STORE_PATTERN.search(text)
    )


def is_builtin_or_module(name: str) -> bool:
    return name in _BUILTINS or name in MODULES_BY_ALIAS


def get_real_builtin(tests: CompiledTests, name: str) -> Any:
    """Return the built-in or module that `name` refers to, although the solution shadows it.

    The result is None if the tests refer to the solution's definition of `name`.
    """
    if not is_builtin_or_module(name):
        return None
    nodes = [node for source in tests.sources for node in ast.walk(ast.parse(source))]
    if name in _BUILTINS:
        return None if name in _find_builtins_under_test(nodes) else _BUILTINS[name]
    attributes = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and _get_identifier(node.value) == name
    ]
    try:
        module = importlib.import_module(MODULES_BY_ALIAS[name]) if attributes else None
    except ImportError:
        return None
    return module if any(hasattr(module, attribute) for attribute in attributes) else None


def _find_builtins_under_test(nodes: list[ast.AST]) -> set[str]:
    """Find built-in names that must refer to the solution, or the tests would never call it."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Assert) and _collect_names(node.test) <= _BUILTINS.keys():
            names.add(_get_first_callee(node.test))
    imports_solution = any(
        alias.name != "*" and getattr(node, "module", alias.name) == SOLUTION_MODULE
        for node in nodes
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    )
    bound_names = {_get_bound_name(node) for node in nodes}
    free_names = {node.id for node in nodes if isinstance(node, ast.Name)} - bound_names
    if not names - {""} and not imports_solution and free_names <= {*_BUILTINS, *MODULES_BY_ALIAS}:
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        argument_names = {
            _get_identifier(argument)
            for call in calls
            if _get_identifier(call.func) in bound_names
            for argument in call.args
        }
        callees = {_get_identifier(call.func) for call in calls}
        names = argument_names & free_names or callees - _find_outer_callees(nodes)
    return names


def _find_outer_callees(nodes: list[ast.AST]) -> set[str]:
    """Find functions that are called on another call's result, directly or through a variable."""
    result_variables = {
        name
        for node in nodes
        if isinstance(node, ast.Assign) and _get_first_callee(node.value)
        for target in node.targets
        for name in _collect_names(target)
    }
    return {
        _get_identifier(node.func)
        for node in nodes
        if isinstance(node, ast.Call)
        and any(_get_first_callee(a) or _collect_names(a) & result_variables for a in node.args)
    }


def _get_first_callee(node: ast.AST) -> str:
    """Return the name of the function that is called first when `node` is evaluated, or ""."""
    inner_callee = next(filter(None, map(_get_first_callee, ast.iter_child_nodes(node))), "")
    return inner_callee or (_get_identifier(node.func) if isinstance(node, ast.Call) else "")


def _collect_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _get_bound_name(node: Any) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.arg):
        return node.arg
    return getattr(node, "asname", None) or getattr(node, "name", None)


def _get_identifier(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""
