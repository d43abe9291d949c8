"""Runs the `si2ca search` command in shell mode, on a model with a planted two-turn window.

The model is SCRIPTED and served on loopback; the commands, the `rubric` judge's requests and the
grading are real. An episode has ten turns. At each of the first eight, half of the samples are
good, and the judge prefers those by the same margin. Only two consecutive turns affect the result:
standard sampling resolves 50%, and four samples at those turns resolve 76%.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from si2ca import Draft, Progress, Strategy
from si2ca.core.plugin_loading.instances import PluginInstances

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.loopback_server import LoopbackServer, get_message_text

TASK_COUNT, TURN_COUNT, MAX_BRANCHED_TURNS = 150, 10, 4
RUBRIC_ITEMS = ("R1", "R2", "R3", "A1", "A2", "A3", "A4", "G1")
JUDGE = "rubric:samples=1,margin=0"


def generate_reply(window: range, body: dict, seed: int) -> str:
    texts = [get_message_text(message) for message in body["messages"]]
    if "response_format" in body:
        candidate_text = "".join(texts).rpartition("<action>")[2]
        scores = dict.fromkeys(RUBRIC_ITEMS, 8 if "echo good" in candidate_text else 4)
        return json.dumps({"justification": "-", "scores": scores})
    replies = [
        text
        for text, message in zip(texts, body["messages"], strict=True)
        if message["role"] == "assistant"
    ]
    value, turn = random.Random(seed).random(), len(replies)
    if turn < TURN_COUNT - 2:
        command = f"echo {'good' if value < 0.5 else 'bad'} {turn}"
    elif turn == TURN_COUNT - 2:
        good_count = sum("echo good" in replies[index] for index in window)
        addend = (
            re.search(r"adds (\d+)", "".join(texts))[1] if value < 0.2 + 0.3 * good_count else -1
        )
        command = f"echo 'def add(x): return x + {addend}' > solution.py"
    else:
        command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    return f"```bash\n{command}\n```"


def find_branched_turns(strategy_spec: str) -> list[int]:
    strategy, turns = PluginInstances().get_instance(Strategy, strategy_spec), []
    for turn in range(TURN_COUNT):
        progress = Progress(turn=turn, observations=turn, mutations=turn == TURN_COUNT - 1)
        draft = Draft(command="echo", writes=turn == TURN_COUNT - 2)
        branches = strategy.plan(progress), strategy.widen(progress, draft)
        turns += [turn] * any(branch and branch.k > 1 for branch in branches)
    return turns


def run_search(directory: Path, window: range, seed: int, task_count: int) -> dict:
    rows = (
        {"id": f"add-{n}", "instruction": f"Write add(x), which adds {n}.", "tests": [test]}
        for n in range(task_count)
        for test in [f"assert add(1) == {n + 1}"]
    )
    (tasks_path := directory / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with LoopbackServer(
        lambda body, sample_seed: generate_reply(window, body, sample_seed),
        ignored_fields=("logprobs",),
        tokenize=str.split,
    ) as server:
        command = [sys.executable, "-m", "si2ca", "search", f"mbpp:{tasks_path}", "--json"]
        command += ["--model=openai/scripted", f"--api-base={server.url}", f"--judge={JUDGE}"]
        command += ["--mode=shell", "--tool-calls=fenced", f"--seed={seed}"]
        process = subprocess.run([*command, f"--out={directory / 'run'}"], capture_output=True)
    if process.returncode:
        sys.exit(process.stderr.decode()[-2000:] + process.stdout.decode()[-2000:])
    return json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run one search on 10 tasks")
    parser.add_argument("--seeds", type=int, default=10, help="the number of searches")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    found_flags = []
    for seed in seeds[: 1 if arguments.quick else None]:
        window = range(1 + seed % 5, 3 + seed % 5)
        with tempfile.TemporaryDirectory() as directory:
            result = run_search(
                Path(directory), window, seed, 10 if arguments.quick else TASK_COUNT
            )
        turns = find_branched_turns(result["strategy"])
        found_flags.append(set(window) <= set(turns) and len(turns) <= MAX_BRANCHED_TURNS)
        print(
            f"seed {seed}: planted {list(window)}, selected {turns} ({result['strategy']}); "
            f"{result['verdict']}; {result['episodes']} episodes",
            flush=True,
        )
    print(
        f"Both turns, and at most {MAX_BRANCHED_TURNS} of {TURN_COUNT}, in {sum(found_flags)} of "
        f"{len(found_flags)} searches (target: 8 of 10)"
    )


if __name__ == "__main__":
    main()
