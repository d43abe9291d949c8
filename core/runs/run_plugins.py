"""Resolves a run's options to its executor, models and arms."""

from functools import cache, cached_property
from pathlib import Path

from si2ca.core.environments.system_prompt import SystemPromptWrapper
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.environment import Environment, EpisodeConfig, Mode
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.scaffold import Scaffold
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task
from si2ca.core.plugin_loading.error_attribution import get_third_party_file
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.spec_names import SpecNames
from si2ca.core.values import compute_hash


class RunPlugins(PluginInstances):
    """The plugin instances of a command that runs episodes."""

    def __init__(self, options: RolloutOptions) -> None:
        super().__init__(options.plugin)
        self.spec_names = SpecNames(self)
        self._options = options
        self._models: dict[str | None, Model] = {}
        """Policy models by `Arm.model`, and under None a judge model from `register_model`."""
        self._model_identities: dict[int, str] = {}

    @cached_property
    def executor(self) -> Executor:
        """The executor that `--executor` selects."""
        return self.get_instance(Executor, self._options.executor)

    @cached_property
    def scaffold(self) -> Scaffold:
        """The scaffold that `--mode` selects. The default uses each task's own environment."""
        return self.get_instance(Scaffold, self._options.mode) if self._options.mode else Scaffold()

    @cached_property
    def scaffold_revision(self) -> tuple[str, ...]:
        """The result of `get_scaffold_revision` for this run's scaffold."""
        return get_scaffold_revision(self.scaffold)

    def get_base_mode(self, task: Task, mode_spec: str | None) -> Mode:
        """Return the built-in mode that `mode_spec` extends, or the task's default for None."""
        return self.get_instance(Scaffold, mode_spec).base_mode if mode_spec else task.default_mode

    def create_environment(self, task: Task, config: EpisodeConfig) -> Environment:
        """Return the scaffold's environment for `task`, with the system prompt of `config`."""
        if config.system_prompt and config.mode != "shell":
            raise BadInput(
                f"--system-prompt applies to shell mode, and {task.id} runs in {config.mode} mode; "
                "pass --mode shell"
            )
        environment = self.scaffold.create_environment(task, config, self.executor)
        if not isinstance(environment, Environment):
            raise BadInput(
                f"{type(self.scaffold).__name__}.create_environment returned "
                f"{type(environment).__name__}; expected si2ca.Environment"
            )
        if config.system_prompt:
            return SystemPromptWrapper(environment, config.system_prompt)
        return environment

    def get_model(self, spec: str) -> Model:
        """Return a policy model. For an `Arm.model`, it has its original operational options."""
        api_base = self._options.get_api_base(spec)
        return self._models.get(spec) or self.get_instance(Model, spec, api_base)

    def get_judge_model(self, policy_spec: str) -> Model:
        """Return the model that judges the candidates of the policy `policy_spec`."""
        return self.get_separate_judge_model() or self.get_model(policy_spec)

    def get_separate_judge_model(self) -> Model | None:
        """Return the judge model, or None if each policy is its own judge model."""
        endpoint = self._options.get_judge_endpoint()
        return self._models.get(None) or (self.get_instance(Model, *endpoint) if endpoint else None)

    def register_model(self, name: str | None, model: Model, identity: str) -> None:
        """Add a model from the cluster driver: the policy `name`, or the judge model if None."""
        self._models[name] = self._instances[Model, identity, name] = model
        self._model_identities[id(model)] = identity

    def get_model_identity(self, model: Model) -> str:
        """Return the string that identifies `model` in cache keys: its spec and its revision."""
        if id(model) not in self._model_identities:
            spec = self.spec_names.get_stored_spec(Model, model)
            self._model_identities[id(model)] = spec + model.get_revision()
        return self._model_identities[id(model)]

    def create_arm(self, strategy: str, judge: str, model: str) -> Arm:
        """Validate and canonicalize three specs, so that equal settings give equal arms."""
        get_stored_spec = self.spec_names.get_stored_spec
        policy = self.get_model(model)
        name = get_stored_spec(Model, policy)
        if self._models.setdefault(name, policy) is not policy:
            raise BadInput(
                f"two models are named {name}, and would share cached samples: rename one"
            )
        return Arm(
            model=name,
            strategy=get_stored_spec(Strategy, self.get_instance(Strategy, strategy)),
            judge=get_stored_spec(Judge, self.get_instance(Judge, judge)),
        )

    def create_baseline_arm(self, model: str) -> Arm:
        """Return the arm that samples one candidate per turn from `model`, without a judge."""
        return self.create_arm("standard", "random", model)

    async def check_judge_compatibility(self, arm: Arm) -> str | None:
        """Return why the arm's judge cannot use its judge model, or None if it can."""
        judge = self.get_instance(Judge, arm.judge)
        return await judge.check_compatibility(self.get_judge_model(arm.model))

    async def require_compatible_judge(self, arm: Arm) -> None:
        """Raise `BadInput` if the arm's judge cannot use its judge model."""
        if reason := await self.check_judge_compatibility(arm):
            raise BadInput(f"the judge {arm.judge} cannot work: {reason}")

    def get_arm_revision(self, arm: Arm) -> str:
        """Hash the arm's models, and the source of a third-party strategy, judge or scaffold."""
        plugins = (self.get_instance(Strategy, arm.strategy), self.get_instance(Judge, arm.judge))
        models = (self.get_model(arm.model), self.get_judge_model(arm.model))
        return compute_hash(
            *(_hash_source_file(type(plugin)) for plugin in plugins),
            *map(self.get_model_identity, models),
            *self.scaffold_revision,
        )


def get_scaffold_revision(scaffold: Scaffold) -> tuple[str, ...]:
    """Return the source hash and options of a third-party scaffold, or () for a built-in one."""
    source_hash = _hash_source_file(type(scaffold))
    return (source_hash, scaffold.digest) if source_hash else ()


@cache
def _hash_source_file(cls: type) -> str:
    file = get_third_party_file(cls)
    return compute_hash(Path(file).read_bytes()) if file and Path(file).is_file() else ""
