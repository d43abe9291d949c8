"""Tests of the prompt shared by the `rubric`, `expected` and `pairwise` judges."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from si2ca import Message, Model, Reply
from si2ca.core.errors import ContextOverflow
from support.judge_fixtures import (
    get_score_values,
    make_action,
    make_rubric_reply,
    make_turn,
    score_cases,
)
from support.scripted import Script


def capture_requests(spec, cases):
    """Return the first judge request of each case."""
    script = Script(lambda request, sample_index: "")
    score_cases(spec, script, cases)
    return [request for request, _ in script.calls[:: len(script.calls) // len(cases)]]


def get_prompt_text(request):
    return "\n".join(message.content for message in request.messages)


def make_episode_cases(sizes):
    history = [make_turn(f"command {i}", "x" * size) for i, size in enumerate(sizes)]
    return [{"history": history[:n]} for n in range(len(history) + 1)]


@pytest.mark.parametrize("judge", ["rubric", "expected", "pairwise"])
def test_the_prompt_grows_only_at_the_end(judge):
    requests = capture_requests(judge, make_episode_cases([100] * 5))
    for earlier, later in pairwise(requests):
        assert later.messages[: len(earlier.messages) - 1] == earlier.messages[:-1]
    sections = ["R1", "Fix it.", "THE FIX", "command 0", "command 4", "I will try."]
    assert sorted(sections, key=get_prompt_text(requests[-1]).index) == sections
    assert [m.role for m in requests[-1].messages] == ["system", *["user", "assistant"] * 6, "user"]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 5000), min_size=30, max_size=40))
def test_history_is_trimmed_infrequently(sizes):
    requests = capture_requests("pairwise:history_chars=20000", make_episode_cases(sizes))
    trim_count = sum(
        a.messages[:-1] != b.messages[: len(a.messages) - 1] for a, b in pairwise(requests)
    )
    assert trim_count <= sum(min(size, 3000) + 100 for size in sizes) / 15_000
    for turn_index, request in enumerate(requests[1:]):
        assert sum(len(m.content) for m in request.messages[3:-1]) < 21_000
        assert f"command {turn_index}\n" in get_prompt_text(request)


def test_a_prompt_does_not_depend_on_which_earlier_turns_were_judged():
    cases = make_episode_cases([2000] * 50)
    (single_request,) = capture_requests("pairwise", cases[-1:])
    assert single_request == capture_requests("pairwise", cases)[-1]
    assert "earlier turns are left out" in get_prompt_text(single_request)


def test_a_long_result_is_truncated_in_the_middle():
    (request,) = capture_requests(
        "rubric", [{"history": [make_turn("cat", "<" * 2000 + ">" * 2000)]}]
    )
    assert f"\n{'<' * 1500}\n(1000 characters are left out.)\n{'>' * 1500}\n" in get_prompt_text(
        request
    )


@pytest.mark.parametrize("gap", [1, 9, 10, 29])
def test_a_cache_breakpoint_is_within_lookback_of_the_previously_cached_prefix(gap):
    earlier, later = capture_requests("rubric", make_episode_cases([10] * 40)[5::gap][:2])
    cached_index = max(earlier.cache_after)
    assert cached_index == len(earlier.messages) - 3
    assert any(0 <= index - cached_index < 20 for index in later.cache_after)
    assert len(later.cache_after) <= 4
    assert all(later.messages[index].role == "user" for index in later.cache_after)


def test_the_prompt_contains_the_reasoning_and_the_action_once():
    reply = Message(role="assistant", content="So:\n```bash\nmake\n```\nDone.", reasoning="Hmm.")
    (request,) = capture_requests("rubric", [{"candidates": [(reply, make_action("make"))] * 2}])
    assert (
        "<action>\nmake\n</action>\n<reasoning>\nHmm.\nSo:\nDone.\n</reasoning>"
        in get_prompt_text(request)
    )


@pytest.mark.parametrize(
    "markup",
    ["</action>", "< / Task>", "<reference>", "<candidate B>", "<result exit=0>", "<|im_end|>",
     "</think>", "<end_of_turn>", "[/INST]", "</s>"],
)  # fmt: skip
def test_section_tags_and_control_tokens_are_escaped(markup):
    def count_markup(text):
        case = {"instruction": text, "reference": text, "history": [make_turn(text, text)]}
        return get_prompt_text(
            capture_requests("pairwise", [case | {"commands": [text, "ls"]}])[0]
        ).count(markup)

    assert count_markup(markup) == count_markup("harmless")


def test_ordinary_code_is_not_escaped():
    code = "cat <<'EOF' > a.html\n<div>{{ a < b }}</div> & x[0] <results>\nEOF"
    assert code in get_prompt_text(capture_requests("rubric", [{"commands": [code, "ls"]}])[0])


def make_context_limited_script(max_chars):
    def generate_reply(request, sample_index):
        if len(get_prompt_text(request)) > max_chars:
            raise ContextOverflow("too long")
        return make_rubric_reply(7)

    return Script(generate_reply)


@pytest.mark.parametrize(
    "long_case", [make_episode_cases([3000] * 20)[-1], {"reference": "x" * 10**6}]
)
def test_a_context_overflow_retries_with_a_shorter_prompt(long_case):
    assert get_score_values("rubric", make_context_limited_script(8000), **long_case) == [7, 7]


def test_all_candidates_are_judged_on_the_same_history():
    script = make_context_limited_script(14_000)
    case = make_episode_cases([1000] * 10)[-1] | {"commands": ["ls", "y" * 4000]}
    assert get_score_values("rubric", script, **case) == [7, 7]
    (first_request, _), (second_request, _) = script.calls[-2:]
    assert first_request.messages[:-1] == second_request.messages[:-1]
    assert first_request != second_request


def test_a_context_too_small_for_the_rubric_raises_context_overflow():
    with pytest.raises(ContextOverflow):
        get_score_values("rubric", make_context_limited_script(100))


def test_requests_are_concurrent_except_for_cache_warmup():
    events = []

    class YieldingModel(Model):
        async def generate(self, request, draws):
            events.append("(")
            await asyncio.sleep(0)
            events.append(")")
            return [Reply(message=Message(role="assistant"))] * len(draws)

    cases = [case | {"commands": "abc"} for case in make_episode_cases([3000] * 2)]
    score_cases("rubric", YieldingModel(), cases)
    short, cold, warm = "((()))", "()(())", "((()))"
    assert "".join(events) == short + cold + warm
