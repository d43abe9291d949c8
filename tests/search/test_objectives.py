"""Tests what a search selects and claims, in the benchmark's simulation of five phases."""

import asyncio
import importlib
import math

import numpy as np
import pytest

from si2ca._search.confirmation import FALSE_CLAIM_RATE, get_confidence
from si2ca._search.evaluation.evaluator import EpisodeMetrics
from si2ca._search.evaluation.retries import RetryCurve
from si2ca._search.evaluation.task_difficulty import GRID_MEANS, estimate_sensitivities
from si2ca._search.surrogate.posterior import Likelihood, MixturePrior, Posterior
from support import simulation  # noqa: F401  It adds the benchmarks to sys.path.

search_phases = importlib.import_module("search_phases")
World = search_phases.World


def run_search(world, seed=0, **options):
    evaluator = search_phases.PhaseEvaluator(world, seed)
    return asyncio.run(search_phases.run_search(evaluator, seed=seed, **options))


def test_phase_is_located_although_margins_do_not_reveal_it():
    summary = run_search(World(0.15, phase=2))

    assert summary.strategy == "rules:draw 4 if mutations>=2 and mutations<3"
    effects = [effect for effect in summary.phase_effects if effect.axis == "mutations"]
    assert [effect.gain.low > 0 for effect in effects] == [False, False, True, False, False]
    assert all(effect.gain.high - effect.gain.low > 0.005 for effect in summary.phase_effects)
    assert summary.attempts == 1


def test_evenly_spread_effect_selects_full_and_reports_that_retries_gain_more():
    summary = run_search(World(0.08, phase=None))

    assert summary.strategy == "full:k=4"
    assert summary.retry_baseline.cost_ratio == pytest.approx(3.8)
    assert summary.retry_baseline.gain.low > 0.15


@pytest.mark.parametrize(("phase", "is_branching"), [(None, False), (1, True)])
def test_yield_objective_branches_only_where_that_beats_retries(phase, is_branching):
    world = World(0.08 if phase is None else 0.2, phase)
    summary = run_search(world, objective="yield")

    assert (summary.strategy != "standard") == is_branching
    assert (summary.verdict == "better") == is_branching
    assert summary.attempts > 1
    assert world.compute_lead_over_retries(summary.strategy, summary.attempts) >= 0


def test_error_rates_of_all_tests_in_a_run_directory_sum_to_the_limit():
    one_sided_rates = [(1 - get_confidence(number)) / 2 for number in range(1, 10_000)]
    assert get_confidence(1) == 0.95
    assert 0.99 * FALSE_CLAIM_RATE < sum(one_sided_rates) < FALSE_CLAIM_RATE


def test_retry_curve_extrapolates_three_attempts_with_costly_failures():
    generator = np.random.default_rng(0)
    probabilities = generator.beta(0.6, 0.6, 3000)
    attempts_by_task = []
    for probability in probabilities:
        rewards = [*(generator.random(3) < probability).tolist(), True]
        attempts_by_task.append(
            [
                EpisodeMetrics(reward, 1, 1, 1, 1 + 0.2 * bool(index), 1)
                for index, reward in enumerate(rewards[: min(rewards.index(True) + 1, 3)])
            ]
        )
    curve = RetryCurve(attempts_by_task, np.ones_like(GRID_MEANS))

    points = curve.build_baseline(None).curve
    expected_rate = 1 - ((1 - probabilities) ** 6).mean()
    assert points[5].resolve_rate.estimate == pytest.approx(expected_rate, abs=0.02)
    assert points[1].cost_ratio == pytest.approx(1.6, abs=0.05)
    assert curve.select_attempts(0, 1, max_cost=1.7) == 2
    assert curve.select_attempts(0, 1, math.inf) > 2


def test_tasks_with_mixed_outcomes_are_the_most_sensitive():
    mixed, untried, always_resolved, *_ = estimate_sensitivities(
        [(2, 2), (0, 0), *[(4, 0), (0, 4)] * 10]
    )
    assert mixed > untried == 1 > always_resolved


def test_posterior_equals_numerical_integration():
    features = np.array([[0.0, 0], [0, 1], [0, 0.5]])
    prior = MixturePrior(
        probabilities=np.array([0.5, 0.3, 0.2]),
        features=features,
        effect_means=np.array([0, 0.05, 0.2]),
        effect_stds=np.array([0, 0.03, 0.1]),
        group_indices=np.zeros(2, dtype=int),
        group_correlations=np.eye(1),
        hypothesis_indices=np.arange(3),
    )
    precision, observed_gain = 400, 0.08
    contrast = np.array([-1, 1])
    posterior = Posterior(
        prior,
        Likelihood(precision * np.outer(contrast, contrast), precision * observed_gain * contrast),
    )

    z = np.linspace(-8, 8, 2001)
    gains = features[:, 1:] * (prior.effect_means[:, None] + prior.effect_stds[:, None] * z)
    weights = prior.probabilities[:, None] * np.exp(
        -(z**2 + precision * (gains - observed_gain) ** 2) / 2
    )
    weights /= weights.sum()
    mean = (weights * gains).sum()
    assert posterior.component_probabilities == pytest.approx(weights.sum(1))
    assert posterior.means[1] == pytest.approx(mean)
    assert posterior.compute_covariance()[1, 1] == pytest.approx(
        (weights * (gains - mean) ** 2).sum()
    )
    assert posterior.sample_gains()[:, 1].mean() == pytest.approx(mean, abs=0.003)
