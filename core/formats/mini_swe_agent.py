"""Reads the trajectory files of mini-swe-agent."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from si2ca.core.environments.shell import BASH_TOOL
from si2ca.core.formats.responses_api import to_chat_message
from si2ca.core.formats.transcript import (
    LoggedMessage,
    LoggedRecord,
    LoggedUsage,
    build_episode,
    make_aliased_field,
)
from si2ca.core.interfaces.episode import Episode, Status

_STATUS_BY_EXIT_STATUS: dict[str, Status] = {
    "Submitted": "submitted",
    "LimitsExceeded": "turn_limit",
    "TimeExceeded": "turn_limit",
    "RepeatedFormatError": "format_error",
    "ContextWindowExceededError": "context_overflow",
}
_CHOICE_PATH = ("extra", "response", "choices", 0)


class _MiniSweMessage(LoggedMessage):
    reasoning_content: str | None = make_aliased_field(
        "reasoning_content",
        (*_CHOICE_PATH, "message", "reasoning_content"),
        (*_CHOICE_PATH, "message", "reasoning"),
    )
    finish_reason: str | None = make_aliased_field(
        "finish_reason", (*_CHOICE_PATH, "finish_reason")
    )
    usage: LoggedUsage | None = make_aliased_field("usage", ("extra", "response", "usage"))


class MiniSweFile(LoggedRecord):
    """One mini-swe-agent trajectory. It is ungraded unless a `resolved` field was added."""

    instance_id: str = Field(min_length=1)
    messages: list[Annotated[_MiniSweMessage, BeforeValidator(to_chat_message)]]
    resolved: bool | None = None
    exit_status: str | None = make_aliased_field("exit_status", ("info", "exit_status"))
    submission: str | None = make_aliased_field("submission", ("info", "submission"))
    model: str = make_aliased_field(
        "model_name", ("info", "config", "model", "model_name"), default="unknown"
    )
    image: str | None = make_aliased_field("image", ("info", "config", "environment", "image"))
    money: float | None = make_aliased_field(
        "cost", ("model_stats", "instance_cost"), ("info", "model_stats", "instance_cost")
    )

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_exit_message(cls, messages: Any) -> Any:
        if not isinstance(messages, list):
            return messages
        return [m for m in messages if not (isinstance(m, dict) and m.get("role") == "exit")]

    def to_episode(self) -> Episode:
        episode = build_episode(
            self.messages,
            task_id=self.instance_id,
            model=self.model,
            status=_STATUS_BY_EXIT_STATUS.get(self.exit_status or "", "error"),
            error=f"mini-swe-agent ended with {self.exit_status}",
            resolved=self.resolved,
            money=self.money or None,
        )
        return episode.replace(
            tools=(BASH_TOOL,) if any(message.tool_calls for message in self.messages) else (),
            submission=self.submission or "",
            origin={"image": self.image} if self.image else {},
        )
