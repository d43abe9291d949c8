import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import BadInput, Draft, Progress, Strategy
from si2ca._search.evaluation.evaluator import LoggedTurn
from si2ca._search.screening.rule_space import convert_to_rules, format_rules_spec, simplify_rules
from si2ca._search.screening.turn_log import TurnLog
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.rules import (
    COUNTER_NAMES,
    DRAFT_FEATURES,
    Condition,
    Rule,
    make_window_rule,
    parse_rules,
)

REGISTRY = Registry()

small_integers = st.integers(0, 5)
conditions = st.builds(
    Condition, feature=st.sampled_from(COUNTER_NAMES), below=st.booleans(), bound=small_integers
) | st.builds(Condition, feature=st.sampled_from(DRAFT_FEATURES), below=st.booleans())
single_rules = st.builds(
    Rule,
    k=st.integers(1, 8),
    samples=st.none() | st.integers(1, 4),
    conditions=st.lists(conditions, max_size=3).map(tuple),
)
rule_sets = st.lists(single_rules, min_size=1, max_size=3).map(tuple)
progress_values = st.builds(Progress, **dict.fromkeys(COUNTER_NAMES, small_integers))
drafts = st.builds(Draft, command=st.none() | st.just("ls"), writes=st.booleans())


def create_strategy(spec):
    return REGISTRY.create_plugin(Strategy, spec)


def get_branch(spec, progress, draft):
    """Combine `plan` and `widen` as the rollout loop does."""
    strategy = create_strategy(spec)
    planned, widened = strategy.plan(progress), strategy.widen(progress, draft)
    return widened if widened and widened.k > planned.k else planned


@given(rule_sets)
def test_spec_round_trips_through_the_registry_and_shell_quoting(rules):
    spec = REGISTRY.get_spec(Strategy, create_strategy(format_rules_spec(rules)))
    (argument,) = shlex.split(shlex.quote(spec))
    assert parse_rules(create_strategy(argument).rules) == rules


@given(progress_values, st.integers(0, 8), st.integers(1, 8), st.integers(2, 8))
def test_every_window_is_equivalent_to_one_rule(progress, start, until, k):
    window = create_strategy(f"window:start={start},until_mutation={until},k={k}")
    rules = create_strategy(format_rules_spec((make_window_rule(start, until, k),)))
    assert rules.plan(progress).k == window.plan(progress).k


@given(rule_sets, progress_values, drafts)
def test_first_matching_rule_determines_the_branch(rules, progress, draft):
    log = TurnLog([LoggedTurn(progress, draft, 1)])
    first_match = next((rule for rule in rules if log.match_rule(rule)[0]), Rule(k=1))
    branch = get_branch(format_rules_spec(rules), progress, draft)
    assert branch.k == first_match.k
    assert first_match.k == 1 or branch.samples == first_match.samples


@given(rule_sets, st.lists(st.tuples(progress_values, drafts), min_size=1, max_size=8))
def test_simplified_specs_are_equivalent_to_the_rules(rules, turns):
    log = TurnLog([LoggedTurn(progress, draft, 1, samples=3) for progress, draft in turns])
    expected = log.profile_rules(rules).signature
    for spec in simplify_rules(rules, log) or ["standard"]:
        simplified_rules = convert_to_rules(spec, create_strategy(spec)) or ()
        assert log.profile_rules(simplified_rules).signature == expected


def test_rule_on_the_draft_samples_once_before_widening():
    rules = create_strategy("rules:draw 4 if writes; draw 2")
    assert rules.plan(Progress()).k == 1
    assert rules.widen(Progress(), Draft(command="rm a", writes=True)).phase == "rule_1"
    assert rules.widen(Progress(), Draft(command="ls")).k == 2


def test_equivalent_rule_texts_have_the_same_spec():
    strategy = create_strategy("Rules: DRAW 3  if Failures > 0 and turn <= 9 ;\r\n")
    assert REGISTRY.get_spec(Strategy, strategy) == "rules:draw 3 if failures>=1 and turn<10"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("branch twice", "is not a rule"),
        ("draw 2 if mood>=1", "'mood>=1' is not a condition"),
        ("draw 2 if __import__('os')", "is not a condition"),
        ("draw 99", "less than or equal to 64"),
        (";", "write 1 to 16 rules"),
        ("draw 2;" * 17, "not 17"),
    ],
)
def test_invalid_rules_raise_bad_input_with_the_reason(text, message):
    with pytest.raises(BadInput, match=message):
        create_strategy(f"rules:{text}")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("entropy >= .50", "entropy>=0.5"),
        ("entropy<2", "entropy<2"),
        ("agreement>0.5", "agreement>=0.501"),
        ("Agreement<=1", "agreement<1.001"),
    ],
)
def test_a_real_bound_has_one_canonical_text(condition, expected):
    for text in (condition, expected):
        assert str(parse_rules(f"draw 3 if {text}")[0]) == f"draw 3 if {expected}"


@pytest.mark.parametrize("condition", ["agreement<50", "entropy>nan", "entropy>0.1234", "turn<1.5"])
def test_an_invalid_real_bound_is_rejected(condition):
    with pytest.raises(BadInput, match=condition):
        parse_rules(f"draw 3 if {condition}")
