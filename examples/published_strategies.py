"""Three strategies and a judge from the literature, for `--plugin published_strategies.py`."""

from collections.abc import Sequence

from pydantic import Field

from si2ca import Branch, Case, Draft, Judge, Progress, Score, Strategy, hookimpl


class HighEntropy(Strategy):
    """Branch when the model was uncertain about its first candidate."""

    threshold: float = Field(0.5, ge=0.1, le=2, description="Mean token entropy, in nats.")

    def plan(self, progress: Progress) -> Branch:
        return Branch()

    def widen(self, progress: Progress, draft: Draft) -> Branch | None:
        return Branch(k=4) if (draft.mean_entropy or 0) >= self.threshold else None


class AfterTraceback(Strategy):
    """Branch when the last command printed a Python traceback."""

    def plan(self, progress: Progress) -> Branch:
        has_traceback = "Traceback (most recent call last)" in (progress.last_output or "")
        return Branch(k=4 if has_traceback else 1)


class UntilAgreement(Strategy):
    """Sample until two candidates have the same command, or there are six."""

    def plan(self, progress: Progress) -> Branch:
        return Branch(k=2)

    def resample(self, progress: Progress, drafts: Sequence[Draft]) -> Branch | None:
        commands = [draft.command for draft in drafts if draft.command is not None]
        has_duplicate = len(set(commands)) < len(commands)
        return None if has_duplicate or len(drafts) >= 6 else Branch(k=len(drafts) + 1)


class MostVotes(Judge):
    """Select the action that the most samples have, like the built-in judge `majority`."""

    async def score(self, case: Case) -> list[Score]:
        return [Score(value=count) for count in case.vote_counts]


@hookimpl
def si2ca_strategies() -> dict[str, type[Strategy]]:
    return {
        "high-entropy": HighEntropy,
        "after-traceback": AfterTraceback,
        "until-agreement": UntilAgreement,
    }


@hookimpl
def si2ca_judges() -> dict[str, type[Judge]]:
    return {"most-votes": MostVotes}
