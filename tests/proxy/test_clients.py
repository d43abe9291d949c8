"""Real clients and a real agent complete episodes through the proxy. The policy is scripted."""

import json
import os
import subprocess
import sys

import anthropic
import openai
import pytest

from si2ca.core.store import Store
from support.loopback_server import HttpError
from support.proxy_server import (
    BASH_SCHEMA,
    BASH_TOOL,
    count_turns,
    export_rows,
    make_command_reply,
    normalize_messages,
    reply_with_commands,
    run_proxy_thread,
)


def reply_then_finish(body, seed):
    if count_turns(body) == 2:
        return f"Finished ✓ {seed % 2}"
    return reply_with_commands(body, seed) | {"content": "Next.\n", "reasoning_content": "Hm."}


def read_episode(run_directory):
    with Store(run_directory) as store:
        (outcome,) = store.outcomes()
        return store.episode(outcome)


def create_openai_client(proxy):
    return openai.OpenAI(base_url=f"{proxy.base_url}/episodes/a/v1", api_key="-", max_retries=0)


def create_anthropic_client(proxy):
    return anthropic.Anthropic(base_url=f"{proxy.base_url}/episodes/a", api_key="-", max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_completes_an_episode(options, upstream, stream):
    upstream.reply = reply_then_finish
    messages = [{"role": "system", "content": "Work."}, {"role": "user", "content": "Fix it."}]
    with run_proxy_thread(**options) as proxy, create_openai_client(proxy) as client:
        while messages[-1]["role"] != "assistant":
            request = {"model": "any", "messages": messages, "tools": [BASH_TOOL], "stop": ["END"]}
            if stream:
                usage_option = {"include_usage": True}
                with client.chat.completions.stream(
                    **request, stream_options=usage_option
                ) as events:
                    completion = events.get_final_completion()
            else:
                completion = client.chat.completions.create(**request)
            assert completion.usage.completion_tokens > 0
            message = completion.choices[0].message
            messages.append(message.model_dump())
            for call in message.tool_calls or ():
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})
        proxy.post("/episodes/a/reward", json={"reward": 1.0}).raise_for_status()
    (row,) = export_rows(options["out"], keep="solved")
    assert normalize_messages(row["messages"]) == normalize_messages(messages)
    assert row["tools"] == [BASH_TOOL]
    assert [(body["n"], body["stop"]) for body in upstream.bodies] == [(2, ["END"])] * 3
    for turn in read_episode(options["out"]).turns:
        lengths = [len(candidate.command) for candidate in turn.candidates]
        assert (len(lengths), lengths[turn.winner]) == (2, min(lengths))


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_client_completes_an_episode(options, upstream, stream):
    upstream.reply = reply_then_finish
    messages = [{"role": "user", "content": "Fix it."}]
    expected = [("system", "Work.", [], None), ("user", "Fix it.", [], None)]
    request = {"model": "any", "max_tokens": 99, "system": [{"type": "text", "text": "Work."}]}
    request["tools"] = [{"name": "bash", "input_schema": BASH_SCHEMA}]
    with run_proxy_thread(**options) as proxy, create_anthropic_client(proxy) as client:
        while True:
            if stream:
                with client.messages.stream(messages=messages, **request) as events:
                    response = events.get_final_message()
            else:
                response = client.messages.create(messages=messages, **request)
            assert response.usage.output_tokens > 0
            text = "".join(block.text for block in response.content if block.type == "text")
            calls = [(b.id, b.name, b.input) for b in response.content if b.type == "tool_use"]
            expected.append(("assistant", text, calls, None))
            if response.stop_reason != "tool_use":
                break
            result = {"type": "tool_result", "tool_use_id": calls[0][0], "is_error": True}
            result["content"] = [{"type": "text", "text": "no such file"}]
            messages.append({"role": "assistant", "content": response.content})
            messages.append({"role": "user", "content": [result]})
            expected.append(("tool", "no such file", [], calls[0][0]))
    (row,) = export_rows(options["out"])
    assert normalize_messages(row["messages"]) == expected
    assert normalize_messages(upstream.bodies[-1]["messages"]) == expected[:-1]
    assert upstream.bodies[-1]["messages"][2]["reasoning_content"] == "Hm."
    assert (row["tools"], row["metadata"]["resolved"]) == ([BASH_TOOL], None)
    turns = read_episode(options["out"]).turns
    assert [(len(turn.candidates), turn.at.failures) for turn in turns] == [(2, 0), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("status", "message", "expected_status", "expected_error"),
    [
        (429, "slow down", 429, "RateLimitError"),
        (400, "the maximum context length is 9 tokens", 400, "BadRequestError"),
        (401, "the key upstream-secret is invalid", 502, "InternalServerError"),
    ],
)
def test_upstream_errors_use_the_protocol_of_the_client(
    options, upstream, monkeypatch, status, message, expected_status, expected_error
):
    def raise_error(body, seed):
        raise HttpError(status, message)

    monkeypatch.setenv("OPENAI_API_KEY", "upstream-secret")
    upstream.reply = raise_error
    request = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi."}]}
    with run_proxy_thread(**options | {"model": "openai/scripted,attempts=1"}) as proxy:
        with pytest.raises(getattr(openai, expected_error)) as openai_error:
            create_openai_client(proxy).chat.completions.create(**request, stream=True)
        with pytest.raises(getattr(anthropic, expected_error)) as anthropic_error:
            create_anthropic_client(proxy).messages.create(**request, stream=True)
    assert openai_error.value.status_code == anthropic_error.value.status_code == expected_status
    assert anthropic_error.value.body["type"] == "error"
    for text in (
        openai_error.value.body["message"],
        anthropic_error.value.body["error"]["message"],
    ):
        assert message.replace("upstream-secret", "[redacted]") in text


def test_unmodified_mini_swe_agent_completes_an_episode(options, upstream, tmp_path):
    commands = ["ls missing", "echo 1 > notes", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]

    def reply_with_script(body, seed):
        turn = count_turns(body)
        return make_command_reply(commands[turn] + "; echo >&2; false" * (seed % 2), f"call{turn}")

    upstream.reply = reply_with_script
    trajectory_path = tmp_path / "trajectory.json"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "OPENAI_API_KEY": "unused",
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    with run_proxy_thread(**options) as proxy:
        command = [sys.executable, "-m", "minisweagent", "--model", "openai/gpt-4o", "--yolo"]
        command += ["--task", "Write notes.", "--exit-immediately", "--output", trajectory_path]
        environment["OPENAI_BASE_URL"] = f"{proxy.base_url}/episodes/a/v1"
        process = subprocess.run(
            command, env=environment, cwd=tmp_path, input="", capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        proxy.post("/episodes/a/reward", json={"reward": 1}).raise_for_status()
    trajectory = json.loads(trajectory_path.read_text())
    assert trajectory["info"]["exit_status"] == "Submitted"
    (row,) = export_rows(options["out"], keep="solved")
    assert len(row["messages"]) == 7
    assert normalize_messages(row["messages"]) == normalize_messages(trajectory["messages"][:7])
    turns = read_episode(options["out"]).turns
    assert [turn.decision for turn in turns] == ["score_comparison"] * 3
    progress = [(turn.at.last_exit_code, turn.at.mutations) for turn in turns]
    assert progress == [(None, 0), (2, 0), (0, 1)]
