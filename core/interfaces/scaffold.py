"""The scaffold interface: the prompts, tools and parsing that `--mode` selects."""

from collections.abc import Sequence
from typing import ClassVar

from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.environment import Action, Environment, EpisodeConfig, Mode, Observation
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.model import Message, Reply
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.interfaces.task import Task


class Scaffold(Plugin):
    """An agent's prompts, tools and parsing. Register subclasses with the `si2ca_modes` hook.

    A task provides the workspace and the submission for a built-in mode. A scaffold usually
    returns that environment inside an `EnvironmentWrapper`, and so works with every such task.
    """

    base_mode: ClassVar[Mode] = "shell"
    """The built-in mode that this scaffold extends, which it receives as `config.mode`."""

    def create_environment(
        self, task: Task, config: EpisodeConfig, executor: Executor
    ) -> Environment:
        """Create the environment for one episode. The default is the task's own.

        Args:
            task: The task. Show the policy only its `instruction`.
            config: The limits of the episode.
            executor: Runs the policy's code.

        Returns:
            A new environment, which the caller closes.

        Raises:
            BadInput: The task does not support `base_mode`.
        """
        return task.create_environment(config, executor)


class EnvironmentWrapper(Environment):
    """Forwards everything to `wrapped`. A subclass overrides the methods that it changes.

    Args:
        wrapped: The environment to extend. Closing the wrapper closes it.
    """

    def __init__(self, wrapped: Environment) -> None:
        self.wrapped = wrapped
        for name in ("max_turns", "tools", "reads_stdin"):
            if not self._is_overridden(name):
                setattr(self, name, getattr(wrapped, name))

    def _is_overridden(self, name: str) -> bool:
        """Return whether a subclass of `EnvironmentWrapper` defines the attribute `name`."""
        classes = type(self).__mro__
        return any(name in vars(cls) for cls in classes[: classes.index(EnvironmentWrapper)])

    @property
    def supports_examples(self) -> bool:
        return self._is_overridden("try_examples") or self.wrapped.supports_examples

    @property
    def supports_lookahead(self) -> bool:
        # A fork of the wrapped environment would bypass an overridden `step`.
        can_fork = self.wrapped.supports_lookahead and not self._is_overridden("step")
        return self._is_overridden("try_action") or can_fork

    @property
    def supports_tests(self) -> bool:
        return self._is_overridden("try_tests") or self.wrapped.supports_tests

    def get_initial_messages(self) -> Sequence[Message]:
        return self.wrapped.get_initial_messages()

    def parse_action(self, reply: Message) -> Action | None:
        return self.wrapped.parse_action(reply)

    def parse_reply(self, reply: Reply) -> Action | None:
        # The wrapped environment would call its own `parse_action`.
        if self._is_overridden("parse_action"):
            return super().parse_reply(reply)
        return self.wrapped.parse_reply(reply)

    def format_observation(
        self, reply: Message, observation: Observation | None
    ) -> Sequence[Message]:
        return self.wrapped.format_observation(reply, observation)

    async def step(self, action: Action) -> Observation:
        return await self.wrapped.step(action)

    async def get_submission(self) -> str:
        return await self.wrapped.get_submission()

    async def try_action(self, action: Action) -> Observation | None:
        return await self.wrapped.try_action(action) if self.supports_lookahead else None

    async def try_examples(self, action: Action) -> Grade | None:
        return await self.wrapped.try_examples(action)

    async def try_tests(self, action: Action, tests: Tests) -> Grade | None:
        return await self.wrapped.try_tests(action, tests)

    def get_action_submission(self, action: Action) -> str | None:
        return self.wrapped.get_action_submission(action)

    async def close(self) -> None:
        await self.wrapped.close()
