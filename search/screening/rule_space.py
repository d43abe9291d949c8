"""The rules that a search may propose: candidate conditions, simplification and neighbors."""

from collections.abc import Iterator

from si2ca._search.screening.turn_log import TurnLog, uses_entropy
from si2ca.core.interfaces.plugin import format_spec, get_spec_name
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.rules import (
    COUNTER_NAMES,
    Condition,
    Rule,
    format_rules,
    make_window_rule,
    parse_rules,
)

RuleSet = tuple[Rule, ...]

ENTROPY_RULE = Rule.from_text("draw 2 if entropy>=0.5")
"""The first entropy rule to try. Refinement changes its bound."""
MAX_PROPOSED_RULES = 3
MAX_PROPOSED_CONDITIONS = 3
CONDITIONS = {
    text: Condition.from_text(text)
    for text in (
        *("turn<1", "turn<4", "turn<10", "turn<20", "turn>=1", "turn>=10", "turn>=20"),
        *("mutations<1", "mutations<2", "mutations<3", "mutations<5"),
        *("mutations>=1", "mutations>=2", "mutations>=3", "mutations>=5", "edits<1", "edits>=1"),
        *("failures>=1", "failures>=2", "failures<1", "repeats>=1", "writes", "invalid"),
        "agreement<1",
    )
}
AGREEMENT_CONDITION = CONDITIONS["agreement<1"]


def format_rules_spec(rules: RuleSet) -> str:
    """Return the spec of the `rules` strategy with these rules."""
    return f"rules:{format_rules(rules)}"


def convert_to_rules(spec: str, strategy: Strategy) -> RuleSet | None:
    """Return the rules equivalent to a `rules`, `window` or `full` strategy, or else None."""
    options = strategy.model_dump()
    match get_spec_name(spec):
        case "rules":
            return parse_rules(options["rules"])
        case "window":
            return (make_window_rule(**options),)
        case "full":
            return (Rule(**options),)
    return None


def simplify_rules(rules: RuleSet, log: TurnLog) -> list[str]:
    """Return specs that are equivalent to `rules` on `log`, simplest first.

    Conditions that exclude no logged turn are removed, as are rules that apply to no logged turn.
    """
    if uses_entropy(rules):
        return [format_rules_spec(rules)]
    simplified: list[Rule] = []
    unmatched_mask = log.match_rule(Rule())
    for rule in rules:
        mask = log.match_rule(rule) & unmatched_mask
        for condition in reversed(rule.conditions):
            remaining = tuple(other for other in rule.conditions if other != condition)
            relaxed_rule = rule.replace(conditions=remaining)
            if ((log.match_rule(relaxed_rule) & unmatched_mask) == mask).all():
                rule = relaxed_rule
        if mask.any():
            simplified.append(rule)
        unmatched_mask &= ~mask
    if not simplified:
        return []
    k = simplified[0].k
    full_specs = [format_spec("full", {"k": k})] if simplified == [Rule(k=max(k, 2))] else []
    return [*full_specs, format_rules_spec(tuple(simplified))]


def generate_neighbors(rules: RuleSet, max_k: int, judge_samples: int) -> Iterator[RuleSet]:
    """Yield rule sets that change one `k`, `samples` or bound, or remove one rule or condition.

    `judge_samples` is the judge's default samples per candidate, or 0 if it does not sample.
    """
    for index, rule in enumerate(rules):
        before, after = rules[:index], rules[index + 1 :]
        if before or after:
            yield (*before, *after)
        for neighbor in _generate_rule_neighbors(rule, max_k, judge_samples):
            yield (*before, neighbor, *after)


def _generate_rule_neighbors(rule: Rule, max_k: int, judge_samples: int) -> Iterator[Rule]:
    yield from (rule.replace(k=k) for k in {rule.k - 1, rule.k + 1, max_k} if 2 <= k <= max_k)
    if judge_samples > 1:
        yield rule.replace(samples=None if rule.samples else 1)
    for index, condition in enumerate(rule.conditions):
        before, after = rule.conditions[:index], rule.conditions[index + 1 :]
        yield rule.replace(conditions=(*before, *after))
        for bound in _get_neighboring_bounds(condition):
            yield rule.replace(conditions=(*before, condition.replace(bound=bound), *after))


def _get_neighboring_bounds(condition: Condition) -> list[float]:
    if condition.feature == "entropy":
        return [round(condition.bound * factor, 2) for factor in (0.5, 2)]
    if condition.feature not in COUNTER_NAMES:
        return []
    step = max(1, condition.bound // 3)
    return [bound for bound in (condition.bound - step, condition.bound + step) if bound > 0]
