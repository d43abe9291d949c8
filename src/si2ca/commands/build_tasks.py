"""`si2ca tasks build`: generate validated tasks from a dataset or a Python repository."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from pydantic import Field, TypeAdapter

from si2ca._plugins.tasks.harbor.export.writer import check_output_directory, write_harbor_tasks
from si2ca.commands.keyword_types import BuildTasksKeywords
from si2ca.commands.option_types import ACCEPTS_PATH
from si2ca.core.blocking import run_sync
from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.files.output_paths import check_output_paths
from si2ca.core.files.writing import write_json_lines
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import Options, Result
from si2ca.core.runs.regrading import GRADER_VERSION
from si2ca.core.task_generation.checkpoint import BuildCheckpoint, open_checkpoint
from si2ca.core.task_generation.code_tasks import (
    build_bugfix_task,
    make_code_task_row,
    normalize_task,
)
from si2ca.core.task_generation.collector import GeneratedTask, TaskCollector
from si2ca.core.task_generation.repository_tasks import (
    CandidateBug,
    RepositoryBaseline,
    make_repository_task_row,
)
from si2ca.core.task_generation.validation import validate_task
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.deduplication import get_problem_id
from si2ca.core.tasks.repository.archive import compute_directory_fingerprint
from si2ca.core.tasks.repository.suite import DEFAULT_COMMAND, Suite
from si2ca.core.tasks.repository.task import RepositoryTask
from si2ca.core.values import compute_hash

DEFAULT_REPOSITORY_TASK_LIMIT = 100


class BuildOptions(Options):
    """The options of `si2ca tasks build`."""

    source: Annotated[str, ACCEPTS_PATH] = Field(
        description="A repository directory, or a task source such as mbpp:mbpp.jsonl."
    )
    out: Path = Field(description="The task file to write, or a new directory for Harbor tasks.")
    format: Literal["jsonl", "harbor"] = Field(
        "jsonl", description="Write rows of JSON, or one directory per task in Harbor's format."
    )
    image: str = Field(
        "python:3.12-slim",
        pattern=r"^\S+$",
        description="The base image of Harbor tasks, with the dependencies of their tests.",
    )
    heldout: Path | None = Field(None, description="Write a held-out split to this file.")
    heldout_share: float = Field(
        0.2, gt=0, lt=1, description="Fraction of the problems in the held-out split."
    )
    limit: int | None = Field(
        None,
        ge=1,
        description="Maximum number of tasks "
        f"(default for a repository: {DEFAULT_REPOSITORY_TASK_LIMIT}).",
    )
    test_cmd: str = Field(
        DEFAULT_COMMAND, min_length=1, description="The command that runs a repository's tests."
    )
    max_tests: int = Field(30, ge=1, description="Maximum number of tests per contest task.")
    executor: str = Field("subprocess", description="The executor that runs the code.")
    workers: int = Field(4, ge=1, le=10_000, description="Number of tasks built concurrently.")
    seed: int = Field(0, ge=0, description="Random seed of the injected bugs and the split.")


class BuildResult(Result):
    """The counts of generated tasks and of rejected candidates."""

    tasks: int
    heldout: int
    """How many of `tasks` are in the held-out file."""
    categories: dict[str, int]
    rejected: dict[str, int]
    """Number of rejected candidates, keyed by reason."""
    specs: list[str]
    """The task source spec of each output file."""


def build_tasks(
    source: str | Path | None = None, **options: Unpack[BuildTasksKeywords]
) -> BuildResult:
    """Generate tasks, validate each by running its tests, and write the valid ones to `out`.

    After an interruption, the same call resumes from a checkpoint beside `out`.

    Args:
        source: A repository directory or a task source spec. Required unless `config` sets it.
        **options: The fields of `BuildOptions`, and `config`, a TOML file of them.

    Returns:
        The task counts, and the specs with which other commands read the output files.

    Raises:
        BadInput: An option is invalid, or `source` yields no valid task.
        InfrastructureError: The executor failed.
    """
    return run_sync(_build_task_files(BuildOptions.load(source=source, **options)))


async def _build_task_files(options: BuildOptions) -> BuildResult:
    output_paths = [path for path in (options.out, options.heldout) if path]
    repository = Path(options.source).expanduser().resolve()
    plugins = PluginInstances(options.plugin)
    source = None if repository.is_dir() else _create_task_source(plugins, options.source)
    input_paths = list(source.files()) if source else [repository]
    output_files, checkpoint_path = output_paths, options.out
    if options.format == "harbor":
        for path in output_paths:
            check_output_directory(path)
        output_files = [path / "task" for path in output_paths]
        checkpoint_path = Path(f"{options.out.expanduser().resolve()}.harbor")
    check_output_paths(output_files, input_paths)
    settings = options.model_dump_json(include={"test_cmd", "max_tests", "executor", "seed"})
    with open_checkpoint(checkpoint_path, compute_hash(settings, GRADER_VERSION)) as checkpoint:
        async with plugins.open_executor(options.executor, input_paths) as executor:
            if source:
                collector = await _generate_from_source(source, options, executor, checkpoint)
            else:
                collector = await _generate_from_repository(
                    repository, options, executor, checkpoint
                )
        return _write_task_files(collector, options, output_paths)


def _write_task_files(
    collector: TaskCollector, options: BuildOptions, output_paths: list[Path]
) -> BuildResult:
    rejection_counts = collector.rejection_counts
    tasks = list(collector.tasks_by_instruction.values())
    if not tasks:
        reasons = ", ".join(f"{reason} ({count})" for reason, count in rejection_counts.items())
        raise BadInput(f"{options.source}: no task could be made: {reasons or 'nothing to mutate'}")
    splits = [tasks]
    if options.heldout:
        splits = list(collector.split_heldout(options.heldout_share, options.seed))
    for path, split in zip(output_paths, splits, strict=True):
        if options.format == "harbor":
            write_harbor_tasks(path, (generated.task for generated in split), options.image)
        else:
            write_json_lines(path, (_serialize_task(generated, path) for generated in split))
    categories = Counter(generated.category for generated in tasks)
    source_name = {"repository": "swe", "contest": "contests"}.get(tasks[0].category, "mbpp")
    if options.format == "harbor":
        source_name = "harbor"
    return BuildResult(
        tasks=len(tasks),
        heldout=sum(map(len, splits[1:])),
        categories=categories,
        rejected=dict(rejection_counts.most_common()),
        specs=[f"{source_name}:{path}" for path in output_paths],
    )


def _create_task_source(plugins: PluginInstances, spec: str) -> TaskSource:
    if "/" in get_spec_name(spec):
        raise BadInput(f"{spec}: not a directory; for a task file, pass mbpp:FILE or contests:FILE")
    return plugins.get_instance(TaskSource, spec)


async def _generate_from_source(
    source: TaskSource, options: BuildOptions, executor: Executor, checkpoint: BuildCheckpoint
) -> TaskCollector:
    collector = TaskCollector(options.limit)
    uses_stdio: set[bool] = set()
    adapter: TypeAdapter[list[CodeTask] | str] = TypeAdapter(list[CodeTask] | str)

    async def generate_tasks(task: Task) -> list[GeneratedTask] | str:
        if not isinstance(task, CodeTask):
            raise BadInput(f"{options.source}: for repository tasks, pass the repository directory")
        if task.flag:
            return task.flag
        uses_stdio.add(bool(task.tests.io))
        # A Harbor task is a directory of its own, but a task file holds only one kind.
        if len(uses_stdio) > 1 and options.format != "harbor":
            raise BadInput(
                f"{options.source}: a source must have function tasks or contest tasks, not both"
            )
        tasks = await checkpoint.load_or_compute(
            (task.digest,), adapter, partial(_build_code_tasks, task, options, executor)
        )
        if isinstance(tasks, str):
            return tasks
        categories = ("contest",) if task.tests.io else ("algorithm", "bugfix")
        return [
            GeneratedTask(generated, category, get_problem_id(tasks[0].id))
            for generated, category in zip(tasks, categories, strict=False)
        ]

    await collector.collect_tasks(source.tasks(), generate_tasks, options.workers)
    return collector


async def _build_code_tasks(
    task: CodeTask, options: BuildOptions, executor: Executor
) -> list[CodeTask] | str:
    """Return the validated task and its bugfix task, if any, or the reason for its rejection."""
    task = normalize_task(task, options.max_tests)
    if task_flag := await validate_task(task, executor, repeats=2):
        return task_flag.flag
    bugfix_task = None if task.tests.io else await build_bugfix_task(task, executor, options.seed)
    return [task, bugfix_task] if bugfix_task else [task]


async def _generate_from_repository(
    repository: Path, options: BuildOptions, executor: Executor, checkpoint: BuildCheckpoint
) -> TaskCollector:
    suite = Suite(command=options.test_cmd)
    if not suite.is_pytest:
        raise BadInput(
            f"--test-cmd must call pytest, which also runs unittest tests; got {options.test_cmd!r}"
        )
    collector = TaskCollector(options.limit or DEFAULT_REPOSITORY_TASK_LIMIT)
    report_progress("build", 0, collector.limit)
    inputs = (str(repository), compute_directory_fingerprint(repository, None, ()))
    baseline = await checkpoint.load_or_compute(
        inputs,
        TypeAdapter(RepositoryBaseline),
        partial(RepositoryBaseline.from_directory, repository, suite, executor),
    )
    adapter: TypeAdapter[RepositoryTask | str] = TypeAdapter(RepositoryTask | str)

    async def generate_tasks(bug: CandidateBug) -> list[GeneratedTask] | str:
        task = await checkpoint.load_or_compute(
            (*inputs, bug.patch), adapter, partial(baseline.build_task, bug, executor)
        )
        return task if isinstance(task, str) else [GeneratedTask(task, "repository", bug.function)]

    await collector.collect_tasks(baseline.list_bugs(options.seed), generate_tasks, options.workers)
    return collector


def _serialize_task(generated: GeneratedTask, output_path: Path) -> dict[str, Any]:
    if isinstance(generated.task, RepositoryTask):
        return make_repository_task_row(generated.task, output_path)
    return make_code_task_row(generated.task, generated.category)
