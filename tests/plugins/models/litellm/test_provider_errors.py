"""The error messages and reply fields of real providers, sent by a scripted server."""

import asyncio

import pytest

import si2ca
from si2ca import BadInput, ContextOverflow, InfrastructureError, Message, cli
from si2ca._plugins.models.litellm import LiteLLMModel
from support.endpoint_client import (
    DIRECT_MODEL,
    TRANSLATED_MODEL,
    generate_replies,
    make_request,
    make_user_message,
    parametrize_routes,
    short_backoff,  # noqa: F401
)
from support.loopback_server import HttpError, LoopbackServer
from support.scripted import PLUGIN, make_code_reply, register_tasks
from support.toy_tasks import make_addition_task

TASKS = register_tasks([make_addition_task(n) for n in range(3)])
RUN_OPTIONS = {"strategy": "standard", "mode": "answer", "plugin": PLUGIN}
OUTPUT_LIMIT_ERROR = (
    "Could not finish the message because max_tokens or model output limit was reached. "
    "Please try again with higher max_tokens."
)


def make_failing_server(status, message, prompt_text=""):
    """A server that fails for the prompts that contain `prompt_text`."""

    def reply(body, _):
        if prompt_text in body["messages"][0]["content"]:
            raise HttpError(status, message)
        return make_code_reply("def add(x): return x + 2")

    return LoopbackServer(reply)


@parametrize_routes
@pytest.mark.parametrize(
    "message",
    [
        "You passed 8193 input tokens and requested 0 output tokens. However, the model's "
        "context length is only 8192 tokens, resulting in a maximum input length of 8192 tokens.",
        "max_tokens must be at least 1, got -152.",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
    ],
)
def test_an_overflow_message_is_recognized_without_a_retry(name, message):
    with make_failing_server(400, message) as server, pytest.raises(ContextOverflow):
        generate_replies(server, name=name)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("status", "message", "expected_status"),
    [
        (400, "max_tokens must be at least 1, got -3", "context_overflow"),
        (400, OUTPUT_LIMIT_ERROR, "turn_limit"),
        (400, "The model produced an invalid tool_choice for this prompt", "error"),
        (403, "Your input was flagged by moderation", "error"),
    ],
)
def test_an_error_about_one_request_costs_one_episode(tmp_path, status, message, expected_status):
    with make_failing_server(status, message, "adds 0") as server:
        result = si2ca.curate(
            TASKS, model=DIRECT_MODEL, api_base=server.url, out=tmp_path, workers=1, **RUN_OPTIONS
        )
    statuses = result.statuses | ({"error": result.errors} if result.errors else {})
    assert (statuses, result.resolved) == ({expected_status: 1, "submitted": 2}, 1)


def test_an_error_about_every_request_stops_the_run(tmp_path):
    server = make_failing_server(400, "max_tokens is too large: 4096")
    with server, pytest.raises(BadInput, match="too large"):
        si2ca.curate(TASKS, model=DIRECT_MODEL, api_base=server.url, out=tmp_path, **RUN_OPTIONS)


@parametrize_routes
@pytest.mark.parametrize(
    "fault", [{"content": None}, {"content": "par", "finish_reason": "network_error"}]
)
def test_a_reply_that_the_endpoint_lost_is_retried(name, fault):
    with LoopbackServer(lambda *_: dict(fault) if len(server.bodies) == 1 else "hi") as server:
        assert generate_replies(server, name=name)[0].message.content == "hi"


@pytest.mark.parametrize("message", [{"content": None, "finish_reason": "length"}, {"content": ""}])
def test_an_empty_reply_that_the_model_generated_is_not_retried(message):
    with LoopbackServer(lambda *_: dict(message)) as server:
        assert not generate_replies(server)[0].is_complete
    assert len(server.bodies) == 1


def test_an_error_in_a_successful_response_is_classified():
    with LoopbackServer() as server, pytest.raises(ContextOverflow):
        server.handle_request = lambda *_: {"error": {"code": 400, "message": "prompt is too long"}}
        generate_replies(server)


@pytest.mark.parametrize("name", [DIRECT_MODEL, "openrouter/google/gemini-3-pro-preview"])
def test_reasoning_details_are_sent_back(name, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "a-key-for-tests")
    details = [{"type": "reasoning.encrypted", "data": "c2lnbmF0dXJl", "id": "c", "index": 0}]
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    reply = {"content": None, "tool_calls": [call | signature], "reasoning_details": details}
    with LoopbackServer(lambda *_: dict(reply)) as server:
        message = generate_replies(server, name=name)[0].message
        output = Message(role="tool", content="a.py", tool_call_id="c")
        generate_replies(server, make_request(make_user_message("ls"), message, output), name=name)
    sent_message = server.bodies[-1]["messages"][1]
    assert sent_message["reasoning_details"] == details
    assert sent_message["tool_calls"] == [call | signature]


def test_closing_one_model_does_not_close_the_clients_of_another():
    async def main():
        first, second = (LiteLLMModel(name=TRANSLATED_MODEL, api_base=server.url) for _ in "12")
        await first.generate(make_request(), range(1))
        await second.generate(make_request(), range(1))
        await first.close()
        await second.generate(make_request(), range(1))
        await second.close()

    with LoopbackServer() as server:
        asyncio.run(main())
    assert len(server.bodies) == 3


def test_doctor_runs_its_pilot_through_the_openai_sdk():
    with make_failing_server(400, "", "no prompt has this text") as server:
        options = {"model": TRANSLATED_MODEL, "api_base": server.url, "pilot": 1} | RUN_OPTIONS
        result = si2ca.doctor(TASKS, **options)
    assert (result.checks[-1].name, result.checks[-1].status) == ("pilot", "ok")


@parametrize_routes
def test_a_key_in_the_url_path_is_removed_from_an_error_that_quotes_it(name):
    def quote_path(path, body):
        raise HttpError(500, f"no route for {path}, account CANARY+key")

    with LoopbackServer() as server, pytest.raises(InfrastructureError, match="no route") as raised:
        server.handle_request, server.url = quote_path, server.url[:-2] + "CANARY%2Bkey/v1"
        generate_replies(server, name=name, attempts=1)
    assert "CANARY" not in str(raised.value)


@pytest.mark.parametrize("status", [401, 500])
def test_escape_bytes_in_an_error_body_do_not_reach_the_terminal(
    tmp_path, capsys, monkeypatch, status
):
    body = "\x1b]0;title\x07\x1b[2Jdenied"
    with LoopbackServer() as server:
        handler = server._http.RequestHandlerClass
        monkeypatch.setattr(handler, "_send_fault", lambda self, _: self._send_text(body, status))
        server.fault_rate = 1
        arguments = [f"--model={DIRECT_MODEL},attempts=1", f"--api-base={server.url}", "--limit=1"]
        assert cli.run_command_line(["curate", "starter", *arguments, f"--out={tmp_path}"])
    output = "".join(capsys.readouterr())
    assert "denied" in output and "\x1b" not in output and "\x07" not in output
