"""Measures the wall time of each command as a process, on two inputs that differ 10x in size.

The model is scripted and the tasks are model-written, but every solution is executed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from si2ca.cli.output import print_line, print_table

SI2CA = Path(sys.executable).with_name("si2ca")
PLUGIN = f"--plugin={Path(__file__).parents[1] / 'tests' / 'support' / 'seeded_model.py'}"
COMMANDS = {
    "tasks check": "mbpp:tasks.jsonl",
    "tasks build": "mbpp:tasks.jsonl --out=built.jsonl",
    "verify": "mbpp:tasks.jsonl tasks.jsonl --out=results.jsonl",
    "curate": f"mbpp:tasks.jsonl --model=dice --strategy=full --judge=tests --out=run {PLUGIN}",
    "search": f"mbpp:tasks.jsonl --model=dice --judge=tests --cycles=2 --max-tasks=9999 {PLUGIN}",
    "compete": f"mbpp:tasks.jsonl --teacher=dice --teacher=replay:tasks.jsonl {PLUGIN}",
    "eval": f"mbpp:tasks.jsonl --model=dice {PLUGIN}",
    "export": "run --format=si2ca --out=dataset",
    "import": "dataset",
    "screen": "run",
    "report": "run --out=page.html",
}


def measure_seconds(*arguments: object, directory: str | None = None) -> float:
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, arguments)), cwd=directory, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{arguments}: {process.stderr}")
    return time.perf_counter() - start


def make_task_row(addend: int) -> dict[str, str]:
    code = f"def add(x):\n    return x + {addend}"
    return {
        "task_id": f"add-{addend}",
        "instruction": f"Write add(x), which adds {addend}.\nassert add(1) == {1 + addend}",
        "tests": f"assert add(5) == {5 + addend}",
        "reference": code,
        "solution": code,
    }


def measure_commands(task_count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "tasks.jsonl").write_text(
            "\n".join(json.dumps(make_task_row(addend)) for addend in range(task_count))
        )
        command_lines = (f"{name} {arguments}".split() for name, arguments in COMMANDS.items())
        return [
            measure_seconds(SI2CA, *arguments, directory=directory) for arguments in command_lines
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    small_count = 10 if parser.parse_args().quick else 100
    for name, target_seconds, *arguments in [
        ("si2ca --help", 0.4, SI2CA, "--help"),
        ("si2ca plugins", 0.4, SI2CA, "plugins"),
        ("from si2ca import Sandbox", 0.3, sys.executable, "-c", "from si2ca import Sandbox"),
    ]:
        median = sorted(measure_seconds(*arguments) for _ in range(5))[2]
        print_line(f"{name}: {median:.2f} s (target {target_seconds})")
    timings = zip(
        COMMANDS, measure_commands(small_count), measure_commands(10 * small_count), strict=True
    )
    print_table(
        ["command", f">{small_count} tasks", f">{10 * small_count} tasks", ">growth (at most 10x)"],
        [
            [
                name,
                f"{small_seconds:.2f} s",
                f"{large_seconds:.2f} s",
                f"{large_seconds / small_seconds:.1f}x",
            ]
            for name, small_seconds, large_seconds in timings
        ],
    )


if __name__ == "__main__":
    main()
