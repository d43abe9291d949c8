"""Tests the search in simulated scenarios, where the true value of each strategy is known."""

import asyncio
import math
from statistics import fmean

import pytest

from si2ca._search.evaluation import turn_features
from si2ca._search.evaluation.evaluator import EpisodeKey
from si2ca._search.loop import SearchLoop
from si2ca._search.split import split_tasks
from si2ca.core.interfaces.usage import Usage
from support.simulation import run_simulated_search, search_quality, write_runs

Scenario = search_quality.sim.Scenario
DirectEvaluator = search_quality.DirectEvaluator
PLUGINS = search_quality.PLUGINS


@pytest.fixture(scope="module")
def runs_path(tmp_path_factory):
    return write_runs(tmp_path_factory.mktemp("simulation"))


def run_direct_search(
    scenario,
    task_count=1000,
    budget_tokens=math.inf,
    task_order=None,
    split_sizes=None,
    **overrides,
):
    options = search_quality.OPTIONS.replace(**overrides)
    task_order = task_order or range(task_count)
    split_sizes = split_sizes or (task_count * 3 // 5, task_count * 2 // 5)
    evaluator = DirectEvaluator(scenario, PLUGINS, options.seed, task_order, budget_tokens)
    space = asyncio.run(search_quality.create_space(options))
    return asyncio.run(SearchLoop(evaluator, space, options, split_sizes).run()), evaluator


def test_plugin_and_direct_evaluator_give_the_same_results_and_tokens(
    runs_path, tmp_path, monkeypatch
):
    # The direct evaluator has no prompt cache and does not simulate agreement between candidates.
    monkeypatch.setattr(turn_features, "compute_agreement", lambda drafts: math.nan)
    options = {"strategy": ("window", "full"), "generated_weight": 1}
    expected = run_simulated_search(
        runs_path, tmp_path, "count=30,effect=0.2", workers=1, **options
    )
    selection, confirmation = split_tasks([f"sim-{n}" for n in range(30)], 0, 30)
    summary, evaluator = run_direct_search(
        Scenario(runs_path, "after_failures", 0.2),
        task_order=[int(task_id.removeprefix("sim-")) for task_id in selection + confirmation],
        split_sizes=(len(selection), len(confirmation)),
        **options,
    )

    def get_metrics(result):
        return [
            (arm.strategy, arm.judge, arm.gain, arm.tokens, arm.turn_ratio)
            for arm in result.selection
        ]

    assert get_metrics(summary) == get_metrics(expected)
    assert len(expected.selection) > 3
    assert summary.best_guess == expected.best_guess
    assert summary.retry_baseline == expected.retry_baseline
    assert evaluator.charged_tokens == expected.charged.tokens
    assert evaluator.spent_tokens == sum(expected.spent.values(), Usage()).tokens
    assert evaluator.spent_tokens < evaluator.charged_tokens


@pytest.mark.parametrize("strategy", ["standard", "full", "rules:draw 4 samples 1 if writes"])
def test_expected_metrics_match_the_means_of_many_episodes(runs_path, strategy):
    scenario, arm = Scenario(runs_path, "after_failures", 0.1), search_quality.create_arm(strategy)
    evaluator = DirectEvaluator(scenario, PLUGINS, 1, range(8000))
    episodes = asyncio.run(evaluator.run_episodes([EpisodeKey(arm, n) for n in range(8000)], ""))
    expected = scenario.compute_expected_metrics(evaluator.get_plans(arm))
    resolve_rate = fmean(episode.resolved for episode in episodes)
    assert resolve_rate == pytest.approx(expected.resolve_rate, abs=0.015)
    assert fmean(episode.tokens for episode in episodes) == pytest.approx(expected.tokens, rel=0.02)
    assert fmean(episode.turns for episode in episodes) == pytest.approx(expected.turns, rel=0.01)


def test_search_finds_and_promotes_the_rule_that_helps(runs_path):
    summary, _ = run_direct_search(Scenario(runs_path, "after_failures", 0.15), token_price=0.04)
    assert "if failures>=1" in summary.strategy
    assert summary.verdict == "better"
    assert any(cycle.promoted for cycle in summary.cycles)
    assert summary.tasks_needed is None


def test_search_claims_no_gain_when_judging_has_no_effect(runs_path):
    for seed in range(4):
        summary, _ = run_direct_search(Scenario(runs_path, "nowhere", 0), task_count=200, seed=seed)
        assert summary.verdict == "no detectable difference"
        assert not any(cycle.promoted for cycle in summary.cycles)
        assert summary.tasks_needed > summary.best_guess.tasks


def test_uninformative_arms_get_few_tasks_and_baselines_are_always_evaluated(runs_path):
    summary, _ = run_direct_search(Scenario(runs_path, "late", 0.1), task_count=300)
    task_counts = {arm.strategy: arm.tasks for arm in summary.selection}
    assert {"standard", "full", "window"} <= task_counts.keys()
    assert min(task_counts.values()) <= task_counts["standard"] / 4
    pareto_front = [arm for arm in summary.selection if arm.pareto]
    assert summary.selection[0] in pareto_front
    assert len(pareto_front) < len(summary.selection)


def test_search_respects_max_cost_and_max_k(runs_path):
    scenario = Scenario(runs_path, "late", 0.15)
    summary, _ = run_direct_search(scenario, task_count=300, max_cost=1.8, max_k=3)
    best_specs = summary.best_guess.strategy, summary.best_guess.judge
    (best_arm,) = (arm for arm in summary.selection if (arm.strategy, arm.judge) == best_specs)
    assert best_arm.cost_ratio <= 1.8
    assert not any("k=4" in arm.strategy or "draw 4" in arm.strategy for arm in summary.selection)


def test_high_token_price_selects_standard_sampling(runs_path):
    scenario = Scenario(runs_path, "nowhere", 0)
    summary, _ = run_direct_search(scenario, task_count=300, token_price=1, turn_price=0)
    assert summary.strategy == "standard"
    assert (summary.gain.low, summary.gain.high) == (0, 0)


@pytest.mark.parametrize("fraction", [0.1, 0.3])
def test_budget_limits_the_search_and_reserves_tokens_for_confirmation(runs_path, fraction):
    scenario = Scenario(runs_path, "early", 0.1)
    budget_tokens = fraction * run_direct_search(scenario, task_count=400)[1].spent_tokens
    summary, evaluator = run_direct_search(scenario, task_count=400, budget_tokens=budget_tokens)
    assert summary.cut_by_budget
    assert 0.7 * budget_tokens < evaluator.spent_tokens <= budget_tokens
    assert summary.best_guess.tokens + summary.standard.tokens > 0.1 * budget_tokens
