"""Converts token counts to one cost, for models that have no price."""

from typing import Literal

from si2ca.core.interfaces.usage import Usage
from si2ca.core.values import FrozenModel

CostUnit = Literal["USD", "weighted tokens"]


def format_cost_in_unit(cost: float, unit: CostUnit) -> str:
    """Format a cost with its unit. A cost below 10 cents gets two significant digits."""
    if unit != "USD":
        return f"{cost:,.0f} {unit}"
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.2g}"


class TokenWeights(FrozenModel):
    """The cost of a cached and of a generated token, relative to an uncached prompt token."""

    cached: float = 0.1
    generated: float = 4

    def compute_cost(self, usage: Usage) -> float:
        """Return the cost of `usage` in weighted tokens."""
        uncached_count = usage.prompt - usage.cached
        return uncached_count + self.cached * usage.cached + self.generated * usage.generated
