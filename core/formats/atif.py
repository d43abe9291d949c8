"""Export to Harbor's Agent Trajectory Interchange Format (ATIF)."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json

from si2ca.core.files.writing import remove_abandoned_files, write_atomically
from si2ca.core.formats.token_sequences import restore_prompt_ids
from si2ca.core.formats.training_rows import build_metadata
from si2ca.core.interfaces.episode import Episode, Turn
from si2ca.core.training.chat_template import to_template_messages
from si2ca.core.values import compute_hash

_get_version = cache(version)
_FILE_NAME_PATTERN = re.compile(r".*-[0-9a-f]{32}\.json")
_EXPORT_MARKER = b'"agent":{"name":"si2ca"'


def write_atif_directory(directory: Path, documents: Iterable[dict[str, Any]]) -> None:
    """Write one file per document, and then delete the other documents of an earlier export."""
    remove_abandoned_files(directory, "*.json")
    names = set()
    for document in documents:
        name = f"{quote(document['extra']['task_id'], safe='')[:160]}-{document['session_id']}.json"
        with write_atomically(directory / name, remove_abandoned=False) as temporary_path:
            temporary_path.write_bytes(to_json(document) + b"\n")
        names.add(name)
    for path in directory.iterdir():
        is_other_document = path.name not in names and _FILE_NAME_PATTERN.fullmatch(path.name)
        if is_other_document and path.is_file() and _EXPORT_MARKER in path.read_bytes():
            path.unlink()


def build_atif_trajectory(episode: Episode) -> dict[str, Any]:
    """Convert an episode to an ATIF document, without discarded candidates or judge usage."""
    outcome = episode.outcome
    steps = [{"source": message.role, "message": message.content} for message in episode.opening]
    steps += map(_build_step, episode.turns, restore_prompt_ids(episode))
    usage = outcome.cost["kept"]
    return {
        "schema_version": "ATIF-v1.6",
        "session_id": compute_hash(outcome.arm.digest, outcome.task_id, outcome.seed),
        "agent": {
            "name": "si2ca",
            "version": _get_version("si2ca"),
            "model_name": outcome.arm.model,
            "tool_definitions": list(episode.tools) or None,
        },
        "steps": [{"step_id": number} | step for number, step in enumerate(steps, 1)],
        "final_metrics": {
            "total_prompt_tokens": usage.prompt,
            "total_completion_tokens": usage.generated,
            "total_cached_tokens": usage.cached,
            "total_cost_usd": usage.money,
            "total_steps": len(steps),
        },
        "extra": build_metadata(outcome) | {"submission": episode.submission},
    }


def _build_step(turn: Turn, prompt_ids: tuple[int, ...]) -> dict[str, Any]:
    reply = turn.candidates[turn.winner].reply
    tool_calls = to_template_messages([reply.message])[0].get("tool_calls", ())
    results = [{"source_call_id": m.tool_call_id, "content": m.content} for m in turn.response]
    token_fields: dict[str, tuple[float, ...]] = {
        "prompt_token_ids": prompt_ids,
        "completion_token_ids": reply.token_ids,
        "logprobs": reply.token_logprobs,
    }
    step = {
        "source": "agent",
        "message": reply.message.content,
        "reasoning_content": reply.message.reasoning,
        "tool_calls": [
            {
                "tool_call_id": call["id"],
                "function_name": call["function"]["name"],
                "arguments": call["function"]["arguments"],
            }
            for call in tool_calls
        ]
        or None,
        "observation": {"results": results} if results else None,
        "metrics": {
            "prompt_tokens": reply.usage.prompt,
            "completion_tokens": reply.usage.generated,
            "cached_tokens": reply.usage.cached,
        }
        | {name: list(values) for name, values in token_fields.items() if values},
        "extra": {"decision": turn.label, "finish_reason": reply.finish_reason},
    }
    return {name: value for name, value in step.items() if value is not None}
