"""The environment interface: prompts the policy, parses its replies and executes its actions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.model import Message, Reply
from si2ca.core.values import FrozenModel

Mode = Literal["answer", "repair", "shell"]


class EpisodeConfig(FrozenModel):
    """The settings from which a task creates the environment of an episode."""

    mode: Mode
    """`answer`: one reply. `repair`: revise code after a failed example. `shell`: run commands."""
    max_turns: int | None = None
    """The turn limit, or None for the mode's default."""
    native_tools: bool = True
    """Whether the policy sends shell commands as tool calls rather than in fenced code blocks."""
    command_timeout: float = 60
    """The timeout of one shell command, in seconds."""
    system_prompt: str | None = None
    """The text of `--system-prompt`. The caller applies it to the environment that it gets."""


class Action(FrozenModel):
    """The commands or code parsed from one reply of the policy."""

    commands: tuple[str, ...]
    """Shell commands in execution order, or a single version of the code."""
    normalized_hash: str
    """Equal for actions that differ only in whitespace, comments or quoting."""
    writes: bool = False
    """Whether the action may modify the workspace."""

    @property
    def text(self) -> str:
        """The commands, joined by newlines."""
        return "\n".join(self.commands)


class Observation(FrozenModel):
    """The result of executing an action."""

    outputs: tuple[str, ...]
    """The text that the policy is shown, one item per command."""
    exit_code: int = 0
    """Nonzero if the action failed. In `repair` mode, 1 if the public example failed."""
    mutated: bool = False
    """Whether the action modified the workspace or produced a new version of the code."""
    edited: bool = False
    """Whether the action modified a file that existed at the start of the episode."""
    submitted: bool = False
    """Whether the action ended the episode with a submission."""
    state: str = ""
    """A hash of the workspace contents after the action, which a replay must reproduce."""

    @property
    def text(self) -> str:
        """The outputs, joined by newlines."""
        return "\n".join(self.outputs)


class Environment(ABC):
    """The interaction between the policy and one task, for one episode.

    The constructor must be cheap: open the workspace on first use. The rollout loop skips `step`
    for actions whose observation is cached, so the synchronous methods must not depend on
    earlier calls to `step`.

    Attributes:
        max_turns: The number of turns after which the episode ends with `turn_limit`.
        tools: Tool definitions in OpenAI's format, sent with every request to the policy.
        reads_stdin: Whether an action is a program that reads standard input.
    """

    max_turns: int
    tools: tuple[dict[str, Any], ...] = ()
    reads_stdin: bool = False

    @property
    def supports_examples(self) -> bool:
        """Whether `try_examples` returns grades. By default, whether it is overridden."""
        return type(self).try_examples is not Environment.try_examples

    @property
    def supports_lookahead(self) -> bool:
        """Whether `try_action` tells candidates apart. By default, whether it is overridden."""
        return type(self).try_action is not Environment.try_action

    @property
    def supports_tests(self) -> bool:
        """Whether `try_tests` returns grades. By default, whether it is overridden."""
        return type(self).try_tests is not Environment.try_tests

    @abstractmethod
    def get_initial_messages(self) -> Sequence[Message]:
        """Return the prompt of the first turn. It must not reveal hidden tests or the reference."""

    @abstractmethod
    def parse_action(self, reply: Message) -> Action | None:
        """Extract the action from a reply, without executing it.

        Args:
            reply: An assistant message sampled from the policy. `parse_reply` has moved any
                inline reasoning from its `content` to its `reasoning`.

        Returns:
            The action, or None if the reply contains no valid action.
        """

    def parse_reply(self, reply: Reply) -> Action | None:
        """Return the action that the policy chose in `reply`, ignoring its reasoning.

        A truncated reply has no action: the model might have gone on to reject what it wrote.
        """
        return None if reply.is_truncated else self.parse_action(reply.message.separate_reasoning())

    @abstractmethod
    def format_observation(
        self, reply: Message, observation: Observation | None
    ) -> Sequence[Message]:
        """Build the messages that follow a reply in the conversation.

        Args:
            reply: The assistant message that was selected for this turn.
            observation: The result of its action, or None if it had no valid action.

        Returns:
            Messages with the action's output, or with a format error if `observation` is None.
        """

    @abstractmethod
    async def step(self, action: Action) -> Observation:
        """Execute an action.

        Args:
            action: A result of `parse_action`.

        Returns:
            The observation. A command that fails or times out is reported here, not raised.

        Raises:
            InfrastructureError: The executor failed.
        """

    @abstractmethod
    async def get_submission(self) -> str:
        """Return the code or the patch that the steps so far have produced.

        Raises:
            InfrastructureError: The executor failed.
        """

    async def try_action(self, action: Action) -> Observation | None:
        """Execute an action in a copy of the current state, which is then discarded.

        Calls may be concurrent with each other, but not with `step`.

        Args:
            action: A candidate action.

        Returns:
            The observation that `step` would return, or None if the mode does not support this.

        Raises:
            InfrastructureError: The executor failed.
        """
        return None

    async def try_examples(self, action: Action) -> Grade | None:
        """Grade an action on the task's public examples, without changing the episode's state.

        Args:
            action: A candidate action.

        Returns:
            The grade, or None if the task has no examples or the mode does not support this.

        Raises:
            InfrastructureError: The executor failed.
        """
        return None

    async def try_tests(self, action: Action, tests: Tests) -> Grade | None:
        """Grade an action on tests that a judge provides, without changing the episode's state.

        Args:
            action: A candidate action.
            tests: Test code, or pairs of standard input and output if `reads_stdin` is true.

        Returns:
            The grade, or None if the mode does not support this.

        Raises:
            InfrastructureError: The executor failed.
        """
        return None

    def get_action_submission(self, action: Action) -> str | None:
        """Return the submission that an action consists of, whatever the earlier actions were.

        After the episode, every such candidate is graded, to measure the judge's accuracy.

        Args:
            action: A candidate action.

        Returns:
            The input for `Task.grade_submission`, or None if the action is only one step.
        """
        return None

    async def close(self) -> None:  # noqa: B027 (overriding is optional)
        """Release the workspace, if one was opened."""
