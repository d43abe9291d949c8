"""Parses Python and TOML from untrusted sources: users, models and datasets."""

import ast
import tomllib
import warnings
from typing import Any

PYTHON_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
"""The exceptions that `ast.parse` raises for invalid syntax, NUL bytes and deep nesting."""
_MAX_DOTS_PER_LINE = 1000


def parse_python(code: str) -> ast.Module:
    """Return the syntax tree of `code` without warnings, or raise one of `PYTHON_PARSE_ERRORS`."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(code)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML `text`, and raise `ValueError` or `RecursionError` if it is invalid."""
    # The time and memory that tomllib needs are quadratic in the segment count of a dotted key.
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MAX_DOTS_PER_LINE:
            raise ValueError(f"line {line_number} has over {_MAX_DOTS_PER_LINE:,} dots")
    return tomllib.loads(text)
