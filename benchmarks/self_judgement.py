"""Measures the gain when a model judges its own MBPP answers, without running any test.

For each task the model samples several answers, and the judge selects one. Execution grades all of
them. The gain is the selected answer's grade minus the mean grade, which is what a random pick
gets. Truncated answers are discarded first, since they are trivial to reject. If all grades are
equal, every judge gains 0, so the judge is not called. It never sees a grade.

The tasks are MBPP 511 to 974. The default judge was chosen with `judge_accuracy.py`, whose tasks
are MBPP 11 to 510. Tasks run in a fixed random order, and only the finished prefix is reported, so
a run that is stopped early is an unbiased sample. The same command resumes it.
"""

import argparse
import asyncio
import random
from itertools import takewhile
from pathlib import Path

from si2ca import Judge, Request
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca.cli.output import format_difference
from si2ca.core.concurrency import run_concurrently
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.episode import Arm, Outcome, Turn
from si2ca.core.interfaces.judge import Case
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.metrics.judge_counts import count_judge_results
from si2ca.core.metrics.judge_diagnostics import compute_judge_diagnostics, describe_judge
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.rollout.selection import select_candidate
from si2ca.core.rollout.turn import SampledReply
from si2ca.core.runs.options import JudgedRolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.store import Store
from si2ca.core.values import compute_hash

MODEL = "local:HuggingFaceTB/SmolLM3-3B,thinking=false,cache_gb=1"
FIRST_TASK_NUMBER = 511


def read_tasks(data):
    """Return the tasks in a fixed random order."""
    tasks = list(Mbpp(rows=str(data / "mbpp/mbpp.jsonl")).tasks())[FIRST_TASK_NUMBER - 1 :]
    random.Random(0).shuffle(tasks)
    return tasks


def get_outcome_key(task, arguments):
    settings = (arguments.model, arguments.judge, arguments.candidates, arguments.max_tokens)
    return f"{compute_hash(*settings)}/{task.id}"


async def run_task(task, plugins, ledger, arguments):
    """Sample, grade and judge the answers to one task, and return the outcome."""
    plugin = plugins.get_model(arguments.model)
    policy, judge_model = (
        CachedModel(plugin, plugins.get_model_identity(plugin), ledger, purpose)
        for purpose in ("policy", "judge")
    )
    environment = task.create_environment(EpisodeConfig(mode="answer"), plugins.executor)
    request = Request(
        messages=tuple(environment.get_initial_messages()),
        top_p=0.95,
        top_k=10,
        max_tokens=arguments.max_tokens,
        task_id=task.id,
    )
    replies = await policy.draw(request, range(arguments.candidates))
    actions = list(map(environment.parse_reply, replies))
    grades = [
        action and (await task.grade_submission(action.text, plugins.executor)).passed
        for action in actions
    ]

    async def score_candidates(vote_counts):
        case = Case(
            instruction=task.instruction,
            reference=task.reference,
            request=request,
            history=(),
            candidates=[(replies[index].message, actions[index]) for index in vote_counts],
            vote_counts=tuple(vote_counts.values()),
            samples=None,
            model=judge_model,
            try_examples=None,
        )
        return await plugins.get_instance(Judge, arguments.judge).score(case)

    grades_differ = True in grades and False in grades
    selection = await select_candidate(
        actions, score_candidates if grades_differ else None, request.digest
    )
    if selection.decision == "teacher_unavailable":
        raise SystemExit("the judge model failed; run the same command again to resume")
    candidates = tuple(
        SampledReply(reply, action).to_candidate(selection.scores.get(i)).replace(resolved=grade)
        for i, (reply, action, grade) in enumerate(zip(replies, actions, grades, strict=True))
    )
    turn = Turn(
        at=Progress(), candidates=candidates, winner=selection.winner, decision=selection.decision
    )
    return Outcome(
        arm=Arm(
            model=arguments.model, strategy=f"full:k={arguments.candidates}", judge=arguments.judge
        ),
        task_id=task.id,
        seed=0,
        status="submitted",
        labels={selection.decision: 1},
        cost={"policy": policy.charged, "judge": judge_model.charged},
        judge_counts=count_judge_results([turn]),
    )


async def run_tasks(tasks, arguments):
    plugins = RunPlugins(JudgedRolloutOptions(tasks="", model=arguments.model))
    with Store(arguments.out, write=True) as store:
        ledger = StoreLedger(store)

        async def store_outcome(task):
            await ledger.get_or_compute(
                get_outcome_key(task, arguments),
                Outcome,
                lambda: run_task(task, plugins, ledger, arguments),
            )

        try:
            await run_concurrently(tasks, store_outcome, arguments.workers)
        finally:
            await plugins.close()


def print_results(tasks, arguments):
    """Print the statistics of the longest prefix of `tasks` that has stored outcomes."""
    with Store(arguments.out) as store:
        records = (store.get_record(get_outcome_key(task, arguments)) for task in tasks)
        outcomes = [Outcome.model_validate_json(record) for record in takewhile(bool, records)]
    diagnostics = compute_judge_diagnostics(outcomes)
    if diagnostics is None:
        raise SystemExit(f"{arguments.out}: none of {len(outcomes)} finished tasks has an answer")
    graded_count = diagnostics.graded_turns
    random_rate, selected_rate = (
        sum(getattr(outcome.judge_counts, name) for outcome in outcomes) / graded_count
        for name in ("random_resolved", "selected_resolved")
    )
    print(f"{arguments.model}, judge {arguments.judge}, {arguments.candidates} answers per task")
    print(
        f"{len(outcomes)} tasks, {graded_count} with a complete answer, "
        f"{diagnostics.judged_turns} with answers that differ in outcome"
    )
    print(f"resolved: random pick {random_rate:.1%}, judge's pick {selected_rate:.1%}")
    print(f"gain over a random pick, with its 95% interval: {format_difference(diagnostics.gain)}")
    print(f"the oracle's gain: {format_difference(diagnostics.oracle_gain)}")
    print(describe_judge(diagnostics))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--judge", default="likelihood")
    parser.add_argument("--candidates", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--limit", type=int, help="the number of tasks")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/self-judgement"))
    parser.add_argument("--report", action="store_true", help="only print the stored results")
    parser.add_argument("--quick", action="store_true", help="two tasks with a 135M model")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.model, arguments.limit = "local:HuggingFaceTB/SmolLM2-135M-Instruct", 2
    tasks = read_tasks(arguments.data)[: arguments.limit]
    if not arguments.report:
        asyncio.run(run_tasks(tasks, arguments))
    print_results(tasks, arguments)


if __name__ == "__main__":
    main()
