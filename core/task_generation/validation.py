"""Checks by execution whether the tests of a task give a reliable reward."""

from si2ca.core.errors import TaskDefectError
from si2ca.core.grading import Grade
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.flags import TaskFlag
from si2ca.core.text.code_blocks import extract_code

_TIMEOUT_VERDICTS = ("cpu_limit", "wall_limit")
"""Verdicts that take too long to be worth a repeated run."""


async def validate_task(task: Task, executor: Executor, repeats: int) -> TaskFlag | None:
    """Check a task by grading an empty submission and the reference solution.

    Args:
        task: The task to check.
        executor: Runs the tests.
        repeats: How many times the same submission is graded, to detect flaky tests.

    Returns:
        A flag for the first check that fails, or None if the task is valid.

    Raises:
        InfrastructureError: If the executor fails.
    """
    try:
        return await _run_checks(task, executor, repeats)
    except TaskDefectError as error:
        return TaskFlag.from_task(task, error.flag, error.detail)


async def _run_checks(task: Task, executor: Executor, repeats: int) -> TaskFlag | None:
    empty_grade = await task.grade_submission("", executor)
    if empty_grade.passed:
        return TaskFlag.from_task(task, "empty answer passes")
    if empty_grade.verdict == "no_tests":
        return TaskFlag.from_task(task, "tests check nothing", empty_grade.detail)
    grades = [empty_grade] if task.reference is None else []
    while len(grades) < repeats:
        grades.append(await task.grade_submission(task.reference or "", executor))
        if task.reference and grades[0].verdict in _TIMEOUT_VERDICTS:
            break
        if _get_pass_vector(grades[-1]) != _get_pass_vector(grades[0]):
            counts = " and ".join(str(grade.tests_passed) for grade in (grades[0], grades[-1]))
            return TaskFlag.from_task(task, "results vary", f"{counts} tests passed in two runs")
    if task.reference is not None and not grades[0].passed:
        return _flag_failing_reference(task, grades[0])
    return await _check_public_content(task, executor) if isinstance(task, CodeTask) else None


def _flag_failing_reference(task: Task, grade: Grade) -> TaskFlag:
    verdict = grade.verdict.replace("_", " ")
    return TaskFlag.from_task(task, f"reference fails: {verdict}", grade.detail)


async def _check_public_content(task: CodeTask, executor: Executor) -> TaskFlag | None:
    """Flag a task that can be solved by copying, or whose examples contradict the reference."""
    tests, examples = task.tests, task.examples
    if set(tests.code) <= set(examples.code) and set(tests.io) <= set(examples.io):
        return TaskFlag.from_task(task, "no hidden test")
    instruction_code = extract_code(task.instruction)
    if instruction_code and (await task.grade_submission(instruction_code, executor)).passed:
        return TaskFlag.from_task(task, "code in the instruction passes")
    ungraded_examples = set(examples.code) - set(tests.code) or set(examples.io) - set(tests.io)
    if (
        task.reference
        and ungraded_examples
        and not (await executor.verify(task.reference, examples)).passed
    ):
        return TaskFlag.from_task(task, "reference fails the example")
    return None


def _get_pass_vector(grade: Grade) -> list[bool]:
    return [result.verdict == "passed" for result in grade.results]
