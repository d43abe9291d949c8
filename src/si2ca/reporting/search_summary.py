"""Values and sentences about a search, shared by the report and the terminal output."""

import re
from collections.abc import Sequence

from si2ca._search.results import ArmResult, PhaseEffect, SearchResult

_MAX_LISTED_PHASES = 6
_PHASE_PATTERN = re.compile(r"(?:\w+>=(\d+))?(?: and )?(?:\w+<(\d+))?")


def find_pareto_front(arms: Sequence[ArmResult]) -> list[int]:
    """Return the indices of the arms that no arm dominates in gain and cost, cheapest first.

    The stored `pareto` flag includes the turn penalty, so it can mark a dominated point of a chart.
    """
    order = sorted(range(len(arms)), key=lambda i: (arms[i].cost_ratio, -arms[i].gain.estimate))
    front = order[:1]
    for index in order[1:]:
        if arms[index].gain.estimate > arms[front[-1]].gain.estimate:
            front.append(index)
    return front


def describe_phase(phase: PhaseEffect) -> str:
    """Return a phase's condition in words, such as `turns 2 to 4` or `after 1 change`."""
    if not (match := _PHASE_PATTERN.fullmatch(phase.condition)):
        return phase.condition
    first, last = int(match[1] or 0), int(match[2]) - 1 if match[2] else None
    if phase.axis == "turn":
        if last is None:
            return f"turn {first} and later"
        return f"turn {first}" if first == last else f"turns {first} to {last}"
    if last is None:
        return f"after {first} or more changes"
    if first != last:
        return f"after {first} to {last} changes"
    return f"after {first} change{'s' * (first > 1)}" if first else "before the first change"


def describe_helpful_phases(phases: Sequence[PhaseEffect]) -> str:
    """Return a sentence about the phases whose interval is above zero."""
    helpful = [phase for phase in phases if phase.gain.low > 0]
    if not helpful:
        return "No single phase has a gain whose interval is above zero."
    if len(helpful) > _MAX_LISTED_PHASES:
        return f"Judging helped in {len(helpful)} of {len(phases)} phases."
    return f"Judging helped in these phases: {'; '.join(map(describe_phase, helpful))}."


def describe_penalty(result: SearchResult) -> str:
    """Return what the search's objective subtracts from a gain, as a noun phrase."""
    if result.objective == "yield":
        return "what retries gain for the same cost"
    return (
        f"{100 * result.token_price:g} for each extra 1x of cost and "
        f"{100 * result.turn_price:g} for each extra 1x of turns"
    )


def describe_saved_config(result: SearchResult) -> str:
    """Return what `best.toml` contains, as a noun phrase."""
    strategy = "standard sampling" if result.strategy == "standard" else "the best candidate"
    attempts = f", with up to {result.attempts} attempts per task" if result.attempts > 1 else ""
    return strategy + attempts
