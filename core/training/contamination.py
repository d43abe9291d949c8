"""Records a student's training problems, and keeps them out of validation and evaluation."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from si2ca.core.errors import BadInput
from si2ca.core.files.reading import read_rows
from si2ca.core.files.writing import write_json_lines
from si2ca.core.grading import Tests
from si2ca.core.interfaces.trainer import SEEN_FILE
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.deduplication import find_duplicate_tasks, get_problem_id, shuffle_by_problem
from si2ca.core.training.student import get_base_model
from si2ca.core.values import FrozenModel

ProblemUse = Literal["trained", "selected"]
"""Whether a problem was used for gradient updates or to select a checkpoint or a strategy."""


class Problem(Protocol):
    """A task, a training conversation or a `TrainingRecord`."""

    @property
    def id(self) -> str: ...

    @property
    def instruction(self) -> str: ...


ProblemT = TypeVar("ProblemT", bound=Problem)


class TrainingRecord(FrozenModel):
    """A problem used to train or select a student. It omits tests, as students may be published."""

    id: str
    instruction: str
    """The task's instruction, or a prompt that contains it."""
    use: ProblemUse = "trained"


def load_training_records(name: str | None) -> list[TrainingRecord]:
    """Load the records of the model `name`, or of its nearest base model that has records."""
    visited = set()
    while name and name not in visited:
        if os.path.isfile(records_path := Path(name, SEEN_FILE)):
            return [row.parse_as(TrainingRecord) for row in read_rows(records_path)]
        visited.add(name)
        name = get_base_model(name)
    return []


def make_training_records(
    problems: Iterable[Problem], use: ProblemUse = "trained"
) -> list[TrainingRecord]:
    """Return a record of each problem."""
    return [
        TrainingRecord(id=problem.id, instruction=problem.instruction, use=use)
        for problem in problems
    ]


def write_training_records(directory: Path, records: Iterable[TrainingRecord]) -> None:
    """Write `records`, without duplicates, to a student's directory."""
    write_json_lines(directory / SEEN_FILE, dict.fromkeys(records))


def find_overlap(problems: Sequence[Problem], seen: Sequence[Problem]) -> dict[str, str]:
    """Find the problems that duplicate a problem in `seen`.

    Args:
        problems: The problems to check.
        seen: The problems to compare them with. An instruction here may be a full prompt.

    Returns:
        A description of the match, such as "same text as ID", for the id of each duplicate.
    """
    matches = find_duplicate_tasks(map(_to_task, problems), map(_to_task, seen))
    # Index the prompts by line, so that an instruction is searched for only in the prompts that
    # contain its least frequent line.
    prompts_by_line: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for seen_problem in seen:
        lines = _normalize_lines(seen_problem.instruction)
        entry = seen_problem.id, _join_lines(lines)
        for line in set(lines):
            prompts_by_line[line].append(entry)
    for problem in problems:
        lines = _normalize_lines(problem.instruction)
        text = _join_lines(lines)
        for seen_id, prompt in min((prompts_by_line[line] for line in lines), key=len, default=[]):
            if text in prompt:
                matches.setdefault(problem.id, f"same text as {seen_id}")
                break
    return matches


def check_disjoint(problems: Sequence[Problem], seen: Sequence[Problem], option: str) -> None:
    """Raise `BadInput`, naming `option`, if any of `problems` duplicates a problem in `seen`."""
    for task_id, reason in find_overlap(problems, seen).items():
        raise BadInput(f"{option}: the task {task_id} is not held out from training ({reason})")


def split_validation(
    examples: Sequence[ProblemT],
    validation_fraction: float,
    seed: int,
    inherited: Sequence[TrainingRecord],
    max_problems: int | None = None,
) -> tuple[list[ProblemT], list[ProblemT]]:
    """Split examples so that no problem occurs in both training and validation.

    Args:
        examples: The examples to split.
        validation_fraction: The fraction of problems to validate on. A positive value selects at
            least one.
        seed: The seed of the split.
        inherited: The initial model's records. Problems that it was trained on are selected last.
        max_problems: The maximum number of validation problems, not counting duplicates.

    Returns:
        The training examples and the validation examples. If no training example would remain,
        all examples are used for training.
    """
    trained_ids = {get_problem_id(record.id) for record in inherited if record.use == "trained"}
    shuffled_problems = shuffle_by_problem(
        examples, lambda example: get_problem_id(example.id), seed, salt="validation"
    )
    problem_ids = sorted(shuffled_problems, key=lambda problem_id: problem_id in trained_ids)
    problem_count = max(round(validation_fraction * len(problem_ids)), validation_fraction > 0)
    validation_ids = set(problem_ids[:problem_count][:max_problems])
    # Duplicates of a validation problem go to validation too.
    duplicates = find_overlap(
        examples, [example for example in examples if get_problem_id(example.id) in validation_ids]
    )
    training = [example for example in examples if example.id not in duplicates]
    if not training:
        return list(examples), []
    return training, [example for example in examples if example.id in duplicates]


def _to_task(problem: Problem) -> CodeTask:
    return CodeTask(id=problem.id, instruction=problem.instruction, tests=Tests())


def _normalize_lines(text: str) -> list[str]:
    return [" ".join(words) for line in text.lower().splitlines() if (words := line.split())]


def _join_lines(lines: list[str]) -> str:
    return "\n".join(["", *lines, ""])
