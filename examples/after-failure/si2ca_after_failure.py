from pydantic import Field

from si2ca import Branch, Progress, Strategy, hookimpl


class AfterFailure(Strategy):
    """Branch after consecutive failed actions."""

    failures: int = Field(1, ge=1, le=3, description="Consecutive failures before branching.")
    k: int = Field(2, ge=2, le=4, description="Candidates per branched turn.")

    def plan(self, progress: Progress) -> Branch:
        return Branch(k=self.k if progress.failures >= self.failures else 1)


@hookimpl
def si2ca_strategies() -> dict[str, type[Strategy]]:
    return {"after-failure": AfterFailure}
