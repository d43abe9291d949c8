"""Measures verifier throughput against two baselines: one interpreter per solution, and EvalPlus.

Every method gets the same solutions and the same number of workers, in alternating rounds.
Solutions that use over 20 ms of CPU time would hide the verifier's overhead, so they are excluded
and counted. The interpreter baseline uses this environment's Python. `python -S`, which skips
`site` and .pth files, is a lower bound on its startup time.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from si2ca import Sandbox
from si2ca.core.files.reading import read_rows

TARGET_SPEEDUP = 5
MAX_SOLUTION_SECONDS = 0.02
EVALPLUS_SCRIPT = """
import json, sys, time
from concurrent.futures import ProcessPoolExecutor
from evalplus.evaluate import untrusted_check  # imports the same modules as its command
def check(job):
    code, name, cases = job
    inputs, outputs = zip(*eval(cases))
    return untrusted_check("humaneval", code, inputs, name, outputs, 0, [0.1] * len(inputs))[0]
jobs = json.load(sys.stdin)
with ProcessPoolExecutor(int(sys.argv[1])) as pool:
    list(pool.map(check, jobs[:8]))
    start = time.perf_counter()
    list(pool.map(check, jobs))
    print(len(jobs) / (time.perf_counter() - start))
"""


def run_in_new_interpreter(flags: list[str], run: tuple[str, str]) -> None:
    command = [sys.executable, *flags, "-c", run[0]]
    subprocess.run(command, input=run[1].encode(), capture_output=True, timeout=60)


def measure_throughput(run_count: int, function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return run_count / (time.perf_counter() - start)


def find_fast_jobs(jobs: list[tuple[str, list]]) -> list[int]:
    """Return the indices of the jobs whose tests each use at most `MAX_SOLUTION_SECONDS`."""
    with Sandbox(
        cpu_seconds=MAX_SOLUTION_SECONDS, patience_seconds=MAX_SOLUTION_SECONDS
    ) as sandbox:
        verdicts = [
            {result.verdict for result in grade.results} for grade in sandbox.verify_many(jobs)
        ]
    return [index for index, seen in enumerate(verdicts) if "cpu_limit" not in seen]


def extract_literal_cases(test: str) -> str | None:
    """Extract the (arguments, expected result) pairs that EvalPlus needs from literal asserts."""
    try:
        checks = [n.test for n in ast.walk(ast.parse(test)) if isinstance(n, ast.Assert)]
        parse = ast.literal_eval
        return repr([([*map(parse, c.left.args)], parse(c.comparators[0])) for c in checks])
    except (AttributeError, ValueError):
        return None


def run_verify_command(source: str, rows: list[dict], copies: int, workers: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        tasks, solutions = Path(directory, "tasks.jsonl"), Path(directory, "solutions.jsonl")
        rows = [row | {"task_id": f"task-{n}-x"} for n, row in enumerate(rows)]
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        lines = [json.dumps({key: row[key] for key in ("task_id", "solution")}) for row in rows]
        solutions.write_text("\n".join(lines * copies))
        command = [
            Path(sys.executable).with_name("si2ca"),
            "verify",
            f"{source}:{tasks}",
            solutions,
        ]
        options = ["--workers", str(workers), "--include-flagged", "--out", Path(directory, "out")]
        subprocess.run([*command, *options], check=True, capture_output=True)


def compare_methods(dataset: str, rows: list[dict], options: argparse.Namespace) -> None:
    uses_stdin, workers = dataset == "contests", options.workers
    jobs = [(row["solution"], row["tests_io"] if uses_stdin else [row["test"]]) for row in rows]
    fast_indices = find_fast_jobs(jobs)
    print(f"\n{dataset}: {len(fast_indices)} of {len(rows)} solutions, {workers} workers")
    print(
        f"target: {TARGET_SPEEDUP}x a fresh interpreter"
        + ("" if uses_stdin else f", and {TARGET_SPEEDUP}x EvalPlus")
    )
    rows, jobs = [rows[n] for n in fast_indices], [jobs[n] for n in fast_indices]
    if uses_stdin:
        runs = [(code, text) for code, tests in jobs for text, _ in tests]
    else:
        runs = [(f"{code}\n{tests[0]}", "") for code, tests in jobs]
    copies = max(options.command_runs // len(runs), 1)
    cases = (
        []
        if uses_stdin
        else [(r["solution"], r["entry_point"], extract_literal_cases(r["test"])) for r in rows]
    )

    def measure_evalplus() -> float:
        payload = json.dumps([case for case in cases if case[2]]).encode()
        command = [options.evalplus, "-c", EVALPLUS_SCRIPT, str(workers)]
        return float(subprocess.check_output(command, input=payload, stderr=subprocess.DEVNULL))

    with Sandbox(workers=workers) as sandbox, ThreadPoolExecutor(workers) as threads:
        sandbox.verify_many(jobs[: 4 * workers])
        si2ca_methods = {
            "Sandbox.verify_many": lambda: measure_throughput(
                len(runs), lambda: sandbox.verify_many(jobs)
            ),
            "Sandbox.verify, threads": lambda: measure_throughput(
                len(runs), lambda: list(threads.map(lambda job: sandbox.verify(*job), jobs))
            ),
            f"si2ca verify, {copies * len(runs)} runs": lambda: measure_throughput(
                copies * len(runs), lambda: run_verify_command(dataset, rows, copies, workers)
            ),
        }

        def measure_interpreter(*flags: str) -> float:
            run_program = partial(run_in_new_interpreter, [*flags])
            return measure_throughput(len(runs), lambda: list(threads.map(run_program, runs)))

        baselines = {
            "a fresh interpreter": measure_interpreter,
            "python -S": partial(measure_interpreter, "-S"),
        }
        if options.evalplus and not uses_stdin:
            baselines["EvalPlus"] = measure_evalplus
        methods = baselines | si2ca_methods
        samples = [[measure() for measure in methods.values()] for _ in range(options.rounds)]
    rates = dict(zip(methods, map(median, zip(*samples, strict=True)), strict=True))
    for method, speed in rates.items():
        speedups = [
            f"{speed / rates[baseline]:.1f}x {baseline}"
            for baseline in baselines
            if method in si2ca_methods
        ]
        suffix = f"  {', '.join(speedups)}" if speedups else ""
        print(f"{method:28}{speed:7.0f} runs/s {1000 * workers / speed:6.2f} ms each{suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--evalplus", metavar="PYTHON", help="an interpreter that has EvalPlus")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    step, options.rounds, options.command_runs = (5, 1, 500) if options.quick else (1, 2, 5000)
    solutions = read_rows(options.data / "solutions/mbpp_gpt-3.5-turbo-0613.jsonl.gz")
    compare_methods("mbpp", [row.fields for row in solutions][::step], options)
    contests = [row.fields for row in read_rows(options.data / "contests/solved_150.jsonl.gz")]
    programs = [r | {"solution": r["reference"], "tests_io": r["tests_io"][:5]} for r in contests]
    compare_methods("contests", programs[::step], options)


if __name__ == "__main__":
    main()
