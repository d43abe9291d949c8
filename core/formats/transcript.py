"""Converts a conversation logged by another program into turns."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from si2ca.core.environments.shell import extract_commands
from si2ca.core.environments.shell_write_detection import may_write
from si2ca.core.external_agent.actions import find_exit_code
from si2ca.core.files.reading import JsonText
from si2ca.core.interfaces.environment import Observation
from si2ca.core.interfaces.episode import Arm, Candidate, Episode, Outcome, Status, Turn
from si2ca.core.interfaces.model import Message, Reply, ToolCall
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.interfaces.usage import Usage


class LoggedRecord(BaseModel):
    """A record written by another program. Unknown fields and null values are ignored."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


def make_aliased_field(name: str, *paths: tuple[Any, ...], default: Any = None) -> Any:
    """Return a field that is read from the top-level key `name` or from one of `paths`."""
    return Field(default, validation_alias=AliasChoices(name, *(AliasPath(*p) for p in paths)))


class _LoggedFunction(LoggedRecord):
    name: str = ""
    arguments: Any = ""


class _LoggedToolCall(LoggedRecord):
    id: str = ""
    function: _LoggedFunction


class LoggedUsage(LoggedRecord):
    """Token counts in OpenAI's format."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


def _join_text_parts(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content


LoggedText = Annotated[str, BeforeValidator(_join_text_parts)]
"""Text that is logged as a string or as a list of parts."""
_LoggedRole = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


class LoggedMessage(LoggedRecord):
    """A message in OpenAI's format, with its token usage if a model generated it."""

    role: _LoggedRole
    content: LoggedText = ""
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_LoggedToolCall] | None, JsonText] = None
    tool_call_id: str | None = None
    finish_reason: str | None = None
    usage: LoggedUsage | None = None

    def to_message(self) -> Message:
        calls = (
            ToolCall(
                id=call.id,
                name=call.function.name,
                arguments=_serialize_arguments(call.function.arguments),
            )
            for call in self.tool_calls or ()
        )
        return Message(
            role=self.role,
            content=self.content,
            reasoning=self.reasoning_content,
            tool_calls=tuple(calls),
            tool_call_id=self.tool_call_id,
        )

    def to_reply(self) -> Reply:
        usage = self.usage or LoggedUsage()
        return Reply(
            message=self.to_message(),
            finish_reason=self.finish_reason or "stop",
            usage=Usage(prompt=usage.prompt_tokens, generated=usage.completion_tokens),
        )

    def to_candidate(self) -> Candidate:
        reply = self.to_reply()
        command = "\n".join(extract_commands(reply.message, native=bool(self.tool_calls)))
        return Candidate(reply=reply, command=command or None, writes=may_write(command))


def _serialize_arguments(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def build_episode(
    messages: Sequence[LoggedMessage],
    *,
    task_id: str,
    model: str,
    status: Status,
    error: str,
    resolved: bool | None,
    money: float | None,
) -> Episode:
    """Build the episode of an agent that sampled one reply per turn.

    `error` is stored only if `status` is `error`. If `resolved` is None, the episode is ungraded.
    """
    initial_messages, turns = split_turns(messages)
    outcome = Outcome(
        arm=Arm(model=model, strategy="standard", judge="random"),
        task_id=task_id,
        seed=0,
        status=status,
        mode="shell",
        graded=resolved is not None,
        resolved=bool(resolved),
        fraction=float(bool(resolved)),
        turns=len(turns),
        labels=Counter(turn.label for turn in turns),
        cost=compute_logged_cost(turns, money),
        error=error if status == "error" else None,
    )
    return Episode(outcome=outcome, opening=initial_messages, turns=turns)


def split_turns(
    messages: Sequence[LoggedMessage], logged_turns: Mapping[int, Turn] = {}
) -> tuple[tuple[Message, ...], tuple[Turn, ...]]:
    """Split a conversation at its assistant messages.

    No command is executed, so a turn counts as a mutation if `may_write` accepts its command.

    Args:
        messages: The whole conversation.
        logged_turns: Turns whose candidates were logged separately, by turn index.

    Returns:
        The messages before the first assistant message, and the turns.
    """
    starts = [i for i, message in enumerate(messages) if message.role == "assistant"]
    progress, turns = Progress(), []
    for turn_index, (start, end) in enumerate(
        zip(starts, [*starts[1:], len(messages)], strict=False)
    ):
        turn = logged_turns.get(turn_index) or Turn(
            at=progress,
            candidates=(messages[start].to_candidate(),),
            winner=0,
            decision="single_candidate",
        )
        # If the candidate log and the conversation differ, the policy saw the conversation.
        candidates, winner = list(turn.candidates), turn.candidates[turn.winner]
        reply = winner.reply.replace(message=messages[start].to_message())
        candidates[turn.winner] = winner.replace(reply=reply)
        response = tuple(message.to_message() for message in messages[start + 1 : end])
        observation = _infer_observation(winner, response)
        turns.append(
            turn.replace(
                at=progress, candidates=candidates, observation=observation, response=response
            )
        )
        progress = progress.advance_turn(observation, repeated=False)
    initial_messages = messages[: starts[0]] if starts else messages
    return tuple(message.to_message() for message in initial_messages), tuple(turns)


def _infer_observation(winner: Candidate, response: Sequence[Message]) -> Observation | None:
    if winner.command is None:
        return None
    exit_code = find_exit_code(response[-1].content) if response else None
    return Observation(outputs=(), exit_code=exit_code or 0, mutated=winner.writes)


def compute_logged_cost(turns: Sequence[Turn], money: float | None = None) -> dict[str, Usage]:
    """Return the policy's usage by purpose. Imported logs do not record judge usage."""
    prompt_tokens = sum(turn.candidates[0].reply.usage.prompt for turn in turns)
    sampled_tokens = sum(c.reply.usage.generated for turn in turns for c in turn.candidates)
    selected_tokens = sum(turn.candidates[turn.winner].reply.usage.generated for turn in turns)
    return {
        "kept": Usage(prompt=prompt_tokens, generated=selected_tokens, money=money),
        "discarded": Usage(
            generated=sampled_tokens - selected_tokens,
            money=None if sampled_tokens > selected_tokens else 0,
        ),
        "judge": Usage(),
    }
