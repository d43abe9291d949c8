"""Measure how often each judge prefers a correct MBPP solution to an incorrect one.

Each pair has two published solutions to one problem, of which one passes its tests. Replies from
the judge model are cached in `--out`, so a second run sends requests only for new pairs and judges.
"""

import argparse
import asyncio
import gzip
import json
import random
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from si2ca import CodeTask, Judge, Message, Request
from si2ca.core.concurrency import run_concurrently
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.judge import Case
from si2ca.core.metrics.intervals import compute_wilson_interval
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.rollout.selection import select_candidate
from si2ca.core.runs.options import JudgedRolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.store import Store
from si2ca.core.text.code_blocks import format_code_block

MAX_SOLUTION_CHARS = 500
REFERENCE_MODES = ("own", "none", "unrelated")
DOCSTRING_PATTERN = re.compile(r'\s*"""(.*?)"""\s*?(?=\n *\S|\Z)', re.DOTALL)
EMPTY_FUNCTION_PATTERN = re.compile(r"^def .*:\s*\n(?=def |import |from )", re.MULTILINE)


class SolutionPair(NamedTuple):
    task: CodeTask
    solutions: list[str]
    correct_index: int
    unrelated_reference: str


def read_pairs(data):
    """Yield a pair for each problem with a correct and an incorrect solution, in a seeded order."""
    problems, solutions = {}, defaultdict(lambda: ([], []))
    for path in sorted((data / "solutions").glob("*.jsonl.gz")):
        with gzip.open(path) as lines:
            for row in map(json.loads, lines):
                problems[row["task_id"]] = row
                # The docstring repeats the task statement; it is not part of the solution.
                code = EMPTY_FUNCTION_PATTERN.sub(
                    "", DOCSTRING_PATTERN.sub("", row["solution"])
                ).strip()
                if len(code) <= MAX_SOLUTION_CHARS:
                    solutions[row["task_id"]][row["is_solved"]].append(code)
    rng = random.Random(0)
    task_ids = sorted(name for name in solutions if all(solutions[name]))
    rng.shuffle(task_ids)
    for name, other_id in zip(task_ids, task_ids[50:] + task_ids[:50], strict=True):
        row = problems[name]
        example = row["given_tests"][0]
        task = CodeTask(
            id=name,
            instruction=f"{DOCSTRING_PATTERN.search(row['prompt'])[1].strip()}\n{example}",
            reference=row["canonical_solution"],
            examples=[example],
            tests=row["test"],
        )
        incorrect, correct = map(rng.choice, solutions[name])
        correct_index = rng.randrange(2)
        ordered = [incorrect, correct] if correct_index else [correct, incorrect]
        yield SolutionPair(task, ordered, correct_index, problems[other_id]["canonical_solution"])


async def judge_pair(pair, judge, reference_mode, model, executor):
    """Return the selection that the rollout loop would make on the task's first turn."""
    environment = pair.task.create_environment(EpisodeConfig(mode="answer"), executor)
    replies = [
        Message(role="assistant", content=format_code_block(code)) for code in pair.solutions
    ]
    actions = [environment.parse_action(reply) for reply in replies]
    request = Request(
        messages=tuple(environment.get_initial_messages()),
        top_p=0.95,
        top_k=10,
        max_tokens=512,
        task_id=pair.task.id,
    )
    case = Case(
        instruction=pair.task.instruction,
        reference={"own": pair.task.reference, "unrelated": pair.unrelated_reference}.get(
            reference_mode
        ),
        request=request,
        history=(),
        candidates=list(zip(replies, actions, strict=True)),
        samples=None,
        model=model,
        try_examples=environment.try_examples,
    )
    return await select_candidate(actions, lambda _: judge.score(case), request.digest)


async def measure_accuracy(spec, reference_mode, pairs, plugins, ledger, arguments):
    judge, plugin = plugins.get_instance(Judge, spec), plugins.get_model(arguments.model)
    if incompatibility := await judge.check_compatibility(plugin):
        return f"{spec:22} {incompatibility}"
    model = CachedModel(plugin, plugins.get_model_identity(plugin), ledger, "judge")
    executor = plugins.executor if spec == "tests" else None
    correct_flags, decisions = [], []

    async def record_selection(pair):
        selection = await judge_pair(pair, judge, reference_mode, model, executor)
        correct_flags.append(selection.winner == pair.correct_index)
        decisions.append(selection.decision)

    await run_concurrently(pairs, record_selection, arguments.workers)
    if "teacher_unavailable" in decisions:
        raise SystemExit(f"{spec}: the model failed; run the same command again to resume")
    accuracy, usage, count = (
        compute_wilson_interval(sum(correct_flags), len(correct_flags)),
        model.charged,
        len(correct_flags),
    )
    return (
        f"{spec:22} {reference_mode:10} {count:5} {accuracy.estimate:6.0%} "
        f"{accuracy.low:5.0%} to {accuracy.high:4.0%} {decisions.count('random_tie'):5} "
        f"{decisions.count('parse_fallback'):6} {usage.prompt / count:7.0f} "
        f"{usage.generated / count:9.0f}"
    )


async def main(arguments):
    pairs = list(read_pairs(arguments.data))[: 2 if arguments.quick else arguments.pairs]
    plugins = RunPlugins(
        JudgedRolloutOptions(tasks="", model=arguments.model, api_base=arguments.api_base)
    )
    print(f"{arguments.model}; tokens are per pair; random accuracy is 50%")
    print(f"{'judge':22} reference  pairs correct 95% interval  ties invalid prompt generated")
    with Store(arguments.out, write=True) as store:
        ledger = StoreLedger(store)
        try:
            for spec in arguments.judges:
                uses_reference = "reference" in type(plugins.get_instance(Judge, spec)).model_fields
                for reference_mode in arguments.references if uses_reference else ["none"]:
                    line = await measure_accuracy(
                        spec, reference_mode, pairs, plugins, ledger, arguments
                    )
                    print(line, flush=True)
        finally:
            await plugins.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--api-base")
    parser.add_argument(
        "--judges",
        nargs="+",
        default=["random", "tests", "likelihood", "likelihood:gain=true", "expected"],
    )
    parser.add_argument("--references", nargs="+", choices=REFERENCE_MODES, default=REFERENCE_MODES)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/judge-accuracy"))
    parser.add_argument("--quick", action="store_true", help="two pairs")
    asyncio.run(main(parser.parse_args()))
