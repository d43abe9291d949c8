"""Request serialization, fallbacks for unsupported fields, and response parsing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import BadInput, InfrastructureError, Message, Reply, Usage
from si2ca._plugins.models.litellm import LiteLLMModel
from si2ca.core.errors import ContextOverflow
from si2ca.core.events import add_listener
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.interfaces.model_probes import TOOL_PROBE
from support.endpoint_client import (
    DIRECT_MODEL,
    generate_replies,
    make_request,
    make_user_message,
    parametrize_routes,
    run_with_model,
    short_backoff,  # noqa: F401
)
from support.loopback_server import HttpError, LoopbackServer

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


class ResponseEditingServer(LoopbackServer):
    """Responds with `edit(response, body)` instead of the scripted response."""

    def __init__(self, edit, **fields):
        super().__init__(**fields)
        self.edit = edit

    def handle_request(self, path, body):
        return self.edit(super().handle_request(path, body), body)


def make_repeated_action(request, draws=range(1)):
    async def send_requests(model):
        return await model.generate(request, draws), await model.generate(request, draws)

    return send_requests


@parametrize_routes
def test_samples_share_one_request_and_their_usage_sums_to_the_server_count(name):
    request = make_request(top_k=10, top_p=0.9, task_id="never-sent")
    with LoopbackServer(lambda _, seed: f"{seed} " + "word " * (seed % 3 * 9)) as server:
        replies = generate_replies(server, request, range(2, 5), name=name)
    (body,) = server.bodies
    assert (body["n"], body["top_k"], body["top_p"], body["max_tokens"]) == (3, 10, 0.9, 64)
    assert "never-sent" not in json.dumps(body)
    assert [int(r.message.content.split()[0]) for r in replies] == [
        *map(request.get_sample_seed, (2, 3, 4))
    ]
    assert sum(r.usage.generated for r in replies) == server.tokens["generated"]
    by_length = sorted(replies, key=lambda r: len(r.message.content))
    assert by_length == sorted(replies, key=lambda r: r.usage.generated)
    assert {(r.usage.prompt, r.shares_prompt) for r in replies} == {(server.tokens["prompt"], True)}


@parametrize_routes
@pytest.mark.parametrize("server_option", ["rejected_fields", "ignored_fields"])
def test_n_is_sent_only_once_to_an_endpoint_that_does_not_support_it(name, server_option):
    with LoopbackServer(**{server_option: ("n",)}) as server:
        _, (reply,) = run_with_model(
            server.url, make_repeated_action(make_request(), range(3)), name
        )
    assert sum("n" in body for body in server.bodies) == 1
    assert not reply.shares_prompt


@pytest.mark.parametrize(
    "field", ["top_k", "seed", "top_p", "response_format", "logprobs", "temperature"]
)
def test_only_the_rejected_field_is_dropped_with_one_warning(field):
    request, warnings = make_request(top_k=5, json_schema=SCHEMA, top_logprobs=3), []
    with (
        LoopbackServer(rejected_fields=(field,)) as server,
        add_listener(lambda _, fields: warnings.append(fields["message"])),
    ):
        run_with_model(server.url, make_repeated_action(request, range(2)))
    rejected_body, accepted_body, repeated_body = server.bodies
    assert rejected_body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert rejected_body.keys() - accepted_body.keys() - {"top_logprobs"} == {field}
    assert (repeated_body, len(warnings)) == (accepted_body, 1)


@pytest.mark.parametrize("echoes", [False, True])
def test_the_rejected_field_is_found_when_the_error_does_not_identify_it(echoes):
    def reject_seed(body, _):
        if "seed" in body:
            raise HttpError(400, f"bad request {body if echoes else ''}")
        return "fine"

    with LoopbackServer(reject_seed) as server:
        run_with_model(server.url, make_repeated_action(make_request(top_k=5), range(2)))
    assert server.bodies[0].keys() - server.bodies[-1].keys() == {"seed"}


def test_a_request_that_always_fails_marks_no_field_as_unsupported():
    def reply(body, _):
        if body["messages"][0]["content"] == "disallowed":
            raise HttpError(400, "content policy violation")
        return "fine"

    async def send_requests(model):
        with pytest.raises(InfrastructureError, match="content policy violation"):
            await model.generate(make_request(make_user_message("disallowed"), top_k=5), range(2))
        await model.generate(make_request(top_k=5), range(2))

    with LoopbackServer(reply) as server:
        run_with_model(server.url, send_requests)
    assert server.bodies[0].keys() == server.bodies[-1].keys()


@pytest.mark.parametrize(
    ("field", "status", "error_message"),
    [
        ("n", 500, "Only one completion choice is allowed"),
        ("n", 400, "n_cmpl cannot be greater than the number of slots"),
        ("max_tokens", 400, "'max_tokens' is unsupported. Use 'max_completion_tokens' instead."),
    ],
)
def test_server_specific_error_messages_identify_the_rejected_field(field, status, error_message):
    def reply(body, _):
        if field in body:
            raise HttpError(status, error_message)
        return "fine"

    with LoopbackServer(reply) as server:
        generate_replies(server, draws=range(2))
    rejected_body, accepted_body = server.bodies
    assert rejected_body.keys() - accepted_body.keys() == {field}
    assert accepted_body.get("max_tokens", accepted_body.get("max_completion_tokens")) == 64


@pytest.mark.parametrize("top_k", [None, 10])
def test_transformers_serve_receives_do_sample(top_k):
    def reply(body, _):
        if "top_k" in body:
            raise HttpError(422, "Unexpected fields in the request: {'top_k'}")
        return "fine"

    with LoopbackServer(reply) as server:
        generate_replies(server, make_request(top_k=top_k))
    config = json.loads(server.bodies[-1]["generation_config"])
    assert config == {"do_sample": True, "top_k": top_k or 0}


@pytest.mark.parametrize("name", [DIRECT_MODEL, "hosted_vllm/scripted", "deepseek/scripted"])
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_is_sent_in_later_requests(name, field):
    with LoopbackServer(lambda *_: {"content": "done", field: "because"}) as server:
        (reply,) = generate_replies(server, name=name)
        generate_replies(
            server,
            make_request(make_user_message("hello"), reply.message, make_user_message("more")),
            name=name,
        )
    sent = server.bodies[1]["messages"][1]
    assert sent["reasoning_content"] == "because"
    assert name.startswith("deepseek") or sent["reasoning"] == "because"


def test_a_malformed_tool_call_is_stored_verbatim_and_resent_as_valid_json():
    malformed_call = {
        "id": "c",
        "type": "function",
        "function": {"name": "ba sh", "arguments": '{"a": "'},
    }
    with LoopbackServer(
        lambda *_: {"content": None, "tool_calls": [malformed_call, malformed_call]}
    ) as server:
        message = generate_replies(server, TOOL_PROBE)[0].message
        generate_replies(server, make_request(make_user_message("hello"), message))
    assert [(c.name, c.arguments) for c in message.tool_calls] == [("ba sh", '{"a": "')] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    replayed = server.bodies[1]["messages"][1]["tool_calls"][0]["function"]
    assert (replayed["name"], json.loads(replayed["arguments"])) == (
        "ba_sh",
        {"arguments": '{"a": "'},
    )


@given(st.lists(st.text() | st.sampled_from(["[]", '{"a": NaN}', r'{"a": "\ud83d"}', "[" * 5000])))
def test_any_arguments_are_replayed_as_a_json_object(texts):
    from si2ca._plugins.models.litellm.request_builder import RequestBuilder
    from si2ca._plugins.models.litellm.routing import Route

    calls = [ToolCall(id="c", name="bash", arguments=text) for text in texts]
    builder = RequestBuilder(Route("openai", "m", (), True, {}), {}, True)
    body, _ = builder.build_body(
        make_request(Message(role="assistant", tool_calls=calls)), range(1), ()
    )
    for call in json.loads(bytes(body["messages"][0])).get("tool_calls", ()):
        parsed = json.loads(call["function"]["arguments"])
        assert json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode().startswith(b"{")


@parametrize_routes
def test_a_lone_surrogate_in_a_reply_is_replaced_so_that_it_can_be_stored(name):
    message_fields = {"content": "a\ud83db😀", "reasoning_content": "\udc00"}
    with LoopbackServer(lambda *_: message_fields) as server:
        (reply,) = generate_replies(server, make_request(top_logprobs=1), name=name)
    assert (reply.message.content, reply.message.reasoning) == ("a\ufffdb😀", "\ufffd")
    assert Reply.model_validate_json(reply.model_dump_json()) == reply


@parametrize_routes
def test_missing_usage_is_estimated(name):
    with LoopbackServer(lambda *_: "word " * 20, reports_usage=False) as server:
        (reply,) = generate_replies(
            server, make_request(make_user_message("some words " * 100)), name=name
        )
    for token_kind, estimated in (
        ("prompt", reply.usage.prompt),
        ("generated", reply.usage.generated),
    ):
        assert server.tokens[token_kind] <= estimated <= 2 * server.tokens[token_kind]


@parametrize_routes
def test_cached_token_counts_come_from_the_server(name):
    with LoopbackServer() as server:
        first, second = run_with_model(
            server.url,
            make_repeated_action(make_request(make_user_message("some words " * 100))),
            name,
        )
    assert (first[0].usage.cached, second[0].usage.cached) == (0, server.tokens["cached"])
    assert server.tokens["cached"] > 150


def test_llama_server_usage_is_extrapolated_from_the_first_choice():
    def count_first_choice_only(response, _):
        response["usage"]["completion_tokens"] = 20
        return response | {"timings": {"predicted_n": 20}}

    with ResponseEditingServer(count_first_choice_only, reply=lambda *_: "word " * 20) as server:
        assert [reply.usage.generated for reply in generate_replies(server, draws=range(3))] == [
            20,
            20,
            20,
        ]


@parametrize_routes
def test_token_probabilities_are_read(name):
    message_fields = {"content": "7", "logprobs": [{"7": -0.5, "8": -1.0}]}
    with LoopbackServer(lambda *_: message_fields) as server:
        (reply,) = generate_replies(server, make_request(top_logprobs=20), name=name)
    assert (server.bodies[0]["logprobs"], server.bodies[0]["top_logprobs"]) == (True, 20)
    assert [(t.text, t.alternatives) for t in reply.tokens] == [("7", {"7": -0.5, "8": -1.0})]


def test_logprobs_are_returned_when_the_server_limits_top_logprobs():
    def limit_top_logprobs(body, _):
        if body["top_logprobs"] > 5:
            raise HttpError(400, "top_logprobs must be at most 5")
        return "7"

    with LoopbackServer(limit_top_logprobs) as server:
        assert generate_replies(server, make_request(top_logprobs=20))[0].tokens


def test_a_prefill_is_continued_and_excluded_from_the_reply():
    with LoopbackServer(lambda *_: "Score: 7") as server:
        assert generate_replies(server, make_request(prefill="Score: "))[0].message.content == "7"
    (body,) = server.bodies
    assert body["messages"][-1] == {"role": "assistant", "content": "Score: "}
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    with LoopbackServer(rejected_fields=("continue_final_message",)) as server:
        generate_replies(server, make_request(prefill="Score: "))
    assert [message["role"] for message in server.bodies[-1]["messages"]] == ["user"]


def test_anthropic_receives_cache_markers_and_signed_thinking_blocks():
    thinking = {"type": "thinking", "thinking": "because", "signature": "signed"}
    call = {"type": "tool_use", "id": "c1", "name": "bash", "input": {"command": "ls"}}

    class AnthropicServer(LoopbackServer):
        def handle_request(self, path, body):
            self.bodies.append(body)
            usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 7}
            metadata = {"id": "m", "type": "message", "role": "assistant", "model": body["model"]}
            return metadata | {
                "content": [thinking, call],
                "stop_reason": "tool_use",
                "usage": usage,
            }

    async def send_requests(model):
        first = TOOL_PROBE.replace(temperature=1, max_tokens=2000)
        (reply,) = await model.generate(first, range(2))
        stored = Reply.model_validate_json(reply.model_dump_json()).message
        messages = (*first.messages, stored, Message(role="tool", content="a", tool_call_id="c1"))
        await model.generate(first.replace(messages=messages, cache_after=(0, 2)), range(1))
        return reply, model.requires_request_per_sample

    extra = '{"thinking": {"type": "enabled", "budget_tokens": 1024}}'
    with AnthropicServer() as server:
        url = server.url.removesuffix("/v1")
        reply, requires_request_per_sample = run_with_model(
            url, send_requests, "anthropic/claude-sonnet-4-5", extra=extra
        )
    assert (reply.usage, requires_request_per_sample) == (
        Usage(prompt=95, cached=90, generated=7),
        True,
    )
    user_message, assistant_message, tool_message = server.bodies[1]["messages"]
    assert assistant_message["content"] == [thinking, call]
    assert all('"ephemeral"' in json.dumps(message) for message in (user_message, tool_message))


def test_other_servers_get_no_cache_marker():
    with LoopbackServer() as server:
        generate_replies(server, make_request(cache_after=(0,)))
    assert server.bodies[0]["messages"] == [{"role": "user", "content": "hello"}]


@parametrize_routes
def test_a_prompt_that_exceeds_the_context_is_not_retried(name):
    with LoopbackServer(context_size=100) as server, pytest.raises(ContextOverflow):
        generate_replies(server, make_request(make_user_message("word " * 200)), name=name)
    assert len(server.bodies) == 1


def test_generation_uses_the_remaining_context_when_max_tokens_exceeds_it():
    with LoopbackServer(context_size=100) as server:
        assert generate_replies(server, make_request(max_tokens=4096))[0].message.content


def test_prices_come_from_the_local_table_or_the_spec_and_are_otherwise_unknown():
    usage, url = Usage(prompt=2_000_000, generated=1_000_000), "http://127.0.0.1/v1"
    assert LiteLLMModel(name=DIRECT_MODEL, api_base=url).compute_price(usage) is None
    priced_model = LiteLLMModel(name=DIRECT_MODEL, input_price=1, output_price=4)
    assert priced_model.compute_price(usage) == pytest.approx(6)
    hosted_model = LiteLLMModel(name="gpt-4o")
    proxied_model = LiteLLMModel(name="openai/gpt-4o", api_base=url)
    assert proxied_model.compute_price(usage) == hosted_model.compute_price(usage)
    assert (
        hosted_model.compute_price(usage)
        > hosted_model.compute_price(usage.replace(cached=1_000_000))
        > 0
    )


@pytest.mark.parametrize("owned_by", ["vllm", "sglang"])
def test_likelihoods_score_only_the_reply(owned_by):
    call = ToolCall(id="c", name="bash", arguments='{"command": "ls"}')
    replies = [Message(role="assistant", content=text) for text in ("good good", "good bad")]
    replies.append(Message(role="assistant", content="good", tool_calls=[call]))

    async def send_requests(model):
        assert await model.supports_feature("likelihoods")
        return await model.compute_likelihoods(
            make_request(make_user_message("bad bad bad")), replies
        )

    def get_logprob(token):
        return {"bad": -9, "ls": -5}.get(token.strip(), -1)

    with LoopbackServer(owned_by=owned_by, logprob=get_logprob) as server:
        good, bad, with_tool_call = run_with_model(server.url, send_requests)
    # Each reply has two words and the end-of-turn token.
    assert (good.loss, bad.loss) == (1, pytest.approx(11 / 3))
    assert 1 < with_tool_call.loss < 2
    assert (
        sum(likelihood.usage.prompt for likelihood in (good, bad, with_tool_call))
        == server.tokens["prompt"]
    )


def test_other_servers_do_not_support_likelihoods():
    with LoopbackServer() as server:
        assert not run_with_model(server.url, lambda model: model.supports_feature("likelihoods"))
        with pytest.raises(BadInput, match="vLLM"):
            run_with_model(
                server.url,
                lambda model: model.compute_likelihoods(make_request(), [make_user_message("a")]),
            )
