"""Token counts and their cost."""

from si2ca.core.values import FrozenModel


class Usage(FrozenModel):
    """The token counts and cost of one or more requests. Instances can be added."""

    prompt: int = 0
    """Prompt tokens, including cached ones."""
    cached: int = 0
    """Prompt tokens that the server read from its prompt cache."""
    generated: int = 0
    """Generated tokens."""
    money: float | None = 0.0
    """The cost in US dollars, or None if a price is unknown."""

    @property
    def tokens(self) -> int:
        """Prompt tokens plus generated tokens."""
        return self.prompt + self.generated

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            prompt=self.prompt + other.prompt,
            cached=self.cached + other.cached,
            generated=self.generated + other.generated,
            money=None if self.money is None or other.money is None else self.money + other.money,
        )
