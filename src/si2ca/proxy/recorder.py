"""Joins requests into episodes, and stores each turn before the agent receives it.

An episode's requests form a tree: a retry is a sibling, and a subagent or a title request is
another root. The stored trajectory is the latest request of the main conversation, followed by
its reply. No method awaits, so concurrent requests cannot interleave their updates.
"""

import json
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import NamedTuple

from pydantic_core import to_json

from si2ca.core.external_agent.turn_chains import (
    TurnChain,
    decode_sample,
    encode_link,
    encode_sample,
)
from si2ca.core.formats.si2ca_tasks import ImportedTask
from si2ca.core.interfaces.episode import Arm, PromptTokens, Status, Turn
from si2ca.core.interfaces.model import Request
from si2ca.core.interfaces.usage import Usage
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.store import Store
from si2ca.core.text.prefixes import get_common_prefix_length
from si2ca.proxy.conversation import Conversation, PastTurn, compute_reply_key
from si2ca.proxy.episode_state import EpisodeState, Trajectory, TurnTotals
from si2ca.proxy.main_conversation import compute_rank, select_trajectory

_MAX_TOKEN_SEQUENCES = 1024
_MAX_CACHED_STATES = 4096


class AnsweredRequest(NamedTuple):
    """A request of an agent, and the turn that was sampled for it."""

    conversation: Conversation
    request: Request
    tools_digest: str
    arrival_time: int
    turn: Turn
    policy_usage: Usage
    judge_usage: Usage


class EpisodeRecorder:
    """Reads and writes the episodes of a proxy's run directory.

    Args:
        store: The run's store.
        arm: The arm of every episode.
        policy: Provides the policy's prices.
    """

    def __init__(self, store: Store, arm: Arm, policy: CachedModel) -> None:
        self._store = store
        self._arm = arm
        self._policy = policy
        self._states: OrderedDict[str, EpisodeState] = OrderedDict()
        """The stored states of recent episodes, by id."""
        self._token_sequences: OrderedDict[str, array[int]] = OrderedDict()
        """The prompt and reply tokens of recent turns, by record key."""

    def has_episode(self, episode_id: str) -> bool:
        """Return whether anything has been stored for `episode_id`."""
        return self._store.get_metadata(_get_state_key(episode_id)) is not None

    def load_state(self, episode_id: str) -> EpisodeState:
        """Return the stored state of an episode, or that of a new one. Do not modify it."""
        if state := self._states.get(episode_id):
            return state
        fields = self._store.get_metadata(_get_state_key(episode_id))
        return EpisodeState.model_validate(fields or {"id": episode_id, "task_id": episode_id})

    def has_answered(self, state: EpisodeState, conversation: Conversation, digest: str) -> bool:
        """Return whether the episode has a reply to the request with this `digest`."""
        return self._store.get_record(_get_request_key(state, conversation, digest)) is not None

    def find_episode_id(self, conversation: Conversation) -> str:
        """Return the episode of a request that names none: the one that sent its latest reply."""
        for turn in reversed(conversation.turns):
            if episode_id := self._store.get_metadata(_get_owner_key(turn.reply_key)):
                return str(episode_id)
        for index in count():
            state = self.load_state(f"auto-{conversation.key[-16:]}-{index}")
            # The same first request is a retry until the agent continues, and then a new episode.
            is_continued = (
                state.trajectory and state.trajectory.turn_count > len(conversation.turns) + 1
            )
            if not is_continued and state.reward is None:
                break
        return state.id

    def record_turn(
        self, episode_id: str, answered: AnsweredRequest, base_digest: str, is_anonymous: bool
    ) -> None:
        """Store a turn in one transaction. `base_digest` is equal for a request and its retries."""
        conversation, digest = answered.conversation, answered.request.digest
        with self._update_state(episode_id) as state:
            last_digest, repeat_count = state.repeated_request
            repeat_count = repeat_count if last_digest == base_digest else 0
            state.repeated_request = (base_digest, repeat_count + 1)
            if self.has_answered(state, conversation, digest):
                return
            state.policy_usage += answered.policy_usage
            state.judge_usage += answered.judge_usage
            records = {_get_request_key(state, conversation, digest): "true"}
            if state.reward is not None:  # The reward arrived first, so it excludes this turn.
                return self._store.put_records(records)
            new_turns = _list_unstored_turns(conversation)
            for past in new_turns:
                records[_get_link_key(conversation, past)] = encode_link(
                    past.reported,
                    _get_previous_link_key(conversation, past),
                    past.reply_key,
                )
            instruction_key = _get_instruction_key(state)
            reply_key = self._add_sampled_turn(state, answered, records)
            self._store.put_records(records)
            if is_anonymous:
                self._store.put_metadata(_get_owner_key(reply_key), episode_id)
            if _get_instruction_key(state) != instruction_key:
                self._save_task(state)
        for past in new_turns:
            past.is_stored = True

    def record_failure(
        self,
        episode_id: str,
        conversation: Conversation,
        arrival_time: int,
        failure: tuple[Status, str],
    ) -> None:
        """Record that a request got no reply. That ends the episode, unless a later one does."""
        with self._update_state(episode_id) as state:
            trajectory = state.trajectory
            is_latest = trajectory is None or (
                trajectory.opening_key == conversation.opening.key
                and trajectory.arrival_time < arrival_time
            )
            if is_latest and state.reward is None:
                state.failure = failure

    def set_reward(self, episode_id: str, reward: float) -> None:
        """Set or replace the reward of an episode."""
        with self._update_state(episode_id) as state:
            state.reward = reward

    def set_task(self, episode_id: str, task_id: str | None, reference: str | None) -> None:
        """Set the task id and the reference of an episode. None leaves a value unchanged."""
        with self._update_state(episode_id) as state:
            if state.trajectory:
                outcome = state.build_outcome(self._arm, state.trajectory, self._policy)
                self._store.delete_episodes([outcome])  # The task id is part of its key.
            state.task_id = task_id or state.task_id
            state.reference = state.reference if reference is None else reference
            self._save_task(state)

    @contextmanager
    def _update_state(self, episode_id: str) -> Iterator[EpisodeState]:
        """Store the modified state, its outcome and the block's own writes in one transaction."""
        state = self.load_state(episode_id)
        self._states.pop(episode_id, None)  # After a failed write, the state is loaded again.
        with self._store.open_transaction():
            yield state
            self._store.put_metadata_text(_get_state_key(episode_id), state.model_dump_json())
            if trajectory := state.trajectory:
                outcome = state.build_outcome(self._arm, trajectory, self._policy)
                self._store.put_episode_chains(outcome, trajectory.chains)
        self._states[episode_id] = state
        if len(self._states) > _MAX_CACHED_STATES:
            self._states.popitem(last=False)

    def _add_sampled_turn(
        self, state: EpisodeState, answered: AnsweredRequest, records: dict[str, str]
    ) -> str:
        """Add the turn to `records` and to the trajectory of `state`, and return its reply key."""
        conversation, turn, prefix = answered.conversation, answered.turn, state.record_prefix
        message = turn.candidates[turn.winner].reply.message
        last_turn = conversation.turns[-1] if conversation.turns else None
        reply_key = compute_reply_key(conversation.key, len(conversation.turns), message)
        previous_totals = self._find_previous_totals(state, conversation)
        totals = (previous_totals or TurnTotals()).add_turn(turn)
        turn = self._add_prompt_tokens(
            turn, prefix + reply_key, prefix + last_turn.reply_key if last_turn else None
        )
        records[f"{prefix}{reply_key}/totals"] = totals.model_dump_json()
        opening, current = conversation.opening, state.trajectory
        opening_key = f"{opening.key}/tools/{answered.tools_digest}"
        records[prefix + reply_key] = encode_sample(turn, opening_key)
        if not (current and current.chains[-1].opening_key == opening_key):
            fields = {"opening": opening.messages, "tools": answered.request.tools}
            records[opening_key] = to_json(fields).decode()
            records[f"{opening_key}/instruction"] = json.dumps(opening.instruction)
        history_key = _get_link_key(conversation, last_turn) if last_turn else None
        candidate = Trajectory(
            opening_key=opening.key,
            rank=compute_rank(state, conversation, answered.request, previous_totals is not None),
            arrival_time=answered.arrival_time,
            turn_count=len(conversation.turns) + 1,
            totals=totals,
            first_message_digest=conversation.messages[0].digest,
            ends_with_tool_call=bool(message.tool_calls),
            chains=(TurnChain(opening_key, history_key, reply_key, prefix),),
        )
        trajectory = select_trajectory(current, conversation, candidate, self._load_summary)
        if trajectory is not current:
            state.trajectory, state.failure = trajectory, None
        return reply_key

    def _find_previous_totals(
        self, state: EpisodeState, conversation: Conversation
    ) -> TurnTotals | None:
        """Return the totals at the last turn of `conversation` that this episode sampled."""
        if not state.trajectory:
            return None
        for past in reversed(conversation.turns):
            if past.reply_key == state.trajectory.chains[-1].reply_key:
                return state.trajectory.totals
            if record := self._store.get_record(f"{state.record_prefix}{past.reply_key}/totals"):
                return TurnTotals.model_validate_json(record)
        return None

    def _load_summary(self, chain: TurnChain) -> str:
        record = self._store.get_record(chain.sample_prefix + chain.reply_key)
        turn, _ = decode_sample(record or "")
        return turn.candidates[turn.winner].reply.message.separate_reasoning().content.strip()

    def _save_task(self, state: EpisodeState) -> None:
        if not (instruction_key := _get_instruction_key(state)):
            return
        store, reference = self._store, state.reference
        if reference is None and store.get_task_digest(state.task_id):
            reference = store.get_task(state.task_id).get("reference")  # From another episode.
        instruction = json.loads(store.get_record(instruction_key) or '""')
        store.put_task(ImportedTask(id=state.task_id, instruction=instruction, reference=reference))

    def _add_prompt_tokens(self, turn: Turn, record_key: str, previous_key: str | None) -> Turn:
        """Add the prompt's token ids to `turn`, without those that the previous turn has."""
        prompts = (candidate.reply.prompt_token_ids for candidate in turn.candidates)
        reply_ids = turn.candidates[turn.winner].reply.token_ids
        if not (prompt := array("q", max(prompts, key=len))) or not reply_ids:
            return turn
        if self._store.get_record(record_key):  # The turn that was stored first is kept.
            return turn
        previous = self._token_sequences.pop(previous_key or "", prompt[:0])
        is_extension = prompt[: len(previous)] == previous
        length = len(previous) if is_extension else get_common_prefix_length(previous, prompt)
        self._token_sequences[record_key] = prompt + array("q", reply_ids)
        if len(self._token_sequences) > _MAX_TOKEN_SEQUENCES:
            self._token_sequences.popitem(last=False)
        return turn.replace(
            prompt_tokens=PromptTokens(shared_count=length, ids=tuple(prompt[length:]))
        )


def _list_unstored_turns(conversation: Conversation) -> list[PastTurn]:
    return list(takewhile(lambda turn: not turn.is_stored, reversed(conversation.turns)))[::-1]


def _get_link_key(conversation: Conversation, turn: PastTurn) -> str:
    return f"{conversation.opening.key}/{turn.key}"


def _get_previous_link_key(conversation: Conversation, turn: PastTurn) -> str | None:
    previous = turn.previous
    return _get_link_key(conversation, previous) if isinstance(previous, PastTurn) else None


def _get_request_key(state: EpisodeState, conversation: Conversation, digest: str) -> str:
    return f"{state.record_prefix}{len(conversation.turns):04}/request/{digest}"


def _get_instruction_key(state: EpisodeState) -> str | None:
    trajectory = state.trajectory
    return f"{trajectory.chains[0].opening_key}/instruction" if trajectory else None


def _get_state_key(episode_id: str) -> str:
    return f"proxy_episode/{episode_id}"


def _get_owner_key(reply_key: str) -> str:
    return f"proxy_reply/{reply_key}"
