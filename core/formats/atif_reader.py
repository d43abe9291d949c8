"""Reads documents in Harbor's Agent Trajectory Interchange Format (ATIF)."""

from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field

from si2ca.core.files.reading import read_nonempty_rows
from si2ca.core.formats.transcript import (
    LoggedMessage,
    LoggedRecord,
    LoggedText,
    LoggedUsage,
    build_episode,
    make_aliased_field,
)
from si2ca.core.interfaces.episode import Episode, Status

_STATUS_BY_EXCEPTION: dict[str | None, Status] = {
    None: "submitted",
    "AgentTimeoutError": "turn_limit",
    "ContextLengthExceededError": "context_overflow",
}


class _ToolCall(LoggedRecord):
    tool_call_id: str
    function_name: str
    arguments: Any = {}


class _ObservationResult(LoggedRecord):
    source_call_id: str | None = None
    content: LoggedText = ""


class _Step(LoggedRecord):
    source: Literal["system", "user", "agent"]
    message: LoggedText = ""
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] = []
    results: list[_ObservationResult] = make_aliased_field(
        "results", ("observation", "results"), default=[]
    )
    metrics: LoggedUsage | None = None
    finish_reason: str | None = make_aliased_field("finish_reason", ("extra", "finish_reason"))

    def to_messages(self) -> list[LoggedMessage]:
        tool_calls = [
            {"id": c.tool_call_id, "function": {"name": c.function_name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        step_message = {
            "role": "assistant" if self.source == "agent" else self.source,
            "content": self.message,
            "reasoning_content": self.reasoning_content,
            "tool_calls": tool_calls,
            "finish_reason": self.finish_reason,
            "usage": self.metrics,
        }
        messages = [LoggedMessage.model_validate(step_message)]
        only_call_id = tool_calls[0]["id"] if len(tool_calls) == len(self.results) == 1 else None
        for result in self.results:
            call_id = result.source_call_id or only_call_id
            fields = {"role": "tool" if call_id else "user", "tool_call_id": call_id}
            messages.append(LoggedMessage.model_validate(fields | {"content": result.content}))
        return messages


class _Agent(LoggedRecord):
    name: str
    model_name: str = "unknown"
    tool_definitions: list[dict[str, Any]] = []


class _ExportedMetadata(LoggedRecord):
    """The `extra` object of a document that si2ca exported."""

    task_id: str = Field(min_length=1)
    status: Status
    source: str = ""
    resolved: bool | None = None
    strategy: str = "standard"
    judge: str = "random"
    submission: str = ""


class _TrialResult(LoggedRecord):
    """The `result.json` of a Harbor trial."""

    task_name: str | None = None
    reward: float | None = make_aliased_field("reward", ("verifier_result", "rewards", "reward"))
    exception: str | None = make_aliased_field("exception", ("exception_info", "exception_type"))


class AtifDocument(LoggedRecord):
    """One ATIF trajectory, of any version 1. Embedded subagent trajectories are not read."""

    schema_version: str = Field(pattern=r"^ATIF-v1\.")
    session_id: str | None = None
    agent: _Agent
    steps: list[_Step]
    money: float | None = make_aliased_field("cost", ("final_metrics", "total_cost_usd"))
    extra: dict[str, Any] = {}

    def to_episode(self, file: Path) -> Episode:
        """Convert the document. Its task and reward come from `extra` or from a Harbor trial."""
        trial = _read_trial_result(file)
        if self.agent.name == "si2ca" and self.extra.get("status") in get_args(Status):
            metadata = _ExportedMetadata.model_validate(self.extra)
        else:
            metadata = _ExportedMetadata(
                task_id=trial.task_name or self.session_id or file.name.partition(".")[0],
                status=_STATUS_BY_EXCEPTION.get(trial.exception, "error"),
                resolved=None if trial.reward is None else trial.reward >= 1,
            )
        episode = build_episode(
            [message for step in self.steps for message in step.to_messages()],
            task_id=metadata.task_id,
            model=self.agent.model_name,
            status=metadata.status,
            error=f"the trial ended with {trial.exception or 'an error'}",
            resolved=metadata.resolved,
            money=self.money,
        )
        arm = episode.outcome.arm.replace(strategy=metadata.strategy, judge=metadata.judge)
        return episode.replace(
            outcome=episode.outcome.replace(arm=arm, source=metadata.source),
            tools=self.agent.tool_definitions,
            submission=metadata.submission,
        )


def _read_trial_result(file: Path) -> _TrialResult:
    """Read `TRIAL/result.json` if `file` is in `TRIAL/agent/`, as in a Harbor job directory."""
    directory = file.resolve().parent
    result_path = directory.parent / "result.json"
    if directory.name != "agent" or not result_path.is_file():
        return _TrialResult()
    return next(read_nonempty_rows(result_path, record_kind="result")).parse_as(_TrialResult)
