"""Extracts a judge's JSON output from a reply that may also contain reasoning and prose."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from si2ca.core.interfaces.model import Message

_MAX_PARSED_CHARS = 50_000
_OBJECT_START_PATTERN = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(
    strict=False, object_pairs_hook=lambda pairs: {k.strip().lower(): v for k, v in pairs}
)


def build_object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON schema with exactly `properties`, all required, as strict mode demands."""
    return {
        "type": "object",
        "properties": dict(properties),
        "required": list(properties),
        "additionalProperties": False,
    }


def strip_reasoning(reply: Message) -> str:
    """Return the tail of the reply's content, without any inline reasoning."""
    return reply.separate_reasoning().content[-_MAX_PARSED_CHARS:]


def parse_judge_reply(reply: Message, key: str, prompt: Sequence[Message]) -> tuple[Any, str]:
    """Parse the last JSON object in `reply` that has `key`, with its keys lowercased.

    Args:
        reply: The judge model's reply.
        key: The lowercase key to extract.
        prompt: The request's messages. Objects that occur verbatim in them are skipped, so a
            candidate cannot inject its own scores.

    Returns:
        The value of `key` and the justification, or `(None, "")` if no object has `key`.
    """
    text, offset = strip_reasoning(reply), 0
    judge_output: dict[str, Any] = {}
    while match := _OBJECT_START_PATTERN.search(text, offset):
        offset = match.end()
        try:
            parsed, end = _DECODER.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            continue
        if key in parsed:
            source_text, offset = text[match.start() : end], end
            if not any(source_text in message.content for message in prompt):
                judge_output = parsed
    # JSON escapes can encode a lone surrogate, which cannot be stored as UTF-8.
    justification = str(judge_output.get("justification", "")).encode(errors="replace").decode()
    return judge_output.get(key), justification
