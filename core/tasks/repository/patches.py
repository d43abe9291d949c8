"""Parses, repairs and reverses patches in git's format."""

import os
import re
from collections.abc import Iterator
from itertools import groupby, pairwise

BINARY_STUB = re.compile(r"^Binary files .* differ\r?$", re.MULTILINE)

_HUNK_HEADER = re.compile(r"@@ -(\d+(?:,(\d{1,18}))?) \+(\d+(?:,(\d{1,18}))?) @@")
_QUOTED_PATH = r'"(?:[^"\\]|\\.)*"'
_DIFF_HEADER = re.compile(rf"diff --git ({_QUOTED_PATH}|a/.*) ({_QUOTED_PATH}|b/.*?)\r?\n")
_ESCAPE = re.compile(rb'\\(?:[0-3][0-7]{2}|[abfnrtv"\\])')
_INVERSE_HEADERS = {
    "new file mode ": "deleted file mode ",
    "deleted file mode ": "new file mode ",
}
_HEADER_PAIRS = (("--- ", "+++ "), ("old mode ", "new mode "), ("rename from ", "rename to "))


def get_changed_paths(patch: str) -> set[str]:
    """Return the paths that `patch` adds, modifies, renames or deletes."""
    names: list[str] = []
    for header, _ in _split_patch(patch):
        if diff_header := _DIFF_HEADER.match(header):
            names += diff_header.groups()
        elif header.startswith(("--- ", "+++ ")):
            names.append(header[4:].rstrip("\r\n").partition("\t")[0])
    return {_unquote_path(name).partition("/")[2] for name in names if name != "/dev/null"}


def reverse_patch(patch: str) -> str:
    """Return the patch that undoes `patch`."""
    sections = list(_split_patch(patch))
    headers = [header for header, _ in sections]
    for index, (header, next_header) in enumerate(pairwise(tuple(headers))):
        for old, new in _HEADER_PAIRS:
            if header.startswith(old) and next_header.startswith(new):
                before, after = header.removeprefix(old), next_header.removeprefix(new)
                if old == "--- ":
                    before = _replace_path_prefix("b", before)
                    after = _replace_path_prefix("a", after)
                headers[index : index + 2] = old + after, new + before
    text = "".join(
        _reverse_header(header) + _reverse_hunk(hunk)
        for header, (_, hunk) in zip(headers, sections, strict=True)
    )
    block = r"((?:literal|delta) \d+\n(?:\S+\n)+\n)"
    return re.sub(rf"(?m)^(GIT binary patch\n){block}{block}", r"\1\3\2", text)


def repair_patch(patch: str) -> str:
    """Remove the binary stubs, which have no content, and recount hunks that lost their end.

    Stripping whitespace from a patch removes its trailing blank context lines.
    """
    diffs = re.split(r"(?m)^(?=diff --git )", patch)
    return "".join(
        _recount_hunk(header, hunk) + "".join(hunk)
        for diff in diffs
        if diff and not BINARY_STUB.search(diff)
        for header, hunk in _split_patch(diff)
    )


def _recount_hunk(header: str, hunk: list[str]) -> str:
    match = _HUNK_HEADER.match(header)
    if match is None:
        return header
    old_count, new_count = (sum(line[0] != sign for line in hunk) for sign in "+-")
    missing_count = int(match[2] or 1) - old_count
    # Context lines count on both sides. Otherwise changed lines are missing, which git rejects.
    if missing_count <= 0 or missing_count != int(match[4] or 1) - new_count:
        return header
    old_start, new_start = (match[group].partition(",")[0] for group in (1, 3))
    return f"@@ -{old_start},{old_count} +{new_start},{new_count} @@\n"


def _split_patch(patch: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each line outside the hunks, with the body of the hunk that it starts, if any."""
    lines = re.findall(r".*\n", patch if patch.endswith("\n") else patch + "\n")
    index = 0
    while index < len(lines):
        header, hunk = lines[index], []
        index += 1
        if hunk_header := _HUNK_HEADER.match(header):
            # Only the line counts distinguish a removed line "-- x" from the header of the next
            # file.
            old_count, new_count = int(hunk_header[2] or 1), int(hunk_header[4] or 1)
            while index < len(lines) and (old_count > 0 or new_count > 0):
                old_count -= lines[index][0] != "+"
                new_count -= lines[index][0] != "-"
                no_newline = index + 1 < len(lines) and lines[index + 1].startswith("\\")
                hunk.append("".join(lines[index : index + 1 + no_newline]))
                index += 1 + no_newline
        yield header, hunk


def _reverse_header(line: str) -> str:
    if diff_header := _DIFF_HEADER.match(line):
        old_path = _replace_path_prefix("a", diff_header[2])
        new_path = _replace_path_prefix("b", diff_header[1])
        return f"diff --git {old_path} {new_path}\n"
    if hunk_header := _HUNK_HEADER.match(line):
        return f"@@ -{hunk_header[3]} +{hunk_header[1]} @@{line[hunk_header.end() :]}"
    for prefix, inverse in _INVERSE_HEADERS.items():
        if line.startswith(prefix):
            return inverse + line.removeprefix(prefix)
    return re.sub(r"^index (\w+)\.\.(\w+)", r"index \2..\1", line)


def _reverse_hunk(hunk: list[str]) -> str:
    lines: list[str] = []
    for changed, group in groupby(hunk, lambda line: line[0] in "+-"):
        if changed:
            inverted = (("-" if line[0] == "+" else "+") + line[1:] for line in group)
            lines += sorted(inverted, key=lambda line: line[0] == "+")
        else:
            lines += group
    return "".join(lines)


def _replace_path_prefix(prefix: str, name: str) -> str:
    return re.sub(r'^("?)[ab]/', rf"\1{prefix}/", name)


def _unquote_path(name: str) -> str:
    if not name.startswith('"'):
        return name
    return os.fsdecode(_ESCAPE.sub(_decode_escape, os.fsencode(name[1:-1])))


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    return escape[0].decode("unicode_escape").encode("latin-1")
