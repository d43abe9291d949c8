"""Judges that send no model requests."""

from collections.abc import Sequence

from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.environment import Environment
from si2ca.core.interfaces.judge import Case, Judge, Score


class RandomJudge(Judge):
    """Give all candidates the same score, so that the seeded tie-break selects one."""

    async def score(self, case: Case) -> Sequence[Score | None]:
        return [Score(value=0)] * len(case.candidates)


class MajorityJudge(Judge):
    """Select the action that the most samples have. It needs at least three candidates."""

    async def score(self, case: Case) -> Sequence[Score | None]:
        return [Score(value=count) for count in case.vote_counts]


class ExampleJudge(Judge):
    """Run each candidate on the task's public examples, never on its hidden tests."""

    async def score(self, case: Case) -> Sequence[Score | None]:
        grades = await gather_or_cancel(case.try_examples(action) for _, action in case.candidates)
        return [Score(value=0 if grade is None else grade.fraction) for grade in grades]

    def check_environment(self, environment: Environment | None) -> str | None:
        if environment is not None and environment.supports_examples:
            return None
        return "it needs tasks with public examples, in mode answer or repair"
