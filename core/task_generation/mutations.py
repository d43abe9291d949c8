"""Injects one small bug into Python source code, leaving all other bytes unchanged."""

import ast
import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python

_OPERATORS: dict[type[ast.AST], tuple[bytes, tuple[bytes, ...]]] = {
    ast.Eq: (rb"==", (b"!=",)),
    ast.NotEq: (rb"!=", (b"==",)),
    ast.Lt: (rb"<", (b"<=", b">")),
    ast.LtE: (rb"<=", (b"<", b">=")),
    ast.Gt: (rb">", (b">=", b"<")),
    ast.GtE: (rb">=", (b">", b"<=")),
    ast.Is: (rb"is", (b"is not",)),
    ast.IsNot: (rb"is\s+not", (b"is",)),
    ast.In: (rb"in", (b"not in",)),
    ast.NotIn: (rb"not\s+in", (b"in",)),
    ast.And: (rb"and", (b"or",)),
    ast.Or: (rb"or", (b"and",)),
    ast.Add: (rb"\+", (b"-",)),
    ast.Sub: (rb"-", (b"+",)),
    ast.Mult: (rb"\*", (b"+",)),
    ast.Div: (rb"/", (b"//", b"*")),
    ast.FloorDiv: (rb"//", (b"%",)),
    ast.Mod: (rb"%", (b"//",)),
    ast.Pow: (rb"\*\*", (b"*",)),
    ast.BitAnd: (rb"&", (b"|",)),
    ast.BitOr: (rb"\|", (b"&",)),
    ast.LShift: (rb"<<", (b">>",)),
    ast.RShift: (rb">>", (b"<<",)),
}
_OPPOSITE_CALL_PAIRS = (
    "min max, any all, upper lower, startswith endswith, lstrip rstrip, find rfind, keys values"
)
_OPPOSITE_CALLS = {
    a: b for pair in map(str.split, _OPPOSITE_CALL_PAIRS.split(",")) for a, b in (pair, pair[::-1])
}

_Edit = tuple[str, int, int, bytes]


@dataclass(frozen=True, slots=True)
class Mutation:
    """One edit inside a function: it replaces the bytes from `start` to `end`."""

    kind: str
    function: str
    lines: range
    """The line numbers of the changed statement, excluding its nested blocks."""
    start: int
    end: int
    replacement: bytes

    def apply_to(self, source: bytes) -> bytes:
        """Return `source` with this mutation applied."""
        return source[: self.start] + self.replacement + source[self.end :]


def list_mutations(source: bytes) -> list[Mutation]:
    """Return all mutations of the functions in `source`, or none if it is not UTF-8 Python."""
    try:
        return list(
            _Mutator(source).generate_mutations(parse_python(source.decode("utf-8-sig")), "", False)
        )
    except PYTHON_PARSE_ERRORS:
        return []


class _Mutator:
    def __init__(self, source: bytes) -> None:
        self._source = source
        bom_length = len(codecs.BOM_UTF8) if source.startswith(codecs.BOM_UTF8) else 0
        lengths = map(len, source[bom_length:].splitlines(keepends=True))
        self._line_offsets = list(accumulate(lengths, initial=bom_length))

    def generate_mutations(
        self, parent: ast.AST, name: str, in_function: bool
    ) -> Iterator[Mutation]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                is_function = not isinstance(node, ast.ClassDef)
                yield from self.generate_mutations(
                    node, f"{name}.{node.name}".lstrip("."), is_function
                )
            elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
                if in_function and isinstance(node, ast.stmt):
                    yield from self._mutate_statement(node, parent, name)
                yield from self.generate_mutations(node, name, in_function)

    def _mutate_statement(
        self, node: ast.stmt, parent: ast.AST, function: str
    ) -> Iterator[Mutation]:
        # A mutated `raise` or `assert` rarely causes a bug that a user could report.
        expressions = (
            [] if isinstance(node, ast.Raise | ast.Assert) else list(_walk_expressions(node))
        )
        last_line = max(
            (expression.end_lineno or 0 for expression in expressions), default=node.lineno
        )
        edits = [
            *self._generate_edits(node),
            *(edit for expression in expressions for edit in self._generate_edits(expression)),
        ]
        for kind, start, end, replacement in [*edits, *self._remove_statement(node, parent)]:
            yield Mutation(
                kind, function, range(node.lineno, last_line + 1), start, end, replacement
            )

    def _generate_edits(self, node: ast.stmt | ast.expr) -> Iterator[_Edit]:
        start, end = self._get_span(node)
        match node:
            case ast.Compare(left, operators, rights):
                for operator, (a, b) in zip(operators, pairwise([left, *rights]), strict=True):
                    yield from self._replace_operator("comparison", a, operator, b)
            case ast.BoolOp(operator, [a, b, *_]):
                yield from self._replace_operator("logic", a, operator, b)
            case ast.BinOp(a, operator, b) | ast.AugAssign(a, operator, b):
                if not any(map(_is_string_literal, (a, b))):
                    yield from self._replace_operator("arithmetic", a, operator, b)
            case ast.UnaryOp(ast.Not()):
                rest = self._source[start + len("not") : end].lstrip(b" ")
                yield "negation", start, end - len(rest), b""
            case ast.If(test) | ast.IfExp(test) if isinstance(test, ast.Name | ast.Call):
                yield "negation", self._get_span(test)[0], self._get_span(test)[0], b"not "
            case ast.Constant(bool(value)):
                yield "constant", start, end, str(not value).encode()
            case ast.Constant(int(value)) if self._source[start:end].isdigit():
                for other in (value + 1, value - 1)[: 2 if value else 1]:
                    yield "constant", start, end, str(other).encode()
            case ast.Break() | ast.Continue():
                yield "loop", start, end, b"continue" if isinstance(node, ast.Break) else b"break"
            case ast.Call(callee, arguments):
                name = getattr(callee, "attr", None) or getattr(callee, "id", "")
                if name in _OPPOSITE_CALLS:
                    stop = self._get_span(callee)[1]
                    yield "call", stop - len(name), stop, _OPPOSITE_CALLS[name].encode()
                elif name not in ("isinstance", "issubclass"):
                    yield from self._swap_arguments(arguments)

    def _replace_operator(
        self, kind: str, left: ast.expr, operator: ast.AST, right: ast.expr
    ) -> Iterator[_Edit]:
        start, end = self._get_span(left)[1], self._get_span(right)[0]
        if type(operator) in _OPERATORS and b"#" not in self._source[start:end]:
            pattern, replacements = _OPERATORS[type(operator)]
            if operator_match := re.compile(pattern).search(self._source, start, end):
                yield from (
                    (kind, *operator_match.span(), replacement) for replacement in replacements
                )

    def _swap_arguments(self, arguments: list[ast.expr]) -> Iterator[_Edit]:
        match arguments:
            case [ast.Name(a) as first, ast.Name(b) as second, *_] if a != b:
                (start, left), (right, end) = self._get_span(first), self._get_span(second)
                text = self._source[right:end] + self._source[left:right] + self._source[start:left]
                yield "arguments", start, end, text

    def _remove_statement(self, node: ast.stmt, parent: ast.AST) -> Iterator[_Edit]:
        """Delete all lines of a statement, because a `pass` would reveal the location."""
        match node:
            case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Delete():
                pass
            case ast.Assign([ast.Attribute() | ast.Subscript()]):
                pass
            case ast.If(body=[ast.Raise() | ast.Return() | ast.Continue()], orelse=[]):
                pass
            case _:
                return
        block = getattr(parent, "body", [])
        start, end = self._get_span(node)
        line_start, line_end = (
            self._line_offsets[node.lineno - 1],
            self._line_offsets[node.end_lineno or 0],
        )
        has_own_lines = (
            not self._source[line_start:start].strip() and b";" not in self._source[end:line_end]
        )
        if has_own_lines and len(block) > 1 and block[0].lineno <= node.lineno <= block[-1].lineno:
            yield "removal", line_start, line_end, b""

    def _get_span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        end = self._line_offsets[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)
        return self._line_offsets[node.lineno - 1] + node.col_offset, end


def _walk_expressions(parent: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions of a statement, except in annotations, f-strings and nested blocks."""
    for node in ast.iter_child_nodes(parent):
        is_excluded = isinstance(
            node, ast.stmt | ast.ExceptHandler | ast.match_case | ast.JoinedStr
        )
        if not is_excluded and node is not getattr(parent, "annotation", None):
            if isinstance(node, ast.expr):
                yield node
            yield from _walk_expressions(node)


def _is_string_literal(node: ast.expr) -> bool:
    constant = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return constant or isinstance(node, ast.JoinedStr)
