"""Extracts the tests that a model wrote, and rejects those that are not plain checks.

The verifier runs test code in the process that also holds hidden tests, so a generated test may
only call the solution and a few pure functions, and compare the results with literals.
"""

import ast
import builtins
import re
from collections.abc import Iterator

from si2ca.core.text.code_blocks import find_code_blocks
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python

_MAX_ASSERT_CHARS = 4000
_MAX_ASSERT_LINES = 20
_ASSERT_START_PATTERN = re.compile(r"^[ \t]*+assert\b\s*+", re.MULTILINE)
_ALLOWED_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load, ast.Subscript),
    *(ast.Call, ast.keyword, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp),
    *(ast.unaryop, ast.BinOp, ast.Add, ast.Sub, ast.Div),
)
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "complex", "dict", "float", "frozenset", "int", "isinstance"}
    | {"len", "list", "max", "min", "round", "set", "sorted", "str", "sum", "tuple"}
)


def extract_assertions(text: str) -> Iterator[str]:
    """Yield each allowed `assert` in canonical form. Invalid or truncated ones are skipped."""
    for statement in _ASSERT_START_PATTERN.split(text)[1:]:
        condition = _parse_condition(statement[:_MAX_ASSERT_CHARS])
        if condition is not None and _is_allowed(condition):
            try:
                yield f"assert {ast.unparse(condition)}"
            except PYTHON_PARSE_ERRORS:
                continue


def extract_io_pairs(text: str) -> Iterator[tuple[str, str]]:
    """Yield (stdin, stdout) for each pair of code blocks that are tagged `input` and `output`."""
    for section in re.split(r"(?=```input\b)", text, flags=re.IGNORECASE):
        inputs = find_code_blocks(section, ["input"])
        outputs = find_code_blocks(section, ["output"])
        if inputs and outputs:
            yield f"{inputs[0]}\n", f"{outputs[0]}\n"


def _parse_condition(text: str) -> ast.expr | None:
    """Return the condition in the fewest leading lines of `text` that complete an `assert`."""
    lines = text.split("\n")[:_MAX_ASSERT_LINES]
    for line_count in range(1, len(lines) + 1):
        try:
            statement = parse_python("assert " + "\n".join(lines[:line_count])).body[0]
        except PYTHON_PARSE_ERRORS:
            continue
        return statement.test if isinstance(statement, ast.Assert) else None
    return None


def _is_allowed(condition: ast.expr) -> bool:
    nodes = list(ast.walk(condition))
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}

    def is_allowed_node(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return node in callees and not node.attr.startswith("_")
        if isinstance(node, ast.Name):
            return _is_allowed_name(node.id)
        return isinstance(node, _ALLOWED_NODES)

    return bool(callees) and all(map(is_allowed_node, nodes))


def _is_allowed_name(name: str) -> bool:
    is_reserved = name.startswith("__") or not name.strip("_") or hasattr(builtins, name)
    return name in _PURE_BUILTINS or not is_reserved
