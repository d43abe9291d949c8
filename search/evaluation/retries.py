"""Measures and extrapolates what standard sampling resolves if it retries its failures."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from si2ca._search.evaluation.batch_scheduler import BudgetScheduler
from si2ca._search.evaluation.evaluator import EpisodeKey, EpisodeMetrics
from si2ca._search.evaluation.history import KEPT_TOKENS, FloatArray
from si2ca._search.evaluation.task_difficulty import (
    GRID_CONCENTRATIONS,
    GRID_MEANS,
    fit_concentration,
    fit_difficulty,
)
from si2ca._search.results import RetryBaseline, RetryPoint
from si2ca.core.interfaces.episode import Arm
from si2ca.core.metrics.intervals import Interval

MAX_SELECTED_ATTEMPTS = 8

_MAX_MODELED_ATTEMPTS = 64
# The fraction of the available tokens that each round of retries may use.
_ROUND_BUDGET_FRACTIONS = (0.7, 1)
_MIN_RETRIES_TO_CONTINUE = 12
_MIN_GRID_PROBABILITY = 1e-5
# Another attempt is selected while it resolves this fraction of what the first does, per cost.
_MIN_RELATIVE_MARGINAL_YIELD = 0.25


class RetryMeasurement:
    """The consecutive standard attempts at tasks that were not chosen by their outcomes."""

    def __init__(self, scheduler: BudgetScheduler) -> None:
        self._scheduler = scheduler
        self._tasks: list[int] = []

    def add_tasks(self, tasks: Sequence[int]) -> None:
        """Include the standard attempts at `tasks` in the measurement."""
        self._tasks += tasks

    async def run_retries(self, tasks: Sequence[int], max_retries: int, token_limit: float) -> None:
        """Retry the failures among the first attempts at `tasks`, at most `max_retries` a round."""
        scheduler, history = self._scheduler, self._scheduler.history
        episode_tokens = history.get_mean(KEPT_TOKENS)
        for attempt, fraction in enumerate(_ROUND_BUDGET_FRACTIONS, 1):
            attempts_by_task = {index: self._get_attempts(index) for index in tasks}
            failed_tasks = [
                index
                for index, attempts in attempts_by_task.items()
                if len(attempts) == attempt and not attempts[-1].resolved
            ]
            if failed_tasks:
                # Failed episodes are often the longest ones.
                failures = [attempts_by_task[index][-1].tokens for index in failed_tasks]
                episode_tokens = max(sum(failures) / len(failures), 1)
            count = scheduler.limit_task_count(
                min(len(failed_tasks), max_retries // attempt),
                episode_tokens,
                fraction * token_limit,
            )
            keys = [EpisodeKey(history.standard, index, attempt) for index in failed_tasks[:count]]
            await scheduler.run_batch(keys, "retries")
            token_limit -= count * episode_tokens
            if count < _MIN_RETRIES_TO_CONTINUE:
                break

    def fit_curve(self, similar_arms: Collection[Arm] = ()) -> "RetryCurve | None":
        """Return the model of all measured attempts, or None if there is none.

        The episodes of `similar_arms` on the other tasks show how much tasks differ in difficulty,
        which determines how quickly the gain of each further retry falls.
        """
        attempts_by_task = list(filter(None, map(self._get_attempts, self._tasks)))
        if not attempts_by_task:
            return None
        measured_tasks, similar_arms = set(self._tasks), set(similar_arms)
        other_counts: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        for key, metrics in self._scheduler.history.episodes.items():
            if metrics and key.task_index not in measured_tasks and key.arm in similar_arms:
                other_counts[key.task_index][not metrics.resolved] += 1
        return RetryCurve(attempts_by_task, fit_concentration(other_counts.values()))

    def _get_attempts(self, task_index: int) -> list[EpisodeMetrics]:
        history, attempts = self._scheduler.history, list[EpisodeMetrics]()
        for attempt in range(len(_ROUND_BUDGET_FRACTIONS) + 1):
            key = EpisodeKey(history.standard, task_index, attempt)
            if (metrics := history.episodes.get(key)) is None:
                break
            attempts.append(metrics)
            if metrics.resolved:
                break
        return attempts


class RetryCurve:
    """The posterior over the resolve rate and the cost of any number of attempts."""

    def __init__(
        self, attempts_by_task: Sequence[Sequence[EpisodeMetrics]], prior: FloatArray
    ) -> None:
        self._task_count = len(attempts_by_task)
        self._retry_count = sum(map(len, attempts_by_task)) - self._task_count
        probabilities = prior * fit_difficulty(
            (int(attempts[-1].resolved), len(attempts) - attempts[-1].resolved)
            for attempts in attempts_by_task
        )
        is_plausible = probabilities > _MIN_GRID_PROBABILITY * probabilities.max()
        self._probabilities = probabilities[is_plausible] / probabilities[is_plausible].sum()
        self._means = GRID_MEANS[is_plausible]
        self._concentrations = GRID_CONCENTRATIONS[is_plausible]
        first_cost = np.mean([attempts[0].cost for attempts in attempts_by_task])
        retry_costs = [episode.cost for attempts in attempts_by_task for episode in attempts[1:]]
        self._retry_cost_ratio = 1.0
        if first_cost and any(retry_costs):
            self._retry_cost_ratio = float(np.mean(retry_costs) / first_cost)
        self._rates, self._costs = self._compute_curves(0)

    def estimate_gain(self, cost_ratio: float, confidence: float = 0.95) -> Interval:
        """Return what retries add to the resolve rate for `cost_ratio` times the cost."""
        return self._summarize(self._interpolate_rates(cost_ratio) - self._means, confidence)

    def select_attempts(self, gain: float, cost_ratio: float, max_cost: float) -> int:
        """Return the attempts per task for an arm with `gain` and `cost_ratio`."""
        rates, costs = (self._probabilities @ values for values in self._compute_curves(gain))
        marginal_yields = np.diff(rates, prepend=0) / np.maximum(np.diff(costs, prepend=0), 1e-12)
        is_worthwhile = marginal_yields >= _MIN_RELATIVE_MARGINAL_YIELD * marginal_yields[0]
        is_selected = (is_worthwhile & (cost_ratio * costs <= max_cost))[:MAX_SELECTED_ATTEMPTS]
        return max(1, int(is_selected.cumprod().sum()))

    def build_baseline(self, cost_ratio: float | None) -> RetryBaseline:
        """Describe retries at `cost_ratio`, or at the cost of two attempts if it is None."""
        mean_costs = self._probabilities @ self._costs
        cost_ratio = cost_ratio or float(mean_costs[1])
        return RetryBaseline(
            cost_ratio=cost_ratio,
            resolve_rate=self._summarize(self._interpolate_rates(cost_ratio)),
            gain=self.estimate_gain(cost_ratio),
            tasks=self._task_count,
            retries=self._retry_count,
            curve=tuple(
                RetryPoint(
                    attempts=index + 1,
                    cost_ratio=mean_costs[index],
                    resolve_rate=self._summarize(self._rates[:, index]),
                )
                for index in range(MAX_SELECTED_ATTEMPTS)
            ),
        )

    def _compute_curves(self, gain: float) -> tuple[FloatArray, FloatArray]:
        """Return the resolve rates and the costs, by grid point and number of attempts."""
        means = (self._means + gain).clip(GRID_MEANS.min(), GRID_MEANS.max())[:, None]
        concentrations = self._concentrations[:, None]
        failure_counts = np.arange(_MAX_MODELED_ATTEMPTS)
        unresolved = (1 - means * concentrations / (concentrations + failure_counts)).cumprod(1)
        return 1 - unresolved, 1 + self._retry_cost_ratio * (unresolved.cumsum(1) - unresolved)

    def _interpolate_rates(self, cost_ratio: float) -> FloatArray:
        """Return each grid point's resolve rate when its last round retries only some tasks."""
        round_costs = np.maximum(np.diff(self._costs), 1e-12)
        completed_fractions = ((cost_ratio - self._costs[:, :-1]) / round_costs).clip(0, 1)
        rates: FloatArray = self._means + (completed_fractions * np.diff(self._rates)).sum(1)
        return rates

    def _summarize(self, values: FloatArray, confidence: float = 0.95) -> Interval:
        quantiles = (1 - confidence) / 2, (1 + confidence) / 2
        low, high = np.quantile(
            values, quantiles, weights=self._probabilities, method="inverted_cdf"
        )
        estimate = self._probabilities @ values
        return Interval(estimate=estimate, low=min(low, estimate), high=max(high, estimate))
