"""Parses shell commands, and detects commands that differ only in formatting."""

import re
import shlex
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from si2ca.core.values import compute_hash

if TYPE_CHECKING:
    from tree_sitter import Language, Node

# A word without expansions: ordinary characters, escapes, and quoted strings without $ or `.
_LITERAL_WORD = re.compile(r"""(?:[\w@%+=:,./-]|\\[^\n]|'[^']*'|"(?:[^"$`\\]|\\[^\n$`])*+")++""")
_SIMPLE_WORD = re.compile(r"""[\w@%+=:,./-]++|'([^']*+)'|"([^"$`\\]*+)\"""")
_RESERVED_WORD = re.compile(
    r"time|coproc|function|select|if|then|elif|else|fi|case|esac|in|for|while|until|do|done"
    r"|[][{}!].*"
)
# Nodes in which whitespace between children is insignificant. All others are compared as text.
_STATEMENT_NODE_TYPES = frozenset(
    {"program", "list", "pipeline", "subshell"}
    | {"if_statement", "elif_clause", "else_clause", "while_statement", "do_group"}
    | {"for_statement"}
)
_SINGLE_LINE_NODE_TYPES = frozenset({"command", "redirected_statement", "file_redirect"})
# In a here-document, parsing time is quadratic in the line length.
_MAX_LINE_LENGTH = 10_000


class _AmbiguousParseError(Exception):
    """The tree-sitter grammar and bash may parse this command differently."""


@lru_cache(maxsize=8)
def parse_shell(command: str) -> "Node | None":
    """Return the syntax tree of `command`, or None if it does not parse."""
    from tree_sitter import Parser

    if max(map(len, command.split("\n"))) > _MAX_LINE_LENGTH:
        return None
    root = Parser(_load_bash_grammar()).parse(command.encode(errors="surrogatepass")).root_node
    return None if root.has_error else root


def get_node_text(node: "Node") -> str:
    """Return the source text of `node`."""
    return (node.text or b"").decode(errors="surrogatepass")


def get_literal_value(node: "Node") -> str | None:
    """Return the value of a word without its quoting, or None if it needs shell expansion."""
    text = get_node_text(node)
    if match := _SIMPLE_WORD.fullmatch(text):  # shlex is 20 times slower.
        return match[match.lastindex or 0]
    return shlex.split(text)[0] if _LITERAL_WORD.fullmatch(text) else None


def compute_normalized_hash(command: str) -> str:
    """Return a hash of `command` that ignores whitespace, comments and quoting.

    If the parse is ambiguous, the exact text is hashed, so different commands never share a hash.
    """
    root = parse_shell(command)
    # The grammar treats characters such as carriage returns as whitespace, and bash does not.
    if root is None or re.search(r"[^\S \t\n]|\\[ \t]*$|(?<!\S)\\[ \t]|\ufeff|\0", command):
        return compute_hash(command)
    try:
        return compute_hash(_normalize_node(root, command.encode(errors="surrogatepass")))
    except (_AmbiguousParseError, RecursionError):
        return compute_hash(command)


@cache
def _load_bash_grammar() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _normalize_node(node: "Node", source: bytes) -> tuple[object, ...]:
    if node.type not in _STATEMENT_NODE_TYPES | _SINGLE_LINE_NODE_TYPES:
        value = (
            get_literal_value(node)
            if node.is_named and node.type != "variable_assignment"
            else None
        )
        if node.type == "command_name" and _RESERVED_WORD.fullmatch(value or get_node_text(node)):
            raise _AmbiguousParseError
        return ("text", node.type, get_node_text(node)) if value is None else (value,)
    children = []
    previous = None
    for child in node.children:
        if previous is not None:
            _check_separator(node, previous, source[previous.end_byte : child.start_byte], child)
        if child.type not in ("comment", ";"):
            children.append(_normalize_node(child, source))
        previous = child
    return (node.type, *children)


def _check_separator(parent: "Node", left: "Node", separator: bytes, right: "Node") -> None:
    """Raise `_AmbiguousParseError` if the text between two nodes could be significant to bash."""
    whitespace = separator.replace(b"\\\n", b"")
    is_single_line = parent.type in _SINGLE_LINE_NODE_TYPES or right.type in (
        ";",
        "&",
        "&&",
        "||",
        "|",
    )
    if whitespace.strip(b" \t" if is_single_line else b" \t\n"):
        raise _AmbiguousParseError
    if whitespace or left.type == "file_descriptor":
        return
    if right.type.endswith("_redirect"):
        is_one_token = get_node_text(left)[-1:] in "0123456789}"  # 2>x is not 2 >x
    else:
        are_words = parent.type == "command" or (left.is_named and right.is_named)
        is_one_token = are_words or right.type == "comment"
    if is_one_token:
        raise _AmbiguousParseError
