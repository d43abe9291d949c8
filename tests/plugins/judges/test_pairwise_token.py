import itertools
import re
from math import exp, log

import pytest

from si2ca._plugins.models.litellm import LiteLLMModel
from support.judge_fixtures import get_score_values, score_cases
from support.loopback_server import LoopbackServer, get_message_text
from support.scripted import Script


def make_biased_judge(position_bias):
    """Return a judge model whose log-odds for A are the difference in quality plus a bias."""

    def generate_reply(body, seed):
        question = get_message_text(body["messages"][-2])
        first, second = map(int, re.findall(r"<action>\nquality (\d)", question))
        probability = 1 / (1 + exp(second - first - position_bias))
        alternatives = {
            " A": log(0.6 * probability),
            "A": log(0.2 * probability),
            " B": log(0.8 * (1 - probability)),
            " The": log(1e-9),
        }
        return {"content": " A" if probability > 0.5 else " B", "logprobs": [alternatives]}

    return generate_reply


@pytest.mark.parametrize("position_bias", [-6, 0, 6])
def test_scores_are_the_quality_differences_in_any_order_and_with_any_position_bias(position_bias):
    orders = [(1, 2), (2, 1), (3, 1, 5, 2, 4), *itertools.permutations((1, 2, 4))]
    with LoopbackServer(make_biased_judge(position_bias)) as server:
        model = LiteLLMModel(name="openai/scripted", api_base=server.url)
        cases = [{"commands": [f"quality {value}" for value in order]} for order in orders]
        results = score_cases("pairwise-token", model, cases)

    for order, scores in zip(orders, results, strict=True):
        expected = [value - max(order) for value in order]
        assert [score.value for score in scores] == pytest.approx(expected)
    assert max(body["max_tokens"] for body in server.bodies) <= 8


def test_a_judge_that_always_names_the_first_position_gives_a_tie():
    assert get_score_values("pairwise-token", Script(lambda *_: "Winner: A")) == [0, 0]


@pytest.mark.parametrize("template", ["{}", " {}.", "Winner: **{}**", "The winner is candidate {}"])
def test_an_answer_without_probabilities_counts_as_a_vote(template):
    def generate_reply(request, _):
        question = request.messages[-1].content
        return template.format("A" if question.index("good") < question.index("bad") else "B")

    good_value, bad_value = get_score_values("pairwise-token", Script(generate_reply))
    assert good_value > bad_value


def test_a_reply_without_a_letter_gives_no_score():
    assert get_score_values("pairwise-token", Script(lambda *_: "Both are fine")) == [None, None]
