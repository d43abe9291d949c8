"""Loads recorded attempts, and replays them as a plugin: a task source and a model.

No real model is called. Each episode has one turn, which returns the result and the cost of the
task's next recorded attempt. A token is a unit of the recording's cost.
"""

import ast
import csv
import json
import random
import re
import sys
import types
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from si2ca import Grade, Message, Model, Reply, Sandbox, Task, TaskSource, Usage, hookimpl
from si2ca.core.environments.repair import RepairEnvironment
from si2ca.core.files.reading import read_rows
from si2ca.core.grading import TestResult, Tests
from si2ca.core.runs.attempts import ATTEMPT_SEED_STRIDE
from si2ca.core.text.code_blocks import format_code_block

MICRODOLLARS = 1e6
_END_OF_SOLUTION = re.compile(r"\n(class|def|#|if|print)")
_CHARACTERS_PER_TOKEN = 4

# The file is imported twice, by the benchmark and by the registry, and both must see one table.
_shared = sys.modules.setdefault("recorded_attempts", types.ModuleType("recorded_attempts"))
ATTEMPTS = vars(_shared).setdefault("attempts", {})
"""The attempts that the plugin replays, by model name and task id."""


class RecordedAttempt(NamedTuple):
    fraction: float
    """The fraction of the tests that passed."""
    prompt_tokens: int
    generated_tokens: int


def load_deepswe(data: Path) -> dict[str, list[RecordedAttempt]]:
    """Return the four standard runs of each task. The file has turn counts and no tokens."""
    with (data / "outcomes" / "deepswe_terra.csv").open() as file:
        return {
            row["task"]: [
                RecordedAttempt(
                    int(row[f"standard_run{run}_resolved"]), 0, int(row[f"standard_run{run}_turns"])
                )
                for run in range(1, 5)
            ]
            for row in csv.DictReader(file)
        }


def load_swebench(data: Path) -> dict[str, dict[str, list[RecordedAttempt]]]:
    """Return each model's single run of each task, with one token per microdollar."""
    attempts = defaultdict(dict)
    with (data / "outcomes" / "swebench_four_models.csv").open() as file:
        for row in csv.DictReader(file):
            cost = round(float(row["cost_usd"]) * MICRODOLLARS)
            attempts[row["model"]][row["instance_id"]] = [
                RecordedAttempt(int(row["resolved"]), 0, cost)
            ]
    return attempts


def load_samples(data: Path, cache_path: Path) -> dict[str, list[RecordedAttempt]]:
    """Return CodeGen-16B's HumanEval samples, graded in the sandbox unless `cache_path` exists."""
    if not cache_path.exists():
        cache_path.write_text(json.dumps(_grade_samples(data / "samples")))
    return {
        task_id: [RecordedAttempt(*fields) for fields in rows]
        for task_id, rows in json.loads(cache_path.read_text()).items()
    }


def _grade_samples(directory: Path) -> dict[str, list[RecordedAttempt]]:
    samples = {
        row.fields["prompt"]: row.fields["samples"]
        for row in read_rows(directory / "humaneval_codegen16b_solutions.jsonl.gz")
    }
    attempts = {}
    with Sandbox(cpu_seconds=0.3, patience_seconds=0.1) as sandbox:
        for row in read_rows(directory / "humaneval_problems.jsonl.gz"):
            prompt, tests = row.fields["prompt"], _split_check_function(row.fields)
            bodies = [_END_OF_SOLUTION.split(sample)[0] for sample in samples[prompt]]
            distinct_bodies = list(dict.fromkeys(bodies))
            grades = sandbox.verify_many((prompt + body, tests) for body in distinct_bodies)
            fractions = {
                body: grade.fraction for body, grade in zip(distinct_bodies, grades, strict=True)
            }
            attempts[row.fields["task_id"]] = [
                RecordedAttempt(
                    fractions[body],
                    len(prompt) // _CHARACTERS_PER_TOKEN,
                    len(body) // _CHARACTERS_PER_TOKEN + 1,
                )
                for body in bodies
            ]
    return attempts


def _split_check_function(problem: dict) -> Tests:
    """Make a test of each statement of `check` that asserts, so that a fraction can pass."""
    check = next(
        node for node in ast.parse(problem["test"]).body if getattr(node, "name", "") == "check"
    )
    snippets, pending = [], []
    for statement in map(ast.unparse, check.body):
        pending.append(statement)
        if "assert" in statement and not statement.startswith("assert True"):
            snippets.append("\n".join(pending))
            pending = []
    setup = f"{problem['test']}\ncandidate = {problem['entry_point']}"
    return Tests(code=tuple(snippets), setup=setup)


def shuffle_attempts(attempts: dict[str, list], seed: int) -> dict[str, list]:
    generator = random.Random(seed)
    return {task_id: generator.sample(rows, len(rows)) for task_id, rows in attempts.items()}


class RecordedTask(Task):
    """A task whose submission is the recorded fraction of passed tests."""

    def create_environment(self, config, executor):
        return RepairEnvironment(self.instruction, Tests(), Tests(), config, executor)

    async def grade_submission(self, submission, executor):
        passed_count = int(100 * float(submission))
        verdicts = ["passed"] * passed_count + ["wrong_answer"] * (100 - passed_count)
        return Grade(results=tuple(TestResult(verdict=verdict) for verdict in verdicts))


class RecordedTasks(TaskSource):
    """The tasks in `ATTEMPTS`."""

    def tasks(self):
        for task_id in next(iter(ATTEMPTS.values())):
            yield RecordedTask(id=task_id, instruction=task_id)


class RecordedModel(Model):
    """Replays the attempts of one model in `ATTEMPTS`, in order."""

    main_option = "name"
    name: str

    async def generate(self, request, draws):
        attempt = ATTEMPTS[self.name][request.task_id][request.seed // ATTEMPT_SEED_STRIDE]
        message = Message(role="assistant", content=format_code_block(str(attempt.fraction)))
        usage = Usage(prompt=attempt.prompt_tokens, generated=attempt.generated_tokens)
        return [Reply(message=message, usage=usage)]

    def compute_price(self, usage):
        return usage.tokens / MICRODOLLARS


@hookimpl
def si2ca_task_sources():
    return {"recorded": RecordedTasks}


@hookimpl
def si2ca_models():
    return {"recorded": RecordedModel}
