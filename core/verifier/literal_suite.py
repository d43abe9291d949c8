"""Recognizes tests that only compare a function's results with literals, on literal arguments.

Such tests need no compilation. They also keep no reference to an argument or a result, so the two
processes need not synchronize containers, and `literal_rpc` can replace the general protocol.
"""

from __future__ import annotations

import ast
import marshal
from typing import Any

_CONSTANT_TYPES = frozenset({type(None), bool, int, float, str})
_CHECK_FUNCTION = "check"


class LiteralSuite:
    """Tests of the form `assert f(literal, ...) == literal`, all for the same function `f`.

    They are at the top level, or in `def check(candidate)`, which is followed by `check(f)`.

    Args:
        trees: The parsed snippets.

    Raises:
        ValueError: The tests have another form.
    """

    def __init__(self, trees: list[ast.Module]) -> None:
        self.names: list[str] = []
        """The global names in the tests. The first is `f`."""
        self.check_location: tuple[int, int] | None = None
        """The source index and line number of `check(f)`, if the tests are in that function."""
        self.cases: list[tuple[tuple[int, int], bytes, Any]] = []
        """The location, the marshaled arguments and the expected value of each test."""
        statements: list[tuple[int, Any]] = [
            (index, node) for index, tree in enumerate(trees, 1) for node in tree.body
        ]
        parameter = None
        if len(statements) == 2 and type(statements[0][1]) is ast.FunctionDef:
            (definition_index, definition), (call_index, call) = statements
            parameter = _get_check_parameter(definition)
            self.names = [_get_check_argument(call), _CHECK_FUNCTION]
            self.check_location = call_index, call.lineno
            statements = [(definition_index, node) for node in definition.body]
        for source_index, node in statements:
            name, arguments, expected = _split_assert(node)
            self.names = self.names or [name]
            _require(name in (self.names[0], parameter))
            self.cases.append(((source_index, node.lineno), marshal.dumps(arguments), expected))
        _require(self.cases and not self.names[0].startswith("__"))
        self.expected_by_repr = {repr(case[2]).encode(): case[2] for case in self.cases}


def find_literal_suite(trees: list[ast.Module]) -> LiteralSuite | None:
    try:
        return LiteralSuite(trees)
    except (ValueError, TypeError, RecursionError):  # `TypeError`: `-"a"` or an unhashable key.
        return None


def evaluate_literal(node: Any) -> Any:
    """Like `ast.literal_eval`, but faster, and without sets, bytes and complex numbers."""
    cls = type(node)
    if cls is ast.Constant and type(node.value) in _CONSTANT_TYPES:
        return node.value
    if cls is ast.List:
        return list(map(evaluate_literal, node.elts))
    if cls is ast.Tuple:
        return tuple(map(evaluate_literal, node.elts))
    if cls is ast.Dict:
        return dict(zip(map(evaluate_literal, node.keys), map(evaluate_literal, node.values)))
    _require(cls is ast.UnaryOp and type(node.op) is ast.USub)
    return -evaluate_literal(node.operand)


def _split_assert(node: Any) -> tuple[str, list[Any], Any]:
    """Return the function's name, the arguments and the expected value."""
    _require(type(node) is ast.Assert and (node.msg is None or type(node.msg) is ast.Constant))
    test = node.test
    _require(type(test) is ast.Compare and len(test.ops) == 1 and type(test.ops[0]) is ast.Eq)
    name, arguments = _split_call(test.left)
    return name, list(map(evaluate_literal, arguments)), evaluate_literal(test.comparators[0])


def _split_call(node: Any) -> tuple[str, list[Any]]:
    _require(type(node) is ast.Call and type(node.func) is ast.Name and not node.keywords)
    return node.func.id, node.args


def _get_check_parameter(node: Any) -> str:
    signature = node.args
    _require(node.name == _CHECK_FUNCTION and len(signature.args) == 1)
    _require(not (node.decorator_list or node.returns or getattr(node, "type_params", None)))
    _require(not (signature.posonlyargs or signature.vararg or signature.defaults))
    _require(not (signature.kwonlyargs or signature.kwarg or signature.args[0].annotation))
    name: str = signature.args[0].arg
    _require(not name.startswith("__"))
    return name


def _get_check_argument(node: Any) -> str:
    _require(type(node) is ast.Expr)
    callee, arguments = _split_call(node.value)
    _require(callee == _CHECK_FUNCTION and len(arguments) == 1 and type(arguments[0]) is ast.Name)
    name: str = arguments[0].id
    _require(name != _CHECK_FUNCTION)
    return name


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("expected a literal, or an assert that compares a call with one")
