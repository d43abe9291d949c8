"""Converts episodes to rows for supervised fine-tuning and preference training."""

from collections.abc import Iterator, Sequence
from typing import Any

from si2ca.core.formats.preference_filter import PreferenceFilter
from si2ca.core.formats.token_sequences import build_token_sequences
from si2ca.core.interfaces.episode import Episode, Outcome
from si2ca.core.interfaces.model import Message
from si2ca.core.metrics.judge_counts import get_distinct_candidates
from si2ca.core.rollout.turn_faults import find_turn_fault
from si2ca.core.training.chat_template import to_template_messages


def build_sft_row(episode: Episode, messages: Sequence[Message]) -> dict[str, Any]:
    """Return a row with `messages` in chat template format, and the episode's tools."""
    return {
        "messages": _to_chat_messages(messages),
        "tools": list(episode.tools),
        "metadata": build_metadata(episode.outcome),
    }


def build_episode_row(episode: Episode) -> dict[str, Any]:
    """Return the row of a whole episode, with its token ids if the model's server returned them."""
    row, token_sequences = build_sft_row(episode, episode.messages), build_token_sequences(episode)
    return row | {"token_sequences": token_sequences} if token_sequences else row


def build_preference_rows(
    episode: Episode, pair_filter: PreferenceFilter
) -> Iterator[dict[str, Any]]:
    """Yield each pair of a selected and a lower-scored candidate that `pair_filter` accepts."""
    history = list(episode.opening)
    for turn_index, turn in enumerate(episode.turns):
        if find_turn_fault(turn):
            return
        winner = turn.candidates[turn.winner]
        for loser in reversed(get_distinct_candidates(turn)):
            margin = winner.score.value - loser.score.value if winner.score and loser.score else 0
            if margin > 0 and pair_filter.accept_pair(episode, turn, loser):
                yield {
                    "prompt": _to_chat_messages(history),
                    "chosen": _to_chat_messages([winner.reply.message]),
                    "rejected": _to_chat_messages([loser.reply.message]),
                    "tools": list(episode.tools),
                    "metadata": build_metadata(episode.outcome)
                    | {"turn": turn_index, "margin": margin},
                }
        history += [winner.reply.message, *turn.response]


def build_metadata(outcome: Outcome) -> dict[str, Any]:
    """Return a row's provenance: its task, seed, arm and result."""
    fields = outcome.model_dump(include={"task_id", "source", "seed", "status", "turns"})
    resolved = outcome.resolved if outcome.graded else None
    if outcome.episode_id is not None:
        fields |= {"episode_id": outcome.episode_id, "reward": outcome.reward}
    return fields | {"resolved": resolved} | outcome.arm.model_dump()


def _to_chat_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    chat = to_template_messages(messages)
    for entry in chat:
        entry.pop("thinking", None)  # Duplicates `reasoning_content` for some chat templates.
    return chat
