"""Measures the quality and cost of the search in simulated scenarios with known true values.

Every result is SIMULATED (see simulator_world.py) and independent of the machine's load. The
default size takes about twenty minutes on one core; `--quick` takes under a minute.
"""

import argparse
import asyncio
import math
import random
from functools import cache
from operator import attrgetter
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import simulator_world as sim
from simulator_direct import DirectEvaluator

from si2ca._search.evaluation.evaluator import EpisodeKey
from si2ca._search.loop import SearchLoop
from si2ca._search.options import SearchOptions
from si2ca._search.proposal.proposer import ArmProposer
from si2ca._search.screening.ranking import get_simple_rules, get_window_rules
from si2ca._search.screening.turn_log import TurnLog
from si2ca._search.space import SearchSpace
from si2ca.core.interfaces.episode import Arm
from si2ca.core.runs.run_plugins import RunPlugins

PAPER_GAIN, LARGE_GAIN = 0.016, 0.1
RELEVANT_TURNS = ("early", "late", "after_failures")
REFERENCE_CYCLES, REFERENCE_TASKS = 15, 192
OPTIONS = SearchOptions(
    tasks="simulated",
    model="simulated",
    judge="simulated",
    plugin=Path(__file__).with_name("simulator.py"),
)
PLUGINS = RunPlugins(OPTIONS)
STANDARD = PLUGINS.create_baseline_arm("simulated")


class TrueValue(NamedTuple):
    """An arm's true metrics relative to standard sampling."""

    gain: float
    extra_cost: float
    objective: float


class TrialResult(NamedTuple):
    """The result of running a search procedure with one seed."""

    value: TrueValue
    spent_tokens: int
    charged_tokens: int
    claimed_gain: bool = False
    promoted: bool = False
    covered: tuple[bool, bool] = (True, True)
    """Whether the best candidate's gain and objective intervals contain the true values."""


def create_arm(strategy: str, judge: str = "simulated") -> Arm:
    return PLUGINS.create_arm(strategy, judge, OPTIONS.model)


@cache
def compute_true_value(scenario: sim.Scenario, arm: Arm) -> TrueValue:
    metrics = _compute_expected_metrics(scenario, arm)
    standard = _compute_expected_metrics(scenario, STANDARD)
    gain = metrics.resolve_rate - standard.resolve_rate
    extra_cost, extra_turns = (
        metrics.tokens / standard.tokens - 1,
        metrics.turns / standard.turns - 1,
    )
    penalty = OPTIONS.token_price * extra_cost + OPTIONS.turn_price * extra_turns
    return TrueValue(gain, extra_cost, gain - penalty)


@cache
def _compute_expected_metrics(scenario: sim.Scenario, arm: Arm) -> sim.ExpectedMetrics:
    plans = DirectEvaluator(scenario, PLUGINS, 0, ()).get_plans(arm)
    return scenario.compute_expected_metrics(plans)


class ZeroMarginEvaluator(DirectEvaluator):
    """Ablates screening by reporting a judge margin of 0 at every turn."""

    def get_turns(self, key):
        return [turn._replace(margin=0) for turn in super().get_turns(key)]


async def create_space(options: SearchOptions = OPTIONS) -> SearchSpace:
    """Return the search space without `disagreement`, which `DirectEvaluator` cannot run."""
    space = await SearchSpace.from_options(PLUGINS, options)
    space.strategies = [entry for entry in space.strategies if entry.name != "disagreement"]
    return space


async def run_si2ca_search(
    scenario,
    seed,
    task_count=1000,
    budget_tokens=math.inf,
    evaluator_class=DirectEvaluator,
) -> TrialResult:
    options, space = OPTIONS.replace(seed=seed), await create_space()
    evaluator = evaluator_class(scenario, PLUGINS, seed, range(task_count), budget_tokens)
    loop = SearchLoop(evaluator, space, options, (task_count * 3 // 5, task_count * 2 // 5))
    summary = await loop.run()
    covered = True, True
    if candidate := summary.best_guess:
        true_value = compute_true_value(scenario, create_arm(candidate.strategy, candidate.judge))
        covered = (
            candidate.gain.low <= true_value.gain <= candidate.gain.high,
            candidate.objective.low <= true_value.objective <= candidate.objective.high,
        )
    return TrialResult(
        compute_true_value(scenario, create_arm(summary.strategy, summary.judge)),
        evaluator.spent_tokens,
        evaluator.charged_tokens,
        claimed_gain=summary.verdict == "better",
        promoted=any(cycle.promoted for cycle in summary.cycles),
        covered=covered,
    )


async def run_reference_search(scenario, seed) -> TrialResult:
    """Run the paper's procedure: compare one proposal per cycle with the incumbent on new tasks.

    Proposals come from si2ca's proposer: first the baselines, then alternately an Optuna sample and
    a refinement of the incumbent. `spent_tokens` excludes the incumbent's episodes.
    """
    evaluator = DirectEvaluator(scenario, PLUGINS, seed, range(REFERENCE_CYCLES * REFERENCE_TASKS))
    proposer = ArmProposer(await create_space(), OPTIONS.max_k, _build_full_log(scenario))
    rng, incumbent, objectives, spent_tokens = random.Random(seed), STANDARD, {}, 0
    for cycle in range(REFERENCE_CYCLES):
        candidates = [create_arm(name) for name in ("window", "full")[cycle : cycle + 1]]
        if not candidates and cycle % 2 and incumbent != STANDARD:
            extra_rule = rng.choice(list(get_simple_rules().values()))
            candidates = proposer.refine_arm(incumbent, [extra_rule])
        candidates = [arm for arm in candidates if arm != incumbent]
        while not candidates:
            candidates = proposer.sample_arms(objectives, 1, rng.randrange(2**32))
        proposal = rng.choice(candidates)
        tasks = range(cycle * REFERENCE_TASKS, (cycle + 1) * REFERENCE_TASKS)
        metrics = {
            arm: await evaluator.run_episodes([EpisodeKey(arm, index) for index in tasks], "")
            for arm in (proposal, incumbent)
        }
        resolved, turns, tokens = (
            [sum(map(attrgetter(name), metrics[arm])) for arm in (proposal, incumbent)]
            for name in ("resolved", "turns", "kept_tokens")
        )
        spent_tokens += sum(episode.tokens for episode in metrics[proposal])
        extra_resolved = resolved[0] - resolved[1]
        objectives[proposal] = objectives.get(incumbent, 0) + extra_resolved / REFERENCE_TASKS
        is_shorter = turns[0] <= 0.9 * turns[1] or tokens[0] <= 0.9 * tokens[1]
        if extra_resolved >= 7 or (extra_resolved >= -2 and is_shorter):
            incumbent = proposal
    return TrialResult(
        compute_true_value(scenario, incumbent),
        spent_tokens,
        evaluator.charged_tokens,
        claimed_gain=incumbent != STANDARD,
        promoted=incumbent != STANDARD,
    )


@cache
def _build_full_log(scenario: sim.Scenario) -> TurnLog:
    """Build the log from which the proposer simplifies rules. Its margins are not used."""
    evaluator, full_arm = DirectEvaluator(scenario, PLUGINS, 0, range(30)), create_arm("full")
    return TurnLog(
        [turn for index in range(30) for turn in evaluator.get_turns(EpisodeKey(full_arm, index))]
    )


def print_line(text: str) -> None:
    print(text, flush=True)


def format_objective(trials: list[TrialResult], baselines: list[TrialResult] | None = None) -> str:
    """Format the mean true objective, or its paired difference from `baselines`, with a 95% CI."""
    values = [100 * trial.value.objective for trial in trials]
    if baselines:
        values = [
            value - 100 * baseline.value.objective
            for value, baseline in zip(values, baselines, strict=True)
        ]
    half_width = 1.96 * stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.inf
    return f"{fmean(values):+.2f} ± {half_width:.2f}"


def format_coverage(trials: list[TrialResult]) -> str:
    gain, objective = (fmean(trial.covered[index] for trial in trials) for index in (0, 1))
    return f"coverage of the 95% intervals: {gain:.1%} for gain, {objective:.1%} for objective"


async def measure_calibration(runs_path: Path, seeds: range) -> None:
    scenario = sim.Scenario(runs_path, "nowhere", 0)
    trials = [
        await run_si2ca_search(scenario, seed, task_count=300)
        for seed in range(seeds.start, seeds.stop + len(seeds))
    ]
    claim_rate = fmean(trial.claimed_gain for trial in trials)
    promotion_rate = fmean(trial.promoted for trial in trials)
    print_line(f"\nJudging has no effect ({len(trials)} searches of 300 tasks)")
    print_line(f"  claim a gain: {claim_rate:.1%} (target: at most 5%)")
    print_line(f"  promote at any cycle: {promotion_rate:.1%} (target: at most 5%)")
    print_line(f"  {format_coverage(trials)} (target: 95%)")
    print_line(f"  true objective of the strategy in best.toml: {format_objective(trials)}")


async def measure_efficiency(runs_path: Path, seeds: range) -> None:
    for full_gain in (LARGE_GAIN, PAPER_GAIN):
        scenarios = [sim.Scenario(runs_path, turns, full_gain) for turns in RELEVANT_TURNS]
        references = [await run_reference_search(scenarios[seed % 3], seed) for seed in seeds]
        trials = [
            await run_si2ca_search(scenarios[seed % 3], seed, budget_tokens=other.spent_tokens / 4)
            for seed, other in zip(seeds, references, strict=True)
        ]
        print_line(
            f"\n`full` gains {100 * full_gain:g} points "
            f"({len(seeds)} seeds, a third in each scenario)"
        )
        full_arm = create_arm("full:k=4")
        full_objectives = [compute_true_value(scenarios[s % 3], full_arm).objective for s in seeds]
        for index, name in enumerate((*RELEVANT_TURNS, "all")):
            subset = slice(None) if name == "all" else slice((index - seeds[0]) % 3, None, 3)
            print_line(
                f"  {name:15}si2ca {format_objective(trials[subset])}, "
                f"reference {format_objective(references[subset])}, "
                f"difference {format_objective(trials[subset], references[subset])}, "
                f"full:k=4 without a search {100 * fmean(full_objectives[subset]):+.2f}"
            )
        spent_tokens = sum(trial.spent_tokens for trial in trials)
        proposal_tokens = sum(reference.spent_tokens for reference in references)
        total_tokens = sum(reference.charged_tokens for reference in references)
        print_line(
            f"  tokens: {spent_tokens / proposal_tokens:.1%} of the reference's proposals, "
            f"{spent_tokens / total_tokens:.1%} including its incumbents "
            "(the budget is an input: 25% of the proposals)"
        )
        claim_rate = fmean(trial.claimed_gain for trial in trials)
        print_line(f"  {format_coverage(trials)}; a gain is detected in {claim_rate:.0%}")


async def measure_ablations(runs_path: Path, seeds: range) -> None:
    scenarios = [sim.Scenario(runs_path, turns, LARGE_GAIN) for turns in RELEVANT_TURNS]

    async def run_trials(**overrides) -> list[TrialResult]:
        return [
            await run_si2ca_search(scenarios[seed % 3], seed, task_count=300, **overrides)
            for seed in seeds
        ]

    baselines = await run_trials()
    baseline_tokens = sum(trial.spent_tokens for trial in baselines)
    print_line(f"\nAblations ({len(seeds)} searches of 300 tasks, no budget)")
    for name, trials in {
        "no ablation": baselines,
        "no caching": [trial._replace(spent_tokens=trial.charged_tokens) for trial in baselines],
        "no screening": await run_trials(evaluator_class=ZeroMarginEvaluator),
    }.items():
        token_ratio = sum(trial.spent_tokens for trial in trials) / baseline_tokens
        print_line(
            f"  {name:14}tokens {token_ratio:.2f}x, true objective {format_objective(trials)}, "
            f"change {format_objective(trials, baselines)}"
        )


async def measure_rule_discovery(runs_path: Path, seeds: range) -> None:
    for uniform_margins in (False, True):
        scenario = sim.Scenario(runs_path, "after_failures", LARGE_GAIN, uniform_margins)
        full_gain = compute_true_value(scenario, create_arm("full")).gain
        target_gain = 0.9 * full_gain
        if not uniform_margins:
            specs = [f"{window},k={k}" for window in get_window_rules() for k in (2, 3, 4)]
            windows = {spec: compute_true_value(scenario, create_arm(spec)) for spec in specs}
            window_cost, window_spec = min(
                (value.extra_cost, spec)
                for spec, value in windows.items()
                if value.gain >= target_gain
            )
            print_line(
                "\nJudging helps only after failures. The cheapest window with 90% of full's gain\n"
                f"is {window_spec}, at {window_cost:.0%} extra tokens "
                "(target: that gain at half of this)"
            )
        values = [
            (await run_si2ca_search(scenario, seed)).value
            for seed in seeds[:: 3 if uniform_margins else 1]
        ]
        success_rate = fmean(
            value.gain >= target_gain and value.extra_cost <= window_cost / 2 for value in values
        )
        print_line(
            f"  margins {'are uninformative' if uniform_margins else 'are larger there'}: "
            f"target met by {success_rate:.0%} of {len(values)} searches; "
            f"median {median(value.gain for value in values) / full_gain:.0%} of the gain at "
            f"{median(value.extra_cost for value in values):.0%} extra tokens"
        )


EXPERIMENTS = {
    "calibration": measure_calibration,
    "efficiency": measure_efficiency,
    "rule-discovery": measure_rule_discovery,
    "ablations": measure_ablations,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--quick", action="store_true", help="use 3 seeds")
    parser.add_argument("--seeds", type=int, default=102, help="a multiple of 3")
    parser.add_argument(
        "--first-seed", type=int, default=0, help="use different seeds for tuning and reporting"
    )
    parser.add_argument("--only", choices=EXPERIMENTS, action="append")
    arguments = parser.parse_args()
    seeds = range(
        arguments.first_seed, arguments.first_seed + (3 if arguments.quick else arguments.seeds)
    )
    print_line("SIMULATED. Objectives are in percentage points, with 95% confidence intervals.")
    for name in arguments.only or EXPERIMENTS:
        asyncio.run(EXPERIMENTS[name](arguments.data / "agent_runs" / "swe_100.jsonl.gz", seeds))


if __name__ == "__main__":
    main()
