"""`si2ca eval`: measure pass@k on held-out tasks, and compare a model with its base model."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field, field_validator

from si2ca.commands.keyword_types import EvalKeywords
from si2ca.commands.option_types import ACCEPTS_PATH
from si2ca.core.blocking import run_sync
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.episode import Outcome
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.metrics.intervals import Interval
from si2ca.core.metrics.pass_at_k import (
    compute_pass_at_k,
    compute_pass_at_k_gain,
    group_results_by_task,
)
from si2ca.core.metrics.summary import Summary
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run import EpisodeJob, RunResult, open_run
from si2ca.core.tasks.task_list import TaskList
from si2ca.core.training.contamination import (
    find_overlap,
    load_training_records,
    make_training_records,
)
from si2ca.core.training.student import format_local_spec, get_base_model, get_student_name

_REPORTED_K_VALUES = (1, 2, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100)


class EvalOptions(RolloutOptions):
    """The options of `si2ca eval`."""

    operational = RolloutOptions.operational | {"base", "samples", "confidence", "skip_seen"}

    model: Annotated[str, ACCEPTS_PATH] = Field(
        description="The model to evaluate: a student directory or any model spec."
    )
    base: Annotated[str | None, ACCEPTS_PATH] = Field(
        None, description="A model to compare with (default: the student's base model), or `none`."
    )
    samples: int = Field(
        1, ge=1, le=1000, description="Episodes per task, and the largest k of pass@k."
    )
    confidence: float = Field(0.95, gt=0, lt=1, description="Confidence level of the intervals.")
    skip_seen: bool = Field(
        False, description="Exclude the tasks that either model was trained or selected on."
    )

    @field_validator("model", "base")
    @classmethod
    def _convert_directory_to_spec(cls, spec: str | None) -> str | None:
        if spec is not None and Path(directory := get_student_name(spec)).is_absolute():
            return format_local_spec(directory, options_from=spec)
        return spec


class ModelMetrics(Summary):
    """The evaluation metrics of one model."""

    model: str
    pass_at: dict[int, Interval]
    """pass@k, keyed by k."""


class EvalResult(ModelMetrics, RunResult):
    """The metrics of the model, and those of its base model on the same tasks and seeds."""

    samples: int
    confidence: float
    seen: int
    """Number of tasks excluded because a model was trained or selected on them."""
    base: ModelMetrics | None
    gain: dict[int, Interval]
    """The model's pass@k minus the base model's, keyed by k."""


def eval(tasks: str | None = None, **options: Unpack[EvalKeywords]) -> EvalResult:
    """Measure pass@k by standard sampling, with no judge and no reference solution.

    Args:
        tasks: A task source spec, such as `starter`. Required unless `config` sets it.
        **options: The fields of `EvalOptions`, and `config`, a TOML file of them.

    Returns:
        pass@k with confidence intervals, and the gain over the base model if there is one.

    Raises:
        BadInput: An option is invalid, or a model was trained or selected on one of the tasks
            and `skip_seen` is not set.
    """
    return run_evaluation(EvalOptions.load(tasks=tasks, **options))


def run_evaluation(options: EvalOptions, for_model_selection: bool = False) -> EvalResult:
    """Run `eval` on validated options. `for_model_selection` allows earlier validation tasks."""
    forbidden_uses = ("trained",) if for_model_selection else ("trained", "selected")
    return run_sync(_evaluate_models(options, forbidden_uses))


async def _evaluate_models(options: EvalOptions, forbidden_uses: Collection[str]) -> EvalResult:
    models = _list_models(options)
    # This comes first, because opening the run would save the settings of rejected tasks.
    excluded_ids = _find_contaminated_task_ids(options, models, forbidden_uses)
    async with open_run("eval", options) as run:
        arms = [run.plugins.create_baseline_arm(model) for model in models]
        task_count = len(run.tasks) - len(excluded_ids)
        seeds = range(options.seed, options.seed + options.samples)
        outcomes_by_arm: list[list[Outcome]] = []
        stop_reason = None
        for arm, stage in zip(arms, ("eval", "eval of the base"), strict=False):
            tasks = (task for task in run.tasks if task.id not in excluded_ids)
            jobs = (EpisodeJob(task, arm, seed) for task in tasks for seed in seeds)
            outcomes, stop_reason = await run.run_jobs(jobs, stage, task_count * len(seeds))
            outcomes_by_arm.append(outcomes)
            # Two local models may not fit in the device's memory at the same time.
            await run.plugins.get_model(arm.model).close()
            if stop_reason:
                break
        k_values = [*(k for k in _REPORTED_K_VALUES if k < options.samples), options.samples]
        results_by_arm = [group_results_by_task(outcomes) for outcomes in outcomes_by_arm]
        model_metrics, *base_metrics = (
            ModelMetrics.from_outcomes(
                outcomes,
                model=arm.model,
                pass_at={k: compute_pass_at_k(results, k, options.confidence) for k in k_values},
            )
            for arm, outcomes, results in zip(arms, outcomes_by_arm, results_by_arm, strict=False)
        )
        gain = {}
        if base_metrics:
            model_results, base_results = results_by_arm
            gain = {
                k: compute_pass_at_k_gain(model_results, base_results, k, options.confidence)
                for k in k_values
            }
        run_fields = run.get_result_fields(chain(*outcomes_by_arm), stop_reason, task_count)
        return run.save_result(
            EvalResult(
                **dict(model_metrics) | run_fields,
                samples=options.samples,
                confidence=options.confidence,
                seen=len(excluded_ids),
                base=base_metrics[0] if base_metrics else None,
                gain=gain,
            )
        )


def _list_models(options: EvalOptions) -> list[str]:
    """Return the spec of the model, followed by that of its base model if there is one."""
    if options.base is None:
        if base_model := get_base_model(get_student_name(options.model)):
            return [options.model, format_local_spec(base_model, options_from=options.model)]
    elif options.base.lower() != "none":
        return [options.model, options.base]
    return [options.model]


def _find_contaminated_task_ids(
    options: EvalOptions, models: list[str], forbidden_uses: Collection[str]
) -> set[str]:
    """Return the ids of the tasks to exclude, or raise `BadInput` if they cannot be excluded."""
    contaminated_ids: set[str] = set()
    for model in models:
        records = load_training_records(get_student_name(model))
        records = [record for record in records if record.use in forbidden_uses]
        if not records:
            continue
        source = PluginInstances(options.plugin).get_instance(TaskSource, options.tasks)
        tasks = make_training_records(
            TaskList(source, options.limit, options.include_flagged, options.only)
        )
        overlap = find_overlap(tasks, records)
        contaminated_ids |= overlap.keys()
        no_tasks_remain = len(contaminated_ids) == len(tasks)
        if overlap and (no_tasks_remain or not options.skip_seen):
            task_id, match_reason = next(iter(overlap.items()))
            raise BadInput(
                f"{model} was trained or selected on {len(overlap)} of these {len(tasks)} "
                f"tasks, such as {task_id} ({match_reason}); choose held-out tasks"
                + ("" if no_tasks_remain else ", or pass --skip-seen")
            )
    return contaminated_ids
