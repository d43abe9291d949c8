"""Tests of the episode viewer's filter, failing tests and legends, in Chromium."""

import pytest

from si2ca import Message
from si2ca._plugins.judges.rubric_base import WEIGHTS_WITH_REFERENCE
from si2ca.core.grading import Grade, TestResult
from support.report_pages import INJECTION_PAYLOAD, make_episode, make_turn, store_run


def make_command_turns(command):
    return [make_turn(Message(role="assistant", content=command), command)]


def get_listed_tasks(page):
    return page.locator(".viewer > nav h4:visible").all_inner_texts()


def test_the_filter_selects_by_text_result_and_arm(open_report, tmp_path):
    episodes = [
        make_episode("a", make_command_turns("grep Parser"), resolved=True),
        make_episode("b", make_command_turns("grep Parser"), strategy="full"),
        make_episode("c", make_command_turns(INJECTION_PAYLOAD)),
        make_episode("d", graded=False, episode_id="e-4"),
    ]
    page = open_report(store_run(tmp_path / "run", episodes))
    assert get_listed_tasks(page) == ["a", "b", "c", "d"]
    page.get_by_label("Search episodes").fill(" parser")
    assert get_listed_tasks(page) == ["a", "b"]
    page.click(".viewer > nav h4:text-is('b') + a")
    page.wait_for_selector("article:visible h3:has-text('b unresolved')")
    page.get_by_label("Result").select_option("resolved")
    assert page.locator("article:visible h3").all_inner_texts() == ["a resolved"]
    assert page.inner_text(".filter output") == "1 of 4 included episodes match"
    page.get_by_label("Arm").select_option(label="full judge rubric")
    assert (get_listed_tasks(page), page.locator("article:visible").count()) == ([], 0)

    page.get_by_label("Arm").select_option("")
    page.get_by_label("Result").select_option("")
    page.get_by_label("Search episodes").fill(INJECTION_PAYLOAD)
    assert get_listed_tasks(page) == ["c"]
    assert page.locator("img").count() == 0
    page.get_by_label("Search episodes").fill("")
    page.get_by_label("Result").select_option("ungraded")
    assert "episode e-4 · no reward" in page.inner_text("article:visible")


@pytest.mark.parametrize(
    ("test_output", "expected"),
    [("repository", [True, False]), ("all", [True, True]), ("none", [False, False])],
)
def test_failing_tests_are_listed_with_the_requested_output(
    open_report, tmp_path, test_output, expected
):
    failure = TestResult(verdict="wrong_answer", detail="assert f(1) == 2")
    passed = TestResult(verdict="passed")
    named_failure = failure.replace(name=f"test_f.py::{INJECTION_PAYLOAD}")
    grades = {
        "repository": Grade(results=[passed, named_failure], output="1 failed in 0.1s"),
        "function": Grade(results=[passed, *[failure] * 23]),
    }
    episodes = [make_episode(name).replace(grade=grade) for name, grade in grades.items()]
    page = open_report(store_run(tmp_path / "run", episodes), test_output=test_output)
    texts = [page.text_content(f"article:has(h3:has-text('{n}')) .failures") for n in grades]
    assert [failure.detail in text for text in texts] == expected
    assert ("1 failed in 0.1s" in texts[0]) == expected[0]
    assert f"{named_failure.name} wrong_answer" in texts[0]
    assert "test 2 wrong_answer" in texts[1]
    assert "and 3 more" in texts[1]


def test_judged_episodes_have_a_rubric_legend_and_candidate_grades(runs, open_report):
    page = open_report(runs.judged.out)
    assert page.locator("article:visible .rubric-legend b").all_inner_texts() == [
        *WEIGHTS_WITH_REFERENCE
    ]
    assert "G1 goal alignment" in page.inner_text("article:visible .rubric-legend")
    assert "passes" in page.inner_text("article:visible .winner h5")
