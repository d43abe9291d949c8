"""Compares turns per second of `si2ca curate` and mini-swe-agent in Docker containers.

Both run as separate processes with the same worker count, against one scripted endpoint with no
latency. si2ca additionally tracks file changes, stores every turn and grades each patch in a second
container.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.loopback_server import LoopbackServer

TURN_COUNT, TARGET_SPEEDUP = 60, 4
COMMANDS = ("ls -la", "seq 300", "grep -rn def --include=*.py .", "cat /etc/passwd", "seq 9 >notes")
LAST_COMMANDS = ("echo 'def f(): return 1' >code_.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")

MINI_SWE_AGENT_SCRIPT = """
import subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.litellm_model import LitellmModel

url, image, tasks, workers = sys.argv[1:]

def run_task(number):
    environment = DockerEnvironment(image=image, cwd="/home", run_args=["--network=none"])
    try:
        endpoint = {"api_base": url, "api_key": "none"}
        model = LitellmModel(
            model_name="openai/scripted", model_kwargs=endpoint, cost_tracking="ignore_errors"
        )
        agent = DefaultAgent(
            model, environment, system_template="Use bash.", instance_template="{{task}}"
        )
        assert agent.run(f"Task {number}")["exit_status"] == "Submitted"
    finally:
        name, environment.container_id = environment.container_id, None
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)

with ThreadPoolExecutor(int(workers)) as pool:
    list(pool.map(run_task, range(int(tasks))))
"""


def make_scripted_reply(body, seed):
    turn = sum(message["role"] == "assistant" for message in body["messages"])
    command = (
        LAST_COMMANDS[turn - TURN_COUNT]
        if turn >= TURN_COUNT - 2
        else COMMANDS[turn % len(COMMANDS)]
    )
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call{turn}", "type": "function", "function": function}
    return {"content": "I will look further. " * 10, "tool_calls": [call]}


def write_tasks(directory: Path, task_count: int) -> Path:
    (repository := directory / "repository").mkdir()
    (repository / "code_.py").write_text("def f(): return 0\n")
    (repository / "test_code.py").write_text("import code_\ndef test_f(): assert code_.f() == 1\n")
    common_fields = {"repo_path": "repository", "FAIL_TO_PASS": ["test_code.py::test_f"]}
    rows = (
        common_fields | {"instance_id": f"t{n}", "problem_statement": f"Task {n}"}
        for n in range(task_count)
    )
    (file := directory / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def measure_turns_per_second(
    server: LoopbackServer, argv: list[object], task_count: int
) -> tuple[float, str]:
    environment = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_SILENT_STARTUP": "1"}
    server.bodies.clear()
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, argv)), capture_output=True, text=True, env=os.environ | environment
    )
    seconds = time.perf_counter() - start
    if process.returncode or len(server.bodies) != task_count * TURN_COUNT:
        raise SystemExit(f"{len(server.bodies)} turns were run\n{process.stdout}{process.stderr}")
    return task_count * TURN_COUNT / seconds, process.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with mini-swe-agent 2")
    parser.add_argument("--image", default="si2ca-test:python")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    task_count, workers, image = 4 if arguments.quick else 32, arguments.workers, arguments.image
    # One token per message keeps the server's tokenization time out of the measurement.
    server = LoopbackServer(make_scripted_reply, tokenize=lambda text: [text[:16]])
    with tempfile.TemporaryDirectory() as scratch, server:
        argv = [
            *(
                sys.executable,
                "-m",
                "si2ca",
                "curate",
                f"swe:{write_tasks(Path(scratch), task_count)}",
            ),
            *("--strategy=standard", "--model=openai/scripted", f"--api-base={server.url}"),
            *(f"--executor=docker:image={image}", "--tool-calls=native", f"--workers={workers}"),
            *(f"--out={scratch}/run", "--json"),
        ]
        si2ca_rate, output = measure_turns_per_second(server, argv, task_count)
        if json.loads(output)["resolved"] != task_count:
            raise SystemExit(f"not every task was resolved: {output}")
        peer_argv = [
            arguments.peer_python,
            "-c",
            MINI_SWE_AGENT_SCRIPT,
            server.url,
            image,
            task_count,
            workers,
        ]
        peer_rate, _ = measure_turns_per_second(server, peer_argv, task_count)
    print(f"{task_count} tasks of {TURN_COUNT} turns, {workers} workers")
    print(f"si2ca {si2ca_rate:.1f} turns per second, mini-swe-agent {peer_rate:.1f}")
    print(f"{si2ca_rate / peer_rate:.1f}x (target {TARGET_SPEEDUP}x)")


if __name__ == "__main__":
    main()
