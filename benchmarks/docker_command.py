"""Compares command throughput of `Sandbox`, `docker exec` and the Docker SDK's `exec_run`.

Each worker runs `echo` under bash in a separate container. Requires an engine at DOCKER_HOST.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import docker

from si2ca import Sandbox

COMMAND = "echo hello"
TARGET_SPEEDUP = 15
CommandFunction = Callable[[], str]


def run_with_sandbox(sandbox: Sandbox) -> str:
    return sandbox.run(COMMAND).stdout


def run_with_cli(container: str) -> str:
    return subprocess.check_output(["docker", "exec", container, "bash", "-c", COMMAND], text=True)


def run_with_sdk(container: docker.models.containers.Container) -> str:
    return container.exec_run(["bash", "-c", COMMAND]).output.decode()


def measure_throughput(runners: list[CommandFunction], seconds: float) -> float:
    """Return commands per second, with one thread per runner."""

    def count_commands(run: CommandFunction) -> int:
        command_count = 0
        while time.perf_counter() - start < seconds:
            if run() != "hello\n":
                raise RuntimeError("a command returned unexpected output")
            command_count += 1
        return command_count

    start = time.perf_counter()
    with ThreadPoolExecutor(len(runners)) as threads:
        return sum(threads.map(count_commands, runners)) / (time.perf_counter() - start)


def compare_throughput(image: str, workers: int, rounds: int, seconds: float) -> None:
    client = docker.from_env()
    with ExitStack() as stack:
        sandboxes = [stack.enter_context(Sandbox("docker", image=image)) for _ in range(workers)]
        containers = []
        for _ in range(workers):
            containers.append(
                client.containers.run(
                    image, ["sleep", "3600"], detach=True, remove=True, network_mode="none"
                )
            )
            stack.callback(containers[-1].kill)
        methods: dict[str, list[CommandFunction]] = {
            "Sandbox": [partial(run_with_sandbox, sandbox) for sandbox in sandboxes],
            "docker exec": [partial(run_with_cli, container.id) for container in containers],
            "exec_run": [partial(run_with_sdk, container) for container in containers],
        }
        for runners in methods.values():
            for run in runners:
                run()
        # Interleave the methods, so that changes in system load affect all of them equally.
        samples = [
            [measure_throughput(runners, seconds) for runners in methods.values()]
            for _ in range(rounds)
        ]
    rates = dict(zip(methods, map(median, zip(*samples, strict=True)), strict=True))
    for method, throughput in rates.items():
        latency_ms = 1000 * workers / throughput
        line = f"workers {workers}  {method:12}{throughput:7.1f} /s {latency_ms:7.2f} ms each"
        if method != "Sandbox":
            line += f"   Sandbox is {rates['Sandbox'] / throughput:.1f}x (target {TARGET_SPEEDUP}x)"
        print(line)


def measure_startup_and_close(image: str, rounds: int) -> None:
    samples = []
    for _ in range(rounds):
        start = time.perf_counter()
        with Sandbox("docker", image=image) as sandbox:
            run_with_sandbox(sandbox)
            opened = time.perf_counter()
        samples.append((opened - start, time.perf_counter() - opened))
    startup_ms, close_ms = (1000 * median(times) for times in zip(*samples, strict=True))
    print(f"a new Sandbox: {startup_ms:.0f} ms to its first result, {close_ms:.0f} ms to close")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="si2ca-test:python", help="an image with bash")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    rounds, seconds = (1, 0.5) if options.quick else (5, 1.0)
    for workers in options.workers:
        compare_throughput(options.image, workers, rounds, seconds)
    measure_startup_and_close(options.image, rounds)


if __name__ == "__main__":
    main()
