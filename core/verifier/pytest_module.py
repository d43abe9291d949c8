"""Builds the test module of the pytest runner in memory, so that no file holds its source."""

from __future__ import annotations
import __future__

import ast
import sys
from types import CodeType, ModuleType
from typing import Any, Callable

from si2ca.core.verifier import checks
from si2ca.core.verifier.discovery import disable_main_functions
from si2ca.core.verifier.name_resolution import MODULES_BY_ALIAS, get_real_builtin
from si2ca.core.verifier.suite_compiler import CompiledTests, iterate_names, parse_snippets

MODULE_NAME = "test_solution"


class TestModuleBuilder:
    """Executes test code as one module, in which free names refer to the solution.

    Args:
        tests: The test code.
        solution: The solution's module.
        instrument: Rewrites the asserts of a syntax tree, given the tree and its source.
    """

    __test__ = False

    def __init__(
        self,
        tests: CompiledTests,
        solution: Any,
        instrument: Callable[[ast.Module, str], ast.Module],
    ) -> None:
        self._tests, self._solution, self._instrument = tests, solution, instrument
        self._module = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
        self._namespace = vars(self._module)
        self._own_names = set(tests.names)
        self._compile_flags = 0
        self._filename = ""

    def build_module(self, filename: str) -> ModuleType:
        """Return the module. If the code defines no tests, each top-level check becomes one."""
        tests = self._tests
        self._filename = self._namespace["__file__"] = filename
        self._bind_solution_names()
        disable_main_functions(tests.names)
        self._execute_statements(ast.parse(tests.sources[0]).body, tests.sources[0])
        for name in self._namespace.keys() & iterate_names(tests.setup):
            if isinstance(self._namespace[name], (type, ModuleType)):
                vars(self._solution).setdefault(name, self._namespace[name])
        trees = parse_snippets(tests.sources[1:])
        if any(
            checks.is_test_definition(node) and node.name not in tests.script_functions
            for tree in trees
            for node in checks.iterate_statements(tree.body)
        ):
            for index, tree in enumerate(trees, 1):
                self._execute_snippet(tree, index)
        else:
            self._define_script_tests(trees)
        return self._module

    def is_collectable(self, name: str, value: object) -> bool:
        """Return whether a global may be a test: the solution must not be able to add any."""
        if name in self._tests.script_functions or vars(self._solution).get(name) is value:
            return False
        return name in self._own_names or not self._own_names.isdisjoint(("globals", "exec"))

    def _bind_solution_names(self) -> None:
        tests, solution = self._tests, self._solution
        public_names = []
        for name in sorted(tests.names):
            # A mock stands in for the solution when the tests are only counted.
            is_defined = name in vars(solution) or not isinstance(solution, ModuleType)
            if is_defined and not name.startswith("__"):
                builtin = get_real_builtin(tests, name)
                if builtin is not None or name in MODULES_BY_ALIAS:
                    self._namespace[name] = builtin or getattr(solution, name)
                elif name in vars(solution) or name not in dir(solution):
                    self._namespace[name] = getattr(solution, name)
                    public_names.append(name)
        vars(solution)["__all__"] = public_names
        if "solution" not in tests.names:
            # Such tests are written to be appended to the solution, and patch it by their own name.
            sys.modules["__main__"] = solution
            if any("__name__" in line and "patch" in line for line in self._get_lines()):
                self._namespace["__name__"] = "solution"

    def _get_lines(self) -> list[str]:
        return "\n".join(self._tests.sources).split("\n")

    def _execute_snippet(self, tree: ast.Module, index: int) -> None:
        for node in filter(checks.is_test_definition, tree.body):
            name = node.name  # type: ignore[attr-defined]
            if index > 1 and self.is_collectable(name, self._namespace.get(name)):
                # Keep the test of the same name that an earlier snippet defined.
                self._own_names.add(f"{name}_{index}")
                self._namespace[f"{name}_{index}"] = self._namespace.get(name)
        self._execute_statements(tree.body, self._tests.sources[index])

    def _define_script_tests(self, trees: list[ast.Module]) -> None:
        finder = checks.CheckFinder()
        segments: list[list[CodeType]] = [[]]
        for tree, source in zip(trees, self._tests.sources[1:]):
            for node in tree.body:
                finder.register_function(node, source)
                is_check = finder.may_run_check([node])
                segments[-1].append(self._compile_statements([node], source))
                if is_check:
                    segments.append([])
        trailing_statements = segments.pop()
        if segments:
            segments[-1] += trailing_statements

        def run_segment(index: int) -> None:
            for code in segments[index]:
                exec(code, self._namespace)

        names = [f"test_check_{index + 1}" for index in range(len(segments))]
        self._own_names.update(names)
        self._namespace["__run_segment__"] = run_segment
        source = "".join(f"def {name}(): __run_segment__({i})\n" for i, name in enumerate(names))
        self._execute_statements(ast.parse(source).body, source)

    def _execute_statements(self, statements: list[ast.stmt], source: str) -> None:
        exec(self._compile_statements(statements, source), self._namespace)

    def _compile_statements(self, statements: list[ast.stmt], source: str) -> CodeType:
        tree = self._instrument(ast.Module(statements, []), source)
        code: CodeType = compile(tree, self._filename, "exec", self._compile_flags, True)
        self._compile_flags |= code.co_flags & __future__.annotations.compiler_flag
        return code
