"""The search loop: baselines, cycles of proposal and paired comparison, then confirmation."""

import math
from collections.abc import Callable, Sequence

from si2ca._search.confirmation import run_confirmation
from si2ca._search.evaluation.batch_scheduler import BudgetScheduler
from si2ca._search.evaluation.evaluator import EpisodeKey, Evaluator, LoggedTurn
from si2ca._search.evaluation.history import KEPT_TOKENS, EpisodeHistory
from si2ca._search.evaluation.objective import Objective
from si2ca._search.evaluation.retries import RetryMeasurement
from si2ca._search.options import SearchOptions
from si2ca._search.proposal.arm_pool import ArmPool
from si2ca._search.proposal.llm_proposer import LlmProposer
from si2ca._search.results import Cycle, Origin, SearchSummary, SelectionResult
from si2ca._search.screening.turn_log import TurnLog
from si2ca._search.space import CONTROL_JUDGE, SearchSpace
from si2ca._search.summary import decide_outcome
from si2ca._search.surrogate.design import allocate_blocks, select_pair
from si2ca._search.surrogate.leaderboard import build_leaderboard, summarize_cycle
from si2ca._search.surrogate.model import SurrogateModel
from si2ca._search.surrogate.posterior import summarize_samples
from si2ca.core.errors import BudgetExceededError, RunStoppedError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.plugin import get_spec_name

_PROBE_TASK_COUNT = 2
_MIN_BUDGET_EPISODES = 30
# Every baseline and required arm runs on this many tasks, which measures its cost.
_TRIAL_TASK_COUNT = 8
_MAX_LOGGED_EPISODES, _MAX_LOGGED_TURNS = 60, 2000
_MIN_BATCH_TASKS, _MAX_BATCHES_PER_CYCLE = 12, 4
# A cycle runs a pair per two selection tasks, or up to one per task if that can locate an effect.
_MIN_TASKS_TO_LOCATE, _MIN_PAIRS_TO_LOCATE = 60, 120
_MAX_RETRY_TASKS = 300
# Fractions of the total budget.
_CONFIRMATION_FRACTION, _TRIAL_FRACTION, _LOG_FRACTION, _RETRY_FRACTION = 0.22, 0.1, 0.08, 0.2
# The expected regret, in resolve rate, that justifies a cycle's pairs or an unplanned cycle.
_MIN_REGRET_FOR_PAIRS, _MIN_REGRET_FOR_EXTRA_CYCLE = 0.001, 0.005


class SearchLoop:
    """One search. It is deterministic given its options and the outcomes of its episodes."""

    def __init__(
        self,
        evaluator: Evaluator,
        space: SearchSpace,
        options: SearchOptions,
        split_sizes: tuple[int, int],
        llm_proposer: LlmProposer | None = None,
    ) -> None:
        """`split_sizes` counts the selection tasks (indexed first) and the confirmation tasks."""
        task_count = sum(split_sizes)
        self._selection_tasks = range(split_sizes[0])
        self._confirmation_tasks = range(split_sizes[0], task_count)
        self._standard = self._incumbent = space.plugins.create_baseline_arm(options.model)
        self._history = EpisodeHistory(self._standard)
        self._scheduler = BudgetScheduler(evaluator, self._history)
        self._retries = RetryMeasurement(self._scheduler)
        self._objective = Objective(options)
        self._space = space
        self._options = options
        self._llm_proposer = llm_proposer
        self._last_cycle = options.cycles or 2 + (task_count > 100) + (task_count > 400)
        self._max_cycles = options.cycles or (5 if task_count > 100 else 2)
        self._budget_tokens = math.inf
        self._origins: dict[Arm, Origin] = {}
        self._cycles: list[Cycle] = []
        self.leaderboard: dict[Arm, SelectionResult] = {}
        """The result of every arm, best first, at the end of the last finished cycle."""
        self._fit_turn_log(self._standard)

    async def run(
        self,
        initial_strategies: Sequence[str] = (),
        on_cycle_end: Callable[[Cycle], None] = lambda cycle: None,
    ) -> SearchSummary:
        """Run all cycles, then confirm the best candidate.

        Args:
            initial_strategies: Specs of strategies to evaluate in the first cycle.
            on_cycle_end: Called with the record of each finished cycle.

        Returns:
            The summary. If the run stopped early, its `stopped` field gives the reason.
        """
        candidate = stop_reason = None
        try:
            while self._space.judges and (number := len(self._cycles)) <= self._last_cycle:
                known_arms = set(self._history.arms)
                if number == 0:
                    await self._run_baselines()
                else:
                    await self._run_cycle(number, initial_strategies)
                cycle = await self._finish_cycle(number, known_arms)
                emit_event("cycle", message=f"cycle {number}: {cycle.lesson}")
                on_cycle_end(cycle)
                self._last_cycle += number == self._last_cycle and self._needs_extra_cycle()
            candidate = next(iter(self.pool.rank_eligible_arms(self._model.predict())), None)
            await run_confirmation(
                self._scheduler, self._model, self._retries, candidate, self._confirmation_tasks
            )
        except RunStoppedError as error:
            stop_reason = str(error)
        outcome_fields = decide_outcome(
            self._scheduler.evaluator,
            self._model,
            self._space,
            self._options,
            candidate,
            self._confirmation_tasks,
            self._retries.fit_curve(self._model.find_arms_similar_to_standard()),
            is_stopped=stop_reason is not None,
        )
        return SearchSummary(
            **outcome_fields,
            selection=tuple(self.leaderboard.values()),
            cycles=tuple(self._cycles),
            left_out=self._explain_untried_strategies(stop_reason) | self._space.exclusion_reasons,
            cut_by_budget=self._scheduler.limited_by_budget,
            stopped=stop_reason,
        )

    async def _run_baselines(self) -> None:
        """Run cycle 0: `full` with each judge, then the best judge's turn log."""
        space, tasks = self._space, self._selection_tasks
        full_arms = [self._create_arm("full", judge.make_spec({})) for judge in space.judges]
        has_budget = math.isfinite(self._scheduler.get_remaining_tokens())
        if self._options.judge and len(tasks) <= 4 * _TRIAL_TASK_COUNT and not has_budget:
            # With few tasks, known judges and no budget, one batch is faster than three.
            arms = [*map(self._widen_arm, full_arms), *full_arms]
            await self._run_arms(arms, tasks[:_TRIAL_TASK_COUNT], "baselines")
        # A small probe measures the cost of an episode and detects unparsable judge replies.
        await self._run_arms(full_arms, tasks[:_PROBE_TASK_COUNT], "trying judges")
        self._budget_tokens = self._scheduler.get_remaining_tokens()
        if self._budget_tokens < _MIN_BUDGET_EPISODES * self._history.get_mean(KEPT_TOKENS):
            raise BudgetExceededError(
                f"the remaining budget covers fewer than {_MIN_BUDGET_EPISODES} episodes after "
                "reserving one request of maximum length; raise --budget-tokens or "
                "--budget-money, or lower --max-tokens"
            )
        self._fit_turn_log(full_arms[0])
        await self._run_trials(self.pool.filter_by_judge(full_arms), "comparing judges")
        for arm in self._model.predict().rank_arms(self.pool.filter_by_judge(full_arms))[:1]:
            log_arm = self._widen_arm(arm)
            count = min(max(_TRIAL_TASK_COUNT, len(tasks) // 4), _MAX_LOGGED_EPISODES)
            token_limit = _LOG_FRACTION * self._budget_tokens
            await self._run_arms([log_arm], tasks[:count], "baselines", token_limit)
            self._fit_turn_log(log_arm if self._history.get_episodes(log_arm) else arm)
        if self._objective.is_yield:
            token_limit = _RETRY_FRACTION * self._budget_tokens / 2
            retry_tasks = await self._run_arms(
                [], tasks[:_MAX_RETRY_TASKS], "standard", token_limit
            )
            self._retries.add_tasks(retry_tasks)
            await self._retries.run_retries(retry_tasks, _MAX_RETRY_TASKS, token_limit)
            self._objective.set_retry_curve(self._retries.fit_curve())

    async def _run_cycle(self, number: int, initial_strategies: Sequence[str]) -> None:
        """Propose arms, then run the pairs that the surrogate model learns most from."""
        stage = f"cycle {number} of {self._last_cycle}"
        reserved_tokens = self._get_reserved_tokens(self._last_cycle - number)
        specs: dict[Origin, Sequence[str]] = {"logs": initial_strategies}
        if self._llm_proposer and self._space.allows_any_rules:
            best_arms = self.pool.filter_by_judge(self.leaderboard)[:1]
            specs["model"] = await self._llm_proposer.propose_strategies(
                self._cycles, self._history, best_arms
            )
        self.pool.rebuild(number, self._incumbent, specs)
        await self._run_trials(self.pool.select_required_arms(), f"{stage}, new strategies")

        task_count = len(self._selection_tasks)
        pair_count = math.ceil(task_count / 2)
        if task_count >= _MIN_TASKS_TO_LOCATE:
            pair_count = max(pair_count, min(task_count, _MIN_PAIRS_TO_LOCATE))
        batch_count = min(max(pair_count // _MIN_BATCH_TASKS, 1), _MAX_BATCHES_PER_CYCLE)
        is_undecided = self._estimate_regret() > _MIN_REGRET_FOR_PAIRS
        for remaining_batches in range(batch_count if is_undecided else 0, 0, -1):
            prediction = self._model.predict(self.pool.get_arms())
            if not (arms := self.pool.select_pairable_arms(prediction)):
                break
            pair = select_pair(prediction, [self._standard, *arms])
            available_tokens = self._scheduler.get_remaining_tokens() - reserved_tokens
            token_limit = available_tokens / remaining_batches
            await self._run_pair(pair, pair_count // batch_count, token_limit, f"{stage}, pairs")
        for leader in self.pool.rank_eligible_arms(self._model.predict(self.pool.get_arms()))[:1]:
            if leader not in self._history.arms and number == self._last_cycle:
                await self._run_trials([leader], f"{stage}, challenger")

    async def _finish_cycle(self, number: int, known_arms: set[Arm]) -> Cycle:
        """Record the cycle, and promote the best other arm if it is credibly better."""
        new_arms = [arm for arm in self._history.arms if arm not in known_arms]
        self._origins |= {arm: self.pool.origins.get(arm, "baseline") for arm in new_arms}
        self.leaderboard = build_leaderboard(self._model, self._origins)
        cycle = Cycle(
            number=number,
            tried=tuple(self.leaderboard[arm] for arm in new_arms if arm != self._standard),
            incumbent=self._incumbent.strategy,
        )
        prediction = self._model.predict()
        arms = [arm for arm in self.pool.rank_eligible_arms(prediction) if arm != self._incumbent]
        if number and arms:
            pair = arms[0], self._incumbent
            samples = prediction.sample_objectives()[:, [prediction.arms[arm] for arm in pair]]
            estimate = prediction.get_objective(pair[0]) - prediction.get_objective(pair[1])
            advantage = summarize_samples(samples[:, 0] - samples[:, 1], estimate)
            cycle = cycle.replace(
                challenger=self.leaderboard[pair[0]],
                advantage=advantage,
                promoted=advantage.low > 0,
            )
            self._incumbent = pair[0] if cycle.promoted else self._incumbent
        cycle = cycle.replace(lesson=summarize_cycle(cycle))
        if self._llm_proposer and number:
            cycle = cycle.replace(
                notes=await self._llm_proposer.write_notes([*self._cycles, cycle])
            )
        self._cycles.append(cycle)
        return cycle

    async def _run_trials(self, arms: Sequence[Arm], stage: str) -> None:
        """Run `arms` on the first few tasks, where standard sampling has run already."""
        if arms:
            reserved_tokens = _CONFIRMATION_FRACTION / 2 * self._budget_tokens
            token_limit = _TRIAL_FRACTION * self._budget_tokens
            if math.isfinite(token_limit):
                remaining_tokens = self._scheduler.get_remaining_tokens()
                token_limit = min(token_limit, remaining_tokens - reserved_tokens)
            await self._run_arms(
                arms, self._selection_tasks[:_TRIAL_TASK_COUNT], stage, token_limit
            )

    async def _run_arms(
        self, arms: Sequence[Arm], tasks: range, stage: str, token_limit: float = math.inf
    ) -> range:
        """Run the first attempts of `arms` and of standard sampling. Return the tasks that fit."""
        arms = [*arms, self._standard]
        task_tokens = self._model.estimate_task_tokens(arms)
        tasks = tasks[: self._scheduler.limit_task_count(len(tasks), task_tokens, token_limit)]
        await self._run_batch([EpisodeKey(arm, index) for index in tasks for arm in arms], stage)
        return tasks

    async def _run_pair(
        self, pair: tuple[Arm, Arm], task_count: int, token_limit: float, stage: str
    ) -> None:
        task_tokens = self._model.estimate_task_tokens(pair)
        task_count = self._scheduler.limit_task_count(task_count, task_tokens, token_limit)
        blocks = allocate_blocks(self._history, self._selection_tasks, task_count)
        await self._run_batch([EpisodeKey(arm, *block) for block in blocks for arm in pair], stage)

    async def _run_batch(self, keys: Sequence[EpisodeKey], stage: str) -> None:
        """Run episodes, then exclude the judges that never decide or are mostly unparsable."""
        await self._scheduler.run_batch(keys, stage)
        for judge, reason in self._history.find_ineffective_judges().items():
            if self._space.contains_judge(judge) and get_spec_name(judge) != CONTROL_JUDGE:
                self._space.exclude_judge(judge, reason)
                emit_event("judge_dropped", message=f"excluded the judge {judge}: {reason}")

    def _fit_turn_log(self, arm: Arm) -> None:
        """Rebuild the surrogate model so that it profiles strategies on the turns of `arm`."""
        turns: list[LoggedTurn] = []
        for key in list(self._history.get_episodes(arm))[:_MAX_LOGGED_EPISODES]:
            turns += self._scheduler.evaluator.get_turns(key)
            if len(turns) >= _MAX_LOGGED_TURNS:
                break
        installed_specs = [subspace.make_spec({}) for subspace in self._space.strategies]
        self._model = SurrogateModel(
            self._history,
            TurnLog(turns),
            self._space.get_strategy,
            self._objective,
            installed_specs,
        )
        self.pool = ArmPool(self._space, self._model, self._options)

    def _widen_arm(self, full_arm: Arm) -> Arm:
        """Return the arm with k=`max_k`, which shows an effect best, if it may be selected."""
        arm = self._space.create_arm(f"full:k={self._options.max_k}", full_arm.judge)
        return arm if arm and self._space.contains_arm(arm) else full_arm

    def _create_arm(self, strategy: str, judge: str) -> Arm:
        return self._space.plugins.create_arm(strategy, judge, self._options.model)

    def _needs_extra_cycle(self) -> bool:
        """Return whether judging has an effect, and where is still too uncertain to stop."""
        return (
            self._last_cycle < self._max_cycles
            and math.isinf(self._budget_tokens)
            and self._model.predict().has_probable_effect
            and self._estimate_regret() > _MIN_REGRET_FOR_EXTRA_CYCLE
        )

    def _estimate_regret(self) -> float:
        """Return how much perfect knowledge would raise the expected objective."""
        prediction = self._model.predict(self.pool.get_arms())
        arms = [self._standard, *self.pool.rank_eligible_arms(prediction)]
        samples = prediction.sample_objectives()[:, [prediction.arms[arm] for arm in arms]]
        return float(samples.max(1).mean() - samples.mean(0).max())

    def _get_reserved_tokens(self, later_cycle_count: int) -> float:
        """Return the tokens to keep for confirmation and for the cycles after the current one."""
        if math.isinf(self._budget_tokens):
            return 0
        confirmation_tokens = _CONFIRMATION_FRACTION * self._budget_tokens
        selection_tokens = self._scheduler.get_remaining_tokens() - confirmation_tokens
        return confirmation_tokens + selection_tokens * later_cycle_count / (later_cycle_count + 1)

    def _explain_untried_strategies(self, stop_reason: str | None) -> dict[str, str]:
        reason = "the surrogate model expected to learn more from other strategies"
        if stop_reason:
            reason = "the search stopped before it was tried"
        elif not self._space.judges:
            reason = "no judge is usable"
        elif self._scheduler.limited_by_budget:
            reason = "the budget did not cover it"
        return self.pool.explain_untried_strategies(reason)
