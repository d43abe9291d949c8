"""Exports the token ids that a model's server returned. Nothing is tokenized again."""

from collections.abc import Iterator
from typing import Any

from si2ca.core.interfaces.episode import Episode
from si2ca.core.training.token_trajectory import Sample, TokenTrajectory


def restore_prompt_ids(episode: Episode) -> Iterator[tuple[int, ...]]:
    """Yield the token ids of each turn's whole prompt, which are empty if they were not kept."""
    sequence: tuple[int, ...] = ()
    for turn in episode.turns:
        tokens = turn.prompt_tokens
        prompt_ids = sequence[: tokens.shared_count] + tokens.ids if tokens else ()
        sequence = prompt_ids + turn.candidates[turn.winner].reply.token_ids
        yield prompt_ids


def build_token_sequences(episode: Episode) -> list[dict[str, Any]]:
    """Return the fields of one `TokenTrajectory` per run of turns that extend each other's tokens.

    A chat template that rewrites history, or a reply that is tokenized differently inside a
    prompt, starts a new sequence. `logprobs` is None unless every turn has them.
    """
    trajectories: list[TokenTrajectory] = []
    sequence: tuple[int, ...] = ()
    has_logprobs = True
    for turn, prompt_ids in zip(episode.turns, restore_prompt_ids(episode), strict=True):
        if not prompt_ids:
            continue
        if not sequence or prompt_ids[: len(sequence)] != sequence:
            trajectories.append(TokenTrajectory())
            sequence = ()
        reply = turn.candidates[turn.winner].reply
        sample = Sample(list(reply.token_ids), list(reply.token_logprobs))
        trajectories[-1].append_turn(list(prompt_ids[len(sequence) :]), sample)
        sequence = prompt_ids + reply.token_ids
        has_logprobs = has_logprobs and bool(reply.token_logprobs)
    missing_fields = {} if has_logprobs else {"logprobs": None}
    return [vars(trajectory) | missing_fields for trajectory in trajectories]
