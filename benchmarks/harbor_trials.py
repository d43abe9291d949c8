"""Compare si2ca with Harbor on model-written tasks: rewards, and trials a minute.

Needs an engine at DOCKER_HOST with the images of `.ci/docker-engine`, the `docker` client with
Compose (or `docker-compose` on PATH), and Harbor in an environment of its own. Harbor's rewards
come from its `oracle` and `nop` agents. Both systems' trials run a scripted agent of 20 commands.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from si2ca import Message, Model, Reply, hookimpl
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.tasks.harbor import Harbor
from si2ca.core.interfaces.lifecycle import closing

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent / "tests"))
from support.harbor_tasks import EXAMPLE_TASKS, make_test_script, write_task  # noqa: E402

COMMANDS = [
    *(f"echo {index} >>log" if index % 2 else "ls -l" for index in range(19)),
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]
TIMED_TASK = {
    "tests/test.sh": make_test_script('[ "$(wc -l <log)" = 9 ]'),
    "solution/solve.sh": "#!/bin/bash\nseq 9 >log\n",
}
SI2CA_ENVIRONMENT = "si2ca.harbor:DockerEnvironment"
TARGET_SPEEDUP = 2


class ScriptedCommands(Model):
    """A scripted model that replies with the next of `COMMANDS`."""

    async def generate(self, request, draws):
        command = COMMANDS[sum(message.role == "assistant" for message in request.messages)]
        message = Message(role="assistant", content=f"```bash\n{command}\n```")
        return [Reply(message=message) for _ in draws]


@hookimpl
def si2ca_models():
    return {"scripted-commands": ScriptedCommands}


class HarborRunner:
    """Runs Harbor's command line, with its telemetry off and its files in `directory`."""

    def __init__(self, program, directory, workers):
        self._program, self._directory, self._workers = program, directory, workers
        plugins = directory / "docker/cli-plugins"
        plugins.mkdir(parents=True)
        if compose := shutil.which("docker-compose"):
            (plugins / "docker-compose").symlink_to(compose)
        self._variables = os.environ | {
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "HOME": str(directory),
            "DOCKER_CONFIG": str(plugins.parent),
            "DOCKER_BUILDKIT": "0",
            "SCRIPTED_COMMANDS": json.dumps(COMMANDS),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(BENCHMARK_DIRECTORY), os.environ.get("HARBOR_PYTHONPATH")])
            ),
        }

    def run_trials(self, tasks, agent, *arguments):
        """Return the rewards, or the name of the exception, of each trial by task name."""
        jobs = Path(tempfile.mkdtemp(dir=self._directory))
        command = [self._program, "run", "--path", tasks, "--agent", agent, "--jobs-dir", jobs]
        command += ["--n-concurrent", str(self._workers), "--quiet", "--yes", *arguments]
        result = subprocess.run(
            command, env=self._variables, cwd=self._directory, capture_output=True, text=True
        )
        if result.returncode:
            raise SystemExit(f"Harbor failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        trials = (json.loads(path.read_text()) for path in jobs.glob("*/*/result.json"))
        return {
            trial["task_name"]: (trial["verifier_result"] or {}).get("rewards")
            or trial["exception_info"]["exception_message"][-300:]
            for trial in trials
        }


async def grade_with_si2ca(tasks):
    """Return the rewards of the reference and of no solution, by task name."""
    async with closing(DockerExecutor()) as executor:
        return {
            task.id: [
                (await task.grade_submission(submission, executor)).rewards
                for submission in (task.reference, "")
            ]
            for task in Harbor(path=tasks).tasks()
        }


def compare_rewards(harbor, tasks, harbor_arguments):
    """Print the rewards of both systems, and return whether all are equal."""
    own_rewards = asyncio.run(grade_with_si2ca(tasks))
    runs = [harbor.run_trials(tasks, agent, *harbor_arguments) for agent in ("oracle", "nop")]
    equal_count = 0
    for name, rewards in own_rewards.items():
        harbor_rewards = [run.get(name) for run in runs]
        equal_count += rewards == harbor_rewards
        comparison = "equal" if rewards == harbor_rewards else f"Harbor gives {harbor_rewards}"
        print(f"{name:28} reference {rewards[0]}, none {rewards[1]}: {comparison}")
    print(f"equal rewards on {equal_count} of {len(own_rewards)} tasks")
    return equal_count == len(own_rewards)


def run_si2ca_trials(tasks, workers):
    """Run `si2ca curate`, and return the number of resolved episodes."""
    command = [sys.executable, "-m", "si2ca", "curate", f"harbor:{tasks}", "--json"]
    command += ["--model", "scripted-commands", "--plugin", __file__, "--executor", "docker"]
    command += ["--strategy", "standard", "--workers", str(workers), "--out", tasks.parent / "run"]
    return json.loads(subprocess.check_output(command, cwd=tasks.parent))["resolved"]


def compare_speed(harbor, directory, trial_count, workers):
    """Print each system's trials a minute, including the start of its process."""
    tasks = directory / "timed"
    for index in range(trial_count):
        write_task(tasks / f"task-{index}", TIMED_TASK)
    # Creating a network for each trial would slow Harbor down, and si2ca creates none.
    compose_file = directory / "no-network.yaml"
    compose_file.write_text("services: {main: {network_mode: none}}")

    def run_harbor_trials():
        rewards = harbor.run_trials(
            tasks, "harbor_agent:ScriptedAgent", "--extra-docker-compose", compose_file
        )
        return list(rewards.values()).count({"reward": 1})

    rates = []
    for name, run_trials in (
        ("si2ca", lambda: run_si2ca_trials(tasks, workers)),
        ("Harbor", run_harbor_trials),
    ):
        start_time = time.perf_counter()
        if (resolved_count := run_trials()) != trial_count:
            raise SystemExit(f"{name} resolved {resolved_count} of {trial_count} trials")
        rates.append(60 * trial_count / (time.perf_counter() - start_time))
        print(f"{name:7} {rates[-1]:6.1f} trials a minute ({trial_count}, {workers} at once)")
    print(f"ratio {rates[0] / rates[1]:.1f} (target: {TARGET_SPEEDUP})")


def main(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        harbor = HarborRunner(arguments.harbor, directory, arguments.workers)
        if arguments.measure == "speed":
            trial_count = 2 if arguments.quick else arguments.trials
            return compare_speed(harbor, directory, trial_count, arguments.workers)
        tasks = arguments.tasks or directory / "tasks"
        if not arguments.tasks:
            for name in ["service"] if arguments.quick else EXAMPLE_TASKS:
                write_task(tasks / name, EXAMPLE_TASKS[name].files)
        harbor_arguments = ["--env", SI2CA_ENVIRONMENT] if arguments.si2ca_environment else []
        if not compare_rewards(harbor, tasks.resolve(), harbor_arguments):
            raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["rewards", "speed"])
    parser.add_argument("--harbor", default="harbor", help="the path of Harbor's command")
    parser.add_argument("--tasks", type=Path, help="compare rewards on these tasks instead")
    parser.add_argument(
        "--si2ca-environment",
        action="store_true",
        help=f"run Harbor with --env {SI2CA_ENVIRONMENT}; si2ca must be installed beside Harbor, "
        "or be in a directory of the variable HARBOR_PYTHONPATH",
    )
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--quick", action="store_true", help="one task, or two trials")
    main(parser.parse_args())
