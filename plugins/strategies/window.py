"""The paper's early-commitment window strategy."""

from pydantic import Field

from si2ca.core.interfaces.strategy import Branch, Progress, Strategy

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


class Window(Strategy):
    """Branch in a window of turns: by default, from the first observation to the third mutation."""

    start: int = Field(1, ge=0, le=8, description="Start branching after this many observations.")
    until_mutation: int = Field(
        3, ge=1, le=8, description="Stop branching after this many mutations."
    )
    k: int = Field(2, ge=2, le=8, description="Candidates per turn inside the window.")

    def plan(self, progress: Progress) -> Branch:
        mutations = progress.mutations
        if progress.observations < self.start:
            return Branch(phase=f"skip_before_{_ORDINALS[self.start - 1]}_observation")
        if mutations >= self.until_mutation:
            return Branch(phase=f"skip_after_{_ORDINALS[self.until_mutation - 1]}_mutation")
        position = f"after_{_ORDINALS[mutations - 1]}" if mutations else "before_first"
        return Branch(k=self.k, phase=f"branch_{position}_mutation")
