import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.judge_fixtures import POLICY_REQUEST, get_score_values
from support.scripted import Script


def extract_actions(request):
    return re.findall("<action>\n(.*)\n", request.messages[-1].content)


def make_constant_vote_script(winner):
    return Script(lambda request, sample_index: json.dumps({"justification": "", "Winner": winner}))


def vote_for_larger_number(request, sample_index):
    a, b = map(int, extract_actions(request))
    return json.dumps({"justification": "larger", "winner": "A" if a > b else "B"})


@settings(max_examples=25)
@given(st.lists(st.integers(0, 99), min_size=2, max_size=9, unique=True))
def test_the_best_of_k_candidates_wins_after_k_minus_one_requests(numbers):
    script = Script(vote_for_larger_number)
    values = get_score_values("pairwise", script, commands=list(map(str, numbers)))
    assert [n for n, value in zip(numbers, values, strict=True) if value == max(values)] == [
        max(numbers)
    ]
    assert len(script.calls) == len(numbers) - 1


def test_the_seed_determines_the_candidate_order():
    def get_first_index(seed):
        script = make_constant_vote_script("A")
        values = get_score_values("pairwise", script, request=POLICY_REQUEST.replace(seed=seed))
        assert extract_actions(script.calls[0][0])[0] == ("good", "bad")[values.index(1)]
        return values.index(1)

    first_indices = [get_first_index(seed) for seed in range(12)]
    assert set(first_indices) == {0, 1}
    assert first_indices == [get_first_index(seed) for seed in range(12)]


def test_two_votes_cancel_position_bias():
    assert get_score_values("pairwise", make_constant_vote_script("A"), samples=2) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("winner", "expected"),
    [("Tie", {0.5}), ("candidate b", {0, 1}), ("C", {None}), (None, {None})],
)
def test_a_tie_differs_from_an_unparsable_reply(winner, expected):
    assert set(get_score_values("pairwise", make_constant_vote_script(winner))) == expected
