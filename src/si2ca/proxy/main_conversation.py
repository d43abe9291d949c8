"""Decides which of an episode's conversations is the agent's own, and not a subagent's."""

from collections.abc import Callable
from dataclasses import replace

from si2ca.core.external_agent.turn_chains import TurnChain
from si2ca.core.interfaces.model import Request
from si2ca.proxy.conversation import Conversation
from si2ca.proxy.episode_state import EpisodeState, Trajectory

_SUMMARY_SAMPLE_CHARS = 200
_MIN_SUMMARY_CHARS = 16


def compute_rank(
    state: EpisodeState, conversation: Conversation, request: Request, is_continuation: bool
) -> tuple[int, ...]:
    """Register a conversation in `state`, and return how likely it is to be the main one.

    The main conversation is the earliest one that the agent has continued: a subagent starts
    later, and a title request has one turn. Until there is one, tools and then length decide.
    """
    if conversation.opening.key not in state.opening_keys:
        state.opening_keys.append(conversation.opening.key)
    if is_continuation:
        return 1, -state.opening_keys.index(conversation.opening.key)
    size = sum(len(message.content) for message in conversation.opening.messages)
    return 0, int(bool(request.tools)), len(conversation.turns), size


def select_trajectory(
    current: Trajectory | None,
    conversation: Conversation,
    candidate: Trajectory,
    load_summary: Callable[[TurnChain], str],
) -> Trajectory:
    """Return the episode's trajectory after a request: `current` itself if it is unchanged.

    Args:
        current: The trajectory before the request.
        conversation: The request's messages.
        candidate: The trajectory that ends with the reply to the request.
        load_summary: Returns the text of the final reply of a chain.
    """
    if current is None:
        return candidate
    earlier_chains = current.chains[:-1]
    is_later = candidate.arrival_time >= current.arrival_time
    if current.opening_key == candidate.opening_key:
        if not is_later:
            return current
    elif _is_compaction(current, conversation, load_summary):
        earlier_chains = current.chains
    else:
        # With equal ranks, a conversation resumes that was only assumed to be compacted.
        return candidate if (candidate.rank, is_later) > (current.rank, False) else current
    rank = max(candidate.rank, current.rank)
    return replace(candidate, rank=rank, chains=earlier_chains + candidate.chains)


def _is_compaction(
    current: Trajectory, conversation: Conversation, load_summary: Callable[[TurnChain], str]
) -> bool:
    """Return whether `conversation` starts like `current`, and quotes its last reply."""
    if (
        current.ends_with_tool_call
        or conversation.messages[0].digest != current.first_message_digest
    ):
        return False
    summary = load_summary(current.chains[-1])
    # An agent may remove tags or an analysis at either end of the summary.
    end = len(summary) - min(len(summary) // 4, _SUMMARY_SAMPLE_CHARS)
    sample = summary[max(end - _SUMMARY_SAMPLE_CHARS, 0) : end]
    is_quoted = any(sample in message.content for message in conversation.opening.messages[1:])
    return is_quoted and len(sample) >= _MIN_SUMMARY_CHARS
