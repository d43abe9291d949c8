"""`si2ca compete`: rank teacher models and build a curriculum from their solutions."""

from typing import Self, Unpack

from pydantic import Field, model_validator

from si2ca.commands.keyword_types import CompeteKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.competition.correction import SelfCorrectionTask
from si2ca.core.competition.curriculum import Curriculum, write_curricula
from si2ca.core.competition.ranking import TeacherAttempt, TeacherResult, rank_teachers
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.task import Task
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run import EpisodeJob, RunResult, open_run
from si2ca.core.tasks.code_task import CodeTask


class CompeteOptions(RolloutOptions):
    """The options of `si2ca compete`."""

    operational = RolloutOptions.operational | {"teacher"}

    teacher: tuple[str, ...] = Field((), description="A teacher model. Repeat for each teacher.")

    @model_validator(mode="after")
    def _require_teacher(self) -> Self:
        if not self.teacher:
            raise ValueError("--teacher is required; repeat it for each teacher model")
        return self


class CompeteResult(RunResult):
    """The teacher ranking, best first, and the curriculum files."""

    ranking: list[TeacherResult]
    curricula: dict[str, Curriculum]
    """The `union` and the `intersection` of the tasks that the teachers solved."""


def compete(tasks: str | None = None, **options: Unpack[CompeteKeywords]) -> CompeteResult:
    """Run every teacher on every task, rank the teachers and write their solutions as SFT rows.

    Args:
        tasks: A task source spec, such as `starter`. Required unless `config` sets it.
        **options: The fields of `CompeteOptions`, and `config`, a TOML file of them.
            `max_turns` counts the first attempt and the corrections.

    Returns:
        The ranking and the curricula. `complete` is False if episodes remain to be run.

    Raises:
        BadInput: An option is invalid, or conflicts with the settings of the run directory.
    """
    return run_sync(_run_competition(CompeteOptions.load(tasks=tasks, **options)))


async def _run_competition(options: CompeteOptions) -> CompeteResult:
    async with open_run("compete", options) as run:
        arms = [run.plugins.create_baseline_arm(teacher) for teacher in options.teacher]
        if duplicate := next((arm for arm in arms if arms.count(arm) > 1), None):
            raise BadInput(f"--teacher lists {duplicate.model!r} more than once")
        jobs = (
            EpisodeJob(task, arm, options.seed)
            for task in map(_enable_self_correction, run.tasks)
            for arm in arms
        )
        outcomes, stop_reason = await run.run_jobs(jobs, "compete", len(run.tasks) * len(arms))
        attempts: dict[str, list[TeacherAttempt]] = {arm.model: [] for arm in arms}
        for outcome in outcomes:
            episode = run.store.episode(outcome)
            attempts[outcome.arm.model].append(TeacherAttempt.from_episode(episode))
        ranking = rank_teachers(attempts)
        curricula = write_curricula(run.store, [attempts[entry.teacher] for entry in ranking])
        run_fields = run.get_result_fields(outcomes, stop_reason)
        return run.save_result(CompeteResult(ranking=ranking, curricula=curricula, **run_fields))


def _enable_self_correction(task: Task) -> Task:
    # A subclass may define its own environment, which the conversion would discard.
    if type(task) is not CodeTask:
        return task
    return SelfCorrectionTask(**{name: getattr(task, name) for name in CodeTask.model_fields})
