"""Finds and formats fenced Markdown code blocks.

Models nest fences of equal length, which CommonMark does not allow. A fence inside a heredoc, a
string literal or a Markdown block's own example therefore does not close the enclosing block.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from textwrap import dedent
from typing import NamedTuple

from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python

PYTHON_LANGUAGE_TAGS = frozenset({"", "python", "python3", "py"})
SHELL_LANGUAGE_TAGS = frozenset({"bash", "sh", "shell", "mswea_bash_command"})
"""The language tags of the fenced code blocks that are run as commands."""
_MARKDOWN_LANGUAGE_TAGS = frozenset({"markdown", "md"})
_MAX_FENCED_LITERALS = 64
"""The maximum number of string literals with fences in a block, which keeps parsing linear."""

_OPENING_FENCE = re.compile(
    r"^(?P<indent>[ \t]*+)(?:[^`\n]|`(?!``))*+(?P<fence>`{3,}+)[ \t]*+(?P<tag>[\w+#-]*+)[^`\n]*+\n",
    re.MULTILINE,
)
_LINE = re.compile(".+")
_FENCE_LINE_SOURCE = r"^[^\S\n]*+(?P<fence>`{3,}+)(?P<tag>[^`\n]*+)$"
_FENCE_LINE = re.compile(_FENCE_LINE_SOURCE, re.MULTILINE)
_SHELL_TOKEN = re.compile(
    _FENCE_LINE_SOURCE
    # Skipped: escapes, comments, here-strings, arithmetic, and the quote in "$(cat <<EOF ...)".
    + r"""|\n|\\[\s\S]|(?<!\S)#.*|<<<|\(\([^\n"']*+|"\$\((?=cat\s*<<)"""
    + r"""|<<-?[ \t]*+\\?(?P<quote>['"]?)(?P<delimiter>(?<=['"])[^'"\n]++|[\w.-]++)(?P=quote)"""
    + r"""|(?P<string>'[^']*+'|"(?:[^"\\]|\\[\s\S])*+")""",
    re.MULTILINE,
)
_PYTHON_TOKEN = re.compile(
    _FENCE_LINE_SOURCE
    + r"""|\\.|#.*|(?P<string>(?P<quote>'{3}|"{3})(?:(?!(?P=quote))\\?+[\s\S])*+(?P=quote))"""
    + r"""|'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""",
    re.MULTILINE,
)


class CodeBlock(NamedTuple):
    """The location of a fenced block's body in a text."""

    language: str
    indent: str
    start: int
    end: int | None
    """The offset of the closing fence's line, or None if the block is never closed."""


def locate_code_blocks(text: str) -> Iterator[CodeBlock]:
    """Yield the top-level fenced blocks of `text`, in order. Only the last can be unclosed."""
    offset = 0
    while opening := _OPENING_FENCE.search(text, offset):
        closing = _find_closing_fence(text, opening)
        end = closing.start() if closing else None
        yield CodeBlock(opening["tag"].lower(), opening["indent"], opening.end(), end)
        offset = closing.end() if closing else len(text)


def find_code_blocks(text: str, languages: Collection[str]) -> list[str]:
    """Return the closed, non-empty code blocks whose tag is in `languages`, in order."""
    text = text.replace("\r\n", "\n")
    bodies = []
    for block in locate_code_blocks(text):
        if block.end is not None and block.language in languages:
            lines = text[block.start : block.end].split("\n")
            if all(line.startswith(block.indent) for line in lines if line.strip()):
                lines = [line.removeprefix(block.indent) for line in lines]
            bodies.append("\n".join(lines).strip("\n"))
    return [body for body in bodies if body.strip()]


def extract_code(reply: str) -> str | None:
    """Return the last Python code block of `reply`, or None if it has none."""
    blocks = find_code_blocks(reply, PYTHON_LANGUAGE_TAGS)
    return blocks[-1] if blocks else None


def format_code_block(code: str, language: str = "python") -> str:
    """Wrap `code` in a fence that is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _find_closing_fence(text: str, opening: re.Match[str]) -> re.Match[str] | None:
    # A model that opens a longer fence has already escaped the fences in the body.
    is_escaped = len(opening["fence"]) > len("```")
    if not is_escaped and opening["tag"].lower() in SHELL_LANGUAGE_TAGS:
        return _scan_for_closing_fence(text, opening, _SHELL_TOKEN)
    first_fence = _scan_for_closing_fence(text, opening, _FENCE_LINE)
    if is_escaped or not first_fence or opening["tag"].lower() not in PYTHON_LANGUAGE_TAGS:
        return first_fence
    # A quoted excerpt may begin or end inside a docstring, so the longer block must be valid code.
    fence = _scan_for_closing_fence(text, opening, _PYTHON_TOKEN)
    if fence and fence.start() > first_fence.start():
        with suppress(*PYTHON_PARSE_ERRORS):
            parse_python(dedent(text[opening.end() : fence.start()]))
            return fence
    return first_fence


def _scan_for_closing_fence(
    text: str, opening: re.Match[str], token_pattern: re.Pattern[str]
) -> re.Match[str] | None:
    language, offset, depth, literal_count = opening["tag"].lower(), opening.end(), 0, 0
    delimiters: list[str] = []
    while token := token_pattern.search(text, offset):
        offset, groups = token.end(), token.groupdict()
        if len(token["fence"] or "") >= len(opening["fence"]):
            if token["tag"].strip():
                depth += language in _MARKDOWN_LANGUAGE_TAGS
            elif depth == 0:
                return token
            else:
                depth -= 1
        elif delimiter := groups.get("delimiter"):
            delimiters.append(delimiter)
        elif delimiters and token[0] == "\n":
            if (end := _find_heredocs_end(text, offset, delimiters, opening["indent"])) is None:
                # The end of an unterminated heredoc is certain only if one fence remains.
                fences = list(_FENCE_LINE.finditer(text, offset))
                return fences[0] if len(fences) == 1 and not fences[0]["tag"].strip() else None
            if _ends_in_another_shell_block(text[offset:end]):
                return None
            offset, delimiters = end, []
        elif "```" in (groups.get("string") or ""):
            literal_count += 1
            is_apostrophe = language in SHELL_LANGUAGE_TAGS and text[token.start() - 1].isalnum()
            if (
                is_apostrophe
                or literal_count > _MAX_FENCED_LITERALS
                or not _has_balanced_fences(token[0])
            ):
                # A stray quote was paired with one after the closing fence.
                offset = token.start() + 1
    return None


def _find_heredocs_end(text: str, offset: int, delimiters: list[str], indent: str) -> int | None:
    """Return the offset after the consecutive heredoc bodies that start at `offset`, or None."""
    pending_delimiters = delimiters[::-1]
    for line in _LINE.finditer(text, offset):
        if line[0].removeprefix(indent).lstrip("\t").rstrip() == pending_delimiters[-1]:
            pending_delimiters.pop()
            if not pending_delimiters:
                return line.end()
    return None


def _ends_in_another_shell_block(heredoc: str) -> bool:
    """Return whether an unterminated heredoc was paired with the delimiter of a later block."""
    tags = [fence["tag"].strip().lower() for fence in _FENCE_LINE.finditer(heredoc)]
    return bool(tags) and tags[-1] in SHELL_LANGUAGE_TAGS


def _has_balanced_fences(literal: str) -> bool:
    """Return whether the fences in a string literal form complete blocks."""
    is_open = False
    for line in literal.split("\n"):
        _, fence, tag = line.partition("```")
        if fence and "```" not in tag.lstrip("`"):
            if is_open and tag.strip("`'\" \t\r"):
                return False
            is_open = not is_open
    return not is_open
