"""Converts episodes to and from rows of the SI2CA-Training-Trajectories dataset."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from si2ca.core.environments.shell_write_detection import may_write
from si2ca.core.files.reading import JsonText
from si2ca.core.formats.transcript import (
    LoggedMessage,
    LoggedRecord,
    compute_logged_cost,
    split_turns,
)
from si2ca.core.interfaces.episode import Arm, Candidate, Episode, Outcome, Turn
from si2ca.core.interfaces.judge import JudgeSample, Score
from si2ca.core.interfaces.model import Message
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE

MAX_PATCH_CHARACTERS = 40_000

_STRATEGY_BY_CONFIG = {
    "standard": "standard",
    "full_self_judgement": "full",
    "discovered_strategy": "window",
}
_CONFIG_BY_STRATEGY = {strategy: config for config, strategy in _STRATEGY_BY_CONFIG.items()}
_ORIGIN_FIELDS = {"source_raw", "repo", "image", "gen_node", "agent_exit_code", "patch_applied"}
_ORIGIN_FIELDS |= {"diff_len", "n_harness_error_msgs"}

# Bounded so that integers fit a Parquet column, and squaring a score cannot overflow.
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_BoundedScore = Annotated[float, Field(gt=-1e100, lt=1e100)]
CONFIG_NAMES = tuple(_STRATEGY_BY_CONFIG)


def get_config_name(arm: Arm) -> str:
    """Return the name of the dataset config that contains the arm's episodes."""
    return _CONFIG_BY_STRATEGY.get(get_spec_name(arm.strategy), "discovered_strategy")


def build_trajectory_row(episode: Episode, task: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an episode to a row. `task` is its task's row, from `build_task_row`."""
    outcome, messages = episode.outcome, episode.messages
    config = get_config_name(outcome.arm)
    steps = () if config == "standard" else episode.turns
    observations = [turn.observation for turn in episode.turns if turn.observation]
    grade = episode.grade
    patch_applied = (
        bool(episode.submission) and grade is not None and grade.verdict != "patch_failed"
    )
    return {
        "instance_id": outcome.task_id,
        "curation_strategy": config,
        "generator": outcome.arm.model,
        "source_dataset": outcome.source,
        **{name: task.get(name) for name in ("source_raw", "repo", "image")},
        "messages": [
            {"role": m.role, **_serialize_text(m), "tool_call_id": m.tool_call_id, "name": None}
            | {"tool_calls": json.dumps(_serialize_tool_calls(m)) if m.tool_calls else None}
            for m in messages
        ],
        "tools": json.dumps(episode.tools),
        "resolved": outcome.resolved if outcome.graded else None,
        "reward": float(outcome.resolved) if outcome.graded else None,
        "agent_exit_code": int(outcome.status != "submitted"),
        "n_assistant_turns": len(episode.turns),
        "n_messages": len(messages),
        "model_patch": episode.submission[:MAX_PATCH_CHARACTERS],
        "patch_applied": patch_applied if outcome.graded else None,
        "diff_len": len(episode.submission),
        "elapsed_sec": outcome.seconds,
        "gen_node": None,
        "self_judgement_log": json.dumps([_serialize_turn(*step) for step in enumerate(steps)])
        if steps
        else None,
        "n_steps_logged": len(steps),
        "n_branched_steps": sum(len(turn.candidates) > 1 for turn in steps),
        "n_judged_steps": sum(any(c.score for c in turn.candidates) for turn in steps),
        "n_harness_error_msgs": sum(
            observation.exit_code == TIMEOUT_EXIT_CODE for observation in observations
        ),
    } | episode.origin


def _serialize_turn(turn_index: int, turn: Turn) -> dict[str, Any]:
    return {
        "step": turn_index,
        "decision": turn.label,
        "gated": turn.gated,
        "winner_idx": turn.winner,
        "n_candidates": len(turn.candidates),
        "student_gen_sec": turn.draw_seconds,
        "judge_sec": turn.judge_seconds,
        "candidates": [
            _serialize_candidate(*candidate) for candidate in enumerate(turn.candidates)
        ],
    }


def _serialize_candidate(index: int, candidate: Candidate) -> dict[str, Any]:
    reply, score = candidate.reply, candidate.score
    return {
        "idx": index,
        "command": candidate.command,
        **_serialize_text(reply.message),
        "tool_calls": _serialize_tool_calls(reply.message) or None,
        "finish_reason": reply.finish_reason,
        "usage": {
            "prompt_tokens": reply.usage.prompt,
            "completion_tokens": reply.usage.generated,
            "total_tokens": reply.usage.tokens,
        },
        "judge": score
        and {
            "n_samples": len(score.samples),
            "mean_weighted_total": score.value,
            "samples": [
                {
                    "scores": sample.scores,
                    "weighted_total": sample.total,
                    "teacher_total": sample.stated_total,
                    "justification": sample.justification,
                }
                for sample in score.samples
            ],
        },
    }


def _serialize_text(message: Message) -> dict[str, str | None]:
    return {"content": message.content, "reasoning_content": message.reasoning}


def _serialize_tool_calls(message: Message) -> list[dict[str, Any]]:
    calls = []
    for call in message.tool_calls:
        parsed = call.parse_arguments() if call.arguments else None
        function = {"name": call.name, "arguments": call.arguments if parsed is None else parsed}
        calls.append({"id": call.id, "type": "function", "function": function})
    return calls


class _LoggedSample(LoggedRecord):
    scores: dict[str, _BoundedScore] = {}
    weighted_total: _BoundedScore | None = None
    teacher_total: _BoundedScore | None = None
    justification: str = ""


class _LoggedScore(LoggedRecord):
    mean_weighted_total: _BoundedScore | None = None
    samples: list[_LoggedSample] = []

    def to_score(self) -> Score | None:
        if self.mean_weighted_total is None:
            return None
        samples = (
            JudgeSample(
                total=sample.weighted_total,
                scores=sample.scores,
                stated_total=sample.teacher_total,
                justification=sample.justification,
            )
            for sample in self.samples
            if sample.weighted_total is not None
        )
        return Score(value=self.mean_weighted_total, samples=tuple(samples))


class _LoggedCandidate(LoggedMessage):
    role: Literal["assistant"] = "assistant"
    command: str | None = None
    judge: _LoggedScore | None = None

    def to_candidate(self) -> Candidate:
        return Candidate(
            reply=self.to_reply(),
            command=self.command,
            writes=may_write(self.command or ""),
            score=self.judge.to_score() if self.judge else None,
        )


class _LoggedStep(LoggedRecord):
    step: int
    decision: str
    winner_idx: int
    student_gen_sec: float = 0
    judge_sec: float = 0
    candidates: list[_LoggedCandidate]

    @model_validator(mode="after")
    def _check_winner_index(self) -> Self:
        if not 0 <= self.winner_idx < len(self.candidates):
            raise ValueError(
                f"step {self.step}: winner_idx {self.winner_idx} is out of range for "
                f"{len(self.candidates)} candidates"
            )
        return self

    def to_turn(self) -> Turn:
        phase, _, decision = self.decision.rpartition(":")
        if phase == "gated":
            phase, decision = decision, "single_candidate"
        return Turn.model_validate(
            {
                "at": Progress(),
                "candidates": [candidate.to_candidate() for candidate in self.candidates],
                "winner": self.winner_idx,
                "decision": decision,
                "phase": phase or None,
                "draw_seconds": self.student_gen_sec,
                "judge_seconds": self.judge_sec,
            }
        )


class TrajectoryRow(LoggedRecord):
    """A row of one of the dataset's three trajectory configs."""

    instance_id: str = Field(min_length=1)
    curation_strategy: Literal["standard", "full_self_judgement", "discovered_strategy"]
    generator: str = ""
    source_dataset: str = ""
    messages: Annotated[list[LoggedMessage], JsonText]
    tools: Annotated[list[dict[str, Any]], JsonText] = []
    resolved: bool | None = None
    model_patch: str = ""
    elapsed_sec: float = 0
    self_judgement_log: Annotated[list[_LoggedStep] | None, JsonText] = None
    source_raw: str | None = None
    repo: str | None = None
    image: str | None = None
    gen_node: str | None = None
    agent_exit_code: _Int64 = 0
    patch_applied: bool | None = None
    diff_len: _Int64 | None = None
    n_harness_error_msgs: _Int64 | None = None

    def to_episode(self) -> Episode:
        logged_turns = {step.step: step.to_turn() for step in self.self_judgement_log or ()}
        initial_messages, turns = split_turns(self.messages, logged_turns)
        strategy = _STRATEGY_BY_CONFIG[self.curation_strategy]
        outcome = Outcome(
            arm=Arm(model=self.generator, strategy=strategy, judge="rubric"),
            task_id=self.instance_id,
            seed=0,
            status="turn_limit" if self.agent_exit_code else "submitted",
            source=self.source_dataset,
            graded=self.resolved is not None,
            resolved=bool(self.resolved),
            fraction=float(bool(self.resolved)),
            turns=len(turns),
            labels=Counter(turn.label for turn in turns),
            cost=compute_logged_cost(turns),
            seconds=self.elapsed_sec,
        )
        return Episode(
            outcome=outcome,
            opening=initial_messages,
            tools=tuple(self.tools),
            turns=turns,
            submission=self.model_patch,
            origin=self.model_dump(include=_ORIGIN_FIELDS, exclude_none=True),
        )
