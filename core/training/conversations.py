"""Reads training conversations from rows in the `sft` format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, Json, model_validator

from si2ca.core.files.reading import read_rows
from si2ca.core.interfaces.model import Message, ToolCall
from si2ca.core.values import FrozenModel, compute_hash


class Conversation(FrozenModel):
    """One example for supervised fine-tuning."""

    id: str
    """The task id, or a hash of `instruction` if the row has no task id."""
    instruction: str
    """The user messages that precede the first assistant message."""
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()


class _RowModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)


class _RowFunction(_RowModel):
    name: str
    arguments: dict[str, Any] | str = ""


class _RowToolCall(_RowModel):
    id: str | None = None
    function: _RowFunction

    def to_tool_call(self) -> ToolCall:
        raw_arguments = self.function.arguments
        arguments = raw_arguments if isinstance(raw_arguments, str) else json.dumps(raw_arguments)
        return ToolCall(id=self.id or "", name=self.function.name, arguments=arguments)


class _RowMessage(_RowModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "thinking", "reasoning")
    )
    tool_calls: list[_RowToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, entry: Any) -> Any:
        if isinstance(entry, dict):
            entry = {key.lower(): value for key, value in entry.items()}
            entry["role"] = str(entry.get("role")).strip().lower()
            if entry.get("content") is None and not entry.get("tool_calls"):
                raise ValueError("the message has neither content nor tool_calls")
        return entry

    def to_message(self) -> Message:
        return Message(
            role=self.role,
            content=self.content or "",
            reasoning=self.reasoning or None,
            tool_calls=tuple(call.to_tool_call() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id,
        )


class _RowMetadata(_RowModel):
    task_id: str | None = None


class _ConversationRow(_RowMetadata):
    messages: list[_RowMessage]
    tools: list[dict[str, Any]] | Json[list[dict[str, Any]]] | None = None
    metadata: _RowMetadata | None = None


def read_conversations(path: str | Path) -> Iterator[Conversation]:
    """Stream conversations from a file.

    Args:
        path: An `sft` export, a curriculum, or any file whose rows have chat `messages`.

    Yields:
        One conversation per row.

    Raises:
        BadInput: A row is malformed, or lacks a user message followed by an assistant message.
    """
    for row in read_rows(path):
        parsed = row.parse_as(_ConversationRow)
        messages = tuple(entry.to_message() for entry in parsed.messages)
        roles = [message.role for message in messages]
        initial_messages = messages[: roles.index("assistant")] if "assistant" in roles else ()
        instruction = "\n".join(
            message.content for message in initial_messages if message.role == "user"
        )
        if not instruction.strip():
            raise row.make_error(
                "messages: expected a user message followed by an assistant message"
            )
        yield Conversation(
            id=(parsed.metadata or parsed).task_id or parsed.task_id or compute_hash(instruction),
            instruction=instruction,
            messages=messages,
            tools=tuple(parsed.tools or ()),
        )
