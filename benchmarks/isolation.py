"""Compares the isolation mechanisms: solutions per second, and the time of commands and forks.

Grading: namespaces, Landlock and sandlock get the same MBPP solutions and the same number of
workers, in alternating rounds. sandlock runs each solution with its tests in a new interpreter.
Forks: a synthetic repository is set up once, and the setup is the baseline for its forks.
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from verify_speed import find_fast_jobs

from si2ca import Executor, Sandbox
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca.core.files.reading import read_rows
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.verifier.processes import ProcessTree

COMMANDS = {
    "ls": ("ls -l", 20),
    "python": ("python -c pass", 5),
    "pytest": ("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q", 1),
}
SANDLOCK_SCRIPT = """
import json, os, sys, time
from concurrent.futures import ThreadPoolExecutor
from sandlock import Sandbox
readable = [p for p in ("/usr", "/lib", "/lib64", "/etc", sys.base_prefix) if os.path.exists(p)]
def run_program(program):
    command = [os.path.realpath(sys.executable), "-S", "-c", program]
    return Sandbox(fs_readable=readable).run(command, timeout=20).success
programs = json.load(sys.stdin)
with ThreadPoolExecutor(int(sys.argv[1])) as threads:
    run_program("")
    start, start_cpu = time.perf_counter(), sum(os.times()[:4])
    passed = sum(threads.map(run_program, programs))
print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - start_cpu, passed]))
"""


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and all its descendants."""
    return time.process_time() + ProcessTree(os.getpid()).cpu_seconds


def measure_sandbox(sandbox: Sandbox, jobs: list, copies: int) -> list[float]:
    """Return the seconds, the CPU seconds and the number of passes for one copy of `jobs`."""
    start, start_cpu = time.perf_counter(), get_cpu_seconds()
    passed_count = sum(map(bool, sandbox.verify_many(jobs * copies)))
    totals = time.perf_counter() - start, get_cpu_seconds() - start_cpu, passed_count
    return [total / copies for total in totals]


def measure_sandlock(python: str, jobs: list, workers: int) -> list[float]:
    programs = json.dumps([f"{code}\n{tests[0]}" for code, tests in jobs]).encode()
    command = [python, "-c", SANDLOCK_SCRIPT, str(workers)]
    return json.loads(subprocess.check_output(command, input=programs))


def compare_grading(options: argparse.Namespace) -> None:
    rows = list(read_rows(options.data / "solutions/mbpp_gpt-3.5-turbo-0613.jsonl.gz"))
    jobs = [(row.fields["solution"], [row.fields["test"]]) for row in rows]
    jobs = jobs[:: 8 if options.quick else 3]
    jobs = [jobs[index] for index in find_fast_jobs(jobs)]
    with ExitStack() as stack:
        methods = {}
        for isolation in ("namespaces", "landlock"):
            sandbox = stack.enter_context(Sandbox(isolation=isolation, workers=options.workers))
            sandbox.verify_many(jobs[: 4 * options.workers])
            methods[isolation] = partial(measure_sandbox, sandbox, jobs, 4)
        if options.sandlock:
            methods["sandlock"] = partial(measure_sandlock, options.sandlock, jobs, options.workers)
        samples = [[measure() for measure in methods.values()] for _ in range(options.rounds)]
    print(f"{len(jobs)} solutions, {options.workers} workers")
    print("target for Landlock: 0.8x namespaces and 2x sandlock")
    medians = {
        name: [*map(median, zip(*results, strict=True))]
        for name, results in zip(methods, zip(*samples, strict=True), strict=True)
    }
    for name, (seconds, cpu_seconds, passed_count) in medians.items():
        print(
            f"{name:11}{len(jobs) / seconds:6.0f} a second, "
            f"{1000 * cpu_seconds / len(jobs):5.2f} ms of CPU each, {passed_count:.0f} passed; "
            f"Landlock is {seconds / medians['landlock'][0]:.2f}x as fast, "
            f"or {cpu_seconds / medians['landlock'][1]:.2f}x by CPU time"
        )


def compare_commands(options: argparse.Namespace) -> None:
    print("\ntime of a command, and its CPU time in parentheses")
    for isolation in ("namespaces", "landlock"):
        with Sandbox(isolation=isolation) as sandbox:
            sandbox.write("test_one.py", "def test_one(): pass")
            figures = []
            for name, (command, run_count) in COMMANDS.items():
                sandbox.run(command)
                run_count *= options.rounds
                start, start_cpu = time.perf_counter(), get_cpu_seconds()
                for _ in range(run_count):
                    if sandbox.run(command).exit_code:
                        raise RuntimeError(f"{command} failed under {isolation}")
                milliseconds = 1000 * (time.perf_counter() - start) / run_count
                cpu_milliseconds = 1000 * (get_cpu_seconds() - start_cpu) / run_count
                figures.append(f"{name} {milliseconds:.0f} ms ({cpu_milliseconds:.0f})")
        print(f"{isolation:11}{', '.join(figures)}")


async def measure_forks(name: str, executor: Executor, directory: Path, rounds: int) -> None:
    repository = Repository(path=directory)
    repository.get_archive()
    async with closing(executor):
        await (await executor.open()).close()
        start = time.perf_counter()
        parent = await repository.open_workspace(executor)
        setup_seconds, fork_seconds = time.perf_counter() - start, []
        for _ in range(rounds):
            start = time.perf_counter()
            async with closing(await parent.fork()) as child:
                await child.read("package0/module0.py")
                fork_seconds.append(time.perf_counter() - start)
    print(
        f"{name:11}setup {1000 * setup_seconds:5.0f} ms; first fork {1000 * fork_seconds[0]:5.0f} "
        f"ms, later forks {1000 * median(fork_seconds[1:]):5.0f} ms, "
        f"{setup_seconds / median(fork_seconds[1:]):.1f}x faster than the setup"
    )


def compare_forks(options: argparse.Namespace) -> None:
    executors = {name: SubprocessExecutor(isolation=name) for name in ("namespaces", "landlock")}
    if options.docker_image:
        executors["docker"] = DockerExecutor(image=options.docker_image)
    print("\nforks of a 5,000-file repository, up to the first read; target for namespaces: 20x")
    with tempfile.TemporaryDirectory() as directory:
        for index in range(5000):
            path = Path(directory, f"package{index // 50}", f"module{index}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(f"value_{index}_{n} = {index * n}\n" for n in range(150)))
        for name, executor in executors.items():
            asyncio.run(measure_forks(name, executor, Path(directory), options.rounds + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--sandlock", metavar="PYTHON", help="an interpreter that has sandlock")
    parser.add_argument("--docker-image", help="an image with git, to measure Docker forks too")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    options.rounds = 1 if options.quick else 3
    compare_grading(options)
    compare_commands(options)
    compare_forks(options)


if __name__ == "__main__":
    main()
