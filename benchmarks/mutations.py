"""Measures the overhead of change tracking per turn, in a repository of 5,000 files.

    python benchmarks/mutations.py [--executor docker:image=IMAGE] [--quick]

Each command is timed through the environment, and again directly in an untracked workspace.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from si2ca.core.environments.shell import make_shell_action
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.task import RepositoryTask

TARGET_MS = 20
COMMANDS = {"reads": "cat p0/s0/m0.py", "writes": "echo '# more' >> p0/s0/m0.py"}


def make_repository(directory, file_count):
    for index in range(file_count):
        path = directory / f"p{index // 500}" / f"s{index // 20}" / f"m{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{index}_{line} = {line}\n" for line in range(200)))


async def measure_milliseconds(awaitable):
    start = perf_counter()
    result = await awaitable
    return (perf_counter() - start) * 1000, result


async def measure_overhead(directory, executor, turn_count):
    repository = Repository(path=directory)
    task = RepositoryTask(id="large", instruction="", repository=repository, fail_to_pass=())
    environment = task.create_environment(EpisodeConfig(mode="shell"), executor)
    untracked_workspace = await repository.open_workspace(executor)
    try:
        setup_ms, _ = await measure_milliseconds(environment.step(make_shell_action(["true"])))
        print(f"setting up a workspace: {setup_ms:.0f} ms")
        for kind, command in COMMANDS.items():
            overheads_ms = []
            for _ in range(turn_count):
                direct_ms, _ = await measure_milliseconds(untracked_workspace.run(command))
                turn_ms, observation = await measure_milliseconds(
                    environment.step(make_shell_action([command]))
                )
                assert observation.mutated == (kind == "writes")
                overheads_ms.append(turn_ms - direct_ms)
            print(f"a turn that {kind}: +{median(overheads_ms):.1f} ms (target: under {TARGET_MS})")
    finally:
        await environment.close()
        await untracked_workspace.close()
        await executor.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--executor", default="subprocess")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    file_count, turn_count = (500, 5) if options.quick else (5000, 50)
    print(f"{file_count} files on {options.executor}, median of {turn_count} turns")
    with tempfile.TemporaryDirectory() as directory:
        make_repository(Path(directory), file_count)
        asyncio.run(
            measure_overhead(
                Path(directory), Registry().create_plugin(Executor, options.executor), turn_count
            )
        )


if __name__ == "__main__":
    main()
