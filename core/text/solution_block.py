"""Selects the solution among a reply's code blocks, which may also show usage, tests or output."""

import re
from collections.abc import Sequence

from si2ca.core.text.code_blocks import PYTHON_LANGUAGE_TAGS, find_code_blocks

# Regular expressions rather than a parser, so that a solution with a syntax error is still found.
_TOP_LEVEL_DEFINITION = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *=[^=]))(\w+)", re.M)
_IDENTIFIER = re.compile(r"\b[^\W\d]\w*")
_LOCAL_BINDING = re.compile(r"\b(?:def +|class +|for +|as +|(?=\w+ *=[^=]))(\w+)")
_FUNCTION_CODE = re.compile(r"^(?:(?:async +)?def (?!test)|class (?!Test)|[ \t]+return\b)", re.M)
_STDIN_READ = re.compile(r"\binput *\(|\bstdin\b(?! *=)|\b(?:open|read)\(0\b|\bfileinput\b")


def is_program_block(block: str) -> bool:
    """Return whether Python code reads standard input."""
    return bool(_STDIN_READ.search(block))


def select_solution_block(reply: str, test_code: Sequence[str]) -> str | None:
    """Return the last Python block of `reply` that can be the solution, or None without blocks.

    Args:
        reply: A model's reply, in Markdown.
        test_code: The task's test code, which is empty if the solution is a program.

    Returns:
        The last block that defines a name that the tests use or, for a program, that reads
        standard input. Failing that, the last block with a function, or with a language tag.
    """
    blocks = find_code_blocks(reply, PYTHON_LANGUAGE_TAGS)
    if len(blocks) < 2:
        return blocks[0] if blocks else None
    tagged_blocks = set(find_code_blocks(reply, PYTHON_LANGUAGE_TAGS - {""}))
    tests = "\n".join(test_code)
    tested_names = set(_IDENTIFIER.findall(tests)) - set(_LOCAL_BINDING.findall(tests))

    def get_rank(block: str) -> tuple[int, bool]:
        if block.lstrip().startswith((">>>", "$ ")):
            return -1, False
        if not test_code:
            is_solution, has_function = is_program_block(block), False
        else:
            has_function = bool(_FUNCTION_CODE.search(block))
            is_solution = any(
                match[1] in tested_names and (match[0] != match[1] or not has_definitions)
                for match in _TOP_LEVEL_DEFINITION.finditer(block)
            )
        return (2, True) if is_solution else (int(has_function), block in tagged_blocks)

    # An assignment counts only if no block has a `def` or `class`, as usage examples assign too.
    has_definitions = any(map(_FUNCTION_CODE.search, blocks))
    return max(reversed(blocks), key=get_rank)
