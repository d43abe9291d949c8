"""The strategy that is configured with declarative rules."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from pydantic import Field, field_validator

from si2ca.core.interfaces.strategy import Branch, Draft, Progress, Strategy
from si2ca.core.rules import (
    DRAFT_FEATURES,
    Rule,
    compute_agreement,
    format_rules,
    get_turn_features,
    make_window_rule,
    parse_rules,
)

_NO_RULE = Branch(phase="no_rule")
_AGREEMENT_PROBE = Branch(k=2, phase="no_rule")
_FIRST_SAMPLE_FEATURES = (*DRAFT_FEATURES, "entropy")


class Rules(Strategy):
    """Branch by the first matching rule, as in `draw 4 if failures>=1; draw 2 if writes`."""

    main_option = "rules"

    rules: str = Field(
        default_factory=lambda: str(make_window_rule(1, 3)),
        description="Semicolon-separated rules, each `draw K [samples N] [if CONDITION [and ...]]`",
    )

    @field_validator("rules")
    @classmethod
    def _normalize_rules(cls, text: str) -> str:
        return format_rules(parse_rules(text))

    @cached_property
    def _branches(self) -> list[tuple[Rule, Branch]]:
        return [
            (rule, Branch(k=rule.k, samples=rule.samples, phase=f"rule_{number}"))
            for number, rule in enumerate(parse_rules(self.rules), 1)
        ]

    @cached_property
    def _feature_names(self) -> set[str]:
        return {condition.feature for rule, _ in self._branches for condition in rule.conditions}

    @cached_property
    def needs_logprobs(self) -> bool:
        return "entropy" in self._feature_names

    def plan(self, progress: Progress) -> Branch:
        return self._match_rule(vars(progress))

    def widen(self, progress: Progress, draft: Draft) -> Branch | None:
        if self._feature_names.isdisjoint(_FIRST_SAMPLE_FEATURES):
            return None
        branch = self._match_rule(get_turn_features(progress, draft))
        return None if branch is _NO_RULE else branch

    def resample(self, progress: Progress, drafts: Sequence[Draft]) -> Branch | None:
        if "agreement" not in self._feature_names or len(drafts) == 1:
            return None
        features = get_turn_features(progress, drafts[0]) | {"agreement": compute_agreement(drafts)}
        branch = self._match_rule(features)
        # No rule asks to judge these candidates, which were sampled to measure their agreement.
        return branch.replace(k=len(drafts), use_judge=False) if branch.k == 1 else branch

    def _match_rule(self, features: Mapping[str, float]) -> Branch:
        """Return the first matching rule's plan, or the plan that samples a missing feature."""
        for rule, branch in self._branches:
            missing_features = set()
            for condition in rule.conditions:
                if condition.feature not in features:
                    missing_features.add(condition.feature)
                elif not condition.is_satisfied(features):
                    break
            else:
                if not missing_features:
                    return branch
                return _AGREEMENT_PROBE if missing_features == {"agreement"} else _NO_RULE
        return _NO_RULE
