"""Proposes arms from hypotheses about phases, by changing the best arms, and with Optuna."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from si2ca._search.results import SelectionResult
from si2ca._search.screening.phases import PhaseAxis
from si2ca._search.screening.ranking import get_window_rules
from si2ca._search.screening.rule_space import (
    CONDITIONS,
    MAX_PROPOSED_CONDITIONS,
    MAX_PROPOSED_RULES,
    RuleSet,
    convert_to_rules,
    generate_neighbors,
    simplify_rules,
)
from si2ca._search.screening.turn_log import TurnLog
from si2ca._search.space import PluginSubspace, SearchSpace
from si2ca._search.studies import silence_optuna
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.rules import Rule

_NO_CONDITION = "always"
_CONDITION_PARAMS = ("rules.if", "rules.and")
_STARTUP_TRIALS, _RANDOM_RETRIES = 6, 8


class ArmProposer:
    """Proposes arms, and converts between arms and Optuna trials."""

    def __init__(self, space: SearchSpace, max_k: int, log: TurnLog) -> None:
        self._space = space
        self._log = log
        self._max_k = max_k
        self._simplified_specs: dict[RuleSet, list[str]] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        for kind, subspaces in (("strategy", space.strategies), ("judge", space.judges)):
            labels = [_get_label(subspace) for subspace in subspaces]
            self._distributions[kind] = CategoricalDistribution(labels or [None])
            for label, subspace in zip(labels, subspaces, strict=True):
                for name, distribution in subspace.free_options.items():
                    self._distributions[f"{label}.{name}"] = distribution
        self._distributions["rules.k"] = IntDistribution(2, max_k)
        for name in _CONDITION_PARAMS:
            self._distributions[name] = CategoricalDistribution([_NO_CONDITION, *CONDITIONS])

    def make_result_trial(self, arm: Arm, result: SelectionResult) -> optuna.trial.FrozenTrial:
        """Return a completed trial for `arm` with the metrics of `result` as user attributes."""
        attributes = result.model_dump(
            include={"origin", "tasks", "cost_ratio", "token_ratio", "turn_ratio", "pareto"}
        )
        return self._make_trial(arm, result.expected, gain=result.gain.estimate, **attributes)

    def sample_arms(self, objectives: Mapping[Arm, float], count: int, seed: int) -> list[Arm]:
        """Sample up to `count` new arms with TPE, given the `objectives` of the evaluated arms."""
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=_STARTUP_TRIALS, multivariate=False
        )
        arms: list[Arm] = []
        with silence_optuna():
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(self._make_trial(arm, value) for arm, value in objectives.items())
            for attempt in range(1, count + _RANDOM_RETRIES):
                arm = self._suggest_arm(study.ask())
                if arm is not None and arm not in objectives and arm not in arms:
                    arms.append(arm)
                if len(arms) == count:
                    break
                if attempt == count:
                    # In a discrete space, TPE soon suggests only the best known configuration.
                    study.sampler = optuna.samplers.RandomSampler(seed)
        return arms

    def propose_from_hypotheses(self, rules: Sequence[Rule], judge: str) -> list[Arm | None]:
        """Return an arm for each of `rules` and, without the `rules` strategy, for each window."""
        k_values = dict.fromkeys((self._max_k, 2))
        arms = [self._create_rules_arm((r.replace(k=k),), judge) for k in k_values for r in rules]
        if not self._space.allows_any_rules:
            specs = (f"{spec},k={k}" for k in k_values for spec in get_window_rules())
            windows = filter(None, (self._space.create_arm(spec, judge) for spec in specs))
            arms += [arm for arm in windows if self._space.contains_arm(arm)]
        return arms

    def propose_complements(self, axes: Sequence[PhaseAxis], judge: str) -> list[Arm | None]:
        """Return, for each window of phases, the arm that branches outside it."""
        rule_sets = (
            axis.make_complement_rules(window) for axis in axes for window in axis.get_windows()
        )
        return [
            self._create_rules_arm(tuple(rule.replace(k=self._max_k) for rule in rules), judge)
            for rules in rule_sets
        ]

    def propose_for_each_judge(self, rule: Rule) -> list[Arm | None]:
        """Return the arms that branch by `rule`, and at every turn, with each judge."""
        return [
            self._create_rules_arm((candidate_rule.replace(k=self._max_k),), judge.make_spec({}))
            for judge in self._space.judges
            for candidate_rule in (rule, Rule())
        ]

    def refine_arm(self, arm: Arm, extra_rules: list[Rule]) -> list[Arm]:
        """Return the neighbors of `arm`, and its union and intersection with each extra rule."""
        space = self._space
        spec_pairs = [
            *((spec, arm.judge) for spec in self._generate_neighbor_specs(Strategy, arm.strategy)),
            *((arm.strategy, spec) for spec in self._generate_neighbor_specs(Judge, arm.judge)),
            *((arm.strategy, subspace.make_spec({})) for subspace in space.judges),
        ]
        rules = convert_to_rules(arm.strategy, space.get_strategy(arm.strategy))
        rule_sets: list[RuleSet] = []
        if rules and space.allows_any_rules:
            rule_sets += generate_neighbors(rules, self._max_k, self._log.judge_samples)
            for extra_rule in extra_rules:
                if len(rules) < MAX_PROPOSED_RULES:
                    rule_sets.append((*rules, extra_rule))
                conditions = tuple(dict.fromkeys((*rules[0].conditions, *extra_rule.conditions)))
                if len(conditions) <= MAX_PROPOSED_CONDITIONS:
                    rule_sets.append((rules[0].replace(conditions=conditions), *rules[1:]))
        arms = [space.create_arm(strategy, judge) for strategy, judge in spec_pairs]
        arms += [self._create_rules_arm(rule_set, arm.judge) for rule_set in rule_sets]
        return list(filter(None, arms))

    def _make_trial(self, arm: Arm, value: float, **attributes: Any) -> optuna.trial.FrozenTrial:
        """Return a completed trial for `arm`, omitting parameters outside their distributions."""
        params: dict[str, Any] = {}
        for kind, base, spec in (("strategy", Strategy, arm.strategy), ("judge", Judge, arm.judge)):
            if match := self._space.find_subspace(base, spec):
                subspace, option_values = match
                label = params[kind] = _get_label(subspace)
                params |= {f"{label}.{name}": option for name, option in option_values.items()}
        rules = convert_to_rules(arm.strategy, self._space.get_strategy(arm.strategy))
        if rules and params.get("strategy") == "rules":
            condition_texts = [*map(str, rules[0].conditions), _NO_CONDITION, _NO_CONDITION]
            params["rules.k"] = rules[0].k
            params |= dict(zip(_CONDITION_PARAMS, condition_texts, strict=False))
        params = {
            name: param
            for name, param in params.items()
            if _is_in_distribution(param, self._distributions[name])
        }
        return optuna.trial.create_trial(
            params=params,
            distributions={name: self._distributions[name] for name in params},
            value=value,
            user_attrs={"strategy": arm.strategy, "judge": arm.judge, **attributes},
        )

    def _create_rules_arm(self, rules: RuleSet, judge: str) -> Arm | None:
        """Return the simplest arm in the search space that is equivalent to `rules`, or None."""
        if rules not in self._simplified_specs:
            self._simplified_specs[rules] = simplify_rules(rules, self._log)
        arms = (self._space.create_arm(spec, judge) for spec in self._simplified_specs[rules])
        return next((arm for arm in arms if arm and self._space.contains_arm(arm)), None)

    def _generate_neighbor_specs(self, base: type[Strategy | Judge], spec: str) -> Iterator[str]:
        if match := self._space.find_subspace(base, spec):
            subspace, option_values = match
            yield from map(subspace.make_spec, subspace.generate_neighbors(option_values))

    def _suggest_arm(self, trial: optuna.Trial) -> Arm | None:
        judge = self._suggest_spec(trial, "judge", self._space.judges)
        strategy = self._suggest_spec(trial, "strategy", self._space.strategies)
        if strategy != "rules":
            return self._space.create_arm(strategy, judge)
        texts = dict.fromkeys(self._suggest_value(trial, name) for name in _CONDITION_PARAMS)
        conditions = tuple(CONDITIONS[text] for text in texts if text != _NO_CONDITION)
        rule = Rule(k=self._suggest_value(trial, "rules.k"), conditions=conditions)
        return self._create_rules_arm((rule,), judge)

    def _suggest_spec(self, trial: optuna.Trial, kind: str, subspaces: list[PluginSubspace]) -> str:
        label = self._suggest_value(trial, kind)
        subspace = next(subspace for subspace in subspaces if _get_label(subspace) == label)
        return subspace.make_spec(
            {name: self._suggest_value(trial, f"{label}.{name}") for name in subspace.free_options}
        )

    def _suggest_value(self, trial: optuna.Trial, name: str) -> Any:
        distribution: Any = self._distributions[name]
        if isinstance(distribution, CategoricalDistribution):
            return trial.suggest_categorical(name, distribution.choices)
        if isinstance(distribution, IntDistribution):
            return trial.suggest_int(name, distribution.low, distribution.high)
        return trial.suggest_float(name, distribution.low, distribution.high)


def _get_label(subspace: PluginSubspace) -> str:
    """Return the categorical value that identifies `subspace` in Optuna's parameters."""
    return subspace.make_spec({}) if subspace.fixed_options else subspace.name


def _is_in_distribution(value: Any, distribution: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return value is not None and bool(distribution.low <= value <= distribution.high)
