"""Decides what `best.toml` contains and what a search may claim."""

import math
from typing import Any

from si2ca._search.confirmation import (
    compare_with_standard,
    estimate_required_tasks,
    get_confidence,
    get_verdict,
)
from si2ca._search.evaluation.evaluator import Evaluator
from si2ca._search.evaluation.retries import RetryCurve
from si2ca._search.options import SearchOptions
from si2ca._search.results import ArmResult, Verdict
from si2ca._search.screening.rule_space import format_rules_spec
from si2ca._search.space import SearchSpace
from si2ca._search.surrogate.leaderboard import estimate_phase_effects
from si2ca._search.surrogate.model import SurrogateModel
from si2ca.core.interfaces.episode import Arm
from si2ca.core.values import compute_hash

# The posterior probability of a positive objective above which the candidate is selected. It is
# higher for `yield`, where a wrong choice loses all that retries would have gained.
_MIN_PROBABILITY_TO_BRANCH = {"single-attempt": 0.5, "yield": 0.8}


def decide_outcome(
    evaluator: Evaluator,
    model: SurrogateModel,
    space: SearchSpace,
    options: SearchOptions,
    candidate: Arm | None,
    tasks: range,
    retry_curve: RetryCurve | None,
    is_stopped: bool,
) -> dict[str, Any]:
    """Return the fields of a `SearchSummary` that describe its outcome.

    The verdict uses only the confirmation `tasks`. The selected arm uses all episodes.
    """
    standard = selected_arm = model.history.standard
    model.objective.set_retry_curve(retry_curve)
    fields: dict[str, Any] = dict.fromkeys(
        ("best_guess", "standard", "tasks_needed", "gain_to_detect")
    )
    verdict: Verdict = "no detectable difference"
    result: ArmResult | None = None
    expected_gain, expected_cost_ratio = 0.0, 1.0
    if candidate is not None:
        result, confidence = compare_with_standard(model, candidate, tasks), 0.95
        # A stopped search makes no claim, so that its resume is not a second test.
        if not is_stopped:
            confidence = get_confidence(evaluator.register_test(_hash_test(result, options)))
            result = compare_with_standard(model, candidate, tasks, confidence)
            verdict = get_verdict(result, model.objective.is_yield)
        prediction = model.predict([candidate])
        index = prediction.arms[candidate]
        probability = float((prediction.sample_objectives()[:, index] > 0).mean())
        if _should_branch(result, verdict, probability, options):
            selected_arm = candidate
            expected_gain = prediction.posterior.means[index]
            expected_cost_ratio = prediction.cost_ratios[index]
        fields |= {
            "best_guess": result,
            "standard": compare_with_standard(model, standard, tasks),
            "confidence": confidence,
            "probability_better": probability,
            "phase_effects": estimate_phase_effects(
                model,
                lambda rule: space.create_arm(format_rules_spec((rule,)), candidate.judge),
                model.get_profile(candidate).max_k,
            ),
        }
        if result.tasks and verdict == "no detectable difference":
            required = estimate_required_tasks(result, confidence)
            fields["tasks_needed"], fields["gain_to_detect"] = required
    if retry_curve is not None:
        fields["retry_baseline"] = retry_curve.build_baseline(result.cost_ratio if result else None)
        if model.objective.is_yield:
            max_cost = options.max_cost or math.inf
            attempts = retry_curve.select_attempts(expected_gain, expected_cost_ratio, max_cost)
            fields["attempts"] = attempts
    if result is None or selected_arm == standard:
        result = compare_with_standard(model, standard, tasks)
    return fields | {
        "strategy": selected_arm.strategy,
        "judge": selected_arm.judge,
        "gain": result.gain,
        "verdict": verdict,
    }


def _should_branch(
    result: ArmResult, verdict: Verdict, probability: float, options: SearchOptions
) -> bool:
    if options.strategy and options.objective != "yield":
        return True
    if verdict == "better" and result.objective.low > 0:
        return True
    return verdict != "worse" and probability > _MIN_PROBABILITY_TO_BRANCH[options.objective]


def _hash_test(result: ArmResult, options: SearchOptions) -> str:
    """Identify a test by all that can change its verdict, so that a repeat is not a new test."""
    penalties = options.objective, options.token_price, options.turn_price
    weights = options.cached_weight, options.generated_weight
    return compute_hash(result.strategy, result.judge, result.tasks, penalties, weights)
