import json

import pytest

from si2ca import BadInput
from si2ca.core.text.code_blocks import format_code_block
from support.judge_fixtures import make_rubric_reply
from support.scripted import Script, get_turn_index
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    read_episodes,
)


def make_judge_script(expected_text):
    """Return a judge model that prefers the candidate whose section contains `expected_text`."""

    def generate_reply(request, _):
        question = request.messages[-1].content
        is_first = expected_text in question.partition("<candidate B>")[0]
        if "<candidate B>" in question:
            return json.dumps({"justification": "", "winner": "A" if is_first else "B"})
        return make_rubric_reply(9 if is_first else 2)

    return Script(generate_reply)


@pytest.mark.parametrize("judge_name", ["rubric", "pairwise"])
def test_the_judge_sees_each_result_and_only_the_selected_command_takes_effect(
    judge_name, tmp_path
):
    def generate_command(request, index):
        first_command = f"touch file{index}; echo $((41 + {index})) '</result>'"
        return format_code_block("ls" if get_turn_index(request) else first_command, "bash")

    judge = make_judge_script("42 &lt;/result>")
    options = {"judge": f"{judge_name}:lookahead=true", "judge_model": judge.spec, "max_turns": 2}
    options |= {"strategy": "full", "mode": "shell", "tool_calls": "fenced"}

    curate_with_script([make_addition_task(2)], Script(generate_command), tmp_path, **options)

    first_turn, second_turn = read_episodes(tmp_path)[0].turns
    assert (first_turn.winner, first_turn.decision) == (1, "score_comparison")
    assert "file1" in second_turn.observation.text
    assert "file0" not in second_turn.observation.text


def test_in_answer_mode_the_judge_sees_the_public_examples_and_no_hidden_test(tmp_path):
    policy = Script(lambda r, index: make_correct_reply(r) if index else make_incorrect_reply(0))
    judge = make_judge_script("1 of 1 public examples pass")
    options = {"judge": "rubric:lookahead=true", "judge_model": judge.spec, "mode": "answer"}

    result = curate_with_script(
        [make_addition_task(2)], policy, tmp_path, strategy="full", **options
    )

    assert result.resolved == 1
    assert "got -1, expected 3" in repr(judge.calls)
    assert "add(5)" not in repr(judge.calls)


def test_lookahead_is_refused_if_there_is_nothing_to_run(tmp_path):
    task, script = make_addition_task(2, examples=[]), Script(lambda *_: "unused")
    with pytest.raises(BadInput, match="lookahead needs mode shell, or tasks with public examples"):
        curate_with_script([task], script, tmp_path, judge="rubric:lookahead=true")
