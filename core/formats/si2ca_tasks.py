"""Converts tasks to rows of the SI2CA-Training-Trajectories dataset."""

import json
import re
from collections.abc import Mapping
from typing import Any

from si2ca.core.errors import BadInput
from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Environment, EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task

TASK_FIELDS = (
    *("instance_id", "repo", "source_dataset", "source_raw", "language", "license", "base_commit"),
    *("problem_statement", "gold_patch", "test_patch", "eval_cmd", "test_cmd", "fail_to_pass"),
    *("pass_to_pass", "image", "workdir", "extra_metadata"),
)

_REPOSITORY_ID_PATTERN = re.compile(r"(?>([\w.-]+?)__)([\w.-]+?)(?:-\d+|\.[0-9a-f]{8}\..*)")
_RAW_SOURCES = {"SWE-smith": "swesmith", "SWE-rebench-V2": "rebench_v2"}


class ImportedTask(Task):
    """A task of an imported run. It can be exported again, but not run or graded."""

    row: dict[str, str | None] = {}

    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        raise self._make_not_runnable_error()

    async def grade_submission(self, submission: str, executor: Executor) -> Grade:
        raise self._make_not_runnable_error()

    def _make_not_runnable_error(self) -> BadInput:
        return BadInput(
            f"task {self.id} was imported and cannot be run; load it from its original task file"
        )


def build_task_row(task: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a stored task to a row. Fields without a column go into `extra_metadata`."""
    if task.get("row"):
        return dict(task["row"])
    extra_fields = {name: value for name, value in task.items() if name != "row"}
    repository, suite = (
        dict(extra_fields.pop("repository", {})),
        dict(extra_fields.pop("suite", {})),
    )
    id_match = _REPOSITORY_ID_PATTERN.fullmatch(task["id"])
    row = dict.fromkeys(TASK_FIELDS) | {
        "instance_id": extra_fields.pop("id"),
        "repo": f"{id_match[1]}/{id_match[2]}" if id_match else None,
        "source_dataset": extra_fields.pop("source"),
        "source_raw": _RAW_SOURCES.get(task["source"]),
        "language": "python",
        "base_commit": repository.get("commit"),
        "problem_statement": extra_fields.pop("instruction"),
        "gold_patch": extra_fields.pop("reference"),
        "test_patch": extra_fields.pop("test_patch", None),
        "eval_cmd": suite.get("script") or None,
        "test_cmd": suite.get("command"),
        "fail_to_pass": json.dumps(extra_fields.pop("fail_to_pass", [])),
        "pass_to_pass": json.dumps(extra_fields.pop("pass_to_pass", [])),
        "image": repository.get("image"),
        "workdir": repository.get("workdir"),
    }
    extra_fields |= {
        name: repository[name] for name in ("bug_patch", "env") if repository.get(name)
    }
    return row | {"extra_metadata": json.dumps(extra_fields)}
