"""`si2ca curate`: generate trajectories with one strategy."""

from typing import Unpack

from pydantic import Field

from si2ca.commands.keyword_types import CurateKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.errors import BadInput
from si2ca.core.formats.export_filter import RETRIES_METADATA_KEY
from si2ca.core.metrics.cost import CostUnit
from si2ca.core.metrics.summary import Summary
from si2ca.core.metrics.task_yield import (
    AttemptRound,
    YieldPoint,
    compute_yield_curve,
    summarize_rounds,
)
from si2ca.core.runs.attempts import AttemptScheduler
from si2ca.core.runs.cost_meter import CostMeter, CostOptions
from si2ca.core.runs.judge_compatibility import warn_about_missing_logprobs
from si2ca.core.runs.run import RunResult, open_run


class CurateOptions(CostOptions):
    """The options of `si2ca curate`."""

    # These add episodes and change none, so a finished run can be resumed with more of them.
    operational = CostOptions.operational | {"attempts", "fallback_model"}

    strategy: str = Field(
        "window",
        description="The strategy, which decides at which turns to sample several candidates.",
    )
    judge: str = Field("rubric", description="The judge, which scores the candidates.")
    attempts: int = Field(
        1,
        ge=1,
        le=1000,
        description="Maximum episodes per task and model. A resolved task gets no more.",
    )
    fallback_model: tuple[str, ...] = Field(
        (), description="A model for the tasks that are still unresolved. Repeatable, in order."
    )


class CurateResult(Summary, RunResult):
    """The statistics of the episodes that have finished so far.

    `episodes` and `resolved` count the episodes of all attempts. `resolve_rate` is that of the
    first attempts alone, because a retry is conditioned on a failure.
    """

    strategy: str
    judge: str
    tasks_resolved: int = Field(default_factory=lambda fields: fields["resolved"])
    """The tasks that any attempt resolved. With retries this is a yield, and not pass@1."""
    cost_unit: CostUnit = "weighted tokens"
    """The unit of the costs in `rounds` and `yield_curve`."""
    rounds: tuple[AttemptRound, ...] = ()
    yield_curve: tuple[YieldPoint, ...] = ()


def curate(tasks: str | None = None, **options: Unpack[CurateKeywords]) -> CurateResult:
    """Run and grade episodes for each task, resuming the run directory if it exists.

    A task gets one episode, or with `attempts` and `fallback_model`, more until it is resolved.

    Args:
        tasks: A task source spec, such as `starter`. Required unless `config` sets it.
        **options: The fields of `CurateOptions`, and `config`, a TOML file of them.

    Returns:
        The resolve rate, the cost and the run directory. `complete` is False if a budget or an
        infrastructure error left episodes unfinished.

    Raises:
        BadInput: An option is invalid, or conflicts with the settings of the run directory.
    """
    return run_sync(_run_curation(CurateOptions.load(tasks=tasks, **options)))


async def _run_curation(options: CurateOptions) -> CurateResult:
    async with open_run("curate", options) as run:
        models = (options.model, *options.fallback_model)
        arms = [run.plugins.create_arm(options.strategy, options.judge, model) for model in models]
        for arm in arms:
            if arms.count(arm) > 1:
                raise BadInput(f"--fallback-model repeats {arm.model!r}; raise --attempts instead")
            await run.plugins.require_compatible_judge(arm)
            await warn_about_missing_logprobs(run.plugins, arm)
        meter = CostMeter(options, run.plugins, models)
        scheduler = AttemptScheduler(run, arms, options.attempts, meter)
        if scheduler.has_retries:
            run.store.put_metadata(RETRIES_METADATA_KEY, True)
        await scheduler.run_attempts()

        outcomes = scheduler.outcomes
        costs = [meter.compute_cost(outcome) for outcome in outcomes]
        result = CurateResult.from_outcomes(
            outcomes,
            strategy=arms[0].strategy,
            judge=arms[0].judge,
            tasks_resolved=len({outcome.task_id for outcome in outcomes if outcome.resolved}),
            cost_unit=meter.unit,
            rounds=summarize_rounds(outcomes, costs),
            yield_curve=compute_yield_curve(outcomes, costs),
            **run.get_result_fields(outcomes, scheduler.stop_reason),
        )
        if scheduler.has_retries:
            first_attempts = (o for o in outcomes if (o.arm, o.seed) == (arms[0], options.seed))
            result = result.replace(resolve_rate=Summary.from_outcomes(first_attempts).resolve_rate)
        return run.save_result(result)
