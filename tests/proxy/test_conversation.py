import json
import random

import pytest
from msgspec import Raw

from si2ca.core.serving.access import HttpError
from si2ca.proxy.anthropic_protocol import parse_anthropic_message
from si2ca.proxy.conversation import ConversationParser
from si2ca.proxy.openai_protocol import parse_chat_message
from support.proxy_server import make_command_reply

MESSAGES = [
    {"role": "user", "content": "Continue."},
    {"role": "assistant", "content": "Thinking."},
    {"role": "tool", "tool_call_id": "call", "content": "exit code 1"},
    {"role": "tool", "tool_call_id": "call", "content": "ok"},
    make_command_reply("touch a", role="assistant"),
]


def parse_messages(parser, messages):
    conversation = parser.parse_conversation([Raw(json.dumps(m).encode()) for m in messages])
    turns = [(turn.key, turn.reply_key, turn.reported) for turn in conversation.turns]
    inferred_turns = conversation.infer_turns()
    return conversation.messages, conversation.prefill, conversation.key, turns, inferred_turns


@pytest.mark.parametrize("seed", range(5))
def test_a_request_is_parsed_independently_of_earlier_requests(seed):
    generator, parser, messages = random.Random(seed), ConversationParser(parse_chat_message), []
    for _ in range(100):
        kept_count = max(len(messages) - generator.choice([0, 0, 1, 2, 5]), 0)
        messages = messages[:kept_count] + generator.choices(MESSAGES, k=generator.randrange(4))
        if messages and generator.random() < 0.1:
            messages[generator.randrange(len(messages))] = generator.choice(MESSAGES)
        if messages and "tool_calls" not in messages[-1]:
            expected = parse_messages(ConversationParser(parse_chat_message), messages)
            assert parse_messages(parser, messages) == expected
            assert len(expected[0]) + bool(expected[1]) == len(messages)


def test_only_the_new_messages_of_a_request_are_parsed():
    parsed_messages = []
    parser = ConversationParser(lambda m: parsed_messages.append(m) or parse_chat_message(m))
    messages = [MESSAGES[0]]
    for turn in range(20):
        result = MESSAGES[3] | {"content": str(turn)}
        messages += [make_command_reply(f"echo {turn}", role="assistant"), result]
        parse_messages(parser, messages)
    assert parsed_messages == messages


def test_a_tool_result_that_the_policy_would_not_receive_is_refused():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "search_result"}]}
    with pytest.raises(HttpError, match="search_result"):
        parse_anthropic_message({"role": "user", "content": [result]})
