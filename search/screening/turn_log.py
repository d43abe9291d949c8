"""Evaluates rules and strategies on logged turns, without calling a model."""

from collections.abc import Sequence
from statistics import NormalDist, median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from si2ca._search.evaluation.evaluator import LoggedTurn
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.rules import COUNTER_NAMES, Rule

# Blom's approximation of the expected maximum of k normal samples, relative to k=2, indexed by k.
_EXPECTED_MAXIMUM = np.array(
    [0] + [NormalDist().inv_cdf((k - 0.375) / (k + 0.25)) for k in range(1, 65)]
)
_EXPECTED_MAXIMUM /= _EXPECTED_MAXIMUM[2]
# Models the diminishing returns of more judge samples.
_JUDGE_SAMPLES_EXPONENT = 0.2
# The expected gain of a strategy that cannot be replayed, relative to always sampling its `k`.
_ADAPTIVE_STRATEGY_GAIN = 0.8


class StrategyProfile(NamedTuple):
    """A strategy's decisions on a turn log, relative to `full` with k=2."""

    signature: bytes
    """Equal for strategies that make the same decision at every logged turn."""
    max_k: int
    turn_gains: NDArray[np.float64]
    """The strategy's expected gain at each turn, where that of two candidates is 1."""
    cost: float
    """The strategy's extra tokens, as a fraction of the log's."""
    is_replayed: bool
    """False if the log lacks what the strategy reads, so that the other fields are assumptions."""


class TurnLog:
    """Logged turns, stored as one array per feature."""

    def __init__(self, turns: Sequence[LoggedTurn]) -> None:
        self._turns = turns
        self.features: dict[str, NDArray[Any]] = {
            name: np.array([getattr(turn.progress, name) for turn in turns])
            for name in COUNTER_NAMES
        }
        self.features["writes"] = np.array([turn.draft.writes for turn in turns])
        self.features["invalid"] = np.array([turn.draft.command is None for turn in turns])
        self.features["agreement"] = np.array([turn.agreement for turn in turns])
        # None becomes NaN, which satisfies no condition.
        self.features["entropy"] = np.array([turn.draft.mean_entropy for turn in turns], float)
        self.extra_tokens = np.array([turn.extra_tokens for turn in turns], dtype=float)
        self.margins = np.array([turn.margin for turn in turns], dtype=float)
        self.judge_samples = round(median([turn.samples for turn in turns if turn.samples] or [0]))
        """The median number of judge samples per candidate, or 0 if the judge does not sample."""
        self._cost_fractions = _normalize_weights(self.extra_tokens)

    def __len__(self) -> int:
        return len(self._turns)

    def match_rule(self, rule: Rule) -> NDArray[np.bool_]:
        """Return the mask of the turns that satisfy all conditions of `rule`."""
        mask = np.ones(len(self), dtype=bool)
        for condition in rule.conditions:
            mask &= condition.is_satisfied(self.features)
        return mask

    def profile_rules(self, rules: Sequence[Rule]) -> StrategyProfile | None:
        """Apply the first matching rule at every logged turn. Return None if one tests entropy."""
        if uses_entropy(rules):
            return None
        k, sample_counts = np.ones(len(self), dtype=int), np.zeros(len(self), dtype=int)
        for rule in reversed(rules):
            mask = self.match_rule(rule)
            k[mask], sample_counts[mask] = rule.k, rule.samples or self.judge_samples
        return self._build_profile(k, sample_counts, is_replayed=True)

    def profile_strategy(self, strategy: Strategy) -> StrategyProfile:
        """Call `plan` and `widen` on every logged turn, as the rollout loop does."""
        plan, widen, k_values, sample_counts = strategy.plan, strategy.widen, [], []
        for turn in self._turns:
            branch = plan(turn.progress)
            widened_branch = widen(turn.progress, turn.draft)
            if widened_branch is not None and widened_branch.k > branch.k:
                branch = widened_branch
            k_values.append(branch.k)
            sample_counts.append(branch.samples or self.judge_samples)
        k, samples = np.array(k_values, dtype=int), np.array(sample_counts, dtype=int)
        if not (strategy.needs_logprobs or type(strategy).resample is not Strategy.resample):
            return self._build_profile(k, samples, is_replayed=True)
        # The log has no log probabilities and too few candidates to replay this strategy.
        declared_k = getattr(strategy, "k", None)
        k = np.maximum(
            k, min(declared_k, len(_EXPECTED_MAXIMUM) - 1) if isinstance(declared_k, int) else 2
        )
        profile = self._build_profile(k, samples, is_replayed=False)
        return profile._replace(
            signature=f"{type(strategy)} {strategy.digest}".encode(),
            turn_gains=_ADAPTIVE_STRATEGY_GAIN * profile.turn_gains,
        )

    def _build_profile(
        self, k: NDArray[np.integer], sample_counts: NDArray[np.integer], is_replayed: bool
    ) -> StrategyProfile:
        sample_ratios = (k > 1) * (
            sample_counts / self.judge_samples if self.judge_samples else 1.0
        )
        return StrategyProfile(
            signature=k.tobytes() + sample_ratios.tobytes(),
            max_k=int(k.max(initial=1)),
            turn_gains=_EXPECTED_MAXIMUM[k] * sample_ratios**_JUDGE_SAMPLES_EXPONENT,
            cost=float(self._cost_fractions @ (k / 2 * sample_ratios)),
            is_replayed=is_replayed,
        )


def uses_entropy(rules: Sequence[Rule]) -> bool:
    """Return whether a rule tests `entropy`, which the episodes of `full` do not record."""
    return any(condition.feature == "entropy" for rule in rules for condition in rule.conditions)


def _normalize_weights(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale `values` to sum to 1. If they sum to 0, return the uniform distribution."""
    total = values.sum()
    return values / total if total > 0 else np.full(len(values), 1 / max(len(values), 1))
