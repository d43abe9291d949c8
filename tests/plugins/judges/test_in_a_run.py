"""End-to-end tests of the judges, through LiteLLM and a loopback server."""

import json
import random

import pytest

import si2ca
from si2ca._plugins.models.litellm import LiteLLMModel
from support.judge_fixtures import make_rubric_reply, make_turn, score_cases
from support.loopback_server import LoopbackServer, get_message_text
from support.scripted import PLUGIN, make_code_reply, register_tasks
from support.toy_tasks import make_addition_task, read_episodes

CORRECT_LINE = "return x + 3"


def generate_reply(body, seed):
    """Act as a policy that is correct half of the time, and as a perfect judge."""
    system_text, last_text = (get_message_text(body["messages"][i]) for i in (0, -1))
    if not system_text.startswith("You review"):
        line = CORRECT_LINE if random.Random(seed).random() < 0.5 else f"return {-seed}"
        return make_code_reply(f"def add(x):\n    {line}")
    if '"winner"' in system_text:
        winner = "A" if CORRECT_LINE in last_text.partition("<candidate B>")[0] else "B"
        return json.dumps({"justification": "", "winner": winner})
    score = 9 if any(CORRECT_LINE in get_message_text(m) for m in body["messages"][2:]) else 2
    return make_rubric_reply(score) if '"scores"' in system_text else f"Score: {score}"


@pytest.mark.parametrize("judge", ["rubric", "rubric:margin=1", "expected", "pairwise"])
def test_a_correct_candidate_is_selected_whenever_one_was_sampled(judge, tmp_path):
    tasks = register_tasks([make_addition_task(3, id=f"task-{n}") for n in range(8)])
    with LoopbackServer(generate_reply) as server:
        si2ca.curate(
            tasks,
            model="openai/scripted",
            api_base=server.url,
            strategy="full:k=3",
            judge=judge,
            mode="answer",
            plugin=[PLUGIN],
            out=tmp_path,
        )
    stored_episodes = read_episodes(tmp_path)
    for episode in stored_episodes:
        commands = [candidate.command for candidate in episode.turns[0].candidates]
        assert episode.outcome.resolved == any(CORRECT_LINE in command for command in commands)
    assert (
        sum(episode.outcome.count_decisions("score_comparison") for episode in stored_episodes) >= 4
    )


def test_the_prefix_cache_covers_all_but_the_newest_turn():
    history = [make_turn(f"cat {n}", f"line {n}\n" * 200) for n in range(12)]
    with LoopbackServer(lambda body, seed: "") as server:
        model = LiteLLMModel(name="openai/scripted", api_base=server.url)
        score_cases("pairwise", model, [{"history": history[:n]} for n in range(12)])
        uncached = server.tokens["prompt"] - server.tokens["cached"]
    with LoopbackServer(lambda body, seed: "") as server:
        model = LiteLLMModel(name="openai/scripted", api_base=server.url)
        score_cases("pairwise", model, [{"history": history[:11]}])
    assert uncached < 1.2 * server.tokens["prompt"]


def test_a_context_length_error_from_the_server_retries_with_a_shorter_prompt():
    history = [make_turn(f"cat {n}", f"line {n}\n" * 200) for n in range(12)]
    with LoopbackServer(lambda body, seed: make_rubric_reply(6), context_size=4000) as server:
        model = LiteLLMModel(name="openai/scripted", api_base=server.url)
        (scores,) = score_cases("rubric:max_tokens=200", model, [{"history": history}])
    assert [score.value for score in scores] == [6, 6]
    assert "cat 11" in json.dumps(server.bodies[-1])
