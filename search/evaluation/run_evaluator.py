"""The evaluator that runs real episodes in a run directory."""

import math
from collections.abc import Sequence

from si2ca._search.evaluation.evaluator import EpisodeKey, EpisodeMetrics, LoggedTurn
from si2ca._search.evaluation.turn_features import extract_logged_turns
from si2ca._search.options import SearchOptions
from si2ca.core.errors import RunStoppedError
from si2ca.core.interfaces.episode import Arm, Outcome
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.usage import Usage
from si2ca.core.runs.attempts import get_attempt_seed
from si2ca.core.runs.cost_meter import CostMeter
from si2ca.core.runs.run import EpisodeJob, Run
from si2ca.core.values import compute_hash

_RESERVED_PROMPT_TOKENS = 4096
# Finite, because an infinite value means that no budget is set.
_REMAINING_TOKENS_AT_ZERO_COST = 1e18
_MIN_FAILURES_TO_STOP = 3
_TESTS_METADATA_KEY = "confirmation_tests"


class RunEvaluator:
    """Implements `Evaluator` with a `Run`, and records the outcome of each episode."""

    def __init__(self, run: Run, tasks: Sequence[Task], options: SearchOptions) -> None:
        self.outcomes: dict[EpisodeKey, Outcome] = {}
        self.meter = CostMeter(options, run.plugins, [options.model])
        self._run = run
        self._tasks = tasks
        # Reserved from the budget, because the ledger rejects a request that could exceed it.
        self._max_request_usage = Usage(
            prompt=_RESERVED_PROMPT_TOKENS, generated=options.max_k * options.max_tokens
        )
        self._models = (
            run.plugins.get_model(options.model),
            run.plugins.get_judge_model(options.model),
        )

    async def run_episodes(
        self, keys: Sequence[EpisodeKey], stage: str
    ) -> list[EpisodeMetrics | None]:
        await self._run_jobs(keys, stage)
        if failed_keys := [key for key in keys if not self.outcomes[key].is_final]:
            await self._run_jobs(failed_keys, f"{stage}, failed episodes")
        for arm in dict.fromkeys(key.arm for key in failed_keys):
            self._check_failure_rate(arm)
        return [self._get_metrics(self.outcomes[key]) for key in keys]

    def get_turns(self, key: EpisodeKey) -> Sequence[LoggedTurn]:
        return extract_logged_turns(self._run.store.episode(self.outcomes[key]))

    def register_test(self, test_id: str) -> int:
        store = self._run.store
        test_ids: list[str] | None = store.get_metadata(_TESTS_METADATA_KEY)
        if test_ids is None:
            # A version that kept no list may have used the confirmation tasks already.
            result = store.get_metadata("result") or {}
            is_unlisted = result.get("best_guess") and "confidence" not in result
            test_ids = ["unlisted"] if is_unlisted else []
        test_id = compute_hash(test_id, *(task.id for task in self._tasks))
        if test_id not in test_ids:
            test_ids.append(test_id)
            store.put_metadata(_TESTS_METADATA_KEY, test_ids)
        return test_ids.index(test_id) + 1

    def get_remaining_tokens(self, step_id: str) -> float:
        options, store = self._run.options, self._run.store
        if options.budget_tokens is None and options.budget_money is None:
            return math.inf
        # The store retains the first value written to a key. A resumed search therefore reads the
        # usage that it originally had at this step, and makes the same decisions.
        key = f"{step_id}/spent"
        store.put_records({key: sum(self._run.ledger.spent.values(), Usage()).model_dump_json()})
        spent = Usage.model_validate_json(store.get_record(key) or "{}")
        remaining_tokens = math.inf
        if options.budget_tokens is not None:
            remaining_tokens = options.budget_tokens - spent.tokens - self._max_request_usage.tokens
        if options.budget_money is not None:
            # Priced separately: it is mostly generated tokens, which cost far more than average.
            reserved_cost = max(
                model.compute_price(self._max_request_usage) or 0 for model in self._models
            )
            remaining_cost = options.budget_money - (spent.money or 0) - reserved_cost
            affordable_tokens = _REMAINING_TOKENS_AT_ZERO_COST
            if spent.money:
                affordable_tokens = remaining_cost * spent.tokens / spent.money
            remaining_tokens = min(remaining_tokens, affordable_tokens)
        return max(remaining_tokens, 0)

    async def _run_jobs(self, episode_keys: Sequence[EpisodeKey], stage: str) -> None:
        seed = self._run.options.seed
        jobs = (
            EpisodeJob(self._tasks[index], arm, get_attempt_seed(seed, attempt))
            for arm, index, attempt in episode_keys
        )
        outcomes, stop_reason = await self._run.run_jobs(jobs, stage, len(episode_keys))
        if stop_reason:
            raise RunStoppedError(stop_reason)
        self.outcomes |= zip(episode_keys, outcomes, strict=True)

    def _check_failure_rate(self, arm: Arm) -> None:
        """Stop the run if more than half of the episodes of `arm` on solvable tasks failed."""
        outcomes = [outcome for outcome in self.outcomes.values() if outcome.arm == arm]
        outcomes = [outcome for outcome in outcomes if not outcome.flag] or outcomes
        failures = [outcome for outcome in outcomes if not outcome.is_final]
        if len(failures) >= _MIN_FAILURES_TO_STOP and 2 * len(failures) > len(outcomes):
            reason = failures[-1].error or f"the judge {arm.judge} was unavailable"
            raise RunStoppedError(
                f"{len(failures)} of {len(outcomes)} episodes of {arm.strategy} failed: {reason}"
            )

    def _get_metrics(self, outcome: Outcome) -> EpisodeMetrics | None:
        if not (outcome.is_final and outcome.graded):
            return None
        kept_usage, counts = outcome.cost["kept"], outcome.judge_counts
        return EpisodeMetrics(
            outcome.resolved,
            outcome.turns,
            outcome.charged.tokens,
            kept_usage.tokens,
            self.meter.compute_cost(outcome),
            self.meter.compute_cost(outcome.replace(cost={"kept": kept_usage})),
            decided_turns=outcome.count_decisions("score_comparison"),
            tied_turns=outcome.count_decisions("random_tie"),
            unparsed_turns=outcome.count_decisions("parse_fallback"),
            judge_gain=counts.selected_resolved - counts.random_resolved,
            oracle_gain=counts.oracle_resolved - counts.random_resolved,
        )
