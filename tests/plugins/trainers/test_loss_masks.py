import json
import re
from itertools import groupby
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from si2ca import BadInput, Message, Request
from si2ca._plugins.trainers.context_encoder import ContextEncoder
from si2ca._plugins.trainers.loss_masks import IGNORE_INDEX, LossMaskBuilder
from si2ca.core.environments.shell import BASH_TOOL
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.training.chat_template import ChatEncoder
from si2ca.core.training.conversations import Conversation, read_conversations
from si2ca.core.training.token_trajectory import TokenTrajectory
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer

TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
STOP_TOKENS = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_coder": ["<|im_end|>"],
    "smollm2": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "gemma3": ["<end_of_turn>"],
    "phi4": ["<|im_end|>"],
    "mistral_7b_v0_3": ["</s>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm4_7": ["<|user|>", "<|observation|>"],
    "deepseek_r1_distill": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
}


def make_message(role, content="", **fields):
    return Message(role=role, content=content, **fields)


CALL = ToolCall(id="call12345", name="bash", arguments='{"command": "cat \\"a b\\""}')
CHAT = (
    make_message("system", "SYSTEM"),
    make_message("user", "QUESTION"),
    make_message("assistant", "first", reasoning="because"),
    make_message("user", "FEEDBACK"),
    make_message("assistant", "second", reasoning="therefore"),
)
AGENT = (
    *CHAT[:2],
    make_message("assistant", reasoning="because", tool_calls=(CALL,)),
    make_message("tool", "OUTPUT", tool_call_id=CALL.id),
    CHAT[-1],
)


def make_tokenizer(name):
    tokenizer = make_byte_tokenizer((TEMPLATE_DIRECTORY / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens(
        {
            "eos_token": STOP_TOKENS[name][0],
            "bos_token": "<s>",
            "extra_special_tokens": STOP_TOKENS[name][1:],
        }
    )
    return tokenizer


def label_messages(tokenizer, messages, tools=(), stop_tokens=("<|im_end|>",)):
    row = Conversation(id="t", instruction="", messages=messages, tools=tools)
    return LossMaskBuilder(
        tokenizer, tokenizer.convert_tokens_to_ids(list(stop_tokens))
    ).label_conversation(row)


def get_labeled_spans(tokenizer, sequences):
    """Return the preceding token ids and the text of each span that has loss."""
    spans = []
    for sequence in sequences:
        pairs = list(zip(sequence.input_ids, sequence.labels, strict=True))
        assert all(target in (token, IGNORE_INDEX) for token, target in pairs)
        for is_labeled, positions in groupby(
            enumerate(sequence.labels), lambda pair: pair[1] != IGNORE_INDEX
        ):
            if is_labeled:
                positions = [index for index, _ in positions]
                text = tokenizer.decode(sequence.labels[positions[0] : positions[-1] + 1])
                spans.append((sequence.input_ids[: positions[0]], text))
    return spans


def test_loss_covers_reasoning_tool_calls_text_and_the_stop_token_and_nothing_else():
    tokenizer = make_byte_tokenizer()
    sequences = label_messages(tokenizer, AGENT, (BASH_TOOL,))
    assert "generation %}" not in CHAT_TEMPLATE
    assert [text for _, text in get_labeled_spans(tokenizer, sequences)] == [
        '<think>because</think><tool_call>{"name": "bash", '
        '"arguments": {"command": "cat \\"a b\\""}}</tool_call><|im_end|>',
        "<think>therefore</think>second<|im_end|>",
    ]
    (sequence,) = sequences
    assert (
        sequence.input_ids == ChatEncoder(tokenizer).encode_conversation(AGENT, (BASH_TOOL,))[:-1]
    )


@pytest.mark.parametrize(
    ("name", "messages"),
    [(name, CHAT) for name in STOP_TOKENS]
    + [(name, AGENT) for name in STOP_TOKENS if re.match("qwen|llama|mistral|gpt|glm", name)],
    ids=lambda value: value if isinstance(value, str) else "agent" if value is AGENT else "chat",
)
def test_each_reply_follows_its_generation_prompt_in_published_templates(name, messages):
    tokenizer = make_tokenizer(name)
    tools = (BASH_TOOL,) if messages is AGENT else ()
    spans = get_labeled_spans(
        tokenizer, label_messages(tokenizer, messages, tools, STOP_TOKENS[name])
    )
    assert len(spans) == 2
    for (prompt_ids, text), index in zip(spans, (2, 4), strict=True):
        assert prompt_ids == ChatEncoder(tokenizer).encode_prompt(messages[:index], tools)
        assert text.endswith(tuple(STOP_TOKENS[name]))
        assert sum(map(text.count, STOP_TOKENS[name])) == 1
        assert (messages[index].content or "a b") in text
        assert not re.search("SYSTEM|QUESTION|FEEDBACK|OUTPUT", text)
        if re.match("qwen3$|qwen3_5|gpt|glm|deepseek", name):
            assert messages[index].reasoning in text


def test_a_template_that_strips_earlier_reasoning_gets_a_sequence_for_each_reply():
    tokenizer = make_tokenizer("qwen3")
    first, second = (
        tokenizer.decode(sequence.input_ids) for sequence in label_messages(tokenizer, CHAT)
    )
    assert first.endswith("<think>\nbecause\n</think>\n\nfirst<|im_end|>")
    assert "first" in second
    assert "because" not in second
    assert len(label_messages(tokenizer, AGENT, (BASH_TOOL,))) == 1


def test_template_that_omits_tool_calls_is_rejected():
    with pytest.raises(BadInput, match=r"omits a tool call.*--tool-calls fenced"):
        label_messages(make_tokenizer("smollm2"), AGENT, (BASH_TOOL,))


def test_omitted_reasoning_is_counted_and_inline_reasoning_is_preserved():
    tokenizer = make_tokenizer("smollm2")
    mask_builder = LossMaskBuilder(tokenizer, [tokenizer.eos_token_id])
    mask_builder.label_conversation(Conversation(id="t", instruction="", messages=CHAT))
    assert mask_builder.shortened_reply_count == 2
    name = "deepseek_r1_distill"
    tokenizer, inline = (
        make_tokenizer(name),
        make_message("assistant", "<think>\nwhy\n</think>\n\nso"),
    )
    ((_, text),) = get_labeled_spans(
        tokenizer, label_messages(tokenizer, (CHAT[1], inline), stop_tokens=STOP_TOKENS[name])
    )
    assert text.split() == ["why", "</think>", f"so{STOP_TOKENS[name][0]}"]


@pytest.mark.parametrize("arguments", [{"command": "ls"}, '{"command": "ls"}'])
def test_tool_arguments_are_encoded_once_whether_object_or_string(tmp_path, arguments):
    call = {"type": "function", "function": {"name": "bash", "arguments": arguments}}
    messages = [
        {"Role": "User", "Content": "List."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    (row,) = read_conversations(tmp_path / "rows.jsonl")
    tokenizer = make_tokenizer("qwen2_5")
    ((_, text),) = get_labeled_spans(tokenizer, label_messages(tokenizer, row.messages))
    assert '"arguments": {"command": "ls"}' in text


TOKENIZER = make_byte_tokenizer()
TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "é", "<|im_end|>", "<|im_start|>user"])).map(
    "".join
)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_each_reply_has_exactly_one_stop_token_for_any_message_text(turns):
    messages = tuple(
        message
        for question, reply in turns
        for message in (make_message("user", question), make_message("assistant", reply))
    )
    (sequence,) = label_messages(TOKENIZER, messages)
    texts = [text for _, text in get_labeled_spans(TOKENIZER, [sequence])]
    assert texts == [f"{reply}<|im_end|>" for _, reply in turns]
    assert sequence.labels.count(TOKENIZER.eos_token_id) == len(turns)


def make_long_conversation(messages, turn_count):
    return (*messages[:2], *messages[2:4] * turn_count, messages[-1])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_rendered_text_grows_linearly_if_the_template_keeps_its_prefix(name, monkeypatch):
    tokenizer, lengths, render = make_tokenizer(name), [], ChatEncoder.render_messages

    def measure_and_render(*arguments, **keywords):
        lengths[-1] += len(text := render(*arguments, **keywords))
        return text

    monkeypatch.setattr(ChatEncoder, "render_messages", measure_and_render)
    for turn_count in (20, 80):
        lengths.append(0)
        messages = make_long_conversation(AGENT, turn_count)
        assert len(label_messages(tokenizer, messages, (BASH_TOOL,), STOP_TOKENS[name])) == 1
    assert lengths[1] < 4.2 * lengths[0]


@pytest.mark.parametrize(
    "header", ["{{ loop.index }}", "{% if loop.revindex < 5 %}recent{% endif %}"]
)
def test_replies_follow_their_true_prompts_if_a_turn_depends_on_its_position(header):
    tokenizer = make_byte_tokenizer(
        CHAT_TEMPLATE.replace(
            "{{- message.content }}",
            "{{- message.content }}{% if message.role == 'user' %}" + header + "{% endif %}",
        )
    )
    messages = make_long_conversation(CHAT, 4)
    spans = get_labeled_spans(tokenizer, label_messages(tokenizer, messages))
    assert [prompt_ids for prompt_ids, _ in spans] == [
        ChatEncoder(tokenizer).encode_prompt(messages[:index]) for index in range(2, 11, 2)
    ]


@pytest.mark.parametrize("has_stopped", [True, False])
@pytest.mark.parametrize(
    ("name", "messages"),
    [(name, CHAT) for name in STOP_TOKENS if not re.match("mistral|gpt", name)]
    + [(name, AGENT) for name in STOP_TOKENS if re.match("qwen|llama|gpt|glm", name)],
    ids=lambda value: value if isinstance(value, str) else "agent" if value is AGENT else "chat",
)
def test_grpo_appends_the_end_of_the_true_prompt_after_a_sampled_reply(name, messages, has_stopped):
    tokenizer = make_tokenizer(name)
    stop_ids = tokenizer.convert_tokens_to_ids(STOP_TOKENS[name])
    request = Request(messages=messages[:4], tools=(BASH_TOOL,) if messages is AGENT else ())
    trajectory = TokenTrajectory([1], [stop_ids[0] if has_stopped else 1])
    ids = ContextEncoder(tokenizer, stop_ids).encode_context(request, trajectory)
    prompt_ids = ChatEncoder(tokenizer).encode_prompt(request.messages, request.tools)
    assert prompt_ids[-len(ids) :] == ids
    assert prompt_ids[-len(ids) - has_stopped] in stop_ids
    assert messages[3].content in tokenizer.decode(ids)
    assert not re.search("first|a b", tokenizer.decode(ids))
