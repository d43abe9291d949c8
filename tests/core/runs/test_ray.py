"""Runs on a real Ray cluster on loopback, with a head node and one worker node."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import si2ca
from si2ca._search.options import SearchOptions
from si2ca._search.runner import run_search
from support import seeded_model
from support.toy_tasks import read_trajectories

MODEL = "dice:delay=0.05"
OPTIONS = {"strategy": "window", "judge": "tests", "max_turns": 5, "workers": 8}


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home, pytest.MonkeyPatch.context() as patch:
        # Without this file, Ray's head node queries the cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every socket on loopback.
        from ray.cluster_utils import Cluster

        node_options = {
            "num_cpus": 1,
            "object_store_memory": 80 << 20,
            "node_ip_address": "127.0.0.1",
        }
        health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        head_options = node_options | {
            "include_dashboard": False,
            "_system_config": health_check_config,
        }
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
        try:
            cluster.add_node(**node_options)
            yield cluster
        finally:
            cluster.shutdown()


def run_search_without_report(tasks, **options):
    return run_search(SearchOptions.load(tasks=tasks, **options))


def start_command(cluster, *arguments):
    argv = [sys.executable, "-m", "si2ca", *map(str, arguments), "--plugin", seeded_model.__file__]
    return subprocess.Popen(
        [*argv, "--ray", cluster.address, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def wait_for_result(process, expected_status=0):
    stdout, stderr = process.communicate(timeout=200)
    assert process.returncode == expected_status, stderr.decode()
    return json.loads(stdout), stderr.decode()


def test_nodes_receive_a_teacher_file_and_share_one_budget(cluster, tmp_path):
    solutions_path = tmp_path / "solutions.jsonl"
    rows = ({"task_id": f"add-{n}", "solution": f"def add(x): return x + {n}"} for n in range(40))
    solutions_path.write_text("\n".join(map(json.dumps, rows)))
    teachers = ["--teacher", f"replay:{solutions_path}", "--teacher", "dice"]
    argv = ["compete", "dice:40", *teachers, "--max-tokens=16", "--out", tmp_path / "run"]
    result, _ = wait_for_result(
        start_command(cluster, *argv, "--budget-tokens=3000"), expected_status=1
    )
    spent = result["spent"]["policy"]
    assert "--budget-tokens" in result["stopped"]
    assert 1000 < spent["prompt"] + spent["generated"] <= 3000
    assert result["ranking"][0]["solved"] == result["ranking"][0]["tasks"] > 0


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (run_search_without_report, {"judge": "tests", "cycles": 1, "candidates": 1}),
        (si2ca.eval, {"samples": 2, "base": "command:echo no"}),
    ],
    ids=["search", "eval"],
)
def test_cluster_result_equals_single_process_result(cluster, tmp_path, command, options):
    local_result, cluster_result = (
        command("dice:5", model="dice", plugin=seeded_model.__file__, out=out, ray=ray, **options)
        for out, ray in ((tmp_path / "a", None), (tmp_path / "b", cluster.address))
    )
    # The order in which strategies reach a turn determines how often its prompt is billed.
    excluded_fields = {"spent", "out", "config", "next_command"}
    assert cluster_result.complete
    assert cluster_result.model_dump(exclude=excluded_fields) == local_result.model_dump(
        exclude=excluded_fields
    )


def test_budgeted_retries_resume_on_a_cluster_to_the_single_process_result(cluster, tmp_path):
    def curate_with_budget(name, budget_tokens, ray=None):
        options = {"plugin": seeded_model.__file__, "mode": "answer", "attempts": 9} | OPTIONS
        options |= {
            "max_tokens": 16,
            "out": tmp_path / name,
            "budget_tokens": budget_tokens,
            "ray": ray,
        }
        return si2ca.curate("dice:8", model="dice", **options).model_dump(exclude={"out"})

    expected = curate_with_budget("local", 2000)
    assert expected["stopped"]
    assert len(expected["rounds"]) > 1
    curate_with_budget("cluster", 1500, cluster.address)
    assert curate_with_budget("cluster", 2000, cluster.address) == expected


def test_episodes_equal_single_process_episodes_after_a_node_is_lost(cluster, tmp_path):
    local_result = si2ca.curate(
        "dice:60", model="dice", plugin=seeded_model.__file__, out=tmp_path / "a", **OPTIONS
    )

    (log := tmp_path / "requests").touch()
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    model = f"--model={MODEL},log={log}"
    process = start_command(cluster, "curate", "dice:60", model, *options, "--out", tmp_path / "b")

    def read_requests():
        return [line.split() for line in log.read_text().splitlines(keepends=True) if "\n" in line]

    while len({pid for _, pid, _ in read_requests()}) < 2 or len(read_requests()) < 40:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    (node,) = cluster.worker_nodes
    raylet_pid = node.all_processes["raylet"][0].process.pid
    os.kill(raylet_pid, signal.SIGKILL)
    result, messages = wait_for_result(process)

    assert "a node was lost" in messages
    assert read_trajectories(tmp_path / "b") == read_trajectories(tmp_path / "a")
    assert result["spent"] == json.loads(local_result.model_dump_json())["spent"]
    assert len(read_requests()) - len({key for key, _, _ in read_requests()}) <= OPTIONS["workers"]
    assert seeded_model.__file__ not in {file for _, _, file in read_requests()}
