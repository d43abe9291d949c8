"""Generates validated function, bugfix and contest tasks from the tasks of any source."""

import random
from typing import Any

from si2ca.core.grading import Grade
from si2ca.core.interfaces.executor import Executor
from si2ca.core.task_generation.mutations import list_mutations
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.templates import render_prompt

_MAX_MUTATION_ATTEMPTS = 12
_DETERMINISTIC_FAILURES = {"wrong_answer", "runtime_error"}
"""Timeouts are excluded: they depend on the machine's speed, and make every grading slow."""


def normalize_task(task: CodeTask, max_tests: int) -> CodeTask:
    """Return `task` with an MBPP-style id if its id is a number, and with fewer stdin tests.

    A contest task retains its examples and its first hidden tests, up to `max_tests` in total. At
    least one hidden test is retained.
    """
    io_tests = list(dict.fromkeys((*task.examples.io, *task.tests.io)))
    retained = io_tests[: max(max_tests, len(task.examples.io) + 1)]
    task_id = f"mbpp{task.id}_a" if task.id.isdigit() and task.tests.code else task.id
    return task.replace(id=task_id, tests=task.tests.replace(io=tuple(retained)))


async def build_bugfix_task(task: CodeTask, executor: Executor, seed: int) -> CodeTask | None:
    """Return a task that shows the reference solution with one injected bug.

    Args:
        task: A function task with a reference solution.
        executor: Runs the tests on each mutant.
        seed: Selects the order in which mutations are tried.

    Returns:
        The bugfix task, or None if no mutant that was tried fails a hidden test deterministically.
    """
    source = (task.reference or "").encode()
    hidden_tests = tuple(test for test in task.tests.code if test not in task.examples.code)
    if not hidden_tests:
        return None
    tests = task.tests.replace(code=hidden_tests)
    candidates = list_mutations(source)
    random.Random(f"{seed} {task.id}").shuffle(candidates)
    for mutation in candidates[:_MAX_MUTATION_ATTEMPTS]:
        code = mutation.apply_to(source).decode()
        # Run one test first, because an infinite loop would use the full timeout of every test.
        first_grade = await executor.verify(code, tests.replace(code=hidden_tests[:1]))
        if not first_grade.passed and not _fails_deterministically(first_grade):
            continue
        if not _fails_deterministically(await executor.verify(code, tests)):
            continue
        if _fails_deterministically(await task.grade_submission(code, executor)):
            instruction = render_prompt(
                __package__, "bugfix", instruction=task.instruction, code=format_code_block(code)
            )
            task_id = f"{task.id[:-1]}b" if _is_mbpp_id(task.id) else f"{task.id}_bugfix"
            return task.replace(id=task_id, instruction=instruction)
    return None


def make_code_task_row(task: CodeTask, category: str) -> dict[str, Any]:
    """Return `task` as a row that the `mbpp` or `contests` source can load."""
    row: dict[str, Any] = {
        "task_id": task.id,
        "category": category,
        "instruction": task.instruction,
        "reference": task.reference,
    }
    tests = task.tests
    if tests.io:
        comparison_options = tests.model_dump(include={"tolerance", "ignore_case", "checker"})
        return row | {"tests_io": tests.io, "examples": task.examples.io} | comparison_options
    return (
        row
        | {
            "tests": tests.code,
            "examples": task.examples.code,
            "test_setup_code": tests.setup,
        }
        | ({"preamble": tests.preamble} if tests.preamble else {})
    )


def _is_mbpp_id(task_id: str) -> bool:
    return task_id.removeprefix("mbpp").removesuffix("_a").isdigit() and task_id.endswith("_a")


def _fails_deterministically(grade: Grade) -> bool:
    failures = {result.verdict for result in grade.results} - {"passed"}
    return bool(failures) and failures <= _DETERMINISTIC_FAILURES
