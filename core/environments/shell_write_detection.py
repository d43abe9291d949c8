"""Classifies a shell command as read-only or writing, without running it."""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from si2ca.core.environments.shell_syntax import get_literal_value, get_node_text, parse_shell

if TYPE_CHECKING:
    from tree_sitter import Node


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_READ_ONLY_PROGRAMS = _split_names(
    """: [ basename cat cd cksum cmp column comm cut date df diff dirname du echo egrep exit
    expr false fgrep file fold free grep head hexdump hostname id jq less locale ls man md5sum more
    nl nproc od paste popd printenv printf ps pushd pwd read readlink realpath rev rg seq set
    sha1sum sha256sum sleep stat strings tac tail test tr tree true type uname wc whereis
    which whoami break continue return wait
    pytest py.test unittest nosetests runtests.py doctest flake8 mypy pycodestyle pydoc pyflakes
    pylint py_compile compileall"""
)
# Programs that are read-only unless their arguments, joined by newlines, match the pattern.
_WRITE_ARGUMENT_PATTERNS = {
    "awk": r"^inplace$|\bsystem\s*\(|(^|[;}])(?>[^;}\n]*?\bprintf?\b)[^;}\n]*[>|]|^-f",
    "black": r"\A(?![\s\S]*^--(check|diff)$)",
    "conda": r"\A(?!(activate|deactivate|info|list|env\nlist)$)",
    "find": r"^-(delete|fls|fprint.*)$",
    "pip": r"\A(?!(list|show|freeze|check|--version)$)",
    "ruff": r"^--fix|\A(?![\s\S]*^(check|--check|--diff)$)",
    "sed": r"^-[a-zA-Z]*i|^--in-place|^-f|(^|[;{}/\d$])[ \t]*[gpI]*w\s+\S",
    "sort": r"^-[a-zA-Z]*o|^--output",
    "source": r"\A(?!.*/(activate|conda\.sh)$)",
    "tar": r"\A(?!-?[a-su-z]*t[a-z]*$)",
    "uniq": r"^[^-\d].*\n[^-]",
}
_ALIASES = {"gawk": "awk", ".": "source", "pip3": "pip"}
_READ_ONLY_GIT_ARGUMENTS = re.compile(
    r"(?:-[Cc]\n.*\n|-(?![Cc]\n).*\n)*"
    r"(?:blame|cat-file|describe|diff|diff-tree|for-each-ref|fsck|grep|log"
    r"|ls-files|ls-tree|merge-base|reflog|remote|rev-list|rev-parse|shortlog|show|show-ref|status"
    r"|stash\n(?:list|show)|apply\n--(?:check|stat)|--version"
    # These change only git's metadata, and not the working tree.
    r"|add|branch|commit|config|tag)$",
    re.MULTILINE,
)
# Programs that run another program, each with its options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("command", "exec", "nohup", "time", "stdbuf"), _split_names("")),
    "env": _split_names("-u -C"),
    "nice": _split_names("-n"),
    "sudo": _split_names("-u"),
    "timeout": _split_names("-k -s"),
    "xargs": _split_names("-a -d -E -I -L -n -P -s"),
}
# Programs that modify only the paths given as operands.
_OPERAND_WRITING_PROGRAMS = _split_names("tee mkdir rm rmdir touch")
_MAX_NESTING_DEPTH = 16


def may_write(command: str) -> bool:
    """Return whether `command` may modify the workspace, excluding caches.

    Unknown programs and commands that do not parse are assumed to write.
    """
    return _script_may_write(command, 0)


def _script_may_write(script: str, depth: int) -> bool:
    root = parse_shell(script)
    if root is None:
        return True
    return any(
        _redirect_may_write(node)
        if node.type == "file_redirect"
        else node.type == "command" and _program_may_write(_get_command_words(node), depth)
        for node in _walk_nodes(root)
    )


def _walk_nodes(root: "Node") -> Iterator["Node"]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += node.named_children


def _get_word(node: "Node") -> str:
    value = get_literal_value(node)
    return get_node_text(node).replace('"', "").replace("'", "") if value is None else value


def _get_command_words(command: "Node") -> list[str]:
    nodes = command.children_by_field_name("name") + command.children_by_field_name("argument")
    if command.parent is not None and command.parent.type == "redirected_statement":
        # The grammar attaches the words that follow a redirection to the redirection node.
        for redirect in command.parent.children_by_field_name("redirect"):
            nodes += redirect.children_by_field_name("destination")[1:]
            nodes += redirect.children_by_field_name("argument")
    return [_get_word(node) for node in nodes]


def _redirect_may_write(redirect: "Node") -> bool:
    operator = next(child.type for child in redirect.children if not child.is_named)
    target = redirect.child_by_field_name("destination")
    if ">" not in operator or target is None:
        return False
    duplicates_descriptor = operator == ">&" and re.fullmatch(r"\d*-?", get_node_text(target))
    return not duplicates_descriptor and not _is_outside_workspace(_get_word(target))


def _is_outside_workspace(path: str) -> bool:
    return posixpath.normpath(path).startswith(("/dev/", "/tmp/"))


def _program_may_write(words: list[str], depth: int) -> bool:
    if not words:
        return False
    if depth > _MAX_NESTING_DEPTH:
        return True
    name, arguments = posixpath.basename(words[0]), words[1:]
    name = _ALIASES.get(name, name)
    argument_lines = "\n".join(arguments)
    if name in _READ_ONLY_PROGRAMS or argument_lines in ("--help", "--version"):
        return False
    if name in _OPERAND_WRITING_PROGRAMS:
        operands = [word for word in arguments if not word.startswith("-")]
        return not operands or not all(map(_is_outside_workspace, operands))
    if name == "git":
        return not _READ_ONLY_GIT_ARGUMENTS.match(argument_lines) or "\n--output" in argument_lines
    if name in _WRAPPERS:
        return argument_lines[:3] != "-v\n" and _program_may_write(
            _get_wrapped_command(name, arguments), depth + 1
        )
    if name in ("bash", "sh") and len(arguments) > 1 and re.fullmatch("-[a-z]*c", arguments[0]):
        return _script_may_write(arguments[1], depth + 1)
    if re.fullmatch(r"python[\d.]*", name):
        return _python_may_write(arguments, depth)
    if name == "find":
        starts = [
            index for index, word in enumerate(arguments) if re.fullmatch("-(exec|ok)(dir)?", word)
        ]
        commands = (
            arguments[index + 1 : end] for index, end in pairwise([*starts, len(arguments)])
        )
        if any(_program_may_write(command, depth + 1) for command in commands):
            return True
    return name not in _WRITE_ARGUMENT_PATTERNS or bool(
        re.search(_WRITE_ARGUMENT_PATTERNS[name], argument_lines, re.MULTILINE)
    )


def _get_wrapped_command(wrapper: str, arguments: list[str]) -> list[str]:
    """Return the command that follows the options, variables and duration of a wrapper."""
    start = 0
    while start < len(arguments) and re.match(r"-|\w+=|[\d.]+[smhd]?$", arguments[start]):
        start += 2 if arguments[start] in _WRAPPERS[wrapper] else 1
    return arguments[start:]


def _python_may_write(arguments: list[str], depth: int) -> bool:
    """Classify a Python module or script by its name. Inline code is assumed to write."""
    start = 0
    while start < len(arguments) and re.fullmatch("-[BbEIOSsuVmWX]+|-[WX].+", arguments[start]):
        start += 2 if arguments[start] in ("-W", "-X") else 1
    return not arguments or _program_may_write(arguments[start:], depth + 1)
