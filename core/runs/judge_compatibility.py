"""Detects a judge that cannot work on a run's tasks, and a strategy that lacks its inputs."""

from collections.abc import Iterable

from si2ca.core.errors import BadInput
from si2ca.core.events import emit_event
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins


def find_environment_conflict(
    plugins: RunPlugins, options: RolloutOptions, tasks: Iterable[Task], judge_spec: str
) -> str | None:
    """Return why the judge can work on none of `tasks`, or None if it can work on one."""
    judge, reason = plugins.get_instance(Judge, judge_spec), None
    if type(judge).check_environment is Judge.check_environment:
        return None
    with plugins.wrap_plugin_errors():
        for task in tasks:
            config = EpisodeConfig(mode=plugins.get_base_mode(task, options.mode))
            reason = judge.check_environment(plugins.create_environment(task, config))
            if reason is None:
                return None
            reason = f"here (mode {options.mode or config.mode}): {reason}"
    return reason


def require_compatible_environment(
    plugins: RunPlugins, options: RolloutOptions, tasks: Iterable[Task]
) -> None:
    """Raise `BadInput` if `options` has one strategy, and its judge can work on none of `tasks`."""
    strategy, judge = getattr(options, "strategy", None), getattr(options, "judge", None)
    if not (isinstance(strategy, str) and isinstance(judge, str)):
        return
    if get_spec_name(strategy) == "standard":  # It never calls the judge.
        return
    if reason := find_environment_conflict(plugins, options, tasks, judge):
        raise BadInput(f"the judge {judge} cannot work {reason}; choose another --judge or --mode")


async def warn_about_missing_logprobs(plugins: RunPlugins, arm: Arm) -> None:
    """Emit a warning if the arm's strategy reads log probabilities that its model lacks."""
    needs_logprobs = plugins.get_instance(Strategy, arm.strategy).needs_logprobs
    if needs_logprobs and not await plugins.get_model(arm.model).supports_feature("logprobs"):
        emit_event(
            "logprobs_unavailable",
            message=f"{arm.model} reports no log probabilities, so the strategy {arm.strategy} "
            "gets no entropy and may never branch",
        )
