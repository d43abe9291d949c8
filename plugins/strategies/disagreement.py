"""The strategy that calls the judge only when the policy's samples disagree."""

from collections.abc import Sequence

from pydantic import Field

from si2ca.core.interfaces.strategy import Branch, Draft, Progress, Strategy, count_votes


class Disagreement(Strategy):
    """Sample until one action has a clear lead in votes, and call the judge only if none has."""

    k: int = Field(8, ge=2, le=8, description="Maximum candidates per turn.")
    lead: int = Field(
        3, ge=2, le=4, description="Votes by which an action must lead to skip the judge, up to k."
    )

    def plan(self, progress: Progress) -> Branch:
        return Branch(k=min(self.lead, self.k))

    def resample(self, progress: Progress, drafts: Sequence[Draft]) -> Branch | None:
        first_votes, second_votes, *_ = *count_votes(drafts), 0, 0
        missing_votes = min(self.lead, self.k) - (first_votes - second_votes)
        if missing_votes <= 0:
            return Branch(k=len(drafts), use_judge=False)
        # Fewer samples could not decide the vote, so they are requested together.
        return Branch(k=min(len(drafts) + missing_votes, self.k), early_stopping=True)
