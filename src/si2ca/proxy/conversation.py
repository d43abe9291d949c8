"""Splits the messages of a request into turns, and identifies each turn by its whole prefix.

An agent sends its whole history with every request. A known prefix is recognized by a hash of its
JSON text, so a request decodes, parses and stores only the messages that follow it.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from pydantic_core import from_json
from xxhash import xxh3_128, xxh3_128_digest

from si2ca.core.external_agent.actions import InferredTurn, ReportedTurn, infer_turns
from si2ca.core.interfaces.model import Message
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import decode_json
from si2ca.core.values import compute_hash

_MAX_CACHED_BYTES = 512 << 20
_ENTRY_OVERHEAD_BYTES = 1500
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class ParsedMessage(NamedTuple):
    """A message of the agent, and whether the agent marked it as a failed tool result."""

    message: Message
    is_error: bool = False


MessageParser = Callable[[dict[str, Any]], Sequence[ParsedMessage]]


@dataclass(slots=True)
class Opening:
    """The messages before the first assistant message."""

    messages: tuple[Message, ...]
    key: str
    raw_count: int
    """The number of items of the request's `messages` that it consists of."""
    instruction: str
    """The user's messages, which judges get as the task."""


@dataclass(slots=True)
class PastTurn:
    """An assistant message in a request's history, and the messages that follow it."""

    previous: "PastTurn | Opening"
    reported: ReportedTurn
    key: str
    """Identifies the conversation up to the end of this turn."""
    raw_count: int
    """The number of items of the request's `messages` up to the end of this turn."""
    reply_key: str
    """Identifies the conversation up to and including the assistant message."""
    inferred: InferredTurn | None = None
    """Set by `Conversation.infer_turns`."""
    is_stored: bool = False


class Conversation(NamedTuple):
    """The messages of one request."""

    messages: tuple[Message, ...]
    opening: Opening
    turns: Sequence[PastTurn]
    prefill: str
    """The content of a final assistant message, which the reply continues."""

    @property
    def key(self) -> str:
        return self.turns[-1].key if self.turns else self.opening.key

    def infer_turns(self) -> list[InferredTurn]:
        """Return what each turn did. A turn is analyzed only once, in the first call."""
        inferred_turns = [turn.inferred for turn in self.turns if turn.inferred]
        new_turns = self.turns[len(inferred_turns) :]
        results = list(infer_turns((turn.reported for turn in new_turns), inferred_turns))
        for turn, result in zip(new_turns, results, strict=True):
            turn.inferred = result
        return inferred_turns + results


class ConversationParser:
    """Parses the messages of one protocol's requests, with caches of bounded size.

    Args:
        parse_message: Converts one item of `messages` from the protocol.
    """

    def __init__(self, parse_message: MessageParser) -> None:
        self._parse_message = parse_message
        self._hash_seed = secrets.randbits(64)  # xxHash is not a cryptographic hash.
        self._prefixes: dict[bytes, PastTurn | Opening] = {}
        self._messages: dict[bytes, Sequence[ParsedMessage]] = {}
        """Serves an agent that edits an early message, and so changes every prefix."""
        self._cached_bytes = 0

    def parse_conversation(self, raw_messages: Sequence[msgspec.Raw]) -> Conversation:
        """Parse the items of a request's `messages`, each of which is JSON text."""
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._prefixes, self._messages, self._cached_bytes = {}, {}, 0
        hasher = xxh3_128(seed=self._hash_seed)
        prefix_hashes = [hasher.digest()]
        for raw_message in raw_messages:
            hasher.update(raw_message)
            prefix_hashes.append(hasher.digest())
        prefix = next(filter(None, map(self._prefixes.get, reversed(prefix_hashes))), None)
        parsed, raw_indices = self._parse_suffix(raw_messages, prefix)
        if prefix and parsed and parsed[0].message.role != "assistant":
            # The agent has added a message to the last known turn.
            prefix = prefix.previous if isinstance(prefix, PastTurn) else None
            parsed, raw_indices = self._parse_suffix(raw_messages, prefix)
        prefill = ""
        if len(parsed) > (0 if prefix else 1) and parsed[-1].message.role == "assistant":
            if parsed[-1].message.tool_calls:
                raise HttpError(400, "messages: the last message has tool calls without results")
            prefill = parsed.pop().message.content
        starts = [index for index, item in enumerate(parsed) if item.message.role == "assistant"]
        boundaries = [*starts, len(parsed)]
        if prefix is None:
            prefix = _build_opening(parsed[: boundaries[0]], raw_indices[boundaries[0]])
            if prefix.messages:
                self._prefixes[prefix_hashes[prefix.raw_count]] = prefix
        opening, turns = _list_turns(prefix)
        for start, end in pairwise(boundaries):
            prefix = _build_turn(prefix, len(turns), parsed[start:end], raw_indices[end])
            turns.append(prefix)
            self._cached_bytes += _ENTRY_OVERHEAD_BYTES
            if end > start + 1:  # At the end of a request, a lone assistant message is a prefill.
                self._prefixes[prefix_hashes[prefix.raw_count]] = prefix
        messages = list(opening.messages)
        for turn in turns:
            messages += turn.reported.messages
        return Conversation(tuple(messages), opening, turns, prefill)

    def _parse_suffix(
        self, raw_messages: Sequence[msgspec.Raw], prefix: PastTurn | Opening | None
    ) -> tuple[list[ParsedMessage], list[int]]:
        """Return the messages after `prefix`, and their indices followed by `len(raw_messages)`."""
        parsed: list[ParsedMessage] = []
        raw_indices: list[int] = []
        for index in range(prefix.raw_count if prefix else 0, len(raw_messages)):
            raw_message = raw_messages[index]
            message_hash = xxh3_128_digest(raw_message, self._hash_seed)
            if (items := self._messages.get(message_hash)) is None:
                items = self._parse_message(decode_json(bytes(raw_message), from_json))
                self._messages[message_hash] = items
                # A message holds its text, and its JSON for the model's server.
                self._cached_bytes += 2 * len(raw_message) + _ENTRY_OVERHEAD_BYTES
            parsed += items
            raw_indices += [index] * len(items)
        return parsed, [*raw_indices, len(raw_messages)]


def compute_reply_key(conversation_key: str, turn_index: int, message: Message) -> str:
    """Hash a reply and what precedes it, ignoring what agents change when they send it back.

    They may drop the reasoning, strip whitespace, and serialize tool arguments differently. The key
    starts with `turn_index`, so that an episode's new records share a page of the store's index.
    """
    calls = [
        (call.id, call.name, _encode_sorted(call.to_valid_arguments()))
        for call in message.tool_calls
    ]
    answer = message.separate_reasoning().content.strip()
    return f"{turn_index:04}/{compute_hash(conversation_key, answer, *calls)}"


def _list_turns(prefix: PastTurn | Opening) -> tuple[Opening, list[PastTurn]]:
    turns = []
    while isinstance(prefix, PastTurn):
        turns.append(prefix)
        prefix = prefix.previous
    turns.reverse()
    return prefix, turns


def _build_opening(parsed: Sequence[ParsedMessage], raw_count: int) -> Opening:
    messages = tuple(item.message for item in parsed)
    key = compute_hash(*(message.digest for message in messages))
    instruction = "\n\n".join(message.content for message in messages if message.role == "user")
    return Opening(messages, key, raw_count, instruction)


def _build_turn(
    previous: PastTurn | Opening, turn_index: int, parsed: Sequence[ParsedMessage], raw_count: int
) -> PastTurn:
    messages, errors = zip(*parsed, strict=True)
    turn = ReportedTurn(messages, any(errors))
    reply_key = compute_reply_key(previous.key, turn_index, messages[0])
    turn_hash = compute_hash(reply_key, turn.has_error, *[item.digest for item in messages[1:]])
    return PastTurn(previous, turn, f"{turn_index:04}/{turn_hash}", raw_count, reply_key)
