"""Separates a model's inline reasoning from its answer, for servers with no reasoning parser."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from si2ca.core.text.code_blocks import locate_code_blocks

_DELIMITERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
}
_OPENING_TAGS = "|".join(map(re.escape, _DELIMITERS))
_CLOSING_TAGS = "|".join(map(re.escape, _DELIMITERS.values()))
# A tag that ends a string literal or a code span is quoted text, and not a delimiter.
_NOT_QUOTED = r"""(?!['"\\]|`(?!``))"""
_TAG = re.compile(f"(?:(?P<opening>{_OPENING_TAGS})|{_CLOSING_TAGS}){_NOT_QUOTED}")
_LEADING_TAG = re.compile(rf"\s*+({_OPENING_TAGS})")
_CLOSING_TAG_AT_LINE_START = re.compile(rf"(?:(?<=\n)|(?<=```))(?:{_CLOSING_TAGS})")
_TAG_IN_SENTENCE = re.compile(rf"(?<=\w )(?:{_OPENING_TAGS}|{_CLOSING_TAGS})(?: [a-z]|[.,])")


class SplitText(NamedTuple):
    """A model's output, split into reasoning and answer."""

    reasoning: str
    answer: str
    """The text outside the reasoning. It equals the input if that has no reasoning."""
    is_unfinished: bool = False
    """Whether the output ends inside its reasoning."""


def split_reasoning(text: str) -> SplitText:
    """Split a model's output at its reasoning tags, such as `<think>` and `</think>`.

    A closing tag needs no opening tag, because many chat templates put that in the prompt. Tags
    that are quoted, or inside a code block of the answer, are ordinary text.
    """
    if leading_tag := _LEADING_TAG.match(text):
        closing_pattern = re.compile(re.escape(_DELIMITERS[leading_tag[1]]) + _NOT_QUOTED)
        start = leading_tag.end()
        if not (closing_tag := closing_pattern.search(text, start)):
            return SplitText(text[start:].strip(), "", is_unfinished=True)
    elif first_tag := _TAG.search(text):
        # Reasoning may leave a fence open, so this tag counts even inside a code block.
        start, closing_tag = 0, _CLOSING_TAG_AT_LINE_START.match(text, first_tag.start())
        if not closing_tag:
            return _split_outside_code(text, [])
    else:
        return SplitText("", text)
    return _split_outside_code(text[closing_tag.end() :], [text[start : closing_tag.start()]])


def get_trailing_opening_tag(prompt: str) -> str:
    """Return the opening reasoning tag that ends a rendered prompt, or "" if there is none."""
    return next(filter(prompt.rstrip().endswith, _DELIMITERS), "")


def _split_outside_code(text: str, reasoning_parts: list[str]) -> SplitText:
    answer_parts: list[str] = []
    offset, is_open = 0, False
    tags = list(_find_tags_outside_code(text))
    for tag in tags:
        is_in_sentence = _TAG_IN_SENTENCE.match(text, tag.start())
        if tag["opening"]:
            if is_open or (is_in_sentence and tag is tags[-1]):
                continue
            answer_parts.append(text[offset : tag.start()])
        elif is_open:
            reasoning_parts.append(text[offset : tag.start()])
        elif is_in_sentence:
            continue
        else:
            reasoning_parts += [*answer_parts, text[offset : tag.start()]]
            answer_parts = []
        offset, is_open = tag.end(), bool(tag["opening"])
    (reasoning_parts if is_open else answer_parts).append(text[offset:])
    if not reasoning_parts:
        return SplitText("", text)
    reasoning = "\n".join(filter(None, map(str.strip, reasoning_parts)))
    # Leading spaces are kept, because the answer may be the indented body of a function.
    answer = "\n".join(part for part in answer_parts if part.strip()).lstrip("\r\n")
    return SplitText(reasoning, answer, is_open)


def _find_tags_outside_code(text: str) -> Iterator[re.Match[str]]:
    boundaries = [
        offset
        for block in locate_code_blocks(text)
        for offset in (block.start, len(text) if block.end is None else block.end)
    ]
    return (tag for tag in _TAG.finditer(text) if bisect_right(boundaries, tag.start()) % 2 == 0)
