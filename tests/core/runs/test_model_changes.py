"""A run never reuses or mixes the results of two models that share a name."""

import contextlib
import json
import random
import re
from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput
from support.endpoint_client import DIRECT_MODEL, short_backoff  # noqa: F401
from support.loopback_server import HttpError, LoopbackServer
from support.scripted import PLUGIN, make_code_reply, register_tasks
from support.toy_tasks import make_addition_task

TASKS = register_tasks([make_addition_task(n) for n in range(8)])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_curate(server=None, **options):
    defaults = {"model": DIRECT_MODEL, "strategy": "standard", "out": "run", "limit": 2}
    return si2ca.curate(TASKS, api_base=server and server.url, plugin=PLUGIN, **defaults | options)


def make_solution(body, comment=""):
    addend = re.search(r"adds (\d+)", body["messages"][0]["content"])[1]
    return make_code_reply(f"def add(x):\n    return x + {addend}  # {comment}")


def make_server(root, **options):
    return LoopbackServer(lambda body, _: make_solution(body, root), root=root, **options)


@pytest.mark.parametrize("options", [{}, {"limit": 4}, {"attempts": 2}])
def test_another_checkpoint_under_the_same_name_stops_the_run(options):
    with make_server("/ckpt/100") as server:
        run_curate(server, **options | {"limit": 2})
    error = r"root=/ckpt/100.*root=/ckpt/200.*--out.*--assume-same-model"
    with make_server("/ckpt/200") as server, pytest.raises(BadInput, match=error):
        run_curate(server, **options)
    assert not server.bodies


@pytest.mark.parametrize("is_served", [True, False])
def test_weights_overwritten_at_the_same_path_stop_the_run(tmp_path, is_served):
    weights = tmp_path / "checkpoint/model.safetensors"
    weights.parent.mkdir()
    options = {} if is_served else {"model": f"command:echo {weights.parent}", "mode": "answer"}
    with make_server(str(weights.parent)) as server:
        run_curate(server, **options)
        for _ in range(2):  # Neither newly readable nor rewritten weights are a change.
            weights.write_bytes(bytes(1 << 20))
            run_curate(server, **options)
        weights.unlink()
        run_curate(server, **options)
        weights.write_bytes(bytes(1 << 19) + b"\1" * (1 << 19))
        with pytest.raises(BadInput, match="weights=sha256:"):
            run_curate(server, **options)


def test_eval_rejects_another_checkpoint():
    options = {"model": DIRECT_MODEL, "plugin": PLUGIN, "limit": 1}
    with make_server("/ckpt/100") as server:
        si2ca.eval(TASKS, api_base=server.url, **options)
        server.root = "/ckpt/200"
        with pytest.raises(BadInput, match="has changed"):
            si2ca.eval(TASKS, api_base=server.url, **options)


def test_the_same_weights_resume_at_a_new_url_or_path():
    with make_server("/ckpt/100") as server:
        run_curate(server)
    assert run_curate(server).resolved == 2  # A finished run needs no server.
    with make_server("/ckpt/100/") as server:
        assert (run_curate(server, limit=3).resolved, len(server.bodies)) == (3, 1)
    with make_server("/moved/100") as server:
        assert run_curate(server, limit=4, assume_same_model=True).resolved == 4
        assert (run_curate(server, limit=4).resolved, len(server.bodies)) == (4, 1)


@pytest.mark.parametrize(("owner", "path"), [("sglang", "/get_model_info"), ("llamacpp", "/props")])
def test_a_server_that_lists_only_its_served_name_is_identified_by_model_path(owner, path):
    with make_server("scripted", owned_by=owner) as server:
        details, handle_request = {"model_path": "/ckpt/100"}, server.handle_request
        server.handle_request = lambda p, body: details if p == path else handle_request(p, body)
        run_curate(server)
        details["model_path"] = "/ckpt/200"
        with pytest.raises(BadInput, match="model_path=/ckpt/200"):
            run_curate(server)


@pytest.mark.parametrize("status", [401, 404, 500])
def test_a_server_without_a_model_list_is_usable(status):
    def reject_model_list(path, body):
        if path == "/v1/models":
            raise HttpError(status, "no")
        return handle_request(path, body)

    with make_server(None) as server:
        handle_request, server.handle_request = server.handle_request, reject_model_list
        assert run_curate(server).resolved == 2


def test_a_changed_judge_model_stops_the_run():
    with make_server("/policy") as server, make_server("/judge/1") as judge_server:
        options = {"judge_model": "openai/judge", "judge_api_base": judge_server.url}
        run_curate(server, **options)
        judge_server.root = "/judge/2"
        with pytest.raises(BadInput, match="judge model openai/judge has changed"):
            run_curate(server, **options)


def test_replicas_with_different_checkpoints_are_rejected():
    with make_server("/a") as first, make_server("/b") as second:
        first.url += f" {second.url}"
        with pytest.raises(BadInput, match="replicas serve different models"):
            run_curate(first)


def test_a_server_that_restarts_with_another_checkpoint_stops_the_run():
    def restart_after_one_reply(body, _):
        if len(server.bodies) == 2:
            server.root = "/ckpt/200"
            raise HttpError(503, "restarting")
        return make_solution(body)

    with LoopbackServer(restart_after_one_reply, root="/ckpt/100") as server:
        result = run_curate(server, workers=1)
    assert (result.episodes, result.complete) == (1, False)
    assert "from root=/ckpt/100 to root=/ckpt/200" in result.stopped


@pytest.mark.parametrize("command", ["./agent calls.txt", "sh agent calls.txt"])
def test_an_edited_program_stops_the_run(command):
    program = Path("agent")
    program.write_text("#!/bin/sh\necho >> $1; printf '```python\\nadd = abs\\n```'\n")
    program.chmod(0o755)
    Path("calls.txt").touch()
    options = {"model": f"command:{command}", "mode": "answer"}
    assert run_curate(**options) == run_curate(**options)
    program.write_text(program.read_text().replace("abs", "int"))
    with pytest.raises(BadInput, match=r"used agent=sha256:.* now has agent=sha256:"):
        run_curate(**options)
    assert Path("calls.txt").read_text() == "\n\n"


def test_episodes_of_an_earlier_revision_of_local_files_are_not_exported():
    for comment, limit in (("old", 2), ("new", 1)):
        rows = ({"task_id": f"add-{n}", "solution": f"add = abs  # {comment}"} for n in range(2))
        Path("answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
        run_curate(model="replay:answers.jsonl", mode="answer", limit=limit)
    assert si2ca.export("run", out="sft.jsonl").dropped == {"outdated": 1}
    assert "# old" not in Path("sft.jsonl").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_no_exported_turn_is_empty_truncated_or_from_another_model(seed):
    """Resume under random transport faults, bad replies, limits and checkpoint changes."""
    generator = random.Random(seed)

    def reply(body, sample_seed):
        solution, faulty = make_solution(body, server.root), make_solution(body, "FAULTY")
        faults = [
            {"content": None},
            {"content": ""},
            {"content": None, "reasoning_content": faulty},
            {"content": faulty, "finish_reason": "length"},
            {"content": faulty, "finish_reason": "abort"},
            {"content": faulty, "finish_reason": "content_filter"},
            f"<think>\n{faulty}\nBut",
            f"<think>\n{faulty}\n</think>\n",
        ]
        choices = [*faults, *[solution, f"<think>Easy.</think>\n{solution}"] * 4]
        return random.Random(f"{seed} {sample_seed} {len(server.bodies)}").choice(choices)

    options = {"strategy": "full" if seed % 2 else "standard", "judge": "random", "workers": 1}
    with LoopbackServer(reply, fault_seed=seed, root="/ckpt/first") as server:
        run_curate(server, **options, limit=1)
        server.fault_rate, server.fault_kinds = 0.3, (*server.fault_kinds, "503")
        for root in generator.sample(["/ckpt/first", "/ckpt/other"] * 3, 6):
            server.root = root
            model, limit = f"{DIRECT_MODEL},attempts=2", generator.randint(2, 8)
            with contextlib.suppress(BadInput):
                run_curate(server, **options, model=model, limit=limit)
        server.root, server.fault_rate = "/ckpt/first", 0
        run_curate(server, **options, limit=8)
    assert si2ca.export("run", out="sft.jsonl").rows > 1
    assert server.failure_counts
    for line in Path("sft.jsonl").read_text().splitlines():
        for message in json.loads(line)["messages"]:
            if message["role"] == "assistant":
                assert message["content"].endswith("# /ckpt/first\n```")
