"""A run: a directory of episodes with fixed settings. Repeating a command resumes its run."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_jsonable_python

from si2ca.core.concurrency import run_concurrently
from si2ca.core.errors import RunStoppedError
from si2ca.core.events import emit_event, log_to_file, report_progress
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.episode import Arm, Episode, Outcome
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import Plugin, parse_spec
from si2ca.core.interfaces.scaffold import Scaffold
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.interfaces.trainer import Trainer
from si2ca.core.interfaces.usage import Usage
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.runs.episode_runner import EpisodeRunner, make_error_episode
from si2ca.core.runs.judge_compatibility import require_compatible_environment
from si2ca.core.runs.model_changes import ModelChangeDetector
from si2ca.core.runs.options import Result, RolloutOptions
from si2ca.core.runs.regrading import (
    compute_inputs_hash,
    compute_rollout_hash,
    delete_empty_replies_once,
    needs_new_rollout,
    record_arm_revision,
    resolve_rollout_digest,
)
from si2ca.core.runs.removed_tasks import record_task_source
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.store import Store, make_run_directory_path
from si2ca.core.tasks.task_list import TaskList

MAX_CONSECUTIVE_ERRORS = 32

SPEC_OPTIONS: dict[str, type[Plugin]] = {
    "tasks": TaskSource,
    "validation": TaskSource,
    "executor": Executor,
    "mode": Scaffold,
    "model": Model,
    "judge_model": Model,
    "strategy": Strategy,
    "judge": Judge,
    "trainer": Trainer,
}
"""The options whose value is a spec, and the plugin base class of each."""

_MODEL_OPTIONS = ("model", "judge_model", "teacher", "base")
_ALWAYS_HASHED_OPTIONS = frozenset(
    {"command_timeout", "executor", "include_flagged", "judge", "judge_model", "keep", "limit"}
    | {"max_tokens", "max_turns", "mode", "model", "only", "risk", "samples", "search", "seed"}
    | {"strategy", "tasks", "temperature", "tool_calls", "top_k", "top_p", "trainer"}
    | {"validation", "validation_share"}
)
"""The options of format 1, whose defaults are part of a default run directory's name.

Never add to this set: a later option changes the name only when it differs from its default.
"""


class EpisodeJob(NamedTuple):
    """The inputs of one episode."""

    task: Task
    arm: Arm
    seed: int


class RunResult(Result):
    """The result fields of every command that runs episodes."""

    tasks: int
    """The number of tasks that the run uses."""
    flagged: dict[str, int]
    """The number of tasks that were excluded for unreliable tests, by reason."""
    spent: dict[str, Usage]
    """The actual cost of the run, by purpose. Cache hits cost nothing."""
    stopped: str | None
    """Why the run stopped early, or None if it did not."""
    out: Path
    """The run directory."""


R = TypeVar("R", bound=Result)
_EpisodeFunction = Callable[[Task, Arm, int, Episode | None], Awaitable[Episode]]


@dataclass
class Run:
    """An open run directory, and the components that run its episodes. See `open_run`."""

    options: RolloutOptions
    tasks: TaskList
    plugins: RunPlugins
    store: Store
    ledger: StoreLedger
    episode_runner: EpisodeRunner
    run_episode: _EpisodeFunction
    """`EpisodeRunner.run_episode`, or `Cluster.run_episode` with `--ray`."""
    model_change_detector: ModelChangeDetector
    _consecutive_errors: int = 0

    async def run_jobs(
        self, jobs: Iterable[EpisodeJob], stage: str, total: int | None = None
    ) -> tuple[list[Outcome], str | None]:
        """Run the jobs that have no final stored outcome, `options.workers` at a time.

        Args:
            jobs: The episodes to run, consumed lazily.
            stage: The label of the progress events.
            total: The number of jobs, if known, for the progress events.

        Returns:
            The stored and new outcomes in the order of `jobs`, and the reason why the run
            stopped early, or None if every job has an outcome.
        """
        outcomes: dict[int, Outcome] = {}

        @cache
        def get_revision(arm: Arm) -> str:
            revision = self.plugins.get_arm_revision(arm)
            record_arm_revision(self.store, arm, revision)
            return revision

        async def run_job(indexed_job: tuple[int, EpisodeJob]) -> None:
            index, job = indexed_job
            outcomes[index] = outcome = await self._get_or_run_episode(job, get_revision(job.arm))
            report_progress(stage, len(outcomes), total)
            if self._consecutive_errors >= MAX_CONSECUTIVE_ERRORS:
                raise RunStoppedError(
                    f"{MAX_CONSECUTIVE_ERRORS} consecutive errors; the last: {outcome.error}"
                )

        stop_reason = None
        report_progress(stage, 0, total)
        try:
            self.plugins.spec_names.save_spec_names(self.store)
            await run_concurrently(enumerate(jobs), run_job, self.options.workers)
        except RunStoppedError as error:
            stop_reason = str(error)
        return [outcomes[index] for index in sorted(outcomes)], stop_reason

    def get_result_fields(
        self, outcomes: Iterable[Outcome], stop_reason: str | None, task_count: int | None = None
    ) -> dict[str, Any]:
        """Return the fields of a `RunResult`, given the return values of `run_jobs`.

        An unsolvable task is subtracted from `task_count` (default: all tasks) and counted as
        flagged. It leaves the run incomplete only if no other task has an outcome.
        """
        outcomes = list(outcomes)
        flags = {outcome.task_id: outcome.flag for outcome in outcomes if outcome.flag}
        are_final = [outcome.is_final for outcome in outcomes if not outcome.flag]
        return {
            "complete": stop_reason is None and all(are_final) and bool(are_final or not flags),
            "tasks": (len(self.tasks) if task_count is None else task_count) - len(flags),
            "flagged": dict(Counter(self.tasks.flag_counts) + Counter(flags.values())),
            "spent": self.ledger.spent,
            "stopped": stop_reason,
            "out": self.store.directory,
        }

    def save_result(self, result: R) -> R:
        """Store the command's result for `si2ca report`, and return it."""
        self.store.put_metadata("result", result.model_dump(mode="json"))
        return result

    def get_stored_outcome(self, job: EpisodeJob) -> Outcome | None:
        """Return the job's stored outcome if it is up to date, without running anything."""
        _, inputs_hash = self._compute_hashes(job.task, self.plugins.get_arm_revision(job.arm))
        outcome, stored_hash = self.store.get_outcome(job.arm, job.task.id, job.seed)
        return outcome if stored_hash == inputs_hash else None

    def _compute_hashes(self, task: Task, arm_revision: str) -> tuple[str, str]:
        """Return the hash of a rollout's inputs, and that of the rollout's and its grade's."""
        rollout_hash = compute_rollout_hash(resolve_rollout_digest(self.store, task), arm_revision)
        return rollout_hash, compute_inputs_hash(rollout_hash, task.digest)

    async def _get_or_run_episode(self, job: EpisodeJob, arm_revision: str) -> Outcome:
        task, arm, seed = job
        await self.model_change_detector.check_arm(arm, retry=False)
        rollout_hash, inputs_hash = self._compute_hashes(task, arm_revision)
        stored_outcome, stored_hash = self.store.get_outcome(arm, task.id, seed)
        if not stored_hash.startswith(rollout_hash):
            stored_outcome = None
        episode_to_regrade = None
        if stored_outcome is not None and stored_outcome.is_final:
            if stored_hash == inputs_hash and stored_outcome.graded:
                return stored_outcome
            episode_to_regrade = self.store.episode(stored_outcome)
            if needs_new_rollout(episode_to_regrade):
                episode_to_regrade = None
        if not episode_to_regrade and (
            error := await self.model_change_detector.check_arm(arm, retry=True)
        ):
            episode = make_error_episode(task, arm, seed, error)
        else:
            episode = await self.run_episode(task, arm, seed, episode_to_regrade)
        outcome = episode.outcome
        self.store.put_task(task)
        if episode_to_regrade is None or outcome.error is None:  # An error has no transcript.
            self.store.put_episode(episode, inputs_hash)
        if outcome.error is None:
            self._consecutive_errors = 0
            emit_event(
                "episode", **outcome.model_dump(include={"arm", "task_id", "status", "resolved"})
            )
        else:
            # Repeated failures do not count, or a resumed run might never reach the later tasks.
            # Nor do unsolvable tasks, which cost no request.
            self._consecutive_errors += stored_outcome is None and outcome.flag is None
            emit_event("episode_error", task_id=task.id, message=f"{task.id}: {outcome.error}")
        return outcome


@asynccontextmanager
async def open_run(command: str, options: RolloutOptions) -> AsyncIterator[Run]:
    """Validate the options and the tasks, then create or resume the run directory.

    Args:
        command: The command's name, which is stored and prefixes the default directory name.
        options: The command's options.

    Yields:
        The run. Its plugins, store and cluster connection are closed on exit.

    Raises:
        BadInput: A spec or a task is invalid, or the directory is locked or has other settings.
    """
    async with AsyncExitStack() as stack:
        plugins = await stack.enter_async_context(RunPlugins(options))
        get_settings(options, plugins)  # Rejects an invalid spec before a directory is created.
        source = plugins.get_instance(TaskSource, options.tasks)
        with plugins.wrap_plugin_errors():
            tasks = TaskList(source, options.limit, options.include_flagged, options.only)
        _require_supported_mode(plugins, options, tasks)
        require_compatible_environment(plugins, options, tasks)
        directory = options.out or get_default_run_directory(command, options, plugins)
        store = stack.enter_context(Store(directory, write=True))
        plugins.spec_names.load_spec_names(store)
        settings = {"command": command} | get_settings(options, plugins)
        _initialize_store(store, settings, get_later_defaults(options), tasks)
        source_spec = plugins.spec_names.get_absolute_spec(TaskSource, source)
        with plugins.wrap_plugin_errors():
            record_task_source(store, source, source_spec, tasks.ids)
        for path in (store.directory, *source.files()):
            plugins.executor.hide(path)
        stack.enter_context(log_to_file(store.directory / "events.jsonl"))
        emit_event("run_opened", **settings)
        ledger = StoreLedger(store, options.budget_tokens, options.budget_money)
        episode_runner = EpisodeRunner(options, plugins, ledger)
        run_episode: _EpisodeFunction = episode_runner.run_episode
        if options.ray:
            from si2ca.core.runs.cluster.driver import open_cluster

            cluster = await stack.enter_async_context(open_cluster(options, plugins, ledger))
            run_episode = cluster.run_episode
        detector = ModelChangeDetector(store, plugins, options.assume_same_model)
        yield Run(options, tasks, plugins, store, ledger, episode_runner, run_episode, detector)


def _require_supported_mode(plugins: RunPlugins, options: RolloutOptions, tasks: TaskList) -> None:
    """Raise `BadInput` if the first task cannot be run with `--mode` and `--system-prompt`."""
    if options.mode or options.system_prompt:
        with plugins.wrap_plugin_errors():
            for task in islice(tasks, 1):
                mode = plugins.get_base_mode(task, options.mode)
                config = EpisodeConfig(mode=mode, system_prompt=options.system_prompt_text)
                plugins.create_environment(task, config)


def _initialize_store(
    store: Store, settings: dict[str, Any], defaults: dict[str, Any], tasks: TaskList
) -> None:
    stored_settings = store.get_metadata("settings")
    if store.get_spent_usage():
        emit_event("run_resumed", message=f"resuming {store.directory}")
    elif stored_settings and stored_settings["command"] == settings["command"]:
        store.reset()  # No request has succeeded yet, so the user may correct the settings.
    store.check_or_save_settings(settings, defaults)
    delete_empty_replies_once(store)
    flagged_ids = set(store.get_metadata("flagged") or ()) - tasks.ids
    store.put_metadata("flagged", sorted(flagged_ids | tasks.flagged_ids))


def get_settings(
    options: RolloutOptions,
    plugins: RunPlugins,
    get_spec: Callable[[Any, Any], str] | None = None,
) -> dict[str, Any]:
    """Return the non-operational options, with specs from `get_spec` (default: stored specs)."""
    get_spec = get_spec or plugins.spec_names.get_stored_spec
    settings = options.model_dump(mode="json", exclude=set(options.operational))
    settings |= options.get_system_prompt_setting()
    for name, base in SPEC_OPTIONS.items():
        if isinstance(spec := settings.get(name), str):
            plugin = (
                plugins.get_model(spec) if name == "model" else plugins.get_instance(base, spec)
            )
            settings[name] = get_spec(base, plugin)
    return settings


def get_default_run_directory(command: str, options: RolloutOptions, plugins: RunPlugins) -> Path:
    """Return the default for `--out`. Equivalent paths, or a moved project, give the same name."""
    get_relative_spec = plugins.spec_names.get_relative_spec
    # One model name can mean different models on different servers, so the URLs are hashed too.
    endpoints: list[object] = [options.api_base, getattr(options, "judge_api_base", None)]
    for name in _MODEL_OPTIONS:
        specs = getattr(options, name, None) or ()
        for spec in [specs] if isinstance(specs, str) else specs:
            if spec.lower() != "none":
                url = parse_spec(spec)[1].get("api_base")
                endpoints.append((name, get_relative_spec(Model, plugins.get_model(spec)), url))
    unhashed = get_later_defaults(options).items()
    settings = get_settings(options, plugins, get_relative_spec).items()
    return make_run_directory_path(
        command, *(item for item in settings if item not in unhashed), *endpoints
    )


def get_later_defaults(options: RolloutOptions) -> dict[str, Any]:
    """Return the JSON default of each option that a run of format 1 may not have recorded."""
    return {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in type(options).model_fields.items()
        if name not in _ALWAYS_HASHED_OPTIONS and not field.is_required()
    }
