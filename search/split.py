"""Splits the tasks into a selection set and a held-out confirmation set."""

from collections.abc import Iterable

from si2ca.core.errors import BadInput
from si2ca.core.tasks.deduplication import get_problem_id, shuffle_by_problem

CONFIRMATION_FRACTION = 0.4


def split_tasks(task_ids: Iterable[str], seed: int, max_tasks: int) -> tuple[list[str], list[str]]:
    """Return the selection and confirmation ids of a random sample of at most `max_tasks` tasks.

    All variants of a problem, such as `mbpp601_a` and `mbpp601_b`, are in the same set.
    """
    problems = list(shuffle_by_problem(task_ids, get_problem_id, seed).values())
    if len(problems) < 2:
        raise BadInput(
            "a search needs at least 2 problems, one for selection and one for confirmation; "
            f"the tasks contain {len(problems)}"
        )
    task_count = min(max_tasks, sum(map(len, problems)))
    confirmation_size = max(1, round(CONFIRMATION_FRACTION * task_count))
    # The sets are filled from opposite ends, so raising `max_tasks` moves no task between them.
    confirmation: list[str] = []
    while len(problems) > 1 and len(confirmation) < confirmation_size:
        confirmation += problems.pop()
    selection = [task_id for problem in problems for task_id in problem]
    del confirmation[task_count - 1 :]
    return selection[: task_count - len(confirmation)], confirmation
