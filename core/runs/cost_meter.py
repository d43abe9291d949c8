"""The cost by which a run compares episodes: US dollars if known, otherwise weighted tokens."""

from collections.abc import Iterable

from pydantic import Field

from si2ca.core.interfaces.episode import Outcome
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.cost import CostUnit, TokenWeights
from si2ca.core.runs.options import JudgedRolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins

_PRICE_PROBE_USAGE = Usage(prompt=1000, generated=1000)


class CostOptions(JudgedRolloutOptions):
    """The options of the commands that compare episodes by cost."""

    operational = JudgedRolloutOptions.operational | {"cached_weight", "generated_weight"}

    cached_weight: float = Field(
        TokenWeights.model_fields["cached"].default,
        ge=0,
        le=1,
        description="Cost of a cached prompt token relative to an uncached one, if a model has "
        "no price.",
    )
    generated_weight: float = Field(
        TokenWeights.model_fields["generated"].default,
        gt=0,
        le=1000,
        description="Cost of a generated token relative to an uncached prompt token, if a model "
        "has no price.",
    )


class CostMeter:
    """Measures every episode of a run in one unit.

    The unit is US dollars only if each policy and judge model has a price above 0. A free model,
    such as a `local:` one, still uses compute, so its episodes are compared by weighted tokens.
    """

    def __init__(self, options: CostOptions, plugins: RunPlugins, policies: Iterable[str]) -> None:
        self._plugins = plugins
        self._weights = TokenWeights(
            cached=options.cached_weight, generated=options.generated_weight
        )
        has_prices = all(
            model.compute_price(_PRICE_PROBE_USAGE)
            for spec in policies
            for model in (plugins.get_model(spec), plugins.get_judge_model(spec))
        )
        self.unit: CostUnit = "USD" if has_prices else "weighted tokens"

    def compute_cost(self, outcome: Outcome) -> float:
        """Return the cost of an episode in `unit`, with its discarded candidates and its judge."""
        if self.unit != "USD":
            return self._weights.compute_cost(outcome.charged)
        # The stored `money` is not used, because prices may have been set since the episode ran.
        policy = self._plugins.get_model(outcome.arm.model)
        judge_model = self._plugins.get_judge_model(outcome.arm.model)
        return sum(
            (judge_model if purpose == "judge" else policy).compute_price(usage) or 0
            for purpose, usage in outcome.cost.items()
        )
