"""A reward function for verl: set `reward.custom_reward_function.path=pkg://si2ca.verl`."""

import os
import threading

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.grading import AnyTests, Grade, Tests
from si2ca.core.reward import compute_reward
from si2ca.core.sandbox import Sandbox
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.solutions import extract_submission
from si2ca.core.tasks.test_formats import parse_tests

_MAX_ATTEMPTS = 3
_sandboxes: dict[tuple[int, str], Sandbox] = {}
"""By process id and executor spec, because a sandbox cannot be used after a fork."""
_sandboxes_lock = threading.Lock()


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: AnyTests,
    extra_info: object = None,
    *,
    executor: str = "subprocess",
    partial_credit: bool = True,
    **other_arguments: object,
) -> dict[str, float]:
    """Grade one response. Concurrent calls from several threads share one executor.

    Args:
        data_source: The dataset's name, for error messages.
        solution_str: The response: source code, or a reply with a fenced code block.
        ground_truth: The tests, in any format that `Sandbox.verify` accepts, or as its JSON text.
        extra_info: Ignored.
        executor: An executor spec, such as `"subprocess:cpu_seconds=4"`.
        partial_credit: Whether `score` is the fraction of tests passed, or 1 only if all pass.
        **other_arguments: Ignored. verl adds some if it has a reward model.

    Returns:
        `score`, the reward, and `acc`, which is 1 if all tests passed and otherwise 0.

    Raises:
        BadInput: `ground_truth` is malformed or gives no grade. verl has no missing reward.
        InfrastructureError: The executor failed three times, or has no compiler for the response.
    """
    task = CodeTask(id=str(data_source), instruction="", tests=parse_tests(ground_truth))
    grade = _verify_with_retries(executor, extract_submission(task, solution_str), task.tests)
    if (score := compute_reward(task, grade, partial_credit=partial_credit)) is None:
        raise BadInput(f"{data_source}: ground_truth gives no grade: {grade.detail}")
    return {"score": score, "acc": float(grade.passed)}


def _verify_with_retries(executor: str, code: str, tests: Tests) -> Grade:
    with _sandboxes_lock:
        if (key := (os.getpid(), executor)) not in _sandboxes:
            _sandboxes[key] = Sandbox(executor)
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return _sandboxes[key].verify(code, tests)
        except InfrastructureError:
            continue
    return _sandboxes[key].verify(code, tests)
