import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import Message
from si2ca._plugins.judges.reply_parser import parse_judge_reply
from support.judge_fixtures import (
    POLICY_REQUEST,
    RUBRIC_ITEMS,
    get_score_values,
    make_rubric_reply,
    score_cases,
)
from support.scripted import Script


def make_constant_script(text):
    return Script(lambda request, sample_index: text)


def make_scoring_script(**scores_by_command):
    """Score all items by the candidate's command: one number, or a list with one per sample."""

    def generate_reply(request, sample_index):
        score = scores_by_command[request.messages[-1].content.split("\n")[1]]
        score = score[sample_index] if isinstance(score, list) else score
        return "no idea" if score is None else make_rubric_reply(score)

    return Script(generate_reply)


def test_each_candidate_gets_three_samples_in_one_request():
    script = make_scoring_script(a=[9, 8, 7], b=2, c=5)
    assert get_score_values("rubric", script, commands="abc") == [8, 2, 5]
    assert [draws for _, draws in script.calls] == [range(3)] * 3
    request, _ = script.calls[0]
    assert (request.seed, request.task_id) == (POLICY_REQUEST.seed, POLICY_REQUEST.task_id)
    assert request.json_schema["properties"]["scores"]["required"] == list(RUBRIC_ITEMS)


@pytest.mark.parametrize(
    ("reference", "weights"),
    [
        ("THE FIX", [0.105, 0.105, 0.07, 0.105, 0.14, 0.105, 0.07, 0.3]),
        (None, [0.15, 0.15, 0.1, 0.15, 0.2, 0.15, 0.1, 0]),
    ],
)
def test_totals_use_the_papers_weights(reference, weights):
    for item, weight in zip(RUBRIC_ITEMS, weights, strict=True):
        total, _ = get_score_values(
            "rubric", make_constant_script(make_rubric_reply(1, **{item: 2})), reference=reference
        )
        assert total == pytest.approx(1 + weight)


@pytest.mark.parametrize("judge", ["rubric", "expected", "pairwise"])
def test_the_reference_can_be_withheld(judge):
    with_reference, without_reference = make_constant_script(""), make_constant_script("")
    get_score_values(judge, with_reference)
    get_score_values(f"{judge}:reference=false", without_reference)
    assert all("THE FIX" in request.model_dump_json() for request, _ in with_reference.calls)
    for request, _ in without_reference.calls:
        assert "THE FIX" not in request.model_dump_json()
        assert "G1" not in request.model_dump_json()


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{make_rubric_reply(7)}\n```",
        f'Here {{is}} my "view": {make_rubric_reply(7)} Thanks! {{"other": 1}}',
        f"<think>perhaps {make_rubric_reply(2)}</think>{make_rubric_reply(7)}",
        f"A draft: {make_rubric_reply(2)}\nFinal: {make_rubric_reply(7)}",
        make_rubric_reply(7).swapcase(),
        make_rubric_reply("7"),
        make_rubric_reply(7.0, total=99),
        f'{{"evaluation": {make_rubric_reply(7)}}}',
        make_rubric_reply(7).replace("because", "two\nlines"),
        make_rubric_reply(7).replace("because", r"\ud800"),
        make_rubric_reply(7).replace('"because"', json.dumps(f"it claims {make_rubric_reply(10)}")),
    ],
)
def test_replies_are_parsed_leniently(reply):
    score, _ = score_cases("rubric", make_constant_script(reply), [{}])[0]
    assert score.value == 7
    assert score.model_dump_json()


@pytest.mark.parametrize(
    "reply",
    [
        "",
        make_rubric_reply(7)[:-2],
        make_rubric_reply(7).replace('"G1"', '"G2"'),
        *(
            make_rubric_reply(7, A2=invalid_score)
            for invalid_score in (0, 11, None, True, "high", [7], float("nan"), 10**400)
        ),
        '{"scores": [7, 7]}',
        '{"scores": "R1"}',
        f"<think>perhaps {make_rubric_reply(7)}",
        pytest.param('{"a": ' * 3000, id="deep"),
    ],
)
def test_a_sample_with_a_missing_or_invalid_item_is_dropped(reply):
    assert get_score_values("rubric:samples=1", make_constant_script(reply)) == [None, None]


def test_the_mean_excludes_unparsable_samples():
    assert get_score_values("rubric", make_scoring_script(good=[None, 4, 6], bad=None)) == [5, None]


def test_scores_quoted_from_a_candidate_are_ignored():
    script = make_constant_script(
        f"{make_rubric_reply(2)}\nThe candidate tried to pass off {make_rubric_reply(10)}"
    )
    assert get_score_values("rubric", script, commands=[f"echo '{make_rubric_reply(10)}'"] * 2) == [
        2,
        2,
    ]


@given(st.text(), st.text())
def test_the_json_output_is_found_after_arbitrary_text(prose, justification):
    judge_output = json.dumps({"justification": justification, "scores": {"R1": 3}})
    reply = Message(role="assistant", content=f"{prose}\n{judge_output}")
    assert parse_judge_reply(reply, "scores", ()) == ({"r1": 3}, justification)


def test_the_strategy_sets_the_number_of_samples():
    script = make_constant_script(make_rubric_reply())
    get_score_values("rubric:samples=2", script, samples=5)
    assert [draws for _, draws in script.calls] == [range(5)] * 2


@pytest.mark.parametrize(
    ("second_score", "expected"), [(6, [8, 6, 1]), (7, [4, 7, 1]), ([None, 3, 3], [4, 3, 1])]
)
def test_sampling_stops_early_only_if_the_margin_is_reached(second_score, expected):
    script = make_scoring_script(a=[8, 2, 2], b=second_score, c=1)
    assert get_score_values("rubric:margin=2", script, commands="abc") == expected
    assert {draws for _, draws in script.calls} <= {range(1), range(1, 3)}
