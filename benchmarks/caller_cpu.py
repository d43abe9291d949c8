"""Measures the calling process's CPU time per solution, which bounds throughput on many cores.

It uses only the public interface. `--baseline` runs it on another version too, in alternating
rounds, and prints the ratios. Imports are excluded, and so is the executor's startup, except in
`si2ca verify`.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import si2ca
from si2ca import AsyncSandbox, ExecutionReward, Sandbox

SOLUTION = "def add(a, b):\n    return a + b + {}"
TESTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0", "assert add(-1, 1) == 0"]
CONCURRENCY = 64


def measure_interfaces(job_count: int) -> dict[str, float]:
    """Return the microseconds per solution of each interface."""
    jobs = [(SOLUTION.format(index % 2), TESTS) for index in range(job_count)]
    microseconds = {}

    @contextmanager
    def measure(name):
        outcomes = []
        start_seconds = time.process_time()
        yield outcomes
        microseconds[name] = 1e6 * (time.process_time() - start_seconds) / job_count
        assert sum(map(bool, outcomes)) == job_count // 2, name

    with Sandbox() as sandbox, ThreadPoolExecutor(CONCURRENCY) as threads:
        sandbox.verify_many(jobs[:20])
        with measure("Sandbox.verify_many") as grades:
            grades += sandbox.verify_many(jobs)
        with measure("Sandbox.verify, sequential") as grades:
            grades += [sandbox.verify(*job) for job in jobs]
        with measure(f"Sandbox.verify, {CONCURRENCY} threads") as grades:
            grades += threads.map(lambda job: sandbox.verify(*job), jobs)

    async def measure_async_sandbox():
        async with AsyncSandbox() as sandbox:
            await sandbox.verify_many(jobs[:20])
            with measure("AsyncSandbox.verify, sequential") as grades:
                grades += [await sandbox.verify(*job) for job in jobs]
            with measure("AsyncSandbox.verify, gathered") as grades:
                grades += await asyncio.gather(*(sandbox.verify(*job) for job in jobs))

    asyncio.run(measure_async_sandbox())
    replies = [f"This adds the numbers.\n\n```python\n{code}\n```" for code, _ in jobs]
    with ExecutionReward() as compute_rewards:
        compute_rewards(completions=replies[:20], tests=[TESTS] * 20)
        with measure("ExecutionReward") as rewards:
            rewards += compute_rewards(completions=replies, tests=[TESTS] * job_count)
    with tempfile.TemporaryDirectory() as directory:
        tasks, solutions, output = (Path(directory, name) for name in ("tasks", "in", "out"))
        task = {"task_id": 1, "text": "Add.", "code": jobs[0][0], "test_list": TESTS}
        tasks.write_text(json.dumps(task))
        solutions.write_text("\n".join(json.dumps({"task_id": 1, "solution": c}) for c, _ in jobs))
        si2ca.verify(f"mbpp:{tasks}", solutions, limit=1)
        with measure("si2ca verify") as outcomes:
            outcomes += [True] * si2ca.verify(f"mbpp:{tasks}", solutions, out=output).passed
    return microseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHONPATH", help="the path of another version")
    parser.add_argument("--jobs", type=int, default=2000, help="an even number of solutions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    job_count, round_count = (100, 1) if options.quick else (options.jobs, options.rounds)
    if options.child:
        print(json.dumps(measure_interfaces(job_count)))
        return
    command = [sys.executable, __file__, "--child", "--jobs", str(job_count)]
    variables = [{}, {"PYTHONPATH": options.baseline}] if options.baseline else [{}]
    rounds = [
        [json.loads(subprocess.check_output(command, env=os.environ | v)) for v in variables]
        for _ in range(round_count)
    ]
    print("microseconds of the caller's CPU time per solution")
    for name in rounds[0][0]:
        current, *baseline = (median(r[name] for r in runs) for runs in zip(*rounds, strict=True))
        comparison = "".join(
            f", baseline {old:4.0f}, ratio {current / old:.2f}" for old in baseline
        )
        print(f"{name:33}{current:4.0f}{comparison}")


if __name__ == "__main__":
    main()
