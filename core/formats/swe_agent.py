"""Reads the `.traj` files of SWE-agent."""

from typing import Annotated

from pydantic import Field

from si2ca.core.environments.shell_write_detection import may_write
from si2ca.core.files.reading import JsonText
from si2ca.core.formats.transcript import (
    LoggedMessage,
    LoggedRecord,
    build_episode,
    make_aliased_field,
)
from si2ca.core.interfaces.episode import Candidate, Episode, Status

_STATUS_BY_EXIT_STATUS: dict[str, Status] = {
    "submitted": "submitted",
    "exit_cost": "turn_limit",
    "exit_total_execution_time": "turn_limit",
    "exit_command_timeout": "turn_limit",
    "exit_command": "turn_limit",
    "exit_forfeit": "turn_limit",
    "exit_format": "format_error",
    "exit_context": "context_overflow",
}
# `may_write` assumes that an unknown program writes.
_READ_ONLY_COMMANDS = (
    *("open", "goto", "scroll_up", "scroll_down", "find_file", "search_dir", "search_file"),
    *("filemap", "submit", "str_replace_editor view"),
)


class _SweAgentMessage(LoggedMessage):
    tool_call_id: str | None = make_aliased_field("tool_call_id", ("tool_call_ids", 0))
    action: str = ""
    is_demo: bool = False

    def to_candidate(self) -> Candidate:
        command = self.action.strip()
        is_read_only = any(f"{command} ".startswith(f"{name} ") for name in _READ_ONLY_COMMANDS)
        writes = not is_read_only and may_write(command)
        return Candidate(reply=self.to_reply(), command=command or None, writes=writes)


class _ReplayConfig(LoggedRecord):
    model: str = make_aliased_field("model_name", ("agent", "model", "name"), default="unknown")


class SweAgentFile(LoggedRecord):
    """One SWE-agent trajectory. It is ungraded unless a `resolved` field was added."""

    instance_id: str = Field(min_length=1)
    history: list[_SweAgentMessage]
    resolved: bool | None = None
    replay_config: Annotated[_ReplayConfig, JsonText] = _ReplayConfig()
    exit_status: str | None = make_aliased_field("exit_status", ("info", "exit_status"))
    submission: str | None = make_aliased_field("submission", ("info", "submission"))
    money: float | None = make_aliased_field("cost", ("info", "model_stats", "instance_cost"))

    def to_episode(self) -> Episode:
        # The model did not generate the turns of a demonstration.
        messages = [message for message in self.history if not message.is_demo]
        actions = [message.action.strip() for message in messages if message.role == "assistant"]
        exit_status = self.exit_status or ("submitted" if actions[-1:] == ["submit"] else "")
        # `submitted (exit_cost)` is an automatic submission after the agent reached a limit.
        cause = exit_status.rpartition("(")[2].removesuffix(")")
        return build_episode(
            messages,
            task_id=self.instance_id,
            model=self.replay_config.model,
            status=_STATUS_BY_EXIT_STATUS.get(cause, "error"),
            error=f"SWE-agent ended with {exit_status or 'no exit status'}",
            resolved=self.resolved,
            money=self.money or None,
        ).replace(submission=self.submission or "")
