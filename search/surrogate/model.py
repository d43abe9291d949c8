"""A surrogate model that predicts the objective of any arm from the episodes of all arms.

One arm has too few episodes to be ranked on them alone. Under a hypothesis about the turns at which
judging helps, an arm's gain is proportional to how much it branches at those turns. The model is a
mixture of these hypotheses and of the hypothesis that judging has no effect.

The model chooses the experiments and the arm in `best.toml`. The verdict does not depend on it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from si2ca._search.evaluation.history import (
    COST,
    KEPT_COST,
    KEPT_TOKENS,
    RESOLVED,
    TOKENS,
    TURNS,
    EpisodeHistory,
    FloatArray,
)
from si2ca._search.evaluation.objective import Objective
from si2ca._search.screening.rule_space import convert_to_rules
from si2ca._search.screening.turn_log import StrategyProfile, TurnLog
from si2ca._search.surrogate.posterior import Likelihood, MixturePrior, Posterior
from si2ca._search.surrogate.prior import SurrogatePrior
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.rules import Rule

NO_EFFECT_PROBABILITY = 0.4

# The prior on the gain of `full` with k=2 if judging has an effect: probability, mean and std.
_EFFECT_SIZES = np.array([(0.62, 0.034, 0.016), (0.3, 0.083, 0.045), (0.08, 0.2, 0.12)])
# With several judge plugins, the probability that only one of them has the effect.
_SINGLE_JUDGE_PROBABILITY = 0.5
# The correlation of two arms' effects, if they differ in a plugin's options or in the plugin.
_JUDGE_CORRELATIONS, _STRATEGY_CORRELATIONS, _K_CORRELATION = (0.9, 0.4), (0.97, 0.93), 0.97
# The prior on the variance of a reward within a task, and its weight in pairs.
_PRIOR_NOISE_VARIANCE, _PRIOR_NOISE_WEIGHT = 0.13, 8
# An arm's measured cost and its extrapolated cost have equal weight at this many episodes.
_EXTRAPOLATED_COST_WEIGHT = 4
_SMALL_GAIN = 0.1
_IMPROBABLE = 0.1


class ArmGroup(NamedTuple):
    """Arms in one group differ only in the logged turns at which they branch."""

    judge: str
    strategy: str
    """Empty for a strategy that the turn log can replay."""
    max_k: int


class Prediction(NamedTuple):
    """The posterior over the objectives of `arms`."""

    arms: dict[Arm, int]
    """The index of each arm in the arrays. It includes every arm of the history."""
    posterior: Posterior
    penalties: FloatArray
    cost_ratios: FloatArray

    @property
    def has_probable_effect(self) -> bool:
        """Whether the hypothesis that judging has no effect is improbable."""
        return bool(self.posterior.component_probabilities[0] < _IMPROBABLE)

    def get_objective(self, arm: Arm) -> float:
        return float((self.posterior.means - self.penalties)[self.arms[arm]])

    def sample_objectives(self) -> FloatArray:
        return self.posterior.sample_gains() - self.penalties

    def rank_arms(self, arms: Sequence[Arm]) -> list[Arm]:
        """Sort `arms` by their expected objective, best first."""
        objectives = (self.posterior.means - self.penalties).round(9)
        return sorted(arms, key=lambda arm: -objectives[self.arms[arm]])


class SurrogateModel:
    """Predicts objectives from an episode history and each strategy's profile on logged turns."""

    def __init__(
        self,
        history: EpisodeHistory,
        log: TurnLog,
        get_strategy: Callable[[str], Strategy],
        objective: Objective,
        installed_specs: Sequence[str] = (),
    ) -> None:
        """The turns at which a strategy of `installed_specs` branches are a further hypothesis."""
        self.history = history
        self.log = log
        strategies = {spec: get_strategy(spec) for spec in installed_specs}
        masks = [
            log.profile_strategy(strategy).turn_gains > 0
            for spec, strategy in strategies.items()
            if not convert_to_rules(spec, strategy)
        ]
        self.prior = SurrogatePrior(log, masks)
        self.objective = objective
        self._get_strategy = get_strategy
        self._profiles: dict[str, StrategyProfile] = {}
        self._relative_gains: dict[str, FloatArray] = {}

    def get_profile(self, arm: Arm) -> StrategyProfile:
        """Return the cached profile of the arm's strategy on the turn log."""
        if arm.strategy not in self._profiles:
            strategy = self._get_strategy(arm.strategy)
            rules = convert_to_rules(arm.strategy, strategy)
            profile = self.log.profile_rules(rules) if rules else None
            self._profiles[arm.strategy] = profile = profile or self.log.profile_strategy(strategy)
            gains = self.prior.compute_relative_gains(profile.turn_gains)
            self._relative_gains[arm.strategy] = gains
        return self._profiles[arm.strategy]

    def get_group(self, arm: Arm) -> ArmGroup:
        profile = self.get_profile(arm)
        return ArmGroup(arm.judge, "" if profile.is_replayed else arm.strategy, profile.max_k)

    def find_inactive_arms(self) -> list[Arm]:
        """Return the arms that the log cannot replay, have run, and have never branched."""
        totals, kept_totals = map(self.history.sum_by_arm, (TOKENS, KEPT_TOKENS))
        return [
            arm
            for arm, index in self.history.arms.items()
            if 0 < totals[index] == kept_totals[index] and not self.get_profile(arm).is_replayed
        ]

    def predict(self, arms: Sequence[Arm] = (), resolve_rate_only: bool = False) -> Prediction:
        """Condition the prior on all episodes so far.

        Args:
            arms: The arms to predict in addition to those of the history.
            resolve_rate_only: Whether the gains exclude the penalty for longer episodes.
        """
        all_arms = list(dict.fromkeys([*self.history.arms, self.history.standard, *arms]))
        likelihood = self._compute_likelihood(resolve_rate_only)
        posterior = Posterior(self._build_mixture_prior(all_arms), likelihood)
        cost_ratios = self.estimate_ratios(all_arms)
        penalties = self.objective.compute_cost_penalties(cost_ratios)
        indices = {arm: index for index, arm in enumerate(all_arms)}
        return Prediction(indices, posterior, penalties, cost_ratios)

    def sample_residuals(self, prediction: Prediction) -> FloatArray:
        """Return what a reported interval adds to each of the samples of `prediction`."""
        turn_gains = np.array([self.get_profile(arm).turn_gains for arm in prediction.arms], float)
        turn_gains[[prediction.arms[arm] for arm in self.find_inactive_arms()]] = 0
        return prediction.posterior.sample_residuals(
            self.prior.compute_residual_loadings(turn_gains)
        )

    def find_arms_similar_to_standard(self) -> list[Arm]:
        """Return the arms of the history whose gain is small relative to the tasks' differences."""
        gains = self.predict(resolve_rate_only=True).posterior.means
        return [arm for arm, index in self.history.arms.items() if abs(gains[index]) < _SMALL_GAIN]

    def get_most_probable_rules(self, prediction: Prediction, count: int) -> list[Rule]:
        """Return the rules of the `count` hypotheses with the highest posterior probability."""
        components = prediction.posterior.component_probabilities[1:]
        probabilities = components.reshape(-1, len(self.prior.probabilities)).sum(0)
        order = np.argsort(-probabilities[: len(self.prior.rules)].round(9), kind="stable")
        return [self.prior.rules[index] for index in order[:count]]

    def estimate_ratios(self, arms: Sequence[Arm], in_tokens: bool = False) -> FloatArray:
        """Return each arm's cost, or tokens, divided by those of its selected candidates alone.

        This ratio is not affected by the lengths of the arm's tasks. It is extrapolated from the
        arms with the most similar judge, in proportion to the strategies' profiles.
        """
        history = self.history
        columns = (TOKENS, KEPT_TOKENS) if in_tokens else (COST, KEPT_COST)
        totals, kept_totals = map(history.sum_by_arm, columns)
        extra_totals = np.maximum(totals - kept_totals, 0)
        profile_totals = kept_totals * [self.get_profile(arm).cost for arm in history.arms]
        scales = {}
        for judge in {arm.judge for arm in arms}:
            # The high power gives almost all weight to the arms with the most similar judge.
            weights = (
                np.array(
                    [_correlate(judge, arm.judge, _JUDGE_CORRELATIONS) for arm in history.arms]
                )
                ** 16
            )
            profile_total = weights @ profile_totals
            scales[judge] = weights @ extra_totals / profile_total if profile_total else 1
        prior_total = _EXTRAPOLATED_COST_WEIGHT * history.get_mean(columns[1])
        ratios = []
        for arm in arms:
            extra_ratio = scales[arm.judge] * self.get_profile(arm).cost
            if (index := history.arms.get(arm)) is not None:
                extra_total = extra_totals[index] + prior_total * extra_ratio
                extra_ratio = extra_total / (kept_totals[index] + prior_total)
            ratios.append(1 + extra_ratio)
        return np.array(ratios)

    def estimate_task_tokens(self, arms: Sequence[Arm]) -> float:
        """Return the expected tokens of one episode of each of `arms`, in total."""
        ratios = self.estimate_ratios(arms, in_tokens=True)
        return float(ratios.sum()) * self.history.get_mean(KEPT_TOKENS)

    def _compute_likelihood(self, resolve_rate_only: bool) -> Likelihood:
        """Return the likelihood of the rewards' deviations from the mean of their block."""
        history, (metrics, arm_indices, block_indices) = self.history, self.history.table
        rewards = metrics[:, RESOLVED]
        if not resolve_rate_only:
            weights = {TURNS: self.objective.turn_weight, KEPT_COST: self.objective.cost_weight}
            for column, weight in weights.items():
                rewards = rewards - weight * metrics[:, column] / history.get_mean(column)
        block_weights = np.array(history.block_weights)
        incidence = np.zeros((len(block_weights), len(history.arms)))
        incidence[block_indices, arm_indices] = 1
        sizes = np.maximum(incidence.sum(1), 1)
        block_means = np.bincount(block_indices, rewards, len(sizes)) / sizes
        deviations = rewards - block_means[block_indices]
        variance = (deviations @ deviations + _PRIOR_NOISE_VARIANCE * _PRIOR_NOISE_WEIGHT) / (
            block_weights @ (sizes - 1) + _PRIOR_NOISE_WEIGHT
        )
        information = np.diag(block_weights @ incidence)
        information -= incidence.T * (block_weights / sizes) @ incidence
        score = np.bincount(arm_indices, deviations, len(history.arms))
        return Likelihood(information / variance, score / variance)

    def _build_mixture_prior(self, arms: Sequence[Arm]) -> MixturePrior:
        """Return the no-effect component, then one per effect size, set of judges and rule."""
        branching_groups = [self.get_group(arm) for arm in arms if arm != self.history.standard]
        groups = list(dict.fromkeys(branching_groups)) or [self.get_group(self.history.standard)]
        indices = {group: index for index, group in enumerate(groups)}
        group_indices = np.array([indices.get(self.get_group(arm), 0) for arm in arms])
        skills = self.history.estimate_judge_skills()
        features = np.array(
            [self._relative_gains[arm.strategy] * skills.get(arm.judge, 1) for arm in arms]
        ).T
        features[:, [arms.index(arm) for arm in self.find_inactive_arms()]] = 0
        rule_probabilities = self.prior.probabilities
        judge_names = np.array([get_spec_name(group.judge) for group in groups])
        if len(plugin_names := np.unique(judge_names)) > 1:
            masks = judge_names[group_indices] == plugin_names[:, None]
            features = np.concatenate([features, *(features * mask for mask in masks)])
            shares = [_SINGLE_JUDGE_PROBABILITY / len(masks)] * len(masks)
            rule_probabilities = np.outer([1 - sum(shares), *shares], rule_probabilities).ravel()
        size_probabilities, means, stds = _EFFECT_SIZES.T
        probabilities = np.kron(size_probabilities, rule_probabilities)
        return MixturePrior(
            np.append(NO_EFFECT_PROBABILITY, (1 - NO_EFFECT_PROBABILITY) * probabilities),
            np.vstack([np.zeros(len(arms)), *[features] * len(means)]),
            np.append(0, means.repeat(len(features))),
            np.append(0, stds.repeat(len(features))),
            group_indices,
            np.array([[_correlate_groups(group, other) for other in groups] for group in groups]),
            np.append(-1, np.tile(np.arange(len(features)), len(means))),
        )


def _correlate_groups(group: ArmGroup, other: ArmGroup) -> float:
    return (
        _correlate(group.judge, other.judge, _JUDGE_CORRELATIONS)
        * _correlate(group.strategy, other.strategy, _STRATEGY_CORRELATIONS)
        * (1 if group.max_k == other.max_k else _K_CORRELATION)
    )


def _correlate(spec: str, other_spec: str, correlations: tuple[float, float]) -> float:
    """Return 1 for equal specs, else the first correlation if they name the same plugin."""
    if spec == other_spec:
        return 1
    return correlations[get_spec_name(spec) != get_spec_name(other_spec)]
