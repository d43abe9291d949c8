"""Compiles test code so that each test in it passes or fails independently.

A test is an `assert`, or a compound statement that checks something and whose course the solution
can influence. The number of tests is therefore the same for every solution. Each statement is
wrapped in a block of the form `with __block__((kind, source_index, line_number)):`.
"""

from __future__ import annotations

import ast
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, Iterator

from si2ca.core.verifier import checks
from si2ca.core.verifier.dependence import SolutionDependence
from si2ca.core.verifier.literal_suite import find_literal_suite

TEST_BLOCK, GROUP_BLOCK, OPAQUE_BLOCK, SETUP_BLOCK = range(4)
"""A test has one result. A group contains tests. In an opaque block, exceptions propagate. An
exception in a setup block fails the next test."""

_LOAD_CONTEXT = ast.Load()
_JUMP_NODES = (ast.Break, ast.Continue, ast.Return)


def parse_snippets(snippets: tuple[str, ...]) -> list[ast.Module]:
    """Parse test code, and resolve its `__main__` guards."""
    trees = [ast.parse(source, "tests.py") for source in snippets]
    if any("__main__" in source for source in snippets):
        checks.resolve_main_guards(trees, snippets)
    return trees


class CompiledTests:
    """Test code in which each test is wrapped in its own block.

    Args:
        setup: Code that runs before the tests, and is not rewritten.
        snippets: The test code, in execution order.

    Raises:
        SyntaxError: The code does not parse. Some Python versions raise `ValueError` for a NUL.
    """

    def __init__(self, setup: str, snippets: tuple[str, ...]) -> None:
        self.sources = (setup, *snippets)
        self.setup = compile_prelude(setup, "tests.py")
        trees = parse_snippets(snippets)
        has_tests = any("def test" in source for source in snippets)
        self.script_functions = checks.find_script_functions(trees) if has_tests else set()
        """The `test...` functions that the code calls itself, and that discovery must skip."""
        self.literal_suite = None if setup else find_literal_suite(trees)
        if self.literal_suite:
            names = set(self.literal_suite.names)
        else:
            self.snippets = self._compile_snippets(trees)
            names = {name for code in (self.setup, *self.snippets) for name in iterate_names(code)}
        self.names = names
        """Every global, attribute and module name that the tests refer to."""

    @cached_property
    def snippets(self) -> list[CodeType]:
        """The code of each snippet. A `literal_suite` rarely needs it."""
        return self._compile_snippets(parse_snippets(self.sources[1:]))

    def _compile_snippets(self, trees: list[ast.Module]) -> list[CodeType]:
        self._finder = checks.CheckFinder()
        self._dependence: SolutionDependence | None = None
        self._functions_that_return: set[str] = set()
        snippets = []
        for self._source_index, tree in enumerate(trees, 1):
            source = self.sources[self._source_index]
            for node in tree.body:
                if self._finder.register_function(node, source):
                    self._rewrite_function(node, source)
            tree.body = self._split_into_blocks(tree.body)
            snippets.append(compile(tree, "tests.py", "exec", dont_inherit=True))
        self._finder, self._dependence = checks.CheckFinder(), None  # Releases the syntax trees.
        return snippets

    def _rewrite_function(self, function: Any, source: str) -> None:
        if "return" in source and any(
            isinstance(node, ast.Return) for node in checks.iterate_statements(function.body[:-1])
        ):
            self._functions_that_return.add(function.name)
        function.body = self._split_into_blocks(function.body)

    def _split_into_blocks(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for node in statements:
            if _needs_no_block(node):
                rewritten.append(node)
            elif not isinstance(node, ast.Assert) and not self._finder.contains_check([node]):
                has_handlers = getattr(node, "handlers", None)
                body = self._wrap_in_block(OPAQUE_BLOCK, node) if has_handlers else node
                rewritten.append(self._wrap_in_block(SETUP_BLOCK, body))
            else:
                rewritten.append(self._wrap_in_block(self._rewrite_check(node), node))
        return rewritten

    def _rewrite_check(self, node: Any) -> int:
        """Split the tests inside `node`, and return its block kind."""
        if isinstance(node, ast.Assert):
            test = node.test
            if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Eq, ast.Is)):
                location = _get_location(node)
                test.left = _make_call("__got__", [test.left], location)
                test.comparators[0] = _make_call("__expected__", test.comparators[:1], location)
            return TEST_BLOCK
        if isinstance(node, ast.Expr):
            return GROUP_BLOCK if self._runs_fixed_number_of_tests(node) else TEST_BLOCK
        ends_in_raise = isinstance(node, (ast.If, ast.With)) and isinstance(
            node.body[-1], ast.Raise
        )
        is_atomic = isinstance(node, (ast.While, ast.Raise)) or getattr(node, "handlers", None)
        if ends_in_raise or is_atomic or checks.expects_exception(node):
            return TEST_BLOCK
        kind = TEST_BLOCK if self._has_dependent_control_flow(node) else GROUP_BLOCK
        for body in checks.get_bodies(node):
            body[:] = self._split_into_blocks(body)
        return kind

    def _runs_fixed_number_of_tests(self, statement: Any) -> bool:
        """Return whether `statement` calls a checking function that runs all of its tests."""
        name, call = checks.get_called_name(statement), statement.value
        if name not in self._finder.checking_functions or name in self._functions_that_return:
            return False
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        for argument in arguments:
            if not isinstance(argument, (ast.Name, ast.Constant, ast.Attribute)):
                return False
        # `check(Solution().f)`: the tests must be counted even if the argument raises.
        call.args = [_guard_argument(argument, statement) for argument in call.args]
        for keyword in call.keywords:
            keyword.value = _guard_argument(keyword.value, statement)
        return True

    def _has_dependent_control_flow(self, node: Any) -> bool:
        if isinstance(node, ast.For) and any(
            isinstance(child, _JUMP_NODES) for child in checks.iterate_statements(node.body)
        ):
            return True
        expressions = [getattr(node, field, None) for field in ("iter", "test", "subject")]
        expressions += [item.context_expr for item in getattr(node, "items", ())]
        if self._dependence is None:
            self._dependence = SolutionDependence(
                [statement for tree in parse_snippets(self.sources) for statement in tree.body]
            )
        return any(map(self._dependence.is_dependent, filter(None, expressions)))

    def _wrap_in_block(self, kind: int, statement: ast.stmt) -> ast.stmt:
        location = _get_location(statement)
        block: Any = (kind, self._source_index, statement.lineno)
        context_manager = _make_call("__block__", [ast.Constant(block, **location)], location)
        return ast.With([ast.withitem(context_manager)], [statement], **location)


compile_tests = lru_cache(maxsize=64)(CompiledTests)


@lru_cache(maxsize=4)
def compile_prelude(source: str, filename: str) -> CodeType:
    """Compile setup code or a preamble, which many tasks share."""
    return compile(source, filename, "exec", dont_inherit=True)


def iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global, attribute and module names in `code` and its nested code objects."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_names(constant)


def _needs_no_block(node: Any) -> bool:
    """Return whether `node` cannot fail, or is not allowed in a `with` statement."""
    if isinstance(node, ast.FunctionDef):
        has_annotations = node.returns or any(argument.annotation for argument in node.args.args)
        return not (has_annotations or node.decorator_list or node.args.defaults)
    return getattr(node, "module", None) == "__future__"


def _guard_argument(argument: ast.expr, statement: ast.stmt) -> ast.expr:
    if not isinstance(argument, ast.Attribute):
        return argument
    location = _get_location(statement)
    no_parameters = ast.arguments([], [], None, [], [], None, [])
    return _make_call("__argument__", [ast.Lambda(no_parameters, argument, **location)], location)


def _get_location(node: ast.stmt) -> dict[str, Any]:
    return {"lineno": node.lineno, "col_offset": 0, "end_lineno": node.lineno, "end_col_offset": 0}


def _make_call(name: str, arguments: list[ast.expr], location: dict[str, Any]) -> ast.expr:
    return ast.Call(ast.Name(name, _LOAD_CONTEXT, **location), arguments, [], **location)
