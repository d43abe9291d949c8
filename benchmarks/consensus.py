"""Measure the `consensus` judge and the `disagreement` strategy on recorded samples.

A scripted model replays CodeGen-16B's HumanEval solutions and generated tests (microsoft/CodeT)
through the rollout loop, the judges and the sandbox. The judge's constants were chosen on the first
32 solutions and 60 test samples of each problem, so the replay starts after those.

This file is also the plugin that registers the model and the tasks.
"""

import argparse
import asyncio
import re
import sys
import tempfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from si2ca import CodeTask, Message, Model, Reply, TaskSource, Usage, hookimpl
from si2ca.commands.curate import CurateOptions
from si2ca.core.files.reading import read_rows
from si2ca.core.metrics.cost import TokenWeights
from si2ca.core.metrics.intervals import compute_clustered_interval
from si2ca.core.runs.run import EpisodeJob, open_run
from si2ca.core.text.code_blocks import format_code_block

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.loopback_server import split_tokens

CANDIDATE_COUNT = 8
FIRST_SOLUTION_INDEX = 32
FIRST_TEST_SAMPLE_INDEX = 60
END_OF_COMPLETION = re.compile(r"\n(?:class|def|#|if|print)")
FULL = f"full:k={CANDIDATE_COUNT}"
ARMS = [
    (FULL, "consensus"),
    ("disagreement", "consensus"),
    (FULL, "similarity"),
    (FULL, "majority"),
]


def read_column(directory, name, key_field, value_field):
    rows = (row.fields for row in read_rows(directory / f"humaneval_{name}.jsonl.gz"))
    return {row[key_field]: row[value_field] for row in rows}


class RecordedProblems(TaskSource):
    """HumanEval, without public examples and without references."""

    main_option = "directory"
    directory: Path

    def tasks(self):
        for row in read_rows(self.directory / "humaneval_problems.jsonl.gz"):
            problem = row.fields
            tests = f"{problem['test']}\ncheck({problem['entry_point']})"
            yield CodeTask(id=problem["task_id"], instruction=problem["prompt"], tests=tests)


class RecordedSamples(Model):
    """Replays recorded completions. A repeated prompt counts as cached."""

    main_option = "directory"
    directory: Path

    @cached_property
    def _completions(self):
        completions = {}
        for kind, prompt_file in (("solutions", "problems"), ("tests", "test_prompts")):
            samples = read_column(self.directory, f"codegen16b_{kind}", "prompt", "samples")
            prompts = read_column(self.directory, prompt_file, "task_id", "prompt")
            for task_id, prompt in prompts.items():
                completions[kind, task_id] = prompt, samples[prompt]
        return completions

    async def generate(self, request, draws):
        (message,) = request.messages
        if message.content.startswith("Write 5 tests"):
            prefix, (_, samples) = "assert ", self._completions["tests", request.task_id]
            offset = FIRST_TEST_SAMPLE_INDEX
        else:
            prefix, samples = self._completions["solutions", request.task_id]
            offset = FIRST_SOLUTION_INDEX + CANDIDATE_COUNT * request.seed
        prompt_tokens = len(split_tokens(message.content))
        replies = []
        for index in draws:
            completion = END_OF_COMPLETION.split(samples[(offset + index) % len(samples)])[0]
            usage = Usage(
                prompt=prompt_tokens,
                cached=prompt_tokens if index else 0,
                generated=len(split_tokens(completion)) + 1,
            )
            content = format_code_block(prefix + completion)
            replies.append(Reply(message=Message(role="assistant", content=content), usage=usage))
        return replies


@hookimpl
def si2ca_models():
    return {"recorded-samples": RecordedSamples}


@hookimpl
def si2ca_task_sources():
    return {"recorded-problems": RecordedProblems}


async def run_arms(options, seed_count):
    """Return the outcomes of each of `ARMS`, in the same order of tasks and seeds."""
    outcomes_by_arm = {}
    async with open_run("curate", options) as run:
        tasks = list(run.tasks)
        for strategy, judge in ARMS:
            arm = run.plugins.create_arm(strategy, judge, options.model)
            jobs = (EpisodeJob(task, arm, seed) for task in tasks for seed in range(seed_count))
            outcomes, stop_reason = await run.run_jobs(jobs, strategy)
            if stop_reason or not all(outcome.is_final for outcome in outcomes):
                raise SystemExit(stop_reason or f"an episode of {strategy} with {judge} failed")
            outcomes_by_arm[strategy, judge] = outcomes
    return outcomes_by_arm


def estimate_gain(outcomes, baseline_rates):
    """Return the paired gain in resolve rate, with tasks as clusters."""
    differences = defaultdict(list)
    for outcome, baseline_rate in zip(outcomes, baseline_rates, strict=True):
        differences[outcome.task_id].append(outcome.resolved - baseline_rate)
    return compute_clustered_interval([(sum(d), len(d)) for d in differences.values()], -1)


def print_results(outcomes_by_arm):
    full_outcomes = outcomes_by_arm[ARMS[0]]
    episode_count, compute_cost = len(full_outcomes), TokenWeights().compute_cost
    # One sample's expected result is the mean over the eight candidates.
    baseline_rates = [outcome.judge_counts.random_resolved for outcome in full_outcomes]
    oracle_count = sum(outcome.judge_counts.oracle_resolved for outcome in full_outcomes)
    baseline_cost = sum(compute_cost(outcome.cost["kept"]) for outcome in full_outcomes)
    print(
        f"{episode_count} episodes per arm; one sample resolves "
        f"{sum(baseline_rates) / episode_count:.1%}, the best of {CANDIDATE_COUNT} "
        f"{oracle_count / episode_count:.1%}"
    )
    print(f"{'strategy':20} {'judge':21} gain in points (95%)   extra cost  of first: gain  cost")
    first_result = None
    for (strategy, judge), outcomes in outcomes_by_arm.items():
        gain = estimate_gain(outcomes, baseline_rates)
        total_cost = sum(compute_cost(outcome.charged) for outcome in outcomes)
        extra_cost = (total_cost - baseline_cost) / episode_count
        first_gain, first_cost = first_result = first_result or (gain.estimate, extra_cost)
        print(
            f"{strategy:20} {judge:21} {100 * gain.estimate:5.1f} ({100 * gain.low:5.1f} to "
            f"{100 * gain.high:4.1f}) {extra_cost:11,.0f} "
            f"{gain.estimate / (first_gain or 1):15.0%} {extra_cost / first_cost:5.0%}"
        )
    print("Cost is in weighted tokens per episode. Targets: consensus gains at least 7 points;")
    print("disagreement keeps 90% of that gain for at most 67% of the extra cost.")


def main(arguments):
    samples_directory = arguments.data / "samples"
    with tempfile.TemporaryDirectory() as run_directory:
        options = CurateOptions(
            tasks=f"recorded-problems:{samples_directory}",
            model=f"recorded-samples:{samples_directory}",
            # Many recorded solutions never terminate.
            executor="subprocess:cpu_seconds=0.3,patience_seconds=0.1",
            mode="answer",
            limit=3 if arguments.quick else None,
            plugin=[__file__],
            workers=4,
            out=arguments.out or run_directory,
        )
        print_results(asyncio.run(run_arms(options, 1 if arguments.quick else arguments.seeds)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument(
        "--seeds", type=int, default=5, choices=range(1, 9), help="disjoint candidate sets per task"
    )
    parser.add_argument("--out", type=Path, help="a run directory to keep and resume")
    parser.add_argument("--quick", action="store_true", help="three tasks and one seed")
    main(parser.parse_args())
