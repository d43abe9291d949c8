"""Writes the teachers' correct solutions as `sft` rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from si2ca.core.competition.ranking import TeacherAttempt
from si2ca.core.files.writing import write_json_lines
from si2ca.core.formats.training_rows import build_sft_row
from si2ca.core.interfaces.episode import Episode, Outcome
from si2ca.core.interfaces.model import Message
from si2ca.core.rollout.turn_faults import find_episode_fault
from si2ca.core.store import Store
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.values import FrozenModel


class Curriculum(FrozenModel):
    """A file of `sft` rows."""

    path: Path
    tasks: int
    rows: int


def write_curricula(
    store: Store, ranked_attempts: Sequence[Iterable[TeacherAttempt]]
) -> dict[str, Curriculum]:
    """Write the `union` and `intersection` curricula to the run directory.

    The union has one solution for each task that any teacher solved. The intersection has every
    teacher's solution for each task that all of them solved.

    Args:
        store: The store of the run.
        ranked_attempts: Each teacher's attempts, best teacher first.

    Returns:
        The two curricula, keyed by name.
    """
    solutions_by_task: dict[str, list[TeacherAttempt]] = defaultdict(list)
    for attempts in ranked_attempts:
        for attempt in attempts:
            if attempt.outcome.resolved and _is_trainable(store, attempt.outcome):
                solutions_by_task[attempt.outcome.task_id].append(attempt)
    attempts_by_curriculum = {
        "union": [
            max(solutions, key=lambda attempt: attempt.one_shot)
            for solutions in solutions_by_task.values()
        ],
        "intersection": [
            attempt
            for solutions in solutions_by_task.values()
            if len(solutions) == len(ranked_attempts)
            for attempt in solutions
        ],
    }
    curricula = {}
    for name, attempts in attempts_by_curriculum.items():
        path = store.directory / f"{name}.jsonl"
        episodes = ((store.episode(attempt.outcome), attempt.one_shot) for attempt in attempts)
        rows = (
            build_sft_row(
                episode,
                episode.messages
                if one_shot and not find_episode_fault(episode)
                else _rewrite_as_single_turn(episode),
            )
            for episode, one_shot in episodes
        )
        write_json_lines(path, rows)
        task_count = len({attempt.outcome.task_id for attempt in attempts})
        curricula[name] = Curriculum(path=path, tasks=task_count, rows=len(attempts))
    return curricula


def _is_trainable(store: Store, outcome: Outcome) -> bool:
    """A `shell` episode with a faulty turn is not: its submission is no reply to its prompt."""
    return outcome.mode != "shell" or not find_episode_fault(store.episode(outcome))


def _rewrite_as_single_turn(episode: Episode) -> list[Message]:
    """Keep only the final code, since a correction refers to feedback that the student lacks."""
    return [
        *episode.opening,
        Message(role="assistant", content=format_code_block(episode.submission)),
    ]
