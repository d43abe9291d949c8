"""Rewrites a test module so that it reports its compared values and its completed test bodies."""

import ast
import re
from typing import Any

# The name is not an identifier, so it cannot collide with a name in the test module. The
# underscore hides it from code that lists the module's public members.
_HOOKS_NAME = "_@si2ca_hooks"
# The comparison for which each of the first two operands is probed.
_EQUALITY, _ORDER, _MEMBERSHIP = ("==", "=="), ("<", "<"), ("==", "in")
_OPERATORS = {
    **dict.fromkeys(["Eq", "NotEq"], _EQUALITY),
    **dict.fromkeys(["Lt", "LtE", "Gt", "GtE"], _ORDER),
    **dict.fromkeys(["In", "NotIn"], _MEMBERSHIP),
}
_ASSERTIONS = [
    (re.compile(r"assert(Not)?In$"), _MEMBERSHIP),
    (re.compile(r"assert.*(less|greater)", re.IGNORECASE), _ORDER),
    (re.compile(r"assert.*(equal|close|call)", re.IGNORECASE), _EQUALITY),
]
_CONSTANT_NODES = ("Constant", "Num", "Str", "Bytes", "NameConstant", "Starred")


class _Hooks:
    """Called by instrumented code. Without a listener, as in a child process, it has no effect."""

    listener = None  # type: Any

    def probe_value(self, value: Any, operator: str, location: str, allow_any: bool) -> Any:
        if self.listener is not None:
            self.listener.check_value(value, operator, location, allow_any)
        return value

    def track_body(self, name: str) -> "_BodyTracker":
        return _BodyTracker(name)

    def __reduce__(self) -> str:
        # cloudpickle includes the globals of a function that a test sends to another process.
        return "hooks"


class _BodyTracker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None and hooks.listener is not None:
            hooks.listener.completed_bodies.add(self._name)


hooks = _Hooks()


class Instrumenter(ast.NodeTransformer):
    """Instruments one module. It may run after pytest has rewritten the assert statements.

    Args:
        filename: The name of the module's file in findings.
        is_strict: Whether to also instrument what gives false findings for some correct code.
    """

    def __init__(self, filename: str, is_strict: bool) -> None:
        self._filename, self._is_strict = filename, is_strict
        self._allow_any = False
        self.has_expected_failures = False
        self.tracked_names = set()  # type: set[str]
        """The test functions whose body must complete for the test to pass."""
        self.untracked_names = set()  # type: set[str]

    def instrument_module(self, module: ast.Module) -> ast.Module:
        names = {
            getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(module)
        }
        self._allow_any = "ANY" in names and not self._is_strict
        self.has_expected_failures = not names.isdisjoint(["xfail", "expectedFailure"])
        self.visit(module)
        index = int(ast.get_docstring(module) is not None)
        while (
            index < len(module.body) and getattr(module.body[index], "module", "") == "__future__"
        ):
            index += 1
        alias = ast.alias(name="hooks", asname=_HOOKS_NAME)
        module.body.insert(index, ast.ImportFrom(module=__name__, names=[alias], level=0))
        return ast.fix_missing_locations(module)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        self._probe_operands(operands, _OPERATORS.get(type(node.ops[0]).__name__, ()), node)
        node.left, *node.comparators = operands
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        for pattern, comparisons in _ASSERTIONS:
            if pattern.match(name):
                self._probe_operands(node.args, comparisons, node)
                break
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        if not node.name.startswith("test"):
            return node
        # A decorator may expect an exception, or return without calling the function.
        has_wrapper = any(
            not re.search(r"'(mark|patch|staticmethod|classmethod)'", ast.dump(decorator))
            for decorator in node.decorator_list
        )
        is_generator = any(isinstance(item, (ast.Yield, ast.YieldFrom)) for item in ast.walk(node))
        index = int(ast.get_docstring(node) is not None)
        if is_generator or (has_wrapper and not self._is_strict) or index == len(node.body):
            self.untracked_names.add(node.name)
            return node
        self.tracked_names.add(node.name)
        item = ast.withitem(
            context_expr=_make_hook_call("track_body", node.name), optional_vars=None
        )
        statement = ast.With(items=[item], body=node.body[index:])
        node.body[index:] = [ast.copy_location(statement, node.body[index])]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        self.untracked_names.add(node.name)
        return self.generic_visit(node)

    def _probe_operands(
        self, operands: "list[ast.expr]", comparisons: "tuple[str, ...]", parent: ast.expr
    ) -> None:
        for index, comparison in enumerate(comparisons[: len(operands)]):
            if type(operands[index]).__name__ not in _CONSTANT_NODES:
                location = "operand {} in line {} of {}".format(
                    index + 1, getattr(parent, "lineno", 0), self._filename
                )
                call = _make_hook_call("probe_value", comparison, location, self._allow_any)
                call.args.insert(0, operands[index])
                operands[index] = call


def _make_hook_call(method: str, *constants: Any) -> ast.Call:
    function = ast.Attribute(
        value=ast.Name(id=_HOOKS_NAME, ctx=ast.Load()), attr=method, ctx=ast.Load()
    )
    return ast.Call(func=function, args=list(map(_make_constant, constants)), keywords=[])


def _make_constant(value: Any) -> ast.expr:
    if hasattr(ast, "Constant"):
        return ast.Constant(value=value)
    return ast.parse(repr(value), mode="eval").body
