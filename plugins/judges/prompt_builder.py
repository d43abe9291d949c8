"""Builds the prompt of the rubric-based judges so that it maximizes prefix cache hits.

The order is rubric, task, reference, history, candidate, so a new turn only appends to the prefix.
Sections are separate messages, because providers with explicit cache breakpoints match whole
messages.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.judge import Case
from si2ca.core.interfaces.model import Message
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import FrozenModel

MAX_RESULT_CHARS = 3000
TRIM_TARGET_FRACTION = 0.25
"""The fraction of the limit left after trimming. Small, since each trim invalidates the cache."""

_TURN_OVERHEAD_CHARS = 50
_CACHE_LOOKBACK_MESSAGES = 20
"""How many messages before a cache breakpoint Anthropic searches for a cached prefix."""

# Many chat templates reject consecutive user messages.
_ACKNOWLEDGMENT = Message(role="assistant", content="OK")

# This prompt's tags, and the control tokens of common chat templates.
_MARKUP_PATTERN = re.compile(
    r"<(?=[|\uff5c]|/?s>|[\s/]*+(?:task|reference|action|result|reasoning|candidate|think"
    r"|(?:start|end)_of_turn)\b)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])",
    re.IGNORECASE,
)

_render_prompt = partial(render_prompt, __package__)


class JudgePrompt(FrozenModel):
    """The prompt prefix shared by all judge requests for one turn."""

    messages: tuple[Message, ...]
    omitted_turn_count: int
    """The number of oldest turns trimmed from the history."""
    max_chars: int
    """Maximum characters of the history, and of each other section."""
    reply_format: str
    max_reasoning_chars: int | None = None
    """A lower limit than `max_chars` for each candidate's reasoning."""
    trial_results: Mapping[Action, Observation] = {}
    """The result of each candidate's action, if the judge looks ahead."""

    @property
    def cache_after(self) -> tuple[int, ...]:
        """Message indices of the cache breakpoints: the task, the last turn and two earlier turns.

        The earlier two let the provider find a prefix that was cached many turns ago.
        """
        last_turn_index = len(self.messages) - 2
        return (1, *reversed(range(last_turn_index, 1, -_CACHE_LOOKBACK_MESSAGES)[:3]))

    def build_messages(self, candidates: Sequence[tuple[Message, Action]]) -> tuple[Message, ...]:
        """Return the complete prompt for one candidate or a pair."""
        reasoning_chars = min(self.max_reasoning_chars or self.max_chars, self.max_chars)
        candidate_texts = [
            (
                _truncate_and_escape(action.text, self.max_chars),
                _truncate_and_escape(_extract_reasoning(reply, action), reasoning_chars),
                self._format_trial_result(action),
            )
            for reply, action in candidates
        ]
        question = _render_prompt(
            "candidates", candidates=candidate_texts, reply_format=self.reply_format
        )
        return (*self.messages, Message(role="user", content=question.rstrip("\n")))

    def _format_trial_result(self, action: Action) -> tuple[int, str] | None:
        if (observation := self.trial_results.get(action)) is None:
            return None
        _, result_chars = _get_turn_char_limits(self.max_chars)
        return observation.exit_code, _truncate_and_escape(observation.text, result_chars)


def build_judge_prompt(
    case: Case,
    reference: str | None,
    weights: Mapping[str, float],
    reply_format: str,
    max_chars: int,
    trial_results: Mapping[Action, Observation] = {},
) -> JudgePrompt:
    """Build the prompt prefix for one turn.

    Args:
        case: The judge input, which provides the instruction and the history.
        reference: The reference solution to include, if any.
        weights: The weight of each rubric item.
        reply_format: "rubric", "expected", "pairwise" or "pairwise-token".
        max_chars: Maximum characters of the history, and of each other section.
        trial_results: The result of each candidate's action, or nothing to show no results.

    Returns:
        The prefix, without the oldest turns if the history exceeds `max_chars`.
    """
    task = _render_prompt(
        "task",
        instruction=_truncate_and_escape(case.instruction, max_chars),
        reference=_truncate_and_escape(reference or "", max_chars),
    )
    messages = [
        Message(
            role="system",
            content=_render_prompt(
                "criteria",
                weights=weights,
                reply_format=reply_format,
                lookahead=bool(trial_results),
            ),
        ),
        Message(role="user", content=task),
        _ACKNOWLEDGMENT,
    ]
    omitted_count = _count_omitted_turns(
        [_estimate_turn_chars(*turn, max_chars) for turn in case.history], max_chars
    )
    for i, (action, observation) in enumerate(case.history[omitted_count:]):
        messages += [
            _build_turn_message(action, observation, max_chars, 0 if i else omitted_count),
            _ACKNOWLEDGMENT,
        ]
    return JudgePrompt(
        messages=tuple(messages),
        omitted_turn_count=omitted_count,
        max_chars=max_chars,
        reply_format=reply_format,
        trial_results=trial_results,
    )


def _count_omitted_turns(turn_sizes: Sequence[int], max_chars: int) -> int:
    """Simulate trimming from turn 0, so the count is independent of which turns were judged."""
    start = total = 0
    for end, size in enumerate(turn_sizes):
        total += size
        if total > max_chars:
            while total > max_chars * TRIM_TARGET_FRACTION and start < end:
                total -= turn_sizes[start]
                start += 1
    return start


def _get_turn_char_limits(max_chars: int) -> tuple[int, int]:
    """Return the maximum characters of a history turn's action and of its result."""
    return max_chars // 4, min(max_chars // 4, MAX_RESULT_CHARS)


def _estimate_turn_chars(action: Action, observation: Observation, max_chars: int) -> int:
    lengths = (sum(map(len, action.commands)), sum(map(len, observation.outputs)))
    return _TURN_OVERHEAD_CHARS + sum(map(min, lengths, _get_turn_char_limits(max_chars)))


@lru_cache(maxsize=4096)
def _build_turn_message(
    action: Action, observation: Observation, max_chars: int, omitted_count: int
) -> Message:
    action_chars, result_chars = _get_turn_char_limits(max_chars)
    content = _render_prompt(
        "turn",
        omitted_count=omitted_count,
        action=_truncate_and_escape(action.text, action_chars),
        exit_code=observation.exit_code,
        result=_truncate_and_escape(observation.text, result_chars),
    )
    return Message(role="user", content=content)


def _extract_reasoning(reply: Message, action: Action) -> str:
    """Return the reply's reasoning and content, without the code blocks of its commands."""
    content = reply.content
    for command in action.commands:
        head, _, tail = content.rpartition(f"\n{command}\n```")
        before, _, fence_line = head.rpartition("\n")
        if fence_line.startswith("```"):
            content = before + tail
    return f"{reply.reasoning or ''}\n{content}".strip()


def _truncate_and_escape(text: str, max_chars: int) -> str:
    """Truncate the middle of a long text, and escape section tags and control tokens."""
    if len(text) > max_chars:
        end = max_chars // 2
        text = f"{text[:end]}\n({len(text) - 2 * end} characters are left out.)\n{text[-end:]}"
    return _MARKUP_PATTERN.sub(lambda match: "&lt;" if match[0] == "<" else "&#91;", text)
