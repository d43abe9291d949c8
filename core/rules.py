"""The grammar of the `rules` strategy: `draw 4 samples 1 if failures>=1 and writes; draw 2`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError

from si2ca.core.errors import BadInput, format_validation_error
from si2ca.core.interfaces.strategy import Draft, Progress, count_votes
from si2ca.core.values import FrozenModel

CounterName = Literal["turn", "observations", "mutations", "edits", "failures", "repeats"]
DraftFeature = Literal["writes", "invalid"]
RealFeature = Literal["entropy", "agreement"]
COUNTER_NAMES: tuple[CounterName, ...] = get_args(CounterName)
DRAFT_FEATURES: tuple[DraftFeature, ...] = get_args(DraftFeature)
REAL_FEATURES: tuple[RealFeature, ...] = get_args(RealFeature)
MAX_RULES = 16
_REAL_DIGITS = 3

_RULE_PATTERN = re.compile(r"draw (\d{1,6})(?: samples (\d{1,6}))?(?: if (.+))?")
_COMPARISON_PATTERN = re.compile(rf"({'|'.join(COUNTER_NAMES)}) ?([<>]=?) ?(\d{{1,6}})")
_REAL_COMPARISON_PATTERN = re.compile(
    rf"({'|'.join(REAL_FEATURES)}) ?([<>]=?) ?(\d{{1,2}}|\d{{0,2}}\.\d{{1,{_REAL_DIGITS}}})"
)
_FLAG_PATTERN = re.compile(rf"(not )?({'|'.join(DRAFT_FEATURES)})")


def get_turn_features(progress: Progress, draft: Draft) -> dict[str, float]:
    """Return every feature that is known after the first sample. An unreported entropy is NaN."""
    counters = {name: getattr(progress, name) for name in COUNTER_NAMES}
    entropy = math.nan if draft.mean_entropy is None else draft.mean_entropy
    return counters | {"writes": draft.writes, "invalid": draft.command is None, "entropy": entropy}


def compute_agreement(drafts: Sequence[Draft]) -> float:
    """Return the fraction of `drafts` with the most frequent valid action, or NaN for one draft."""
    return max(count_votes(drafts), default=0) / len(drafts) if len(drafts) > 1 else math.nan


class Condition(FrozenModel):
    """The comparison `feature >= bound`, or `feature < bound` if `below` is true."""

    feature: CounterName | DraftFeature | RealFeature
    below: bool = False
    bound: int | float = 1

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a condition such as `failures>=1` or `not writes`, or raise `BadInput`."""
        if flag := _FLAG_PATTERN.fullmatch(text):
            return cls.model_validate({"feature": flag[2], "below": bool(flag[1])})
        if comparison := _COMPARISON_PATTERN.fullmatch(text):
            feature, operator, number = comparison.groups()
            bound: float = int(number) + (operator in (">", "<="))
        elif comparison := _REAL_COMPARISON_PATTERN.fullmatch(text):
            feature, operator, number = comparison.groups()
            offset = (operator in (">", "<=")) / 10**_REAL_DIGITS
            bound = round(float(number) + offset, _REAL_DIGITS)
            if feature == "agreement" and bound > 1 + 10**-_REAL_DIGITS:
                raise BadInput(f"{text!r}: agreement is a fraction, so compare it with 0 to 1")
        else:
            raise BadInput(
                f"{text[:60]!r} is not a condition: use <, <=, > or >= to compare one of "
                f"{', '.join(COUNTER_NAMES)} with an integer, or {' or '.join(REAL_FEATURES)} with "
                f"a number of up to {_REAL_DIGITS} decimals; or write "
                f"{' or '.join(DRAFT_FEATURES)}, optionally preceded by not"
            )
        return cls.model_validate({"feature": feature, "below": "<" in operator, "bound": bound})

    def is_satisfied(self, features: Mapping[str, Any]) -> Any:
        """Evaluate the condition on one turn's `features`, or elementwise if they are arrays.

        A NaN satisfies no condition.
        """
        value = features[self.feature]
        return value < self.bound if self.below else value >= self.bound

    def __str__(self) -> str:
        if self.feature in DRAFT_FEATURES:
            return "not " * self.below + self.feature
        return f"{self.feature}{'<' if self.below else '>='}{round(self.bound, _REAL_DIGITS):.7g}"


class Rule(FrozenModel):
    """Sample `k` candidates at the turns that satisfy all `conditions`."""

    k: int = Field(default=2, ge=1, le=64)
    samples: int | None = Field(default=None, ge=1, le=64)
    """Judge samples per candidate. None uses the judge's default."""
    conditions: tuple[Condition, ...] = ()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a rule such as `draw 3 if writes`, or raise `BadInput`."""
        match = _RULE_PATTERN.fullmatch(text)
        if match is None:
            raise BadInput(
                f"{text[:60]!r} is not a rule: write draw K [samples N] [if CONDITION [and ...]]"
            )
        conditions = tuple(map(Condition.from_text, match[3].split(" and "))) if match[3] else ()
        try:
            samples = int(match[2]) if match[2] else None
            return cls(k=int(match[1]), samples=samples, conditions=conditions)
        except ValidationError as error:
            raise BadInput(f"{text[:60]!r}: {format_validation_error(error)}") from None

    def __str__(self) -> str:
        samples = f" samples {self.samples}" if self.samples else ""
        conditions = " and ".join(map(str, self.conditions))
        return f"draw {self.k}{samples}" + (f" if {conditions}" if conditions else "")


def parse_rules(text: str) -> tuple[Rule, ...]:
    """Parse semicolon-separated rules, ignoring case and extra whitespace."""
    rule_texts = [" ".join(item.split()) for item in text.lower().split(";") if item.strip()]
    if not 1 <= len(rule_texts) <= MAX_RULES:
        raise BadInput(f"write 1 to {MAX_RULES} rules, not {len(rule_texts)}")
    return tuple(map(Rule.from_text, rule_texts))


def format_rules(rules: tuple[Rule, ...]) -> str:
    """Return the canonical text of `rules`. This is the inverse of `parse_rules`."""
    return "; ".join(map(str, rules))


def make_window_rule(start: int, until_mutation: int, k: int = 2) -> Rule:
    """Return the rule that is equivalent to the `window` strategy with these options."""
    start_conditions = (Condition(feature="observations", bound=start),) if start else ()
    end_condition = Condition(feature="mutations", below=True, bound=until_mutation)
    return Rule(k=k, conditions=(*start_conditions, end_condition))
