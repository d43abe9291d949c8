"""Finds the statements of test code that check something, and the tests that it defines."""

from __future__ import annotations

import ast
import re
from typing import Any, Iterator

DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)

_EXCEPTION_CONTEXT_PATTERN = re.compile(r"raises|warns|suppress", re.IGNORECASE)


class CheckFinder:
    """Recognizes checks, including calls of the checking functions that it has been shown."""

    def __init__(self) -> None:
        self.checking_functions: set[str] = set()
        self._asserting_functions: set[str] = set()
        """Also includes the functions that are `async` or that return a value."""

    def register_function(self, node: ast.stmt, source: str) -> bool:
        """Register `node` if it is a function that checks and computes nothing; return whether."""
        if not isinstance(node, FUNCTION_NODES) or not self.contains_check(node.body):
            return False
        self._asserting_functions.add(node.name)
        if isinstance(node, ast.AsyncFunctionDef) or _returns_values(node, source):
            return False
        self.checking_functions.add(node.name)
        return True

    def may_run_check(self, statements: list[ast.stmt]) -> bool:
        """Like `contains_check`, but also match an indirect call such as `asyncio.run(main())`."""
        return self.contains_check(statements) or any(
            getattr(node, "id", None) in self._asserting_functions
            for statement in statements
            if not isinstance(statement, DEFINITION_NODES)
            for node in ast.walk(statement)
        )

    def contains_check(self, statements: list[Any]) -> bool:
        """Return whether `statements` assert, raise, expect an exception or call code that does."""
        for node in statements:
            if isinstance(node, (ast.Assert, ast.Raise)) or expects_exception(node):
                return True
            if isinstance(node, ast.Expr):
                name = get_called_name(node)
                if name in self.checking_functions or name.startswith("assert") or name == "fail":
                    return True
            elif not isinstance(node, DEFINITION_NODES) and any(
                map(self.contains_check, get_bodies(node))
            ):
                return True
        return False


def get_called_name(statement: ast.stmt) -> str:
    """Return the name of the function or method that `statement` consists of calling, or ""."""
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return ""
    function = statement.value.func
    if isinstance(function, ast.Attribute):
        is_assertion = function.attr.startswith("assert") or (
            function.attr == "fail" and getattr(function.value, "id", "") in ("pytest", "self")
        )
        return function.attr if is_assertion else ""
    name: str = getattr(function, "id", "")
    return name


def get_bodies(node: Any) -> list[list[ast.stmt]]:
    """Return the statement lists that are nested directly in the statement `node`."""
    bodies = [getattr(node, field, None) for field in ("body", "orelse", "finalbody")]
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [body for body in bodies if body] + [clause.body for clause in clauses]


def iterate_statements(statements: list[Any]) -> Iterator[Any]:
    """Yield `statements` and all that they contain. This is much faster than `ast.walk`."""
    for node in statements:
        yield node
        if hasattr(node, "body") or hasattr(node, "cases"):
            for body in get_bodies(node):
                yield from iterate_statements(body)


def expects_exception(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any(
        _EXCEPTION_CONTEXT_PATTERN.search(ast.dump(item)) for item in node.items
    )


def is_test_definition(node: ast.stmt) -> bool:
    """Return whether `node` defines a test function, or a class with a test method."""
    if isinstance(node, ast.ClassDef):
        return any(map(is_test_definition, node.body))
    return isinstance(node, FUNCTION_NODES) and node.name.startswith("test")


def resolve_main_guards(trees: list[ast.Module], sources: tuple[str, ...]) -> None:
    """Replace each `if __name__ == "__main__":` by its body, or remove it if it only runs tests."""
    tests = {node.name for tree in trees for node in tree.body if is_test_definition(node)}  # type: ignore[attr-defined]
    finder = CheckFinder()
    for tree, source in zip(trees, sources):
        statements = []
        for node in tree.body:
            finder.register_function(node, source)
            if not _is_main_guard(node):
                statements.append(node)
                continue
            body = [s for s in get_bodies(node)[0] if not _calls_without_arguments(s, tests)]
            if not tests or finder.may_run_check(body):
                statements += body
        tree.body = statements


def _is_main_guard(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.If) and isinstance(node.test, ast.Compare)) or node.orelse:
        return False
    is_equality = isinstance(node.test.ops[0], ast.Eq)
    return is_equality and getattr(node.test.left, "id", "") == "__name__"


def _calls_without_arguments(statement: Any, names: set[str]) -> bool:
    return get_called_name(statement) in names and not (
        statement.value.args or statement.value.keywords
    )


def find_script_functions(trees: list[ast.Module]) -> set[str]:
    """Find the `test...` functions that the code calls at its top level or with arguments."""
    statements = [node for tree in trees for node in tree.body]
    functions = [n for n in statements if isinstance(n, FUNCTION_NODES) and is_test_definition(n)]
    names = {node.name for node in functions} & set(map(get_called_name, statements))
    parameterized = {n.name for n in functions if n.args.args and not n.decorator_list}
    if parameterized:
        calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
        names |= parameterized & {getattr(c.func, "id", "") for c in calls if c.args or c.keywords}
    return names


def is_generator(function: ast.stmt) -> bool:
    """Return whether `function` has a `yield` statement, or assigns or returns a `yield`."""
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in _walk_scope(function))


def _returns_values(function: ast.FunctionDef, source: str) -> bool:
    """Return whether `function` computes values. If so, its asserts are only preconditions."""
    if "yield" in source and is_generator(function):
        return True
    return "return" in source and any(
        isinstance(node, ast.Return) and not isinstance(node.value, (ast.Constant, type(None)))
        for node in _walk_scope(function)
    )


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements in `node` and their values, skipping nested definitions and asserts."""
    for body in get_bodies(node):
        for child in body:
            if not isinstance(child, (*DEFINITION_NODES, ast.Assert)):
                yield child
                yield getattr(child, "value", None) or child
                yield from _walk_scope(child)
