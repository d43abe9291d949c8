"""The checks of `si2ca doctor` that concern the judge."""

from collections.abc import Iterable

from si2ca.commands.doctor_checks import Diagnosis, DiagnosticCheck, run_check
from si2ca.core.grading import Tests
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.metrics.judge_diagnostics import JudgeDiagnostics, describe_judge
from si2ca.core.runs.judge_compatibility import find_environment_conflict
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.task_list import TaskList

_ADVICE_BY_VERDICT = {
    "indistinguishable": "Raise --pilot for more evidence, or choose another --judge.",
    "worse": "Choose another --judge or --judge-model.",
    "unmeasured": "Raise --pilot, or choose a judge that samples each score several times.",
}


async def check_judge_requirements(
    plugins: RunPlugins, options: RolloutOptions, arm: Arm
) -> DiagnosticCheck:
    """Check that the judge can use its model, and can work in the mode and on the tasks."""
    conflict = None
    if arm.strategy != "standard":
        conflict = find_environment_conflict(
            plugins, options, _iterate_tasks(plugins, options), arm.judge
        )

    async def probe_judge() -> Diagnosis:
        if conflict:
            return "failed", f"cannot work {conflict}", "Choose another --judge or --mode."
        if incompatibility := await plugins.check_judge_compatibility(arm):
            return "failed", incompatibility, "Choose another --judge or --judge-model."
        return "ok", "compatible with the model", ""

    return await run_check("judge", arm.judge, probe_judge(), "failed")


def check_judge_quality(diagnostics: JudgeDiagnostics | None) -> list[DiagnosticCheck]:
    """Return the check of the judge's results in the pilot episodes, if it was called."""
    if diagnostics is None:
        return []
    check = DiagnosticCheck(
        part="judge",
        name="against random",
        status="warning" if diagnostics.verdict in ("indistinguishable", "worse") else "ok",
        finding=describe_judge(diagnostics),
        advice=_ADVICE_BY_VERDICT.get(diagnostics.verdict, ""),
    )
    return [check]


def _iterate_tasks(plugins: RunPlugins, options: RolloutOptions) -> Iterable[Task]:
    """Yield the run's tasks, or without any, a code task on which only the mode can conflict."""
    if options.tasks:
        source = plugins.get_instance(TaskSource, options.tasks)
        yield from TaskList(source, options.limit, options.include_flagged, options.only)
    else:
        tests = Tests.of("assert double(2) == 4")
        yield CodeTask(id="probe", instruction="Write double(x).", tests=tests, examples=tests)
