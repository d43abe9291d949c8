"""`si2ca tasks check`: flag the tasks that have unreliable tests, so that runs exclude them."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Unpack

from pydantic import Field

from si2ca.commands.keyword_types import CheckTasksKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.concurrency import map_ordered
from si2ca.core.errors import InfrastructureError
from si2ca.core.events import emit_event, report_progress
from si2ca.core.files.output_paths import check_output_paths
from si2ca.core.files.writing import write_json_lines
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import Result, TaskOptions
from si2ca.core.task_generation.validation import validate_task
from si2ca.core.tasks.deduplication import find_duplicate_tasks
from si2ca.core.tasks.flags import FLAG_FILE, TaskFlag, TaskFlagStore, compute_task_hash
from si2ca.core.tasks.task_list import TaskList
from si2ca.core.values import FrozenModel

HELD_OUT_FLAG = "also held out"


class CheckOptions(TaskOptions):
    """The options of `si2ca tasks check`."""

    include_flagged: bool = Field(
        False, description="Also check the tasks that the source has flagged."
    )
    heldout: str | None = Field(
        None, description="Flag the tasks that duplicate a problem of this task source."
    )
    repeats: int = Field(
        3, ge=2, le=100, description="Number of times to grade each reference solution."
    )
    workers: int = Field(4, ge=1, le=10_000, description="Number of tasks checked concurrently.")
    out: Path | None = Field(None, description="Write each task's result to this JSON Lines file.")


class TaskCheckResult(FrozenModel):
    """The result of checking one task."""

    task_id: str
    flag: str | None = None
    detail: str = ""
    error: str | None = None
    """The infrastructure error that prevented the check."""


class CheckResult(Result):
    """The number of valid tasks, and the problems of the others."""

    tasks: int
    fair: int
    """Number of tasks that passed every check."""
    flagged: dict[str, int]
    errors: int
    without_reference: int
    """Number of tasks without a reference solution, which may be unsolvable."""
    overlap: dict[str, str] | None
    """For each task that duplicates a problem of `heldout`, how it matches."""
    findings: list[TaskCheckResult]
    recorded_in: Path | None


def check_tasks(tasks: str | None = None, **options: Unpack[CheckTasksKeywords]) -> CheckResult:
    """Validate each task by grading its reference solution and an empty solution.

    Later commands in the same working directory exclude the tasks that this flags.

    Args:
        tasks: A task source spec, such as `starter`. Required unless `config` sets it.
        **options: The fields of `CheckOptions`, and `config`, a TOML file of them.

    Returns:
        The counts and the flagged tasks. `complete` is False if the executor failed on any task.

    Raises:
        BadInput: An option is invalid, or a task source cannot be read.
    """
    return run_sync(_check_all_tasks(CheckOptions.load(tasks=tasks, **options)))


async def _check_all_tasks(options: CheckOptions) -> CheckResult:
    plugins = PluginInstances(options.plugin)
    source = plugins.get_instance(TaskSource, options.tasks)
    heldout = plugins.get_instance(TaskSource, options.heldout) if options.heldout else None
    input_paths = [*source.files(), *(heldout.files() if heldout else ())]
    check_output_paths([options.out] if options.out else [], [*input_paths, FLAG_FILE])
    task_ids = {task.id for task in TaskList(source, options.limit, True, options.only)}
    task_count = len(task_ids)

    def iterate_tasks() -> Iterator[Task]:
        # `TaskList` would apply the flags of earlier checks, but those tasks must be checked again.
        return islice((task for task in source.tasks() if task.id in task_ids), task_count)

    overlap = find_duplicate_tasks(iterate_tasks(), heldout.tasks()) if heldout else None
    results: list[TaskCheckResult] = []
    async with plugins.open_executor(options.executor, input_paths) as executor:
        checker = _TaskChecker(options, executor, overlap, task_count)
        try:
            await map_ordered(iterate_tasks(), checker.check_task, results.append, options.workers)
        finally:
            TaskFlagStore.update_flags(checker.flags_by_hash)
    if options.out:
        write_json_lines(options.out, (result.model_dump() for result in results))
    findings = [result for result in results if result.flag or result.error]
    error_count = sum(result.error is not None for result in results)
    return CheckResult(
        complete=not error_count,
        tasks=task_count,
        fair=task_count - len(findings),
        flagged=dict(Counter(result.flag for result in results if result.flag).most_common()),
        errors=error_count,
        without_reference=checker.missing_reference_count,
        overlap=overlap,
        findings=findings,
        recorded_in=FLAG_FILE if any(checker.flags_by_hash.values()) else None,
    )


class _TaskChecker:
    """Checks tasks and collects their flags."""

    def __init__(
        self,
        options: CheckOptions,
        executor: Executor,
        overlap: dict[str, str] | None,
        task_count: int,
    ) -> None:
        self.flags_by_hash: dict[str, TaskFlag | None] = {}
        self.missing_reference_count = 0
        self._options = options
        self._executor = executor
        self._overlap = overlap
        self._checked_count, self._task_count = 0, task_count
        self._stored_flags = TaskFlagStore()

    async def check_task(self, task: Task) -> TaskCheckResult:
        self.missing_reference_count += task.reference is None
        try:
            result = await self._validate_and_record(task)
        except InfrastructureError as error:
            emit_event("episode_error", task_id=task.id, message=f"{task.id}: {error}")
            result = TaskCheckResult(task_id=task.id, error=str(error))
        self._checked_count += 1
        report_progress("check", self._checked_count, self._task_count)
        return result

    async def _validate_and_record(self, task: Task) -> TaskCheckResult:
        if task.flag and not self._options.include_flagged:
            return TaskCheckResult(task_id=task.id, flag=task.flag)
        task_flag = self._get_held_out_flag(task) or await validate_task(
            task, self._executor, self._options.repeats
        )
        if task.flag:
            return TaskCheckResult(
                task_id=task.id, flag=task.flag, detail=task_flag.flag if task_flag else ""
            )
        self.flags_by_hash[compute_task_hash(task)] = task_flag
        if task_flag is None:
            return TaskCheckResult(task_id=task.id)
        return TaskCheckResult(task_id=task.id, flag=task_flag.flag, detail=task_flag.detail)

    def _get_held_out_flag(self, task: Task) -> TaskFlag | None:
        if self._overlap is None:
            # Without --heldout the overlap is unknown, so preserve the flag of an earlier check.
            stored_flag = self._stored_flags.get_flag(task)
            return stored_flag if stored_flag and stored_flag.flag == HELD_OUT_FLAG else None
        match_reason = self._overlap.get(task.id)
        return TaskFlag.from_task(task, HELD_OUT_FLAG, match_reason) if match_reason else None
