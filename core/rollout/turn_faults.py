"""Finds the turns of a stored episode that a student must not be trained on."""

from si2ca.core.interfaces.episode import Episode, Turn


def find_turn_fault(turn: Turn) -> str | None:
    """Return why the selected reply of `turn` is unfit for training, or None if it is fit."""
    reply = turn.candidates[turn.winner].reply
    if not reply.is_complete:
        return "truncated_turn" if reply.is_truncated else "empty_turn"
    return "action_in_reasoning" if has_unchosen_action(turn) else None


def find_episode_fault(episode: Episode) -> str | None:
    """Return the fault of the first turn of `episode` that has one, or None."""
    turns = (turn for segment in episode.split_segments() for turn in segment.turns)
    return next(filter(None, map(find_turn_fault, turns)), None)


def has_unchosen_action(turn: Turn) -> bool:
    """Return whether `turn` executed text from reasoning or from a truncated reply.

    Only episodes that version 0.1 or another agent wrote can have such a turn.
    """
    candidate = turn.candidates[turn.winner]
    message = candidate.reply.message
    if candidate.command is None or candidate.reply.is_truncated:
        return candidate.command is not None
    answer = message.separate_reasoning().content
    if message.tool_calls or answer == message.content:
        return False
    return not all(line.strip() in answer for line in candidate.command.splitlines())
