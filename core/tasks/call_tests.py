"""Generates test code from the arguments and results that a dataset stores as JSON."""

import json
from collections.abc import Sequence
from typing import Any

from si2ca.core.grading import Tests
from si2ca.core.text.templates import render_prompt

_MAX_LITERAL_LENGTH = 2000

# Starter code uses these names without importing them, as LeetCode allows.
_PREAMBLE = """\
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from typing import *
from builtins import pow
from collections import ChainMap, Counter, OrderedDict
sys.setrecursionlimit(50_000)"""

Call = tuple[list[Any], list[Any]]
"""The arguments of a call, and its acceptable results."""


def format_value(value: Any) -> str:
    """Return an expression for `value`. It needs `json`, and `inf` and `nan` from `math`."""
    literal = repr(value)
    if len(literal) > _MAX_LITERAL_LENGTH:  # Compiling a long literal is slow.
        try:
            text = json.dumps(value, separators=(",", ":"))
        except TypeError:
            return literal
        if json.loads(text) == value:
            return f"json.loads({text!r})"
    return literal


def build_call_tests(function_name: str, starter_code: str, calls: Sequence[Call]) -> Tests:
    """Return one test for each call of a function, or of a method of the class `Solution`."""
    if not function_name.isidentifier():
        raise ValueError(f"the function name {function_name!r} is not an identifier")
    callee = f"Solution().{function_name}" if "class Solution" in starter_code else function_name
    code = tuple(
        f"assert {callee}({', '.join(map(format_value, arguments))}) == "
        f"JsonValue({', '.join(map(format_value, results))})"
        for arguments, results in calls
    )
    setup = render_prompt(__package__, "json_value_setup")
    return Tests(code=code, setup=setup, preamble=_PREAMBLE) if code else Tests()


def get_apps_calls(pairs: list[tuple[Any, Any]], is_leetcode: bool) -> list[Call]:
    """Undo how APPS stores calls: Codewars results are wrapped in a list, and keys are strings."""
    are_wrapped = all(isinstance(output, list) and len(output) == 1 for _, output in pairs)
    calls: list[Call] = []
    for arguments, output in pairs:
        if not isinstance(arguments, list):
            raise ValueError("the arguments of a call are not a list")
        first = arguments[0] if arguments else None
        if isinstance(first, dict) and all(key.removeprefix("-").isdecimal() for key in first):
            arguments = [{int(key): item for key, item in first.items()}, *arguments[1:]]
        results = [output[0], *([output] if is_leetcode else [])] if are_wrapped else [output]
        calls.append((arguments, results))
    return calls
