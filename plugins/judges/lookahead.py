"""Executes a turn's candidates on trial, so that a judge model can see their results."""

from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.judge import Case


async def try_candidates(case: Case) -> dict[Action, Observation]:
    """Return the result of each candidate's action, or nothing if the environment gives none."""
    actions = [action for _, action in case.candidates]
    observations = await gather_or_cancel(_try_candidate(case, action) for action in actions)
    return {
        action: observation
        for action, observation in zip(actions, observations, strict=True)
        if observation is not None
    }


async def _try_candidate(case: Case, action: Action) -> Observation | None:
    # A submitted solution has no output, so the public examples say more than `try_action`.
    grade = await case.try_examples(action)
    if grade is None:
        return await case.try_action(action)
    summary = f"{grade.tests_passed} of {grade.tests_total} public examples pass."
    outputs = (summary,) if grade.passed else (summary, grade.detail or grade.verdict)
    return Observation(outputs=outputs, exit_code=int(not grade.passed))
