"""Ranks teachers on the tasks that all of them finished."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from si2ca.core.interfaces.episode import Episode, Outcome
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.intervals import (
    Interval,
    compute_paired_difference,
    compute_wilson_interval,
)
from si2ca.core.values import FrozenModel


class TeacherAttempt(NamedTuple):
    """The data of one episode that the ranking uses."""

    outcome: Outcome
    one_shot: bool
    replies_with_code: int

    @classmethod
    def from_episode(cls, episode: Episode) -> "TeacherAttempt":
        outcome = episode.outcome
        # In shell mode all turns form one attempt. In other modes later turns are corrections.
        is_first_attempt = outcome.turns == 1 or outcome.mode == "shell"
        replies_with_code = sum(turn.observation is not None for turn in episode.turns)
        return cls(outcome, outcome.resolved and is_first_attempt, replies_with_code)


class TeacherResult(FrozenModel):
    """One teacher's results."""

    teacher: str
    tasks: int
    solved: int
    """Number of tasks solved, including those solved after self-correction."""
    solved_one_shot: int
    errors: int
    corrected_rate: Interval
    one_shot_rate: Interval
    code_rate: Interval
    """The fraction of replies from which code could be extracted."""
    cost: Usage
    lead: Interval | None = None
    """The corrected rate minus the next teacher's, paired by task."""
    tied_with_next: bool = False


def rank_teachers(attempts: Mapping[str, Sequence[TeacherAttempt]]) -> list[TeacherResult]:
    """Order teachers by tasks solved, then by those solved on the first attempt."""
    graded = {
        teacher: {
            attempt.outcome.task_id: attempt
            for attempt in all_attempts
            if attempt.outcome.status != "error"
        }
        for teacher, all_attempts in attempts.items()
    }
    task_id_sets = [set(by_task) for by_task in graded.values() if by_task]
    common_task_ids = sorted(set.intersection(*task_id_sets)) if task_id_sets else []
    scored = {
        name: [graded[name][task_id] for task_id in common_task_ids if graded[name]]
        for name in graded
    }
    ranking = sorted(
        (_summarize_attempts(teacher, scored[teacher], attempts[teacher]) for teacher in attempts),
        key=lambda result: (-result.solved, -result.solved_one_shot, -result.tasks),
    )
    for index, (result, next_result) in enumerate(pairwise(list(ranking))):
        pairs = zip(scored[result.teacher], scored[next_result.teacher], strict=False)
        lead = compute_paired_difference((a.outcome.resolved, b.outcome.resolved) for a, b in pairs)
        ranking[index] = result.replace(lead=lead, tied_with_next=lead.low <= 0)
    return ranking


def _summarize_attempts(
    teacher: str, scored: Sequence[TeacherAttempt], all_attempts: Sequence[TeacherAttempt]
) -> TeacherResult:
    solved_count = sum(attempt.outcome.resolved for attempt in scored)
    one_shot_count = sum(attempt.one_shot for attempt in scored)
    reply_count = sum(attempt.outcome.turns for attempt in scored)
    return TeacherResult(
        teacher=teacher,
        tasks=len(scored),
        solved=solved_count,
        solved_one_shot=one_shot_count,
        errors=sum(attempt.outcome.status == "error" for attempt in all_attempts),
        corrected_rate=compute_wilson_interval(solved_count, len(scored)),
        one_shot_rate=compute_wilson_interval(one_shot_count, len(scored)),
        code_rate=compute_wilson_interval(
            sum(attempt.replies_with_code for attempt in scored), reply_count
        ),
        cost=sum((attempt.outcome.charged for attempt in all_attempts), Usage()),
    )
