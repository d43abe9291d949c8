"""The subprocess executor as uid 1000 in a default container, which forbids user namespaces."""

import json
import sys
from pathlib import Path

import pytest

from si2ca._plugins.tasks.starter import Starter

REPOSITORY = Path(__file__).parents[4]
CONFORMANCE_TEST = """
import pytest
from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca.core.conformance import ExecutorConformance

class TestDefault(ExecutorConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls):
        return SubprocessExecutor(max_landlock_abi={max_abi}, **cls.limits)
"""


@pytest.fixture(scope="module")
def run_in_container(docker_client, docker_image, derive_image):
    """Yield a function that runs a command with this interpreter, and returns its stdout."""
    paths = {str(REPOSITORY), sys.prefix, sys.base_prefix}
    container = docker_client.containers.run(
        derive_image(docker_image, script="chmod 755 /root"),  # The interpreter may be under it.
        ["sleep", "3600"],
        user="1000:1000",
        working_dir="/tmp",
        environment={"HOME": "/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        volumes=[f"{path}:{path}:ro" for path in paths],
        network_mode="none",
        detach=True,
    )

    def run_script(script, *arguments):
        command = ["sh", "-ec", script, sys.executable, *arguments]
        exit_code, (stdout, stderr) = container.exec_run(command, demux=True)
        assert exit_code == 0, (stdout, stderr)
        return stdout.decode()

    yield run_script
    container.remove(force=True)


@pytest.mark.parametrize("max_abi", [None, 4])
def test_conformance_suite_passes(run_in_container, max_abi):
    script = 'printf %s "$1" >test_default.py; "$0" -m pytest -q test_default.py'
    assert " passed" in run_in_container(script, CONFORMANCE_TEST.format(max_abi=max_abi))


@pytest.mark.parametrize("executor", ["subprocess", "subprocess:max_landlock_abi=4"])
def test_curate_resolves_the_starter_tasks(run_in_container, executor):
    tasks = list(Starter().tasks())[:10]
    solutions = ["pass", *(task.reference for task in tasks[1:])]
    rows = [{"task_id": t.id, "solution": s} for t, s in zip(tasks, solutions, strict=True)]
    script = """cd "$(mktemp -d)"; printf %s "$2" >answers.jsonl
"$0" -m si2ca curate starter --limit 10 --model replay:answers.jsonl --executor "$1" --json"""
    result = json.loads(run_in_container(script, executor, "\n".join(map(json.dumps, rows))))
    assert (result["episodes"], result["resolved"]) == (10, 9)


def test_doctor_reports_landlock(run_in_container):
    checks = json.loads(run_in_container('"$0" -m si2ca doctor --json'))["checks"]
    assert any(check["finding"].startswith("Landlock ABI") for check in checks)
