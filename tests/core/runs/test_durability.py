"""A run that is killed, interrupted or out of disk space resumes to the same result."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

import si2ca
from support import seeded_model
from support.toy_tasks import read_trajectories

WORKERS = 4
OPTIONS = {"plugin": seeded_model.__file__, "judge": "tests", "max_turns": 6, "workers": WORKERS}
TASKS = "dice:150"

# Forks one run per line of stdin, so that fifty runs share one interpreter startup.
LAUNCHER = """
import os, sys, si2ca.cli, si2ca.cli.curate, structlog, jinja2
for line in sys.stdin:
    if not (child_pid := os.fork()):
        print(os.getpid(), flush=True)
        os._exit(si2ca.cli.run_command_line(sys.argv[1:]))
    os.waitpid(child_pid, 0)
    print("exited", flush=True)
"""


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    return si2ca.curate(TASKS, model="dice", out=run_directory, **OPTIONS)


def build_arguments(run_directory, log):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return [
        "curate",
        TASKS,
        f"--model=dice:delay=0.005,log={log}",
        f"--out={run_directory}",
        *options,
    ]


def read_request_keys(log):
    return [line.split()[0] for line in log.read_text().splitlines()]


def wait_for_request(log):
    size = log.stat().st_size
    deadline = time.monotonic() + 60
    while log.stat().st_size == size:
        assert time.monotonic() < deadline, "the run made no request"
        time.sleep(0.002)


def assert_resumes_to(expected, run_directory, log):
    result = si2ca.curate(TASKS, model=f"dice:log={log}", out=run_directory, **OPTIONS)
    assert result.replace(out=expected.out) == expected
    assert read_trajectories(run_directory) == read_trajectories(expected.out)


def test_fifty_sigkills_lose_nothing_and_repeat_only_in_flight_requests(
    uninterrupted_result, tmp_path
):
    (log := tmp_path / "requests").touch()
    generator = random.Random(0)
    argv = [sys.executable, "-c", LAUNCHER, *build_arguments(tmp_path / "run", log)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, text=True, **pipes) as launcher:
        for _ in range(50):
            previous_keys = read_request_keys(log)
            print(file=launcher.stdin, flush=True)
            child_pid = int(launcher.stdout.readline())
            while len(read_request_keys(log)) < len(previous_keys) + generator.randint(1, 12):
                wait_for_request(log)
            time.sleep(generator.random() * 0.008)
            os.kill(child_pid, signal.SIGKILL)
            assert launcher.stdout.readline() == "exited\n"
            assert (
                len(set(previous_keys) & set(read_request_keys(log)[len(previous_keys) :]))
                <= WORKERS
            )
    assert_resumes_to(uninterrupted_result, tmp_path / "run", log)
    assert len(read_request_keys(log)) - len(set(read_request_keys(log))) <= 50 * WORKERS


def test_sigint_prints_one_line_and_the_run_resumes(uninterrupted_result, tmp_path):
    (log := tmp_path / "requests").touch()
    argv = [sys.executable, "-m", "si2ca", *build_arguments(tmp_path / "run", log)]
    with subprocess.Popen(
        argv, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as process:
        for _ in range(20):
            wait_for_request(log)
        process.send_signal(signal.SIGINT)
        messages = process.stderr.read()
    assert process.returncode == 1
    assert messages.endswith("si2ca: interrupted; run the same command to resume\n")
    assert "Traceback" not in messages
    assert_resumes_to(uninterrupted_result, tmp_path / "run", log)


def test_full_disk_stops_the_run_and_it_resumes(uninterrupted_result, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs user namespaces")
    (log := tmp_path / "requests").touch()
    (mount_point := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=600k none small && "$@"; s=$?; cp -r small/run run; exit $s'
    argv = [sys.executable, "-m", "si2ca", *build_arguments(mount_point / "run", log)]
    process = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *argv],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert "full" in process.stdout + process.stderr or "No space" in process.stderr
    assert read_request_keys(log)
    assert_resumes_to(uninterrupted_result, tmp_path / "run", log)
