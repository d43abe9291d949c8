"""The strategies and judges that a search may try, derived from the bounds of their fields."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from si2ca._search.options import SearchOptions
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.plugin import Plugin, format_spec, get_spec_name, parse_spec
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task
from si2ca.core.runs.judge_compatibility import find_environment_conflict
from si2ca.core.runs.run_plugins import RunPlugins

CONTROL_JUDGE = "random"


@dataclass(frozen=True)
class PluginSubspace:
    """The configurations of one plugin: some options are fixed, and the search varies the rest."""

    name: str
    fixed_options: Mapping[str, object]
    free_options: Mapping[str, BaseDistribution]
    initial_values: Mapping[str, object]
    """Values for the free options that have no default, or one above `max_k`."""

    def make_spec(self, values: Mapping[str, object]) -> str:
        """Return the spec with `values` for the free options, rounded to 3 significant digits."""
        rounded_values = {
            name: float(f"{value:.3g}") if isinstance(value, float) else value
            for name, value in values.items()
        }
        return format_spec(
            self.name, {**self.initial_values, **rounded_values, **self.fixed_options}
        )

    def generate_neighbors(self, values: Mapping[str, Any]) -> Iterator[dict[str, object]]:
        """Yield the configurations that differ from `values` by one step in one option."""
        for name, distribution in self.free_options.items():
            alternatives: Sequence[object] = ()
            if isinstance(distribution, CategoricalDistribution):
                alternatives = distribution.choices
            elif isinstance(distribution, IntDistribution | FloatDistribution):
                low, high = distribution.low, distribution.high
                step = (high - low) / 6
                if isinstance(distribution, IntDistribution):
                    step = max(1, round(step))
                current = low if values[name] is None else values[name]
                alternatives = [min(max(current + offset, low), high) for offset in (-step, step)]
            yield from ({**values, name: value} for value in alternatives if value != values[name])


@dataclass
class SearchSpace:
    """The subspaces of all searchable strategies and judges."""

    plugins: RunPlugins
    model: str
    strategies: list[PluginSubspace]
    judges: list[PluginSubspace]
    exclusion_reasons: dict[str, str]
    """Why each excluded strategy or judge is not searched."""
    has_logprobs: bool = False
    """Whether the policy reports log probabilities, which `entropy` conditions need."""
    _arms: dict[tuple[str, str], Arm | None] = field(default_factory=dict)
    _contained_strategies: dict[str, bool] = field(default_factory=dict)
    _contained_judges: dict[str, bool] = field(default_factory=dict)

    @classmethod
    async def from_options(
        cls, plugins: RunPlugins, options: SearchOptions, tasks: Sequence[Task] = ()
    ) -> Self:
        """Use the plugins that `options` names, or else every one that can work on `tasks`."""
        reasons: dict[str, str] = {}
        strategies = _build_subspaces(plugins, Strategy, options.strategy, options.max_k, reasons)
        space = cls(plugins, options.model, strategies, [], reasons)
        for subspace in _build_subspaces(plugins, Judge, options.judge, options.max_k, reasons):
            arm = plugins.create_arm("standard", subspace.make_spec({}), options.model)
            if options.judge:
                await plugins.require_compatible_judge(arm)
            elif incompatibility := await plugins.check_judge_compatibility(arm):
                reasons[subspace.name] = incompatibility
                continue
            if conflict := find_environment_conflict(plugins, options, tasks, arm.judge):
                if options.judge:
                    raise BadInput(f"the judge {arm.judge} cannot work {conflict}")
                reasons[subspace.name] = f"it cannot work {conflict}"
                continue
            space.judges.append(subspace)
        if space.allows_any_rules:
            space.has_logprobs = await plugins.get_model(options.model).supports_feature("logprobs")
        return space

    @property
    def allows_any_rules(self) -> bool:
        """Whether the space includes the `rules` strategy with no fixed option."""
        return any(
            subspace.name == "rules" and not subspace.fixed_options for subspace in self.strategies
        )

    def get_strategy(self, spec: str) -> Strategy:
        return self.plugins.get_instance(Strategy, spec)

    def create_arm(self, strategy: str, judge: str) -> Arm | None:
        """Return the arm for these specs, or None if a plugin rejects its options."""
        if (strategy, judge) not in self._arms:
            try:
                self._arms[strategy, judge] = self.plugins.create_arm(strategy, judge, self.model)
            except BadInput:
                self._arms[strategy, judge] = None
        return self._arms[strategy, judge]

    def find_subspace(
        self, base: type[Plugin], spec: str
    ) -> tuple[PluginSubspace, dict[str, Any]] | None:
        """Return the subspace that contains `spec` and the values of its free options, or None."""
        plugin = self.plugins.get_instance(base, spec)
        for subspace in self.strategies if base is Strategy else self.judges:
            if subspace.name == get_spec_name(spec):
                default = self.plugins.get_instance(base, subspace.make_spec({}))
                if all(
                    getattr(plugin, name) == getattr(default, name)
                    for name in subspace.fixed_options
                ):
                    return subspace, {name: getattr(plugin, name) for name in subspace.free_options}
        return None

    def exclude_judge(self, judge: str, reason: str) -> None:
        """Exclude `judge`, and its whole subspace if `judge` is that subspace's default."""
        self.exclusion_reasons[judge] = reason
        self._contained_judges.clear()
        excluded = self.plugins.get_instance(Judge, judge)
        self.judges = [
            subspace
            for subspace in self.judges
            if self.plugins.get_instance(Judge, subspace.make_spec({})) is not excluded
        ]

    def contains_judge(self, judge: str) -> bool:
        if judge not in self._contained_judges:
            self._contained_judges[judge] = self.find_subspace(Judge, judge) is not None
        return self._contained_judges[judge] and judge not in self.exclusion_reasons

    def contains_arm(self, arm: Arm) -> bool:
        if arm.strategy not in self._contained_strategies:
            is_contained = self.find_subspace(Strategy, arm.strategy) is not None
            self._contained_strategies[arm.strategy] = is_contained
        return self._contained_strategies[arm.strategy] and self.contains_judge(arm.judge)


def _build_subspaces(
    plugins: RunPlugins,
    base: type[Plugin],
    requested_specs: Sequence[str],
    max_k: int,
    exclusion_reasons: dict[str, str],
) -> list[PluginSubspace]:
    """Build a subspace per requested spec, or per installed plugin if none is requested.

    An installed plugin that cannot be instantiated is added to `exclusion_reasons`.
    """
    classes = plugins.registry.get_classes(base)
    installed_names = [name for name in classes if name not in ("standard", CONTROL_JUDGE)]
    subspaces = []
    for spec in requested_specs or installed_names:
        if get_spec_name(spec) not in classes:
            plugins.get_instance(base, spec)  # Raises the registry's error for an unknown name.
        subspace = _build_subspace(spec, classes[get_spec_name(spec)], max_k)
        try:
            plugins.get_instance(base, subspace.make_spec({}))
        except BadInput as error:
            if requested_specs:
                raise
            exclusion_reasons[subspace.name] = str(error).removeprefix(f"{subspace.name}: ")
        else:
            subspaces.append(subspace)
    return subspaces


def _build_subspace(spec: str, plugin_class: type[Plugin], max_k: int) -> PluginSubspace:
    head, fixed_options = parse_spec(spec)
    if main_value := head.partition(":")[2]:
        if plugin_class.main_option is None:
            raise BadInput(f"{get_spec_name(spec)}: write options as key=value, not {main_value!r}")
        fixed_options[plugin_class.main_option] = main_value
    free_options, initial_values = {}, {}
    for name, schema in _get_field_schemas(plugin_class).items():
        if (
            name in fixed_options
            or name in plugin_class.operational
            or schema.get("search") is False
        ):
            continue
        distribution = _make_distribution(schema, max_k if name == "k" else math.inf)
        if distribution is not None:
            free_options[name] = distribution
            if plugin_class.model_fields[name].is_required():
                numeric_types = IntDistribution, FloatDistribution
                lowest = distribution.low if isinstance(distribution, numeric_types) else 0
                initial_values[name] = distribution.to_external_repr(lowest)
            elif (
                isinstance(distribution, IntDistribution)
                and (schema.get("default") or 0) > distribution.high
            ):
                initial_values[name] = distribution.high
    return PluginSubspace(get_spec_name(spec), fixed_options, free_options, initial_values)


@cache
def _get_field_schemas(plugin_class: type[Plugin]) -> dict[str, dict[str, Any]]:
    """Return each field's JSON schema, with `$ref` resolved and `T | None` reduced to `T`."""
    model_schema = plugin_class.model_json_schema(by_alias=False)
    schemas = {}
    for name, schema in model_schema.get("properties", {}).items():
        type_schema = schema.get("anyOf", [schema])[0]
        definition_name = type_schema.get("$ref", "").rpartition("/")[2]
        definition = model_schema.get("$defs", {}).get(definition_name, {})
        schemas[name] = definition | type_schema | schema
    return schemas


def _make_distribution(schema: Mapping[str, Any], max_integer: float) -> BaseDistribution | None:
    """Return the distribution over a field's values, or None if they are unbounded."""
    json_type = schema.get("type")
    if "enum" in schema or json_type == "boolean":
        return CategoricalDistribution(schema.get("enum", (False, True)))
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None or high is None or json_type not in ("integer", "number"):
        return None
    exclusive_offset = 1 if json_type == "integer" else (high - low) / 100
    low += exclusive_offset * ("minimum" not in schema)
    high -= exclusive_offset * ("maximum" not in schema)
    if json_type == "number":
        return FloatDistribution(low, high)
    return IntDistribution(int(low), int(max(low, min(high, max_integer))))
