"""`si2ca verify`: grade existing solutions or patches."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, Unpack

from pydantic import Field

from si2ca.commands.keyword_types import VerifyKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.concurrency import map_ordered
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.events import emit_event, report_progress
from si2ca.core.files.output_paths import check_output_paths
from si2ca.core.files.reading import read_rows
from si2ca.core.files.writing import write_json_lines
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import Result, TaskOptions
from si2ca.core.tasks.code_task import get_pending_limit
from si2ca.core.tasks.deduplication import get_problem_id
from si2ca.core.tasks.flags import TaskFlagStore
from si2ca.core.tasks.solutions import SolutionRow, extract_submission
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.verifier.pool import get_cpu_count

_MAX_REPORTED_ERRORS = 5


class VerifyOptions(TaskOptions):
    """The options of `si2ca verify`."""

    solutions: Path = Field(
        description="A JSON Lines file with the fields task_id and solution (or completion)."
    )
    limit: int | None = Field(None, ge=1, description="Grade only the first N solutions.")
    workers: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Number of solutions graded concurrently (default: one per CPU core).",
    )
    out: Path | None = Field(None, description="Write each solution's result to this file.")


class VerifyResult(Result):
    """The counts of graded solutions. Flagged tasks and errors count as neither pass nor fail."""

    solutions: int
    passed: int
    failed: int
    errors: int
    flagged: dict[str, int]
    verdicts: dict[str, int]
    out: Path | None


def verify(
    tasks: str | None = None, solutions: str | Path | None = None, **options: Unpack[VerifyKeywords]
) -> VerifyResult:
    """Grade each solution against the hidden tests of its task.

    Args:
        tasks: A task source spec, such as `starter`. Required unless `config` sets it.
        solutions: A JSON Lines file with the fields `task_id` and `solution`.
        **options: The fields of `VerifyOptions`, and `config`, a TOML file of them.

    Returns:
        The counts by verdict. `complete` is False if the executor failed on any solution.

    Raises:
        BadInput: An option or a row is invalid, or a task id does not match exactly one task.
    """
    verify_options = VerifyOptions.load(tasks=tasks, solutions=solutions, **options)
    return run_sync(_grade_solutions(verify_options))


async def _grade_solutions(options: VerifyOptions) -> VerifyResult:
    plugins = PluginInstances(options.plugin)
    source = plugins.get_instance(TaskSource, options.tasks)
    input_paths = [options.solutions, *source.files()]
    check_output_paths([options.out] if options.out else [], input_paths)
    # Temporary files let every row be validated before grading starts, in constant memory.
    with tempfile.TemporaryFile("w+") as queue, tempfile.TemporaryFile("w+") as results:
        async with plugins.open_executor(
            options.executor, input_paths, workers=options.workers
        ) as executor:
            solution_count, locations = _enqueue_solutions(options, queue)
            tasks = _match_tasks(source, locations, options)
            grader = _SolutionGrader(executor, tasks, options, solution_count)
            await map_ordered(
                _read_records(queue),
                grader.grade_solution,
                partial(_append_record, results),
                get_pending_limit(executor, tasks.values(), options.workers or get_cpu_count()),
            )
        if options.out:
            write_json_lines(options.out, _read_records(results))
    verdicts = grader.verdict_counts
    return VerifyResult(
        complete=not grader.error_count,
        solutions=solution_count,
        passed=verdicts["passed"],
        failed=verdicts.total() - verdicts["passed"],
        errors=grader.error_count,
        flagged=dict(grader.flag_counts.most_common()),
        verdicts=dict(verdicts.most_common()),
        out=options.out,
    )


def _append_record(file: IO[str], record: object) -> None:
    print(json.dumps(record), file=file)


def _read_records(file: IO[str]) -> Iterator[Any]:
    file.seek(0)
    return map(json.loads, file)


def _enqueue_solutions(options: VerifyOptions, queue: IO[str]) -> tuple[int, dict[str, str]]:
    """Copy the solutions to `queue`. Return their count and each task id's first file location."""
    solution_count, locations = 0, dict[str, str]()
    solutions = ((row, row.parse_as(SolutionRow)) for row in read_rows(options.solutions))
    selected = (pair for pair in solutions if not options.only or pair[1].task_id in options.only)
    for row, solution in islice(selected, options.limit):
        locations.setdefault(solution.task_id, row.location)
        original_id = row.fields.get("task_id", solution.task_id)
        _append_record(queue, [solution.task_id, original_id, solution.solution])
        solution_count += 1
    if solution_count != options.limit and (missing_ids := set(options.only) - locations.keys()):
        raise BadInput(f"{options.solutions}: no solution has the task id {min(missing_ids)!r}")
    if not solution_count:
        raise BadInput(f"{options.solutions}: there are no solutions in this file")
    return solution_count, locations


def _match_tasks(
    source: TaskSource, locations: dict[str, str], options: VerifyOptions
) -> dict[str, Task]:
    """Map each id to its task. Without an exact match, `MBPP/17`, `17` and `mbpp17_a` match."""
    tasks_by_problem: dict[str, list[Task]] = {get_problem_id(task_id): [] for task_id in locations}
    for task in TaskFlagStore().apply_flags(source.tasks()):
        tasks_by_problem.get(get_problem_id(task.id), []).append(task)
    tasks = {}
    for task_id, location in locations.items():
        candidates = tasks_by_problem[get_problem_id(task_id)]
        normalized_id = task_id.strip().lower()
        matches = (
            [task for task in candidates if task.id == task_id]
            or [task for task in candidates if task.id.lower() == normalized_id]
            # Ids that both end in a variant letter, as in 17_a and 17_b, are different tasks.
            or [
                task for task in candidates if normalized_id[-1:].isdigit() or task.id[-1].isdigit()
            ]
        )
        if len(matches) != 1:
            match_count = len(matches) or "no"
            raise BadInput(
                f"{location}: {options.tasks} has {match_count} tasks with the id {task_id!r}"
            )
        tasks[task_id] = matches[0]
    return tasks


class _SolutionGrader:
    """Grades queued solutions and counts the verdicts."""

    def __init__(
        self,
        executor: Executor,
        tasks: dict[str, Task],
        options: VerifyOptions,
        solution_count: int,
    ) -> None:
        self.verdict_counts: Counter[str] = Counter()
        self.flag_counts: Counter[str] = Counter()
        self.error_count = 0
        self._executor, self._tasks, self._options = executor, tasks, options
        self._graded_count, self._solution_count = 0, solution_count

    async def grade_solution(self, record: Any) -> dict[str, Any]:
        task_id, original_id, solution = record
        row = await self._compute_result_row(self._tasks[task_id], solution)
        self._graded_count += 1
        report_progress("verify", self._graded_count, self._solution_count)
        return {"task_id": original_id} | row

    async def _compute_result_row(self, task: Task, solution: str | None) -> dict[str, Any]:
        if task.flag and not self._options.include_flagged:
            self.flag_counts[task.flag] += 1
            return _make_ungraded_row("flagged", task.flag)
        try:
            grade = await task.grade_submission(
                extract_submission(task, solution or ""), self._executor
            )
        except InfrastructureError as error:
            self.error_count += 1
            if self.error_count <= _MAX_REPORTED_ERRORS:
                emit_event("episode_error", task_id=task.id, message=f"{task.id}: {error}")
            return _make_ungraded_row("error", redact_secrets(str(error)))
        if grade.verdict == "no_tests":
            self.flag_counts["no tests"] += 1
            return _make_ungraded_row("flagged", grade.detail)
        verdict = grade.verdict if grade.passed or (solution or "").strip() else "no_submission"
        self.verdict_counts[verdict] += 1
        return {
            "passed": grade.passed,
            "verdict": verdict,
            "tests_passed": grade.tests_passed,
            "tests_total": grade.tests_total,
            "detail": grade.detail,
            "runner": grade.runner,
        }


def _make_ungraded_row(verdict: str, detail: str) -> dict[str, Any]:
    fields = {"passed": None, "verdict": verdict, "tests_passed": None, "tests_total": None}
    return fields | {"detail": detail, "runner": None}
