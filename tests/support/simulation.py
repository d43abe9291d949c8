"""Gives search tests the benchmarks' simulation, with short synthetic runs as its templates."""

import importlib
import json
import random
import sys
from pathlib import Path

from si2ca._search.options import SearchOptions
from si2ca._search.runner import run_search

BENCHMARKS_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
PLUGIN = BENCHMARKS_DIRECTORY / "simulator.py"
sys.path.append(str(BENCHMARKS_DIRECTORY))
search_quality = importlib.import_module("search_quality")


def write_runs(directory, mean_turns=10):
    """Write synthetic runs in mini-swe-agent's format, in which 20% of the commands fail."""
    rng, rows = random.Random(0), []
    for _ in range(20):
        messages = []
        for turn in range(rng.randint(mean_turns - 2, mean_turns + 2)):
            command = "sed -i s/a/b/ a.py" if rng.random() < 0.4 else "ls"
            usage = {"prompt_tokens": 2000 + 700 * turn, "completion_tokens": rng.randint(50, 400)}
            messages += [
                {"role": "assistant", "content": f"```bash\n{command}\n```", "usage": usage},
                {"role": "user", "content": f"<returncode>{int(rng.random() < 0.2)}</returncode>"},
            ]
        rows.append(json.dumps({"messages": messages}))
    (path := directory / "runs.jsonl").write_text("\n".join(rows))
    return path


def run_simulated_search(runs_path, run_directory, source_options="", **options):
    """Search on simulated tasks with the real rollout loop."""
    options = {"model": "simulated", "judge": "simulated", "plugin": [PLUGIN]} | options
    tasks = f"simulated:{runs_path},{source_options}".rstrip(",")
    return run_search(SearchOptions.load(tasks=tasks, out=run_directory, **options))
