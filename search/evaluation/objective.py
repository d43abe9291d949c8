"""The quantity that a search maximizes: an arm's gain over standard sampling, minus penalties."""

from collections.abc import Sequence

import numpy as np

from si2ca._search.evaluation.history import FloatArray
from si2ca._search.evaluation.retries import RetryCurve
from si2ca._search.options import SearchOptions

_COST_RATIO_GRID = 1 + np.concatenate([[0], np.geomspace(0.05, 100, 20)])
# Retries are credited with the upper end of this interval, because they are the simpler choice.
_RETRY_GAIN_CONFIDENCE = 0.5


class Objective:
    """The penalties of `--objective`.

    With `single-attempt` they are linear in the extra cost and turns. With `yield`, the penalty is
    what retries would gain for the same extra cost. One branching attempt is the hardest case for
    that comparison, because each further retry gains less than the one before.
    """

    def __init__(self, options: SearchOptions) -> None:
        self.is_yield = options.objective == "yield"
        self.turn_weight = 0 if self.is_yield else options.turn_price
        self.cost_weight = options.token_price
        """The penalty per unit of cost ratio, near the ratio 1."""
        self._retry_gains: FloatArray | None = None

    def set_retry_curve(self, curve: RetryCurve | None) -> None:
        """Set the penalties of the `yield` objective from the measured retries."""
        if self.is_yield and curve is not None:
            gains = [curve.estimate_gain(r, _RETRY_GAIN_CONFIDENCE).high for r in _COST_RATIO_GRID]
            self._retry_gains = np.array(gains)
            self.cost_weight = float(self.compute_cost_penalties([2])[0])

    def compute_cost_penalties(self, cost_ratios: FloatArray | Sequence[float]) -> FloatArray:
        penalties: FloatArray = self.cost_weight * (np.array(cost_ratios, dtype=float) - 1)
        if self._retry_gains is not None:
            penalties = np.interp(cost_ratios, _COST_RATIO_GRID, self._retry_gains)
        return penalties
