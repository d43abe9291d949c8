"""Ranks windows and rules by the judge margin that they cover relative to their token cost.

The margin is only a proxy for the gain in resolve rate: a judge can be confident and wrong, and a
strategy changes the turns that follow each branch.
"""

from collections.abc import Iterable
from functools import cache
from itertools import combinations, product

import numpy as np

from si2ca._search.results import ScreenedStrategy
from si2ca._search.screening.rule_space import AGREEMENT_CONDITION, CONDITIONS, format_rules_spec
from si2ca._search.screening.turn_log import TurnLog
from si2ca.core.interfaces.plugin import format_spec
from si2ca.core.rules import Rule, make_window_rule


@cache
def get_window_rules() -> dict[str, Rule]:
    """Return the equivalent rule of every `window` strategy with k=2, by spec."""
    rules = {}
    for until_mutation, start in product(range(1, 9), range(9)):
        spec = format_spec("window", {"start": start, "until_mutation": until_mutation})
        rules[spec] = make_window_rule(start, until_mutation)
    return rules


@cache
def get_simple_rules() -> dict[str, Rule]:
    """Return every rule with one or two conditions, shortest first, by spec."""
    groups = [group for size in (1, 2) for group in combinations(CONDITIONS.values(), size)]
    # Equal candidates have no margin by definition, so margins are no evidence about agreement.
    rules = (Rule(conditions=group) for group in groups if AGREEMENT_CONDITION not in group)
    return {format_rules_spec((rule,)): rule for rule in rules}


def rank_rules(log: TurnLog, rules: Iterable[tuple[str, Rule]]) -> list[ScreenedStrategy]:
    """Sort (spec, rule) pairs by margin fraction minus extra-token fraction, highest first.

    `full` scores 0. A ratio instead of a difference would favor rules that almost never branch.
    Among rules that match the same turns, only the first is returned.
    """
    total_margin, total_extra_tokens = log.margins.sum() or 1, log.extra_tokens.sum() or 1
    rows_by_mask: dict[bytes, ScreenedStrategy] = {}
    for spec, rule in rules:
        mask = log.match_rule(rule)
        if mask.any() and (key := np.packbits(mask).tobytes()) not in rows_by_mask:
            rows_by_mask[key] = ScreenedStrategy(
                strategy=spec,
                turns=mask.mean(),
                margin=log.margins @ mask / total_margin,
                extra_tokens=log.extra_tokens @ mask / total_extra_tokens,
            )
    return sorted(rows_by_mask.values(), key=lambda row: row.extra_tokens - row.margin)
