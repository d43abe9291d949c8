"""Measures `curate --attempts` and `--fallback-model` by replaying recorded attempts.

The agent runs go through `si2ca.curate`, with the plugin in recorded_outcomes.py. The HumanEval
samples go through its scheduler alone, and grading them takes a few minutes, once. The results do
not depend on the machine's load.
"""

import argparse
import asyncio
import tempfile
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from statistics import fmean, stdev

import recorded_outcomes as recorded

import si2ca
from si2ca import Usage
from si2ca.commands.curate import CurateOptions
from si2ca.core.interfaces.episode import Outcome
from si2ca.core.runs.attempts import ATTEMPT_SEED_STRIDE, AttemptScheduler
from si2ca.core.runs.cost_meter import CostMeter
from si2ca.core.runs.run_plugins import RunPlugins

TARGET_YIELD = 0.5


def curate_recorded(attempts_by_model, **options):
    """Curate with the first model, and with the others as fallback models."""
    recorded.ATTEMPTS.clear()
    recorded.ATTEMPTS.update(attempts_by_model)
    model, *fallback_models = (f"recorded:{name}" for name in attempts_by_model)
    with tempfile.TemporaryDirectory() as run_directory:
        return si2ca.curate(
            "recorded",
            model=model,
            fallback_model=fallback_models,
            strategy="standard",
            judge="random",
            mode="answer",
            max_tokens=1,
            plugin=recorded.__file__,
            out=run_directory,
            **options,
        )


def measure_deepswe(data: Path, quick: bool) -> None:
    runs = recorded.load_deepswe(data)
    orders = list(permutations(range(4), 2))[: 2 if quick else None]
    results = [
        curate_recorded(
            {"standard": {task: [rows[index] for index in order] for task, rows in runs.items()}},
            attempts=2,
        )
        for order in orders
    ]
    first_rate = fmean(result.resolve_rate.estimate for result in results)
    task_yield = fmean(result.tasks_resolved / result.tasks for result in results)
    print(
        f"DeepSWE, mean of {len(orders)} run orders: {first_rate:.1%} with one attempt, "
        f"{task_yield:.1%} with two (target: 77.0%)"
    )


def measure_swebench(data: Path) -> None:
    runs = recorded.load_swebench(data)
    costs = {
        model: sum(rows[0].generated_tokens for rows in tasks.values()) / recorded.MICRODOLLARS
        for model, tasks in runs.items()
    }
    counts = {
        model: sum(rows[0].fraction for rows in tasks.values()) for model, tasks in runs.items()
    }
    best_model = max(counts, key=counts.get)
    print(
        f"SWE-bench Verified: {best_model} resolves {counts[best_model]} "
        f"for ${costs[best_model]:.0f}"
    )
    result = curate_recorded({model: runs[model] for model in sorted(costs, key=costs.get)})
    resolved_count = total_cost = 0
    for entry in result.rounds:
        resolved_count, total_cost = resolved_count + entry.resolved, total_cost + entry.cost
        print(f"  up to {entry.model}: {resolved_count} for ${total_cost:.2f}")
    print(
        f"  (target: {counts[best_model]} for ${costs[best_model] / 4:.2f}; "
        f"every model on every task costs ${sum(costs.values()):.0f})"
    )


@dataclass
class ReplayRun:
    """Gives the scheduler recorded outcomes without a run store, and stops at the target yield."""

    options: CurateOptions
    attempts: dict[str, list[recorded.RecordedAttempt]]
    outcomes: list[Outcome]
    run_episode: object = None

    @property
    def tasks(self):
        return [
            recorded.RecordedTask(id=task_id, instruction="word" * rows[0].prompt_tokens)
            for task_id, rows in self.attempts.items()
        ]

    def get_stored_outcome(self, job):
        return None

    async def run_jobs(self, jobs, stage, total):
        start_index = len(self.outcomes)
        missing_count = TARGET_YIELD * len(self.attempts) - sum(o.resolved for o in self.outcomes)
        for task, arm, seed in jobs:
            fraction, prompt, generated = self.attempts[task.id][seed // ATTEMPT_SEED_STRIDE]
            fields = {"arm": arm, "task_id": task.id, "seed": seed, "status": "submitted"}
            cost = {"kept": Usage(prompt=prompt, generated=generated)}
            self.outcomes.append(
                Outcome(**fields, resolved=fraction == 1, fraction=fraction, cost=cost)
            )
            missing_count -= fraction == 1
            if missing_count <= 0:
                return [], "the target is reached"
        return self.outcomes[start_index:], None


def compute_cost_to_target(attempts, budget_tokens: int | None) -> float:
    options = CurateOptions(tasks="recorded", model="command:true", budget_tokens=budget_tokens)
    plugins, run = RunPlugins(options), ReplayRun(options, attempts, [])
    meter = CostMeter(options, plugins, [options.model])
    arms = [plugins.create_baseline_arm(options.model)]
    asyncio.run(AttemptScheduler(run, arms, 100, meter).run_attempts())
    return sum(map(meter.compute_cost, run.outcomes))


def measure_scheduler(data: Path, cache_path: Path, seeds: range) -> None:
    samples = recorded.load_samples(data, cache_path)
    orders = [recorded.shuffle_attempts(samples, seed) for seed in seeds]
    # Without a budget, every unresolved task gets one attempt per round.
    round_robin_costs = [compute_cost_to_target(attempts, None) for attempts in orders]
    scheduled_costs = [compute_cost_to_target(attempts, 10**12) for attempts in orders]
    ratio = fmean(round_robin_costs) / fmean(scheduled_costs)
    residuals = [a - ratio * b for a, b in zip(round_robin_costs, scheduled_costs, strict=True)]
    standard_error = stdev(residuals) / len(seeds) ** 0.5 / fmean(scheduled_costs)
    print(
        f"HumanEval samples, {len(seeds)} orders: the scheduler resolves {TARGET_YIELD:.0%} of the "
        f"tasks {ratio:.3f} times cheaper than round-robin retries "
        f"(standard error {standard_error:.3f}; target: 1.15)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument(
        "--grades",
        type=Path,
        default=Path("runs/humaneval-sample-grades.json"),
        help="the file that caches the grades of the HumanEval samples",
    )
    parser.add_argument("--quick", action="store_true", help="skip the HumanEval samples")
    arguments = parser.parse_args()
    measure_deepswe(arguments.data, arguments.quick)
    measure_swebench(arguments.data)
    if not arguments.quick:
        arguments.grades.parent.mkdir(parents=True, exist_ok=True)
        measure_scheduler(arguments.data, arguments.grades, range(1000, 1200))


if __name__ == "__main__":
    main()
