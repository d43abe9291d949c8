"""Tool calls and reasoning of models for which transformers has no response template."""

from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from si2ca._plugins.reply_decoding import ReplyDecoder
from si2ca.core.interfaces.model import Message, Request
from si2ca.core.training.chat_template import ChatEncoder
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer

CONTENT_ONLY_TEMPLATE = """\
{%- if tools %}Call {{ tools | tojson }} in <tool_call> elements.{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role + '\\n' + message.content }}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}{% endif %}"""
TOOL_CALL_TEXT = '<tool_call>\n{"name": "bash", "arguments": {"command": "echo é"}}\n</tool_call>'
REQUEST = Request(
    messages=(Message(role="user", content="<think>Unclosed <tool_call>"),),
    tools=({"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}},),
)


def decode_text(template, text, thinking=None, request=REQUEST):
    """Return the message for generated `text`, the encoder and the prompt's token ids."""
    tokenizer = make_byte_tokenizer(template)
    decoder = ReplyDecoder(SimpleNamespace(config=LlamaConfig()), tokenizer)
    assert decoder.parses_tools
    encoder = ChatEncoder(tokenizer, thinking)
    prompt = encoder.encode_prompt(request.messages, request.tools)
    return decoder.decode_message(request, prompt, tokenizer.encode(text)), encoder, prompt


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, CONTENT_ONLY_TEMPLATE], ids=len)
@pytest.mark.parametrize("thinking", [None, False])
def test_hermes_tool_calls_are_parsed(template, thinking):
    message, _, _ = decode_text(template, f"Look.\n{TOOL_CALL_TEXT}\n{TOOL_CALL_TEXT}\n", thinking)
    assert (message.reasoning, message.content) == (None, "Look.")
    assert [(call.name, call.parse_arguments()) for call in message.tool_calls] == [
        ("bash", {"command": "echo é"})
    ] * 2


def test_arguments_written_as_a_json_string_are_not_encoded_twice():
    text = r'<tool_call>{"name": "bash", "arguments": "{\"command\": \"ls\"}"}</tool_call>'
    message, _, _ = decode_text(CHAT_TEMPLATE, text)
    assert message.tool_calls[0].parse_arguments() == {"command": "ls"}


@pytest.mark.parametrize("text", ["    return 1\n", f"EXAMPLE = '''{TOOL_CALL_TEXT}'''"])
def test_reply_to_a_request_without_tools_keeps_its_text(text):
    message, _, _ = decode_text(CHAT_TEMPLATE, text, request=REQUEST.replace(tools=()))
    assert message == Message(role="assistant", content=text)


def test_history_repeats_the_reply_when_the_template_ignores_tool_calls():
    text = f"<think>\nPlan.\n</think>\nLook.\n{TOOL_CALL_TEXT}"
    message, encoder, prompt = decode_text(CONTENT_ONLY_TEMPLATE, text)
    assert (message.reasoning, len(message.tool_calls)) == ("Plan.", 1)
    history = encoder.encode_conversation((*REQUEST.messages, message), REQUEST.tools)
    assert history == prompt + encoder.tokenizer.encode(text + "<|im_end|>")


def test_thinking_option_reaches_the_template():
    for thinking in (None, True, False):
        _, encoder, prompt = decode_text(CONTENT_ONLY_TEMPLATE, "", thinking)
        assert encoder.tokenizer.decode(prompt).endswith("</think>\n") == (thinking is False)


def test_delimiters_in_a_json_reply_stay_text():
    text = '{"justification": "<think>a</think>"}'
    message, _, _ = decode_text(CHAT_TEMPLATE, text, request=REQUEST.replace(json_schema={}))
    assert message == Message(role="assistant", content=text)
