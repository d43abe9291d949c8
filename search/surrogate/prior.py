"""The surrogate model's hypotheses. Each says that judging helps only where one rule matches."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from si2ca._search.evaluation.history import FloatArray
from si2ca._search.screening.phases import find_phase_axes
from si2ca._search.screening.ranking import get_simple_rules
from si2ca._search.screening.rule_space import AGREEMENT_CONDITION
from si2ca._search.screening.turn_log import TurnLog
from si2ca.core.rules import Rule

# The probability that an effect is spread over all turns, and how the rest is divided.
_ALL_TURNS_PROBABILITY = 0.29
_AXIS_WEIGHTS, _CONDITION_WEIGHT = {"mutations": 0.5, "turn": 0.3}, 0.03
# A window's weight is this value to the power of the fraction of the phases that it covers.
_FULL_WIDTH_WEIGHT = 0.001
_EXTRA_MASK_WEIGHT = 0.1
_MAX_COMPOUND_RULES, _COMPOUND_RULE_WEIGHT = 8, 1e-4
# Margins move at most this much of the rest, and half of that at the given Bayes factor.
_MAX_MARGIN_SHARE, _MARGIN_BAYES_FACTOR = 0.5, 50
_MAX_LOG_EVIDENCE = 500
# The prior std of the part of `full`'s gain that no hypothesis explains.
_RESIDUAL_STD = 0.02


class SurrogatePrior:
    """A distribution over all turns, windows of phases, conditions, and pairs of conditions.

    The judge's margins only raise the probability of some rules, so rewards can override a judge
    whose large margins do not raise the resolve rate.
    """

    def __init__(self, log: TurnLog, extra_masks: Sequence[NDArray[np.bool_]] = ()) -> None:
        """Each of `extra_masks` is a hypothesis that has no rule. These follow the rules'."""
        self.axes = find_phase_axes(log)
        self._log = log
        self._indices_by_mask: dict[bytes, int] = {}
        self._weights: list[float] = []
        self.rules: list[Rule] = []
        """The first rule matches every turn."""
        self._add_rule(Rule(), 0)
        for axis in self.axes:
            window_weights = {
                axis.make_rule(window): _FULL_WIDTH_WEIGHT ** (len(window) / axis.phase_count)
                for window in axis.get_windows()
            }
            scale = _AXIS_WEIGHTS[axis.counter] / sum(window_weights.values())
            for rule, weight in window_weights.items():
                self._add_rule(rule, scale * weight)
        simple_rules = [rule for rule in get_simple_rules().values() if self._is_partial(rule)]
        phase_counters = ("turn", "mutations")
        single_rules = [
            rule
            for rule in simple_rules
            if len(rule.conditions) == 1 and rule.conditions[0].feature not in phase_counters
        ]
        agreement_rule = Rule(conditions=(AGREEMENT_CONDITION,))
        single_rules += filter(self._is_partial, [agreement_rule])
        for rule in single_rules:
            self._add_rule(rule, _CONDITION_WEIGHT)
        compound_rules = [rule for rule in simple_rules if len(rule.conditions) > 1]
        evidence = _compute_evidence(self._get_masks(compound_rules), log.margins)
        for index in np.argsort(-evidence, kind="stable")[:_MAX_COMPOUND_RULES]:
            if evidence[index] > -np.log(_COMPOUND_RULE_WEIGHT):
                self._add_rule(compound_rules[index], _COMPOUND_RULE_WEIGHT)

        extra_masks = [mask for mask in extra_masks if mask.any() and not mask.all()]
        self._weights += [_EXTRA_MASK_WEIGHT] * len(extra_masks)
        masks = np.vstack([self._get_masks(self.rules), *extra_masks])
        self._turn_weights = masks / np.maximum(masks.sum(1, keepdims=True), 1)
        evidence = _compute_evidence(masks, log.margins)
        if agreement_rule in self.rules:
            evidence[self.rules.index(agreement_rule)] = 0
        self.probabilities = self._compute_probabilities(evidence)

    def compute_relative_gains(self, turn_gains: FloatArray) -> FloatArray:
        """Return a strategy's gain divided by that of `full`, under each hypothesis."""
        gains: FloatArray = self._turn_weights @ turn_gains
        return gains

    def compute_residual_loadings(self, turn_gains: FloatArray) -> FloatArray:
        """Return the std that each phase's residual effect adds to the gain of each strategy.

        A hypothesis gives exactly no gain outside its rule, which is too certain for an interval.
        Each phase, and the set of all turns, therefore has an independent effect of its own.

        Args:
            turn_gains: One row per strategy.
        """
        rules = [Rule(), *(rule for axis in self.axes for rule in axis.make_phase_rules())]
        masks = self._get_masks(rules)
        scales = np.sqrt(np.maximum(masks.sum(1) * len(self._log) * (len(self.axes) + 1), 1))
        loadings: FloatArray = _RESIDUAL_STD * (turn_gains @ masks.T) / scales
        return loadings

    def _is_partial(self, rule: Rule) -> bool:
        return 0 < int(self._log.match_rule(rule).sum()) < len(self._log)

    def _get_masks(self, rules: list[Rule]) -> FloatArray:
        masks = np.array([self._log.match_rule(rule) for rule in rules], dtype=float)
        return masks.reshape(len(rules), len(self._log))

    def _add_rule(self, rule: Rule, weight: float) -> None:
        """Add `weight` to the first rule that matches the same logged turns as `rule`."""
        mask_bytes = self._log.match_rule(rule).tobytes()
        index = self._indices_by_mask.setdefault(mask_bytes, len(self.rules))
        if index == len(self.rules):
            self.rules.append(rule)
            self._weights.append(0)
        self._weights[index] += weight

    def _compute_probabilities(self, evidence: FloatArray) -> FloatArray:
        if len(self._weights) == 1:
            return np.ones(1)
        weights = np.array(self._weights) / sum(self._weights)
        scale = _MAX_LOG_EVIDENCE / max(evidence.max(), _MAX_LOG_EVIDENCE)
        margin_weights = weights * np.exp(scale * evidence)
        bayes_factor = margin_weights.sum()
        margin_share = _MAX_MARGIN_SHARE * bayes_factor / (bayes_factor + _MARGIN_BAYES_FACTOR)
        probabilities: FloatArray = (1 - _ALL_TURNS_PROBABILITY) * (
            (1 - margin_share) * weights + margin_share * margin_weights / bayes_factor
        )
        probabilities[0] += _ALL_TURNS_PROBABILITY
        return probabilities


def _compute_evidence(masks: FloatArray, margins: FloatArray) -> FloatArray:
    """Return the log-likelihood ratio that margins are larger inside each mask than outside it."""
    if not margins.any() or not margins.std():
        return np.zeros(len(masks))
    standard_errors = np.sqrt(masks.sum(1) * (1 - masks.mean(1))) * margins.std()
    z_scores: FloatArray = masks @ (margins - margins.mean()) / np.maximum(standard_errors, 1e-6)
    evidence: FloatArray = np.maximum(z_scores, 0).round(6) ** 2 / 2
    return evidence
