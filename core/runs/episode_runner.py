"""Runs a single episode: the rollout, its grading and its cost accounting."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter

from si2ca.core.environments.repair import RepairEnvironment
from si2ca.core.errors import InfrastructureError, UnsolvableTaskError
from si2ca.core.events import emit_event
from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.episode import Arm, Episode, Outcome, Turn
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.model import Model, Request
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.judge_counts import count_judge_results
from si2ca.core.rollout.cached_environment import CachedEnvironment, ReplayMismatchError
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import Ledger
from si2ca.core.rollout.loop import Rollout
from si2ca.core.rollout.turn import get_unbranched_usage
from si2ca.core.runs.candidate_grading import grade_candidates
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.regrading import compute_grading_hash, get_rollout_digest_key
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.values import compute_hash


class EpisodeRunner:
    """Runs episodes, reusing the samples, observations and grades cached in the ledger."""

    def __init__(self, options: RolloutOptions, plugins: RunPlugins, ledger: Ledger) -> None:
        self._options = options
        self._plugins = plugins
        self._ledger = ledger

    def wrap_model(self, model: Model, purpose: str) -> CachedModel:
        """Return a wrapper that caches `model`'s results and records their cost as `purpose`."""
        return CachedModel(model, self._plugins.get_model_identity(model), self._ledger, purpose)

    async def run_episode(
        self,
        task: Task,
        arm: Arm,
        seed: int,
        episode_to_regrade: Episode | None = None,
        *,
        on_rollout_end: Callable[[], None] = lambda: None,
    ) -> Episode:
        """Run and grade one episode. An `InfrastructureError` becomes the status `error`.

        If `episode_to_regrade` is given, it is only graded again, and no model is called.
        `on_rollout_end` is called after the policy's last turn, before grading.
        """
        try:
            with self._plugins.wrap_plugin_errors():
                await task.check_reference(self._plugins.executor)
                if episode_to_regrade:
                    submission = self._get_stored_submission(task, episode_to_regrade)
                    with suppress(ReplayMismatchError):  # Its state is lost, so it runs again.
                        return await self._grade_episode(task, episode_to_regrade, submission)
                attempt = 0
                while True:  # Terminates: an attempt with no cached observations replays nothing.
                    try:
                        return await self._run_attempt(task, arm, seed, attempt, on_rollout_end)
                    except ReplayMismatchError:
                        emit_event("replay_diverged", task=task.id, attempt=attempt)
                        attempt += 1
        except InfrastructureError as error:
            return make_error_episode(task, arm, seed, error)

    async def _run_attempt(
        self, task: Task, arm: Arm, seed: int, attempt: int, on_rollout_end: Callable[[], None]
    ) -> Episode:
        options, plugins, start_time = self._options, self._plugins, perf_counter()
        policy = self.wrap_model(plugins.get_model(arm.model), "policy")
        config = await self.make_episode_config(task, policy)
        environment = plugins.create_environment(task, config)
        linked_digest = await self._ledger.get_record(get_rollout_digest_key(task.digest))
        # After a replay mismatch, the key includes the arm, so the retry shares no observations.
        root_key = compute_hash(
            linked_digest or task.digest,
            config.digest,
            seed,
            attempt,
            arm.digest if attempt else "",
            *plugins.scaffold_revision,
        )
        rollout = Rollout(
            task=task,
            cached_environment=CachedEnvironment(environment, self._ledger, root_key),
            policy=policy,
            strategy=plugins.get_instance(Strategy, arm.strategy),
            judge=plugins.get_instance(Judge, arm.judge),
            judge_model=self.wrap_model(plugins.get_judge_model(arm.model), "judge"),
        )
        request = Request(
            messages=tuple(environment.get_initial_messages()),
            tools=environment.tools,
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=options.top_k or None,
            max_tokens=options.max_tokens,
            seed=seed,
            task_id=task.id,
        )
        try:
            status = await rollout.run(request)
            on_rollout_end()
            submission = await rollout.cached_environment.get_submission()
        finally:
            await environment.close()
        outcome = Outcome(
            arm=arm,
            task_id=task.id,
            seed=seed,
            source=task.source,
            mode=config.mode,
            status=status,
            turns=len(rollout.turns),
            labels=Counter(turn.label for turn in rollout.turns),
            cost=_compute_cost_by_purpose(rollout),
        )
        episode = Episode(
            outcome=outcome,
            opening=request.messages,
            tools=request.tools,
            turns=tuple(rollout.turns),
        )
        return await self._grade_episode(task, episode, submission, start_time)

    async def _grade_episode(
        self, task: Task, episode: Episode, submission: str, start_time: float | None = None
    ) -> Episode:
        """Return `episode` with a grade, and with the time since `start_time` if that is given."""
        grade = await self._grade_submission(task, submission)
        turns: Sequence[Turn] = episode.turns
        if episode.outcome.mode and any(len(turn.candidates) > 1 for turn in turns):
            config = EpisodeConfig(mode=episode.outcome.mode)
            # This environment only parses replies, so it opens no workspace.
            parser = self._plugins.create_environment(task, config)
            turns = await grade_candidates(turns, parser, partial(self._grade_submission, task))
        outcome = episode.outcome.replace(
            graded=grade.verdict != "no_tests",
            resolved=grade.passed,
            fraction=grade.fraction,
            judge_counts=count_judge_results(turns),
            seconds=perf_counter() - start_time if start_time else episode.outcome.seconds,
        )
        return episode.replace(outcome=outcome, turns=turns, submission=submission, grade=grade)

    async def _grade_submission(self, task: Task, submission: str) -> Grade:
        # The key omits the arm and the seed, so equal submissions always get equal grades.
        return await self._ledger.get_or_compute(
            f"{compute_grading_hash(task.digest, submission)}/grade",
            Grade,
            partial(task.grade_submission, submission, self._plugins.executor),
            # The tests may lack only a library, which the user can install before resuming.
            is_cacheable=lambda grade: grade.verdict != "no_tests",
        )

    def _get_stored_submission(self, task: Task, episode: Episode) -> str:
        """Return the submission. If it is a code block of a reply, select that block again."""
        mode, executed_turns = episode.outcome.mode, [t for t in episode.turns if t.observation]
        if mode in ("answer", "repair") and executed_turns:
            environment = self._plugins.create_environment(task, EpisodeConfig(mode=mode))
            if isinstance(environment, RepairEnvironment):
                last_turn = executed_turns[-1]
                action = environment.parse_reply(last_turn.candidates[last_turn.winner].reply)
                return action.text if action else ""
        return episode.submission

    async def make_episode_config(self, task: Task, policy: CachedModel) -> EpisodeConfig:
        """Resolve the run's options for one task and policy."""
        options = self._options
        mode = self._plugins.get_base_mode(task, options.mode)
        native_tools = options.tool_calls == "native"
        if mode == "shell" and options.tool_calls == "auto":
            native_tools = await policy.supports_tools()
        return EpisodeConfig(
            mode=mode,
            max_turns=options.max_turns,
            native_tools=native_tools,
            command_timeout=options.command_timeout,
            system_prompt=options.system_prompt_text,
        )


def make_error_episode(task: Task, arm: Arm, seed: int, error: InfrastructureError) -> Episode:
    """Return an episode that has the status `error`, no transcript and no reward."""
    outcome = Outcome(
        arm=arm,
        task_id=task.id,
        seed=seed,
        source=task.source,
        status="error",
        error=redact_secrets(str(error)),
        flag=error.flag if isinstance(error, UnsolvableTaskError) else None,
    )
    return Episode(outcome=outcome)


def _compute_cost_by_purpose(rollout: Rollout) -> dict[str, Usage]:
    """Split the cost. `kept` is one prompt plus the selected reply per turn, as if unbranched."""
    kept = sum(map(get_unbranched_usage, rollout.turns), Usage())
    policy_cost = rollout.policy.split_cost(rollout.policy.charged, kept)
    return policy_cost | {"judge": rollout.judge_model.charged}
