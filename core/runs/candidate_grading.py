"""Grades the candidates of an episode that has ended, so no grade can influence the episode."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Environment
from si2ca.core.interfaces.episode import Candidate, Turn


async def grade_candidates(
    turns: Sequence[Turn],
    environment: Environment,
    grade_submission: Callable[[str], Awaitable[Grade]],
) -> Sequence[Turn]:
    """Return `turns`, with a grade for each candidate of a branched turn that is a submission."""

    async def grade_candidate(candidate: Candidate) -> Candidate:
        action = environment.parse_reply(candidate.reply)
        submission = environment.get_action_submission(action) if action else None
        # The episode's reward does not depend on this grade, so a failure only omits it.
        with suppress(InfrastructureError):
            grade = None if submission is None else await grade_submission(submission)
            if grade is not None and grade.verdict != "no_tests":
                return candidate.replace(resolved=grade.passed, fraction=grade.fraction)
        return candidate.replace(resolved=None, fraction=None)

    if type(environment).get_action_submission is Environment.get_action_submission:
        return turns
    return [
        turn.replace(candidates=[await grade_candidate(item) for item in turn.candidates])
        if len(turn.candidates) > 1
        else turn
        for turn in turns
    ]
