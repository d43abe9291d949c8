"""Measures whether the search locates an effect that the judge's margins do not reveal.

Every result is SIMULATED and independent of the machine's load. The product's search loop runs on
1,000 tasks with a budget of 2,000 standard episodes. An episode has 40 turns in five equal phases,
by mutation count. It is resolved if the task's intercept, the arm's shift and a standard normal
variate sum to more than 0. Regret is the best arm's objective minus that of the arm in `best.toml`.
"""

import argparse
import asyncio
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import NormalDist, fmean, stdev

import numpy as np
from scipy.special import ndtr

from si2ca import Draft, Progress, Strategy
from si2ca._search.evaluation.evaluator import EpisodeMetrics, LoggedTurn
from si2ca._search.loop import SearchLoop
from si2ca._search.options import SearchOptions
from si2ca._search.space import SearchSpace
from si2ca.core.rollout.turn import extend_branch
from si2ca.core.runs.run_plugins import RunPlugins

TASK_COUNT, BUDGET_EPISODES, EPISODE_TOKENS = 1000, 2000, 100_000
TURN_COUNT, PHASE_COUNT, MUTATING_TURNS = 40, 5, (7, 15, 23, 27, 31, 35)
STANDARD_RATE, INTERCEPT_STD = 0.467, 1.4
SHIFT_BY_K = {1: 0, 2: 0.55, 3: 0.82, 4: 1}
COST_BY_K = {1: 1, 2: 2.44, 3: 3.12, 4: 3.8}
WORLDS = {
    "no effect": (0, False, 0.5),
    "4 points in one phase": (0.04, True, 1.25),
    "10 points in one phase": (0.1, True, 0.3),
    "4 points spread evenly": (0.04, False, 1.6),
}
"""The gain of `full` with k=2, whether it is in one phase, and the target for the regret."""

OPTIONS = SearchOptions(
    tasks="simulated",
    model="simulated",
    judge="simulated:samples=1",
    plugin=Path(__file__).with_name("simulator.py"),
)
PLUGINS = RunPlugins(OPTIONS)

_TOTAL_STD = (INTERCEPT_STD**2 + 1) ** 0.5
_MEAN_INTERCEPT = NormalDist().inv_cdf(STANDARD_RATE) * _TOTAL_STD
_INTERCEPT_QUANTILES = np.array(
    [NormalDist(_MEAN_INTERCEPT, INTERCEPT_STD).inv_cdf((i + 0.5) / 400) for i in range(400)]
)
_TURNS = [
    (
        Progress(turn=turn, observations=turn, mutations=sum(t < turn for t in MUTATING_TURNS)),
        Draft(command="act", writes=turn in MUTATING_TURNS),
    )
    for turn in range(TURN_COUNT)
]


@cache
def compute_candidate_counts(strategy_spec: str) -> tuple[int, ...]:
    """Return the strategy's k at each turn. No two candidates have the same action."""
    strategy, counts = PLUGINS.get_instance(Strategy, strategy_spec), []
    for progress, draft in _TURNS:
        branches = strategy.plan(progress), strategy.widen(progress, draft)
        branch, drafts = max(filter(None, branches), key=lambda option: option.k), []
        while branch.k > len(drafts):
            drafts = [draft.replace(command=str(index)) for index in range(branch.k)]
            branch = extend_branch(strategy, progress, branch, drafts)
        counts.append(branch.k)
    return tuple(counts)


@dataclass(frozen=True)
class World:
    """Where judging helps, and how much."""

    full_gain: float
    phase: int | None
    """The only phase in which judging helps, or None for all phases."""

    def compute_shift_and_cost(self, counts: tuple[int, ...]) -> tuple[float, float]:
        full_rate = STANDARD_RATE + self.full_gain
        max_shift = (NormalDist().inv_cdf(full_rate) * _TOTAL_STD - _MEAN_INTERCEPT) / SHIFT_BY_K[2]
        shifts = [
            SHIFT_BY_K[k]
            for turn, k in enumerate(counts)
            if self.phase in (None, turn * PHASE_COUNT // TURN_COUNT)
        ]
        return max_shift * fmean(shifts), fmean(COST_BY_K[k] for k in counts)

    def compute_objective(self, counts: tuple[int, ...]) -> float:
        shift, cost = self.compute_shift_and_cost(counts)
        gain = NormalDist().cdf((_MEAN_INTERCEPT + shift) / _TOTAL_STD) - STANDARD_RATE
        return gain - OPTIONS.token_price * (cost - 1)

    def compute_regret(self, strategy_spec: str) -> float:
        """Return the regret in points. The best arm draws 4 where judging helps, or nowhere."""
        best_counts = tuple(
            4 if self.phase in (None, turn * PHASE_COUNT // TURN_COUNT) else 1
            for turn in range(TURN_COUNT)
        )
        objective = self.compute_objective(compute_candidate_counts(strategy_spec))
        return 100 * (max(0, self.compute_objective(best_counts)) - objective)

    def compute_lead_over_retries(self, strategy_spec: str, attempts: int) -> float:
        """Return the points by which `attempts` of a strategy beat plain retries at equal cost."""
        shift, cost = self.compute_shift_and_cost(compute_candidate_counts(strategy_spec))
        rates, costs = _compute_retry_curve(shift)
        standard_rates, standard_costs = _compute_retry_curve(0)
        standard_rate = np.interp(cost * costs[attempts - 1], standard_costs, standard_rates)
        return 100 * (rates[attempts - 1] - standard_rate)


def _compute_retry_curve(shift: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the true resolve rate and the episodes per task, for 1 to 200 attempts."""
    unresolved = (ndtr(-_INTERCEPT_QUANTILES - shift) ** np.arange(201)[:, None]).mean(1)
    return 1 - unresolved[1:], unresolved[:-1].cumsum()


class PhaseEvaluator:
    """Implements the search's `Evaluator`. No episode shares a sample with another."""

    def __init__(self, world: World, seed: int) -> None:
        self._world, self._seed = world, seed
        generator = np.random.default_rng(seed)
        self._intercepts = generator.normal(_MEAN_INTERCEPT, INTERCEPT_STD, TASK_COUNT)
        self._test_ids: list[str] = []
        self.spent_tokens = 0

    async def run_episodes(self, keys, stage):
        values = {
            spec: self._world.compute_shift_and_cost(compute_candidate_counts(spec))
            for spec in {key.arm.strategy for key in keys}
        }
        metrics = []
        for arm, task_index, attempt in keys:
            shift, cost = values[arm.strategy]
            noise = random.Random(f"{self._seed} {arm.strategy} {task_index} {attempt}").gauss()
            resolved = bool(self._intercepts[task_index] + shift + noise > 0)
            tokens = round(cost * EPISODE_TOKENS), EPISODE_TOKENS
            metrics.append(EpisodeMetrics(resolved, TURN_COUNT, *tokens, *tokens, int(cost > 1)))
            self.spent_tokens += tokens[0]
        return metrics

    def get_turns(self, key):
        generator = random.Random(f"{self._seed} {key.task_index}")
        counts = compute_candidate_counts(key.arm.strategy)
        return [
            LoggedTurn(*turn, 1, COST_BY_K[k] - 1, generator.expovariate(1))
            for turn, k in zip(_TURNS, counts, strict=True)
        ]

    def get_remaining_tokens(self, step_id):
        return BUDGET_EPISODES * EPISODE_TOKENS - self.spent_tokens

    def register_test(self, test_id):
        if test_id not in self._test_ids:
            self._test_ids.append(test_id)
        return self._test_ids.index(test_id) + 1


async def run_search(evaluator: PhaseEvaluator, **overrides):
    options = OPTIONS.replace(**overrides)
    space = await SearchSpace.from_options(PLUGINS, options)
    evaluator.spent_tokens = 0
    split_sizes = TASK_COUNT * 3 // 5, TASK_COUNT * 2 // 5
    return await SearchLoop(evaluator, space, options, split_sizes).run()


def format_mean(values: list[float], digits: int = 2) -> str:
    """Format a mean and its standard error."""
    return f"{fmean(values):.{digits}f} ± {stdev(values) / len(values) ** 0.5:.{digits}f}"


def create_worlds(name: str, seeds: range) -> list[World]:
    full_gain, is_one_phase, _ = WORLDS[name]
    return [World(full_gain, seed % PHASE_COUNT if is_one_phase else None) for seed in seeds]


async def measure_regret(seeds: range) -> None:
    print(f"\nRegret in points ({len(seeds)} searches each)")
    for name, (*_, target) in WORLDS.items():
        regrets, branch_flags, claim_flags, worlds = [], [], [], create_worlds(name, seeds)
        leads = []
        for seed, world in zip(seeds, worlds, strict=True):
            summary = await run_search(PhaseEvaluator(world, seed), seed=seed)
            regrets.append(world.compute_regret(summary.strategy))
            leads.append(world.compute_lead_over_retries(summary.strategy, 1))
            branch_flags.append(100 * (summary.strategy != "standard"))
            claim_flags.append(100 * (summary.verdict == "better"))
        full_regret = fmean(world.compute_regret("full:k=4") for world in worlds)
        print(
            f"  {name:24}{format_mean(regrets)} (target {target}; full:k=4 without a search "
            f"{full_regret:.2f}); branches in {format_mean(branch_flags, 1)}%, "
            f"claims a gain in {format_mean(claim_flags, 1)}%; "
            f"points over retries at equal cost {format_mean(leads, 1)}",
            flush=True,
        )


async def measure_yield(seeds: range) -> None:
    print(f"\n--objective yield: points over plain retries at equal cost ({len(seeds)} searches)")
    for name in WORLDS:
        leads, single_leads, branch_flags = [], [], []
        for seed, world in zip(seeds, create_worlds(name, seeds), strict=True):
            summary = await run_search(PhaseEvaluator(world, seed), seed=seed, objective="yield")
            leads.append(world.compute_lead_over_retries(summary.strategy, summary.attempts))
            single_leads.append(world.compute_lead_over_retries(summary.strategy, 1))
            branch_flags.append(summary.strategy != "standard")
        print(
            f"  {name:24}{format_mean(leads)} (target: at least -1; worst {min(leads):.1f}); "
            f"with one attempt {format_mean(single_leads)}; branches in {fmean(branch_flags):.0%}",
            flush=True,
        )


async def measure_repeated_searches(seeds: range) -> None:
    option_sets = [{"max_k": k, "cycles": n} for k in (4, 3, 2) for n in (1, 2, 3)] + [{}]
    claim_flags = []
    for seed in seeds:
        evaluator = PhaseEvaluator(World(0, None), seed)
        summaries = [await run_search(evaluator, seed=seed, **options) for options in option_sets]
        claim_flags.append(100 * any(summary.verdict == "better" for summary in summaries))
    print(
        f"\nNo effect, {len(option_sets)} option sets in each of {len(seeds)} run directories: "
        f"any false claim in {format_mean(claim_flags, 1)}% (target: under 5%)"
    )


EXPERIMENTS = {
    "regret": (measure_regret, 200),
    "yield": (measure_yield, 40),
    "repeated": (measure_repeated_searches, 60),
}
"""Each experiment, and its default number of seeds."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 2 seeds")
    parser.add_argument("--seeds", type=int, help="the number of seeds")
    parser.add_argument(
        "--first-seed", type=int, default=10_000, help="use other seeds for tuning than for reports"
    )
    parser.add_argument("--only", choices=EXPERIMENTS, action="append")
    arguments = parser.parse_args()
    print("SIMULATED. Means are given with their standard errors.")
    for name in arguments.only or EXPERIMENTS:
        measure, seed_count = EXPERIMENTS[name]
        seed_count = 2 if arguments.quick else arguments.seeds or seed_count
        asyncio.run(measure(range(arguments.first_seed, arguments.first_seed + seed_count)))


if __name__ == "__main__":
    main()
