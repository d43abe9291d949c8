import pytest

from si2ca import CodeTask, Grade
from si2ca.core.grading import TestResult
from si2ca.core.reward import compute_reward


@pytest.mark.parametrize(
    ("verdicts", "partial_credit", "expected"),
    [
        (("passed", "wrong_answer"), None, 0.75),
        (("passed", "wrong_answer"), False, 0.25),
        (("passed", "passed"), False, 1.25),
        (("tampered", "tampered"), None, 0),
        ((), None, None),
    ],
)
def test_the_bonus_is_added_only_to_a_valid_grade(verdicts, partial_credit, expected):
    task = CodeTask(id="a", instruction="", tests=["assert f()"])
    grade = Grade(results=[TestResult(verdict=verdict) for verdict in verdicts])
    assert compute_reward(task, grade, 0.25, partial_credit) == expected
