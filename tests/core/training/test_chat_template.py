"""Encoding conversations as token ids, and decoding generated ids as messages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca._plugins.models.local.tokenization import RequestCodec
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Message, Request, ToolCall
from si2ca.core.training.chat_template import ChatEncoder, to_template_messages
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer, save_tiny_model

TOKENIZER = make_byte_tokenizer()
BASH_TOOL = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}
TOOL_CALL_TEXT = '<tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>'
texts = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "é", " ", "\n"])).map("".join)


def make_tool_call_message(arguments):
    return Message(
        role="assistant", tool_calls=(ToolCall(id="1", name="bash", arguments=arguments),)
    )


@pytest.mark.parametrize(
    ("raw_arguments", "expected"),
    [
        ('{"command": "ls"}', {"command": "ls"}),
        ("", {}),
        ('{"command": "l', {"arguments": '{"command": "l'}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_templates_get_tool_arguments_as_objects(raw_arguments, expected):
    call, result = to_template_messages(
        [make_tool_call_message(raw_arguments), Message(role="tool", tool_call_id="1")]
    )
    assert call["tool_calls"][0]["function"]["arguments"] == expected
    assert result["name"] == "bash"


@given(texts)
def test_special_token_text_in_messages_is_encoded_as_ordinary_text(text):
    messages = [
        Message(role="user", content=text),
        make_tool_call_message(json.dumps({text: text})).replace(reasoning=text),
    ]
    tools = [BASH_TOOL | {"description": text}]
    ids = ChatEncoder(TOKENIZER).encode_prompt(messages, tools, prefill=text)
    assert [ids.count(token) for token in TOKENIZER.encode("<|im_start|><|im_end|>")] == [4, 3]
    assert TOKENIZER.decode(ids) == text.join(
        [
            TOKENIZER.apply_chat_template(
                to_template_messages(messages), tools, add_generation_prompt=True, tokenize=False
            ),
            "",
        ]
    )


def test_template_exception_raises_bad_input():
    encoder = ChatEncoder(make_byte_tokenizer("{{ raise_exception('no system role') }}"))
    with pytest.raises(BadInput, match="no system role"):
        encoder.encode_prompt([Message(role="system")])


@pytest.fixture(scope="module")
def qwen_codec(tmp_path_factory):
    return RequestCodec(*save_tiny_model(tmp_path_factory.mktemp("qwen"), "qwen3"))


def decode_generated_text(codec, text, prefill=""):
    """Return the reply for a sample that generated `text`."""
    request = Request(messages=(Message(role="user"),), tools=(BASH_TOOL,), prefill=prefill)
    (sequence,) = codec.encode_generation(request, range(1))
    sequence.reply_tokens = TOKENIZER.encode(text)
    sequence.tokens += sequence.reply_tokens
    return codec.decode_reply(request, sequence, 0)


def test_native_tool_calls_and_reasoning_are_parsed(qwen_codec):
    reply = decode_generated_text(
        qwen_codec, f"<think>Look first.</think>Listing.{TOOL_CALL_TEXT}{TOOL_CALL_TEXT}<|im_end|>"
    )
    first, second = reply.message.tool_calls
    assert qwen_codec.parses_tools
    assert (reply.message.reasoning, reply.message.content) == ("Look first.", "Listing.")
    assert (first.name, json.loads(first.arguments)) == ("bash", {"command": "ls"})
    assert first.id != second.id
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize("text", ["<tool_call>{oops</tool_call>", "<tool_call>[]</tool_call>", ""])
def test_malformed_or_empty_reply_is_returned_as_text(qwen_codec, text):
    assert decode_generated_text(qwen_codec, text + "<|im_end|>").message == Message(
        role="assistant", content=text
    )


@pytest.mark.parametrize(
    ("prefill", "text"), [("Score: ", "7"), ("Score:", " 7"), ("Score: ", ""), ("a", "a")]
)
def test_parsed_reply_excludes_the_prefill(qwen_codec, prefill, text):
    assert decode_generated_text(qwen_codec, text + "<|im_end|>", prefill).message.content == text


def test_a_model_without_a_response_template_has_no_native_tools(tmp_path):
    template = CHAT_TEMPLATE.replace("tool_call>", "call>")
    codec = RequestCodec(*save_tiny_model(tmp_path, chat_template=template))
    assert not codec.parses_tools
    assert (
        decode_generated_text(codec, TOOL_CALL_TEXT + "<|im_end|>").message.content
        == TOOL_CALL_TEXT
    )


@pytest.mark.parametrize(
    "text", [r'{"a": "\ud83d"}', '{"a":' * 400 + "1" + "}" * 400, '{"a": 1e999}'], ids=len
)
def test_arguments_that_datasets_cannot_store_remain_a_string(text):
    call = ToolCall(id="c", name="bash", arguments=text)
    (entry,) = to_template_messages([Message(role="assistant", tool_calls=[call])])
    assert entry["tool_calls"][0]["function"]["arguments"] == {"arguments": text}
