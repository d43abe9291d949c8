"""Searches MBPP with a real model, then runs the best arm and its controls on held-out tasks.

The arms use one run directory, so their samples are paired and the command is resumable.
"""

import argparse
from pathlib import Path

import si2ca
from si2ca.cli.output import format_difference, format_rate, print_line, print_table
from si2ca.cli.progress import show_progress
from si2ca.core.blocking import run_sync
from si2ca.core.metrics.intervals import compute_paired_difference
from si2ca.core.metrics.summary import Summary
from si2ca.core.runs.options import JudgedRolloutOptions, read_toml
from si2ca.core.runs.run import EpisodeJob, open_run

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct,batch=128,cache_gb=7"
TARGET_POINTS = 8


async def compare_arms(options: JudgedRolloutOptions, strategy: str, judge: str) -> None:
    async with open_run("compare", options) as run:
        standard = run.plugins.create_baseline_arm(options.model)
        # The same strategy with the selected, random, likelihood and public-test judges.
        judges = dict.fromkeys([judge, "random", "likelihood", "tests"])
        arms = [
            standard,
            *(run.plugins.create_arm(strategy, name, options.model) for name in judges),
        ]
        jobs = [EpisodeJob(task, arm, options.seed) for task in run.tasks for arm in arms]
        outcomes, stop_reason = await run.run_jobs(jobs, "held-out", len(jobs))
        if stop_reason or not all(outcome.is_final for outcome in outcomes):
            raise SystemExit(f"incomplete: {stop_reason or 'some episodes ended in an error'}")
        outcomes_by_arm = {
            arm: [outcome for outcome in outcomes if outcome.arm == arm] for arm in arms
        }
        solved = {arm: [outcome.resolved for outcome in outcomes_by_arm[arm]] for arm in arms}
        resolved_in_one_turn = [
            outcome.resolved and outcome.turns == 1 for outcome in outcomes_by_arm[standard]
        ]
        control = next(arm for arm in arms[1:] if arm.judge == "random")
        baseline_tokens = Summary.from_outcomes(outcomes_by_arm[standard]).charged.tokens
        rows = []
        for arm in arms:
            summary = Summary.from_outcomes(outcomes_by_arm[arm])
            gains = (zip(solved[arm], solved[other], strict=True) for other in (standard, control))
            rows.append(
                [
                    arm.strategy,
                    "" if arm is standard else arm.judge,
                    format_rate(summary.resolve_rate),
                    *(format_difference(compute_paired_difference(pairs)) for pairs in gains),
                    f"{summary.charged.tokens:,} ({summary.charged.tokens / baseline_tokens:.1f}x)",
                ]
            )
        headers = [">resolved", ">over standard", ">over random", ">tokens charged"]
        print_table(["strategy", "judge", *headers], rows)
        print_line(f"{len(run.tasks)} tasks. Target: {TARGET_POINTS} points over standard.")
        print_line(
            f"Standard resolves {sum(solved[standard])}, "
            f"{sum(resolved_in_one_turn)} with its first reply."
        )
        print_line(f"Spent: {sum(usage.tokens for usage in run.ledger.spent.values()):,} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--quick", action="store_true", help="run a smoke test")
    arguments = parser.parse_args()
    data, output_directory = (
        arguments.data,
        arguments.out or Path("runs/mbpp" + "-quick" * arguments.quick),
    )
    rollout_options = {"model": arguments.model, "max_tokens": 256, "workers": 160}
    if arguments.quick:
        rollout_options |= {"max_tokens": 8, "max_turns": 1, "limit": 4}

    def get_task_spec(name: str) -> str:
        return f"mbpp:{data}/taskbank/taskbank_{name}.jsonl,references={data}/mbpp/mbpp.jsonl"

    with show_progress():
        result = si2ca.search(
            get_task_spec("full"),
            judge=["likelihood", "tests"],
            out=output_directory / "search",
            **rollout_options,
        )
        best = read_toml(output_directory / "search" / "best.toml")
        charged, spent = result.charged.tokens, sum(usage.tokens for usage in result.spent.values())
        print_line(
            f"The search was charged {charged:,} tokens and spent {spent:,}: {result.verdict}"
        )
        options = JudgedRolloutOptions.load(
            tasks=get_task_spec("heldout"), out=output_directory / "heldout", **rollout_options
        )
        run_sync(compare_arms(options, best["strategy"], best["judge"]))


if __name__ == "__main__":
    main()
