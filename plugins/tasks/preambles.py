"""Extracts the imports and helpers that a prompt shows, and that a solution need not repeat."""

import ast
import re
from contextlib import suppress

from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python

_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PREAMBLE_NODES = (*_DEFINITION_NODES, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


def extract_preamble(prompt: str, entry_point: str | None) -> str:
    """Return the definitions of a prompt that is Python code, except the one to be written.

    That one is `entry_point`, or else the last statement. The result is "" for any other prompt.
    """
    if "def " not in prompt:
        return ""
    for source in (prompt, f"{prompt.rstrip()} pass"):  # The prompt may end with the signature.
        with suppress(*PYTHON_PARSE_ERRORS):
            statements = parse_python(source).body
            definitions = [node for node in statements if isinstance(node, _DEFINITION_NODES)]
            targets = [node for node in definitions if node.name == entry_point]
            targets = targets or [node for node in definitions if node is statements[-1]]
            return "\n".join(
                ast.unparse(node)
                for node in statements
                if targets and node not in targets and isinstance(node, _PREAMBLE_NODES)
            )
    return ""


def uses_preamble_functions(preamble: str, tests: list[str]) -> bool:
    """Return whether `tests` call a function of a preamble that defines no class."""
    names = re.findall(r"^def (\w+)", preamble, re.MULTILINE)
    if re.search(r"^class ", preamble, re.MULTILINE):
        return False
    return any(re.search(rf"\b{name}\(", test) for name in names for test in tests)
