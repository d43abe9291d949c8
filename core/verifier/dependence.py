"""Finds the expressions of test code whose value the solution can influence.

If such an expression decides how often an assert runs, the solution could choose the number of
tests, and so its reward. The analysis ignores scopes and order, and errs towards "dependent".
"""

from __future__ import annotations

import ast
import builtins
from typing import Any, Iterable

from si2ca.core.verifier.checks import DEFINITION_NODES, get_bodies, iterate_statements

SOLUTION_MODULE = "solution"


class _NameUses:
    """The names in one statement or expression, excluding the statements nested in it."""

    def __init__(self, root: Any) -> None:
        self.loaded: set[str] = set()
        self.bound: set[str] = set()
        self.passed: set[str] = set()
        """The variables whose object the statement hands to a function, or modifies."""
        self.indexed: set[str] = set()
        stack = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, ast.Name):
                (self.loaded if isinstance(node.ctx, ast.Load) else self.bound).add(node.id)
                continue
            if isinstance(node, ast.Call):
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                self.passed.update(_get_variables([*arguments, getattr(node.func, "value", None)]))
            elif isinstance(node, (ast.Subscript, ast.Attribute)):
                is_read = isinstance(node.ctx, ast.Load)
                (self.indexed if is_read else self.passed).update(_get_variables([node.value]))
            elif isinstance(node, ast.arg):
                self.bound.add(node.arg)
            elif isinstance(node, (*DEFINITION_NODES, ast.ExceptHandler)) and node.name:
                self.bound.add(node.name)
            stack += [
                child
                for child in ast.iter_child_nodes(node)
                if not isinstance(child, (ast.Constant, ast.stmt, ast.expr_context))
            ]


def _get_variables(nodes: Iterable[Any]) -> Iterable[str]:
    """Yield the variables among `nodes`, and those that are items of a literal or unpacked."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Starred):
            yield from _get_variables([node.value])
        else:
            yield from _get_variables(getattr(node, "elts", ()))


class SolutionDependence:
    """The variables of some test code that may depend on the solution.

    Args:
        statements: The top-level statements of the test code and of its setup code.
    """

    def __init__(self, statements: list[ast.stmt]) -> None:
        uses = {node: _NameUses(node) for node in iterate_statements(statements)}
        self._modules: set[str] = set()
        self._dependent: set[str] = set()
        self._with_dependent_items: set[str] = set()
        for node in uses:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    is_solution = getattr(node, "module", alias.name) == SOLUTION_MODULE
                    name = alias.asname or alias.name.partition(".")[0]
                    (self._dependent if is_solution else self._modules).add(name)
        defined = self._modules.union(dir(builtins), *(use.bound for use in uses.values()))
        self._dependent |= {name for use in uses.values() for name in use.loaded} - defined
        self._solution_names = frozenset(self._dependent)
        # Without a free name, the function under test has the name of an unknown built-in.
        self.has_solution_names = bool(self._dependent)
        for node, use in uses.items():
            if isinstance(node, DEFINITION_NODES):  # Any caller may pass a solution's value.
                self._dependent |= use.bound - {node.name}
        self._propagate_dependence(uses)

    def is_dependent(self, expression: ast.AST) -> bool:
        """Return whether the solution may influence the value of `expression`."""
        use = _NameUses(expression)
        return self._reads_dependent_value(use) or bool(use.loaded and not self.has_solution_names)

    def refers_to_solution(self, expression: ast.AST) -> bool:
        """Return whether `expression` contains a name that only the solution can define."""
        return not self._solution_names.isdisjoint(_NameUses(expression).loaded)

    def _reads_dependent_value(self, use: _NameUses) -> bool:
        return bool(use.loaded & self._dependent or use.indexed & self._with_dependent_items)

    def _propagate_dependence(self, uses: dict[Any, _NameUses]) -> None:
        pending = dict(uses)
        while True:
            reached = [node for node in pending if self._is_reached(node, uses)]
            if not reached:
                return
            for node in reached:
                use = pending.pop(node)
                self._dependent |= (use.bound | use.passed) - self._modules
                self._with_dependent_items |= use.indexed - self._modules
                if not isinstance(node, DEFINITION_NODES):  # It decides which statements run.
                    for body in get_bodies(node):
                        for nested in map(uses.__getitem__, iterate_statements(body)):
                            self._dependent |= (nested.bound | nested.passed) - self._modules

    def _is_reached(self, node: Any, uses: dict[Any, _NameUses]) -> bool:
        if isinstance(node, DEFINITION_NODES):
            # Only globals matter: a dependent argument makes the calling statement dependent.
            body = [uses[child] for child in iterate_statements([node])]
            loaded = set().union(*(use.loaded for use in body))
            return bool(loaded.difference(*(use.bound for use in body)) & self._dependent)
        nodes = iterate_statements([node]) if hasattr(node, "handlers") else [node]
        return any(self._reads_dependent_value(uses[child]) for child in nodes)
