"""Reports the surrogate model's estimates for the evaluated arms and for each phase."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean

import numpy as np

from si2ca._search.evaluation.history import TOKENS, TURNS, EpisodeHistory
from si2ca._search.results import ArmResult, Cycle, Origin, PhaseEffect, SelectionResult
from si2ca._search.surrogate.model import SurrogateModel
from si2ca._search.surrogate.posterior import summarize_samples
from si2ca.core.interfaces.episode import Arm
from si2ca.core.metrics.intervals import compute_wilson_interval
from si2ca.core.rules import Rule


def build_leaderboard(
    model: SurrogateModel, origins: Mapping[Arm, Origin]
) -> dict[Arm, SelectionResult]:
    """Return the result of every evaluated arm, best first, with the Pareto front flagged."""
    history, arms = model.history, list(model.history.arms)
    prediction, gain_prediction = model.predict(), model.predict(resolve_rate_only=True)
    gain_posterior = gain_prediction.posterior
    objective_samples = prediction.sample_objectives() + model.sample_residuals(prediction)
    gain_samples = gain_posterior.sample_gains() + model.sample_residuals(gain_prediction)
    benefits, ratios = prediction.posterior.means.round(9), prediction.cost_ratios.round(9)
    token_ratios = model.estimate_ratios(arms, in_tokens=True)
    rewards_by_task: dict[Arm, dict[int, list[bool]]] = {arm: defaultdict(list) for arm in arms}
    for key, metrics in history.episodes.items():
        if metrics is not None:
            rewards_by_task[key.arm][key.task_index].append(metrics.resolved)
    leaderboard = {}
    for arm in prediction.rank_arms(arms):
        index, expected = prediction.arms[arm], prediction.get_objective(arm)
        no_worse = (benefits >= benefits[index]) & (ratios <= ratios[index])
        is_dominated = (no_worse & ((benefits > benefits[index]) | (ratios < ratios[index]))).any()
        # Only a task's first episode counts, because the later ones were chosen by its outcomes.
        first_rewards = [rewards[0] for rewards in rewards_by_task[arm].values()]
        leaderboard[arm] = SelectionResult(
            strategy=arm.strategy,
            judge=arm.judge,
            tasks=len(first_rewards),
            resolve_rate=compute_wilson_interval(sum(first_rewards), len(first_rewards)),
            gain=summarize_samples(gain_samples[:, index], gain_posterior.means[index]),
            objective=summarize_samples(objective_samples[:, index], expected),
            token_ratio=token_ratios[index],
            cost_ratio=ratios[index],
            turn_ratio=_compute_turn_ratio(history, arm),
            tokens=int(history.get_rows(arm)[:, TOKENS].sum()),
            origin=origins[arm],
            expected=expected,
            pareto=not is_dominated,
        )
    return leaderboard


def estimate_phase_effects(
    model: SurrogateModel, create_arm: Callable[[Rule], Arm | None], k: int
) -> tuple[PhaseEffect, ...]:
    """Return the gain from sampling `k` candidates in each phase alone."""
    phases = [
        (axis.counter, rule, arm)
        for axis in model.prior.axes
        for rule in axis.make_phase_rules()
        if (arm := create_arm(rule.replace(k=k)))
    ]
    prediction = model.predict([arm for *_, arm in phases], resolve_rate_only=True)
    samples = prediction.posterior.sample_gains() + model.sample_residuals(prediction)
    means = prediction.posterior.means
    return tuple(
        PhaseEffect(
            axis=counter,
            condition=" and ".join(map(str, rule.conditions)),
            turn_fraction=fmean(model.log.match_rule(rule)),
            k=k,
            gain=summarize_samples(samples[:, prediction.arms[arm]], means[prediction.arms[arm]]),
        )
        for counter, rule, arm in phases
    )


def summarize_cycle(cycle: Cycle) -> str:
    """Summarize `cycle` in one line.

    The text is included in the proposer's prompts, so changing it invalidates their cache keys.
    """
    prefix = f"tried {len(cycle.tried)}"
    if cycle.challenger is None or cycle.advantage is None:
        best = max(cycle.tried, key=lambda result: result.expected, default=None)
        return f"{prefix}; the best is {_format_arm(best)}" if best else "nothing new to try"
    estimate, low = 100 * cycle.advantage.estimate, 100 * cycle.advantage.low
    return (
        f"{prefix}; {_format_arm(cycle.challenger)} against {cycle.incumbent}: "
        f"{estimate:+.1f} points after costs, at least {low:+.1f}; "
        + ("promoted" if cycle.promoted else "not promoted")
    )


def _compute_turn_ratio(history: EpisodeHistory, arm: Arm) -> float:
    """Compare the arm's turns with standard sampling's in shared blocks, or else with the mean."""
    metrics, arm_indices, block_indices = history.table
    arm_mask, standard_mask = (arm_indices == history.arms.get(a) for a in (arm, history.standard))
    shared_blocks = np.intersect1d(block_indices[arm_mask], block_indices[standard_mask])
    if len(shared_blocks):
        is_shared = np.isin(block_indices, shared_blocks)
        arm_mask, other_mask = arm_mask & is_shared, standard_mask & is_shared
    else:
        other_mask = np.isin(block_indices, block_indices[arm_mask])
    if not metrics[other_mask, TURNS].any():
        return 1
    return float(metrics[arm_mask, TURNS].mean() / metrics[other_mask, TURNS].mean())


def _format_arm(result: ArmResult) -> str:
    return f"{result.strategy} (judge {result.judge})"
