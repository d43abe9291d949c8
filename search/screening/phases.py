"""Divides the turns of an episode into phases, by turn index and by mutation count."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from si2ca._search.screening.turn_log import TurnLog
from si2ca.core.rules import Condition, CounterName, Rule

_MUTATION_BOUNDARIES = (1, 2, 3, 5)
# Short episodes have a phase for each turn, and longer ones have phases of equal frequency.
_MAX_SINGLE_TURN_PHASES, _TURN_PHASE_COUNT = 12, 5


@dataclass(frozen=True)
class PhaseAxis:
    """Consecutive ranges of one counter. A window is a range of these phases."""

    counter: CounterName
    boundaries: tuple[int, ...]
    """The first value of each phase after the first."""

    @property
    def phase_count(self) -> int:
        return len(self.boundaries) + 1

    def get_windows(self) -> list[range]:
        """Return every range of phases, except the one that has all phases."""
        windows = (range(*ends) for ends in combinations(range(self.phase_count + 1), 2))
        return [window for window in windows if len(window) < self.phase_count]

    def make_rule(self, window: range) -> Rule:
        """Return the rule that matches the phases in `window`."""
        conditions = []
        if window.start:
            bound = self.boundaries[window.start - 1]
            conditions.append(Condition(feature=self.counter, bound=bound))
        if window.stop < self.phase_count:
            bound = self.boundaries[window.stop - 1]
            conditions.append(Condition(feature=self.counter, below=True, bound=bound))
        return Rule(conditions=tuple(conditions))

    def make_phase_rules(self) -> list[Rule]:
        """Return the rule of each phase."""
        return [self.make_rule(range(index, index + 1)) for index in range(self.phase_count)]

    def make_complement_rules(self, window: range) -> tuple[Rule, ...]:
        """Return the rules that match the phases outside `window`."""
        sides = range(window.start), range(window.stop, self.phase_count)
        return tuple(self.make_rule(side) for side in sides if side)


def find_phase_axes(log: TurnLog) -> list[PhaseAxis]:
    """Return the axes that have at least two phases with logged turns."""
    if not len(log):
        return []
    turns = log.features["turn"]
    turn_boundaries = np.arange(1, _MAX_SINGLE_TURN_PHASES)
    if np.quantile(turns, 0.9) >= _MAX_SINGLE_TURN_PHASES:
        quantiles = np.arange(1, _TURN_PHASE_COUNT) / _TURN_PHASE_COUNT
        turn_boundaries = np.ceil(np.quantile(turns, quantiles).round(6)).astype(int)
    candidates: dict[CounterName, list[int]] = {
        "mutations": list(_MUTATION_BOUNDARIES),
        "turn": turn_boundaries.tolist(),
    }
    axes = []
    for counter, boundaries in candidates.items():
        phase_indices = np.unique(np.searchsorted(boundaries, log.features[counter], side="right"))
        if used_boundaries := tuple(boundaries[index - 1] for index in phase_indices[1:]):
            axes.append(PhaseAxis(counter, used_boundaries))
    return axes
