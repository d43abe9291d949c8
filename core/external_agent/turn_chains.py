"""The stored form of a conversation that is still growing: a linked list of records.

A request to the proxy appends the records of its new turns, and rewrites no earlier one. Actions,
observations and progress follow from the messages, so they are inferred when a chain is loaded.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import to_json

from si2ca.core.external_agent.actions import ReportedTurn, infer_turns, parse_candidate
from si2ca.core.interfaces.episode import Candidate, Turn
from si2ca.core.interfaces.model import Message, Reply
from si2ca.core.interfaces.strategy import Progress

RecordGetter = Callable[[str], str | None]


class TurnChain(NamedTuple):
    """The record keys from which one conversation is loaded."""

    opening_key: str
    """The record with the fields `opening` and `tools`."""
    history_key: str | None
    """The `encode_link` record of the last turn that the agent responded to, if there is one."""
    reply_key: str
    """The `encode_sample` record of the final turn, under `sample_prefix`."""
    sample_prefix: str
    """The prefix of the keys of the turns that this episode sampled."""


def encode_link(turn: ReportedTurn, previous_key: str | None, reply_key: str) -> str:
    """Return the record of a turn in a request's history, which several episodes may share.

    Args:
        turn: The turn as the agent reported it.
        previous_key: The key of the previous turn's record, or None for the first turn.
        reply_key: If the episode sampled this turn, its candidates are stored under this key.
    """
    return to_json((previous_key, reply_key, *turn), exclude_none=True).decode()


def encode_sample(turn: Turn, opening_key: str) -> str:
    """Return the record of a sampled turn. The record `opening_key` has its request's tools."""
    return f'["{opening_key}",{turn.model_dump_json(exclude_defaults=True)}]'


def decode_sample(record: str) -> tuple[Turn, str]:
    """Return the arguments of `encode_sample`."""
    opening_key, fields = json.loads(record)
    return Turn.model_validate(fields), opening_key


def load_chain(chain: TurnChain, get_record: RecordGetter) -> dict[str, Any]:
    """Return the fields of the `Segment` that `chain` refers to."""
    load_opening = cache(lambda key: json.loads(get_record(key) or ""))

    def load_sampled_turn(record: str) -> Turn:
        turn, opening_key = decode_sample(record)
        if len(turn.candidates) > 1:
            return turn
        # A single candidate needs no selection, so the proxy may not have parsed it.
        reply = turn.candidates[0].reply
        action = parse_candidate(load_opening(opening_key)["tools"], reply)
        return turn.replace(candidates=(Candidate.from_reply(reply, action),))

    history = _load_history(chain.history_key, get_record)
    inferred_turns = infer_turns(reported for reported, _ in history)
    progress, turns = Progress(), []
    for (reported, reply_key), inferred in zip(history, inferred_turns, strict=True):
        if record := get_record(chain.sample_prefix + reply_key):
            fields = dict(load_sampled_turn(record))
        else:
            candidate = Candidate.from_reply(Reply(message=reported.messages[0]), inferred.action)
            fields = {"candidates": (candidate,), "winner": 0, "decision": "single_candidate"}
        fields.update(at=progress, observation=inferred.observation, response=reported.messages[1:])
        turns.append(Turn(**fields))
        progress = inferred.progress
    last_turn = load_sampled_turn(get_record(chain.sample_prefix + chain.reply_key) or "")
    return dict(load_opening(chain.opening_key), turns=[*turns, last_turn.replace(at=progress)])


def _load_history(key: str | None, get_record: RecordGetter) -> list[tuple[ReportedTurn, str]]:
    """Return each turn up to the record `key`, with its reply key."""
    history = []
    while key:
        key, reply_key, messages, has_error = json.loads(get_record(key) or "")
        turn = ReportedTurn(tuple(map(Message.model_validate, messages)), has_error)
        history.append((turn, reply_key))
    return history[::-1]
