"""The arms that a search may run next, and the reasons why it runs no others."""

import math
from collections.abc import Iterable, Sequence

from si2ca._search.options import SearchOptions
from si2ca._search.proposal.proposer import ArmProposer
from si2ca._search.results import Origin
from si2ca._search.screening.rule_space import ENTROPY_RULE, format_rules_spec
from si2ca._search.space import SearchSpace
from si2ca._search.surrogate.model import Prediction, SurrogateModel
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.values import compute_hash

_REQUIRED_ORIGINS: tuple[Origin, ...] = ("baseline", "named", "default", "logs", "model")
_PROBABLE_RULE_COUNT = 3


class ArmPool:
    """The proposed arms of a cycle, of which no two make the same decisions on the turn log."""

    def __init__(self, space: SearchSpace, model: SurrogateModel, options: SearchOptions) -> None:
        self.proposer = ArmProposer(space, options.max_k, model.log)
        self.origins: dict[Arm, Origin] = {}
        """The origin of each arm of the current cycle."""
        self._space = space
        self._model = model
        self._options = options
        self._max_k = options.max_k
        """`--max-k`, or more if `--strategy` asks for more."""
        self._arms_by_behavior: dict[tuple[bytes, str], Arm] = {}
        self._rejection_reasons: dict[str, str] = {}

    def rebuild(
        self, cycle_number: int, incumbent: Arm, specs_by_origin: dict[Origin, Sequence[str]]
    ) -> None:
        """Replace the pool by new proposals. Among equivalent arms, the earliest proposal wins."""
        space, model, options, proposer = self._space, self._model, self._options, self.proposer
        prediction = model.predict()
        evaluated_arms = prediction.rank_arms(self.filter_by_judge(model.history.arms))
        judge = evaluated_arms[0].judge if evaluated_arms else space.judges[0].make_spec({})
        self.origins, self._arms_by_behavior = {}, {}
        self._add_arms("baseline", [arm for arm in evaluated_arms if space.contains_arm(arm)])
        self._add_arms("baseline", [space.create_arm("window", judge)])
        default_specs = [subspace.make_spec({}) for subspace in space.strategies]
        if space.allows_any_rules and space.has_logprobs:
            default_specs.append(format_rules_spec((ENTROPY_RULE.replace(k=options.max_k),)))
        default_origin: Origin = "named" if options.strategy else "default"
        for origin, specs in ({default_origin: default_specs} | specs_by_origin).items():
            self._add_arms(origin, (space.create_arm(spec, judge) for spec in specs))
        probable_rules = model.get_most_probable_rules(prediction, _PROBABLE_RULE_COUNT)
        self._add_arms("phases", proposer.propose_from_hypotheses(model.prior.rules, judge))
        self._add_arms("phases", proposer.propose_complements(model.prior.axes, judge))
        self._add_arms("phases", proposer.propose_for_each_judge(probable_rules[0]))
        parents = [*self.rank_eligible_arms(model.predict(list(self.origins)))[:1], incumbent]
        for parent in dict.fromkeys(self.filter_by_judge(parents)):
            self._add_arms("refinement", proposer.refine_arm(parent, probable_rules))
        objectives = {arm: prediction.get_objective(arm) for arm in evaluated_arms}
        seed = int(compute_hash(options.seed, cycle_number)[:8], 16)
        self._add_arms("optuna", proposer.sample_arms(objectives, options.candidates, seed))

    def get_arms(self) -> list[Arm]:
        """Return the arms of the pool whose judge has not been excluded since."""
        return self.filter_by_judge(self.origins)

    def select_required_arms(self) -> list[Arm]:
        """Return the new arms that get a batch even if the model expects little from them.

        They are the arms that the user or the proposer model asked for, `window`, each installed
        strategy, and the best proposal with options that the turn log cannot evaluate.
        """
        model = self._model
        new_arms = [arm for arm in self.get_arms() if arm not in model.history.arms]
        evaluated_specs = {arm.strategy for arm in model.history.arms}
        required_arms = [
            arm
            for arm in new_arms
            if self.origins[arm] in _REQUIRED_ORIGINS and arm.strategy not in evaluated_specs
        ]
        prediction = model.predict(new_arms)
        if self._should_tune_options(prediction):
            known_options = self._get_options([*model.history.arms, *required_arms])
            untested_arms = [arm for arm in new_arms if self._get_options([arm]) - known_options]
            if self._options.strategy:  # The user asked to tune these strategies.
                untested_arms = [
                    arm
                    for arm in new_arms
                    if self._space.contains_arm(arm) and arm not in required_arms
                ]
            required_arms += prediction.rank_arms(untested_arms)[:1]
        return required_arms

    def select_pairable_arms(self, prediction: Prediction) -> list[Arm]:
        """Return the arms that a pair may contain.

        Their judge options have had a batch, so their cost is known. Until judging probably has an
        effect, the turn log can also replay them, because no other arm helps to locate the effect.
        """
        known_options = self._get_options(self._model.history.arms)
        should_tune_options = self._should_tune_options(prediction)
        return [
            arm
            for arm in self.get_arms()
            if self._get_options([arm]) <= known_options
            and (should_tune_options or self._model.get_profile(arm).is_replayed)
        ]

    def filter_by_judge(self, arms: Iterable[Arm]) -> list[Arm]:
        """Return the branching arms whose judge is in the search space and is not excluded."""
        standard = self._model.history.standard
        return [arm for arm in arms if arm != standard and self._space.contains_judge(arm.judge)]

    def rank_eligible_arms(self, prediction: Prediction) -> list[Arm]:
        """Return the predicted arms that `best.toml` may contain, best first."""
        max_cost, inactive_arms = (
            self._options.max_cost or math.inf,
            self._model.find_inactive_arms(),
        )
        return prediction.rank_arms(
            [
                arm
                for arm in self.filter_by_judge(prediction.arms)
                if self._space.contains_arm(arm)
                and self._model.get_profile(arm).max_k > 1
                and arm not in inactive_arms
                and prediction.cost_ratios[prediction.arms[arm]] <= max_cost
            ]
        )

    def explain_untried_strategies(self, default_reason: str) -> dict[str, str]:
        """Return a reason for each strategy of the search space that has not been evaluated."""
        inactive_arms = self._model.find_inactive_arms()
        reasons = self._rejection_reasons | {
            get_spec_name(arm.strategy): "it branched at no turn of its episodes"
            for arm in inactive_arms
        }
        tried_names = {
            get_spec_name(arm.strategy)
            for arm in self._model.history.arms
            if arm not in inactive_arms
        }
        return {
            subspace.name: reasons.get(subspace.name, default_reason)
            for subspace in self._space.strategies
            if subspace.name not in tried_names
        }

    def _get_options(self, arms: Iterable[Arm]) -> set[tuple[str, str]]:
        """Return the parts of `arms` whose effect the turn log cannot predict."""
        return {(group.judge, group.strategy) for group in map(self._model.get_group, arms)}

    def _should_tune_options(self, prediction: Prediction) -> bool:
        return prediction.has_probable_effect or not self._space.allows_any_rules

    def _add_arms(self, origin: Origin, arms: Iterable[Arm | None]) -> None:
        for arm in filter(None, arms):
            if reason := self._find_rejection_reason(arm, origin):
                self._rejection_reasons.setdefault(get_spec_name(arm.strategy), reason)
            else:
                behavior = self._model.get_profile(arm).signature, arm.judge
                self._arms_by_behavior.setdefault(behavior, arm)
                self.origins.setdefault(arm, origin)

    def _find_rejection_reason(self, arm: Arm, origin: Origin) -> str | None:
        profile = self._model.get_profile(arm)
        if profile.max_k == 1:
            return f"it branches at none of the {len(self._model.log)} logged turns"
        if origin == "named":
            self._max_k = max(self._max_k, profile.max_k)
        if origin in ("named", "baseline"):
            return None
        if profile.max_k > self._max_k:
            return f"it samples {profile.max_k} candidates, and --max-k is {self._max_k}"
        if equivalent_arm := self._arms_by_behavior.get((profile.signature, arm.judge)):
            return f"on the logged turns it is equivalent to {equivalent_arm.strategy}"
        return None
