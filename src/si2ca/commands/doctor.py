"""`si2ca doctor`: test a model and an executor, and estimate the token usage of a run."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from pydantic import Field

from si2ca.commands.curate import CurateOptions
from si2ca.commands.doctor_checks import DiagnosticCheck, check_executor, check_model
from si2ca.commands.doctor_judge import check_judge_quality, check_judge_requirements
from si2ca.commands.keyword_types import DoctorKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.summary import Summary
from si2ca.core.runs.options import Result
from si2ca.core.runs.run import EpisodeJob, open_run
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.values import FrozenModel


class DoctorOptions(CurateOptions):
    """The options of `si2ca doctor`, which extend those of the `curate` run that it estimates."""

    tasks: str = Field("", description="The task source for which to estimate token usage.")
    model: str = Field("", description="The model to test (default: test only the executor).")
    pilot: int = Field(3, ge=1, description="Number of pilot episodes to run for the estimate.")
    budget_tokens: int | None = Field(
        500_000, ge=0, description="Token budget of the pilot episodes."
    )
    out: Path | None = Field(
        None, description="Save the pilot episodes in this run directory, which curate can resume."
    )


class CostEstimate(FrozenModel):
    """The cost of `curate`, extrapolated from the pilot episodes."""

    tasks: int
    episodes: int
    """Number of pilot episodes."""
    cost: dict[str, Usage]
    low: int
    """Total tokens if every episode used as many as the cheapest pilot episode."""
    high: int
    """Total tokens if every episode used as many as the most expensive pilot episode."""


class DoctorResult(Result):
    """The results of the checks. `complete` is True if no check failed."""

    checks: tuple[DiagnosticCheck, ...]
    estimate: CostEstimate | None = None


def doctor(tasks: str | None = None, **options: Unpack[DoctorKeywords]) -> DoctorResult:
    """Test the executor, the model and the judge, and suggest a fix for each problem.

    Args:
        tasks: A task source spec. If set, pilot episodes estimate the cost of `curate` on it.
        **options: The fields of `DoctorOptions`, and `config`, a TOML file of them.

    Returns:
        The checks and the estimate. A failed check sets `complete` to False and does not raise.

    Raises:
        BadInput: An option is invalid, or `tasks` is set without `model`.
    """
    return run_sync(_run_diagnostics(DoctorOptions.load(tasks=tasks, **options)))


async def _run_diagnostics(options: DoctorOptions) -> DoctorResult:
    if options.tasks and not options.model:
        raise BadInput("estimating the token usage for TASKS needs --model")
    async with RunPlugins(options) as plugins:
        checks = await _check_plugins(options, plugins)
    estimate = None
    if options.tasks and _has_no_failures(checks):
        pilot_checks, estimate = await _run_pilot(options)
        checks += pilot_checks
    return DoctorResult(checks=tuple(checks), estimate=estimate, complete=_has_no_failures(checks))


def _has_no_failures(checks: list[DiagnosticCheck]) -> bool:
    return all(check.status != "failed" for check in checks)


async def _check_plugins(options: DoctorOptions, plugins: RunPlugins) -> list[DiagnosticCheck]:
    if not options.model:
        return await check_executor(plugins.executor)
    arm = plugins.create_arm(options.strategy, options.judge, options.model)
    policy, judge_model = plugins.get_model(arm.model), plugins.get_judge_model(arm.model)
    with plugins.wrap_plugin_errors():
        checks = await check_executor(plugins.executor)
        report_progress("checking the model", 0, None)
        checks += await check_model("model", policy, options.max_tokens)
        if judge_model is not policy:
            checks += await check_model("judge model", judge_model, options.max_tokens)
        if _has_no_failures(checks):
            checks.append(await check_judge_requirements(plugins, options, arm))
    return checks


async def _run_pilot(options: DoctorOptions) -> tuple[list[DiagnosticCheck], CostEstimate | None]:
    """Run episodes on evenly spaced tasks, exactly as `curate` would, and extrapolate the cost."""
    curate_fields = options.model_dump(exclude={"pilot", "out"})
    with nullcontext(options.out) if options.out else TemporaryDirectory() as run_directory:
        curate_options = CurateOptions(**curate_fields, out=Path(run_directory))
        async with open_run("curate", curate_options) as run:
            arm = run.plugins.create_arm(options.strategy, options.judge, options.model)
            task_count = len(run.tasks)
            pilot_count = min(options.pilot, task_count)
            pilot_indices = {i * task_count // pilot_count for i in range(pilot_count)}
            jobs = (
                EpisodeJob(task, arm, options.seed)
                for index, task in enumerate(run.tasks)
                if index in pilot_indices
            )
            outcomes, stop_reason = await run.run_jobs(jobs, "pilot", pilot_count)
    check = DiagnosticCheck(
        part="run", name="pilot", status="ok", finding=f"{len(outcomes)} episodes finished"
    )
    if failed := next((outcome for outcome in outcomes if not outcome.is_final), None):
        return [check.replace(status="failed", finding=failed.error or "the judge failed")], None
    if stop_reason:
        # Only the short episodes have finished, so the estimate would be biased low.
        return [check.replace(status="warning", finding=f"no estimate: {stop_reason}")], None
    summary = Summary.from_outcomes(outcomes)
    if warning := _find_pilot_warning(summary):
        finding, advice = warning
        check = check.replace(status="warning", finding=finding, advice=advice)
    token_counts = [outcome.charged.tokens for outcome in outcomes]
    scale = task_count / len(outcomes)
    return [*check_judge_quality(summary.judge_diagnostics), check], CostEstimate(
        tasks=task_count,
        episodes=len(outcomes),
        cost={name: _scale_usage(usage, scale) for name, usage in summary.cost.items()},
        low=min(token_counts) * task_count,
        high=max(token_counts) * task_count,
    )


def _find_pilot_warning(summary: Summary) -> tuple[str, str] | None:
    if "context_overflow" in summary.statuses:
        return "an episode overflowed the context", "Increase the server's context length."
    if "format_error" in summary.statuses:
        return "an episode made no valid action", "Raise --max-tokens, or change --tool-calls."
    if any(label.endswith("parse_fallback") for label in summary.labels):
        return "some judge replies could not be parsed", "Choose another --judge or --judge-model."
    return None


def _scale_usage(usage: Usage, factor: float) -> Usage:
    return Usage(
        prompt=round(usage.prompt * factor),
        cached=round(usage.cached * factor),
        generated=round(usage.generated * factor),
        money=None if usage.money is None else usage.money * factor,
    )
