"""Measure the cost of a judged turn against a baseline that sends requests like the paper's code.

Real agent histories go through the judges and the model layer to a scripted loopback server that
counts tokens and simulates a prefix cache. Each turn has two candidates: the agent's reply and its
next reply. The run's own patch serves as the reference solution. No command is executed.
"""

import argparse
import asyncio
import gzip
import json
import re
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from math import ceil
from pathlib import Path
from time import perf_counter

from si2ca import Judge, Message, Model, Request, Usage
from si2ca._plugins.judges.prompt_builder import build_judge_prompt
from si2ca._plugins.judges.rubric_base import WEIGHTS_WITH_REFERENCE
from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.judge import Case
from si2ca.core.metrics.cost import TokenWeights
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.store import Store
from si2ca.core.text.code_blocks import find_code_blocks

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.loopback_server import LoopbackServer, get_message_text, split_tokens

HISTORY_CHARS = 80_000
REFERENCE_CHARS = 40_000
LONG_PAIRWISE = f"pairwise:history_chars={HISTORY_CHARS}"
JUDGES = ("baseline", "rubric", "expected", "pairwise", LONG_PAIRWISE, "pairwise-token")
TIMED_TURNS = 10
RACE_DELAY = 0.06
RACED_EPISODES = 6
"""Measuring the race between concurrent requests needs real delays, so it uses a sample."""
JUSTIFICATION = (
    "The candidate builds on what the last result showed and looks at the function that the task "
    "names. Its command is well formed, changes nothing that it should not, and is likely to give "
    "the agent what it needs for the next step. It stays close to the place that the reference "
    "changes, although it does not yet address the cause of the failure."
)
TAG_PATTERN = re.compile(r"^</?(task|reference|action|result|reasoning)\b.*>$", re.MULTILINE)
REGISTRY = Registry()


def generate_reply(body, seed):
    """Reply in the requested format, with the same justification for every judge."""
    rubric = get_message_text(body["messages"][0])
    if '"scores"' in rubric:
        return json.dumps(
            {"justification": JUSTIFICATION, "scores": dict.fromkeys(WEIGHTS_WITH_REFERENCE, 7)}
        )
    if '"winner"' in rubric:
        return json.dumps({"justification": JUSTIFICATION, "winner": "A"})
    return "Winner: A" if "Winner: X" in rubric else "Score: 7"


class SharedPrefixServer(LoopbackServer):
    """Serializes requests, so that concurrent ones compute their common prefix only once."""

    lock = threading.Lock()

    def handle_request(self, path, body):
        with self.lock:
            return super().handle_request(path, body)


class BaselineJudge(Judge):
    """Six sequential requests, with the reference after a sliding window of history.

    It uses the rubric judge's wording, so that only the request pattern differs.
    """

    async def score(self, case):
        full_prompt = build_judge_prompt(case, None, WEIGHTS_WITH_REFERENCE, "rubric", sys.maxsize)
        rubric, task = full_prompt.messages[:2]
        reference = f"<reference>\n{case.reference}\n</reference>"
        history = ""
        for turn in reversed(full_prompt.messages[3::2]):
            if len(history) + len(turn.content) > HISTORY_CHARS:
                break
            history = f"{turn.content}\n{history}"
        for candidate in case.candidates:
            question = full_prompt.build_messages([candidate])[-1].content
            prompt = Message(
                role="user", content=f"{task.content}\n{history}{reference}\n{question}"
            )
            request = case.request.replace(messages=(rubric, prompt))
            for sample_index in range(3):
                await case.model.draw(request, range(sample_index, sample_index + 1))
        return []


def read_runs(data, count):
    """Return `count` runs, evenly spaced in the file."""
    with gzip.open(data / "agent_runs/swe_100.jsonl.gz") as file:
        lines = list(file)
    return [json.loads(lines[i * len(lines) // count]) for i in range(count)]


def compute_policy_costs(runs):
    """Return the mean weighted cost of a standard turn, and of a second candidate.

    The policy's cache is perfect, and its history has no reasoning. Both lower the standard cost.
    """
    total, turn_count = Usage(), 0
    for run in runs:
        context_tokens = cached_tokens = 0
        for message in run["messages"]:
            content_tokens = len(split_tokens(message["content"] or ""))
            if message["role"] == "assistant":
                reasoning_tokens = len(split_tokens(message.get("reasoning_content") or ""))
                generated = content_tokens + reasoning_tokens
                total += Usage(prompt=context_tokens, cached=cached_tokens, generated=generated)
                turn_count += 1
                cached_tokens = context_tokens + content_tokens
            context_tokens += content_tokens
    costs = map(TokenWeights().compute_cost, (total, Usage(generated=total.generated)))
    return [cost / turn_count for cost in costs]


def build_cases(run):
    _, task_message, *messages = run["messages"]
    candidates, history = [], []
    for assistant_message, result_message in zip(messages[::2], messages[1::2], strict=False):
        commands = find_code_blocks(assistant_message["content"] or "", ["bash"])
        if len(commands) == 1:
            action = Action(commands=commands, normalized_hash=commands[0])
            reasoning = assistant_message.get("reasoning_content")
            reply = Message(
                role="assistant", content=assistant_message["content"], reasoning=reasoning
            )
            candidates.append((reply, action))
            history.append((action, Observation(outputs=[result_message["content"]])))
    for turn, (candidate, next_candidate) in enumerate(pairwise(candidates)):
        if candidate[1] != next_candidate[1]:
            yield Case(
                instruction=task_message["content"].partition("<instructions>")[0],
                reference=(run["submission"] or "no patch")[:REFERENCE_CHARS],
                request=Request(messages=(), task_id=run["instance_id"]),
                history=history[:turn],
                candidates=[candidate, next_candidate],
                model=None,
            )


def count_new_tokens(cases):
    """Count the tokens that a judge must read, each section once and without tags.

    The selected command counts as a candidate, and not again as history.
    """
    last = cases[-1]
    empty_prompt = build_judge_prompt(
        replace(last, history=()), last.reference, WEIGHTS_WITH_REFERENCE, "rubric", HISTORY_CHARS
    )
    texts = [message.content for message in empty_prompt.messages[:2]]
    for _, observation in last.history:
        (result,) = observation.outputs
        texts.append(result if len(result) <= 3000 else result[:1500] + result[-1500:])
    for case in cases:
        for candidate in case.candidates:
            texts.append(empty_prompt.build_messages([candidate])[-1].content)
    return sum(len(split_tokens(re.sub("\n+", "\n", TAG_PATTERN.sub("", text)))) for text in texts)


async def replay_episode(spec, cases, server):
    """Judge an episode's turns in order. Return the server's token counts and the seconds."""
    judge = BaselineJudge() if spec == "baseline" else REGISTRY.create_plugin(Judge, spec)
    with (
        server,
        tempfile.TemporaryDirectory() as run_directory,
        Store(run_directory, write=True) as store,
    ):
        plugin = REGISTRY.create_plugin(Model, "openai/scripted", api_base=server.url)
        model = CachedModel(plugin, "scripted", StoreLedger(store), "judge")
        try:
            start = perf_counter()
            for case in cases:
                if None in await judge.score(replace(case, model=model)):
                    raise SystemExit(f"{spec} could not parse a scripted reply")
            return server.tokens, perf_counter() - start
        finally:
            await plugin.close()


async def count_usage(spec, episodes, server=SharedPrefixServer, **settings):
    total = Counter()
    for cases in episodes:
        total += (await replay_episode(spec, cases, server(generate_reply, **settings)))[0]
    total["uncached"] = total["prompt"] - total["cached"]
    return total


async def main(arguments):
    runs = read_runs(arguments.data, 1 if arguments.quick else arguments.episodes)
    episodes = [list(build_cases(run)) for run in runs]
    standard_cost, candidate_cost = compute_policy_costs(runs)
    turns, new_tokens = sum(map(len, episodes)), sum(map(count_new_tokens, episodes))
    commands = sum(len(split_tokens(a.text)) for cases in episodes for a, _ in cases[-1].history)
    print(f"{len(episodes)} episodes, {turns} turns, {new_tokens / turns:.0f} new tokens per turn")
    columns = ("requests", "prompt", "uncached", "generated")
    print(f"weighted tokens: a standard turn {standard_cost:.0f}, a candidate {candidate_cost:.0f}")
    print(f"{'per judged turn':36}", *(f"{column:>10}" for column in columns), " standard turns")
    totals, turn_costs = {}, {}
    for spec in arguments.judges or JUDGES:
        totals[spec] = total = await count_usage(spec, episodes)
        usage = Usage(**{name: total[name] for name in ("prompt", "cached", "generated")})
        judge_cost = TokenWeights().compute_cost(usage) / turns
        turn_costs[spec] = (standard_cost + candidate_cost + judge_cost) / standard_cost
        counts = (f"{total[column] / turns:10,.0f}" for column in columns)
        print(f"{spec:36}", *counts, f"{turn_costs[spec]:15.2f}", flush=True)
    if arguments.judges:
        return
    race_episodes = episodes[:: ceil(len(episodes) / RACED_EPISODES)]
    race_totals = await count_usage("rubric", race_episodes, LoopbackServer, delay=RACE_DELAY)
    race_ratio = race_totals["uncached"] / sum(map(count_new_tokens, race_episodes))

    timed_cases, delay = episodes[0][-TIMED_TURNS:], 0.05 if arguments.quick else arguments.delay
    seconds = {
        spec: (
            await replay_episode(spec, timed_cases, LoopbackServer(generate_reply, delay=delay))
        )[1]
        for spec in ("baseline", "rubric")
    }

    def get_reduction_factor(spec, column):
        return totals["baseline"][column] / totals[spec][column]

    for name, value, target in [
        ("cheapest judged turn, in standard turns", min(turn_costs.values()), "at most 2"),
        (
            "rubric: times fewer prompt tokens",
            get_reduction_factor("rubric", "prompt"),
            "at least 2.8",
        ),
        ("rubric: uncached over new", totals["rubric"]["uncached"] / new_tokens, "at most 1.15"),
        (
            "  if a command is new again in the history",
            totals["rubric"]["uncached"] / (new_tokens + commands),
            "at most 1.15",
        ),
        ("  if a prefix is cached after the response", race_ratio, "at most 1.15"),
        ("  baseline", totals["baseline"]["uncached"] / new_tokens, "none"),
        (
            f"rubric: speedup at {delay:g} s per request",
            seconds["baseline"] / seconds["rubric"],
            "at least 4",
        ),
        (
            "pairwise: times fewer prompt tokens",
            get_reduction_factor("pairwise", "prompt"),
            "at least 6",
        ),
        (
            "  with the baseline's length of history",
            get_reduction_factor(LONG_PAIRWISE, "prompt"),
            "none",
        ),
        (
            "pairwise: times fewer generated",
            get_reduction_factor("pairwise", "generated"),
            "at least 5",
        ),
    ]:
        print(f"{name:44} {value:7.3f}   target: {target}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--episodes", type=int, default=10, choices=range(1, 101), metavar="1..100")
    parser.add_argument(
        "--delay", type=float, default=0.3, help="latency of a timed request, in seconds"
    )
    parser.add_argument("--judges", nargs="+", help="count only these judges' tokens")
    parser.add_argument("--quick", action="store_true", help="one episode")
    asyncio.run(main(parser.parse_args()))
