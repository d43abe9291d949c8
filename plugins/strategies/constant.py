"""Strategies that sample the same number of candidates at every turn."""

from pydantic import Field

from si2ca.core.interfaces.strategy import Branch, Progress, Strategy


class Standard(Strategy):
    """Never branch: sample one candidate per turn."""

    def plan(self, progress: Progress) -> Branch:
        return Branch()


class Full(Strategy):
    """Branch at every turn."""

    k: int = Field(2, ge=2, le=8, description="Candidates per turn.")

    def plan(self, progress: Progress) -> Branch:
        return Branch(k=self.k)
