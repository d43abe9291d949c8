"""Selects one of a turn's candidates, calling the judge only if there is a real choice."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from si2ca.core.errors import ContextOverflow, InfrastructureError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.environment import Action
from si2ca.core.interfaces.episode import Decision
from si2ca.core.interfaces.judge import Score

_TIE_TOLERANCE = 1e-9


class Selection(NamedTuple):
    """The selected candidate's index, how it was selected, and the scores by candidate index."""

    winner: int
    decision: Decision
    scores: Mapping[int, Score] = {}


async def select_candidate(
    actions: Sequence[Action | None],
    score_candidates: Callable[[dict[int, int]], Awaitable[Sequence[Score | None]]] | None,
    seed: str,
) -> Selection:
    """Select one of `actions`.

    Args:
        actions: Each candidate's action, or None if it has no valid action.
        score_candidates: Scores the first index of each group of equivalent actions, given as a
            mapping from that index to the group's size. If None, the largest group is selected.
        seed: The seed for breaking ties.
    """
    if len(actions) == 1:
        return Selection(0, "single_candidate")
    hashes = {i: action.normalized_hash for i, action in enumerate(actions) if action is not None}
    valid_indices = list(hashes)
    if not valid_indices:
        return Selection(0, "both_invalid")
    if len(valid_indices) == 1:
        return Selection(valid_indices[0], "only_valid_toolcall")
    generator = random.Random(seed)
    representative_indices = sorted({hashes[i]: i for i in reversed(valid_indices)}.values())
    if len(representative_indices) == 1:
        return Selection(generator.choice(valid_indices), "identical_command")
    vote_counts = Counter(hashes.values())
    if score_candidates is None:
        return Selection(max(valid_indices, key=lambda i: vote_counts[hashes[i]]), "majority_vote")
    try:
        judge_scores = await score_candidates(
            {i: vote_counts[hashes[i]] for i in representative_indices}
        )
    except (InfrastructureError, ContextOverflow) as error:
        emit_event("judge_unavailable", message=f"the judge failed on a turn: {error}")
        is_overflow = isinstance(error, ContextOverflow)
        return Selection(
            valid_indices[0], "judge_overflow" if is_overflow else "teacher_unavailable"
        )
    score_by_hash = dict(
        zip((hashes[i] for i in representative_indices), judge_scores, strict=True)
    )
    scores = {i: score for i in valid_indices if (score := score_by_hash[hashes[i]]) is not None}
    if not scores:
        return Selection(valid_indices[0], "parse_fallback")
    best_value = max(score.value for score in scores.values())
    best_indices = [i for i, score in scores.items() if best_value - score.value < _TIE_TOLERANCE]
    if len({hashes[i] for i in best_indices}) == 1:
        return Selection(best_indices[0], "score_comparison", scores)
    return Selection(generator.choice(best_indices), "random_tie", scores)
