"""The `shell` mode, in which the policy works in a directory through a single bash tool."""

import asyncio
import copy
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Self

from si2ca.core.environments.shell_syntax import compute_normalized_hash
from si2ca.core.environments.shell_write_detection import may_write
from si2ca.core.interfaces.environment import Action, Environment, EpisodeConfig, Observation
from si2ca.core.interfaces.executor import CommandResult, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.interfaces.model import Message, ToolCall
from si2ca.core.text.code_blocks import SHELL_LANGUAGE_TAGS, find_code_blocks
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE

DEFAULT_SHELL_TURNS = 250
SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
CACHE_PATTERNS = (
    *("__pycache__", "*.py[co]", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"),
    *(".tox", ".nox", ".coverage", ".coverage.*", ".ipynb_checkpoints", ".benchmarks"),
)
"""Glob patterns of cache files and directories, which never count as changes."""

_OUTPUT_HEAD_AND_TAIL_CHARS = 5000
# The tool definition is hashed into every request. Editing its text invalidates cached replies.
BASH_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in a fresh shell in the task's folder.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "What to run."}},
            "required": ["command"],
        },
    },
}


class WorkspaceSnapshot(NamedTuple):
    """Hashes of the content of a workspace, excluding caches."""

    all_files_hash: str
    original_files_hash: str
    """The hash of the files that existed when the episode started."""


class TrackedWorkspace(ABC):
    """A workspace that is prepared for a task and tracks the changes made in it."""

    def __init__(self, workspace: Workspace, exports: str = "") -> None:
        self.workspace = workspace
        self._exports = exports

    @property
    def is_expired(self) -> bool:
        """Whether the task's time limit is reached, which submits the current state."""
        return False

    async def run_command(self, command: str, timeout: float) -> CommandResult:
        """Run a command of the policy, with stderr in stdout. Its background processes live on."""
        # The policy sees only aliases, so that its commands also work in a fork and in a replay.
        aliases = self.workspace.path_aliases
        for path, alias in aliases.items():
            command = path.join(re.split(rf"(?<![\w./-]){re.escape(alias)}(?![\w-])", command))
        # With eval, a syntax error message quotes only the command, and not the exports.
        script = f"exec 2>&1; {self._exports}eval {shlex.quote(command)}"
        result = await self.workspace.run_keeping_background(script, timeout=timeout)
        for path, alias in aliases.items():
            result = result.replace(stdout=result.stdout.replace(path, alias))
        return result

    async def fork(self) -> Self:
        """Return a copy that works in a fork of the workspace."""
        child = copy.copy(self)
        child.workspace = await self.workspace.fork()
        return child

    @abstractmethod
    async def take_snapshot(self) -> WorkspaceSnapshot:
        """Return the hashes of the current content."""

    @abstractmethod
    async def get_submission(self) -> str:
        """Return the code or patch to grade."""


def extract_commands(reply: Message, native: bool) -> list[str]:
    """Return the commands of a reply, or an empty list if any of them is malformed.

    Args:
        reply: The assistant message.
        native: Whether commands are tool calls. If False, they are fenced code blocks.
    """
    if not native:
        answer = reply.separate_reasoning().content
        return [] if reply.tool_calls else find_code_blocks(answer, SHELL_LANGUAGE_TAGS)
    commands = [_extract_tool_command(call) for call in reply.tool_calls]
    return commands if all(commands) else []


def make_shell_action(commands: Sequence[str]) -> Action:
    """Return the action for `commands`, by static analysis only."""
    return Action(
        commands=tuple(commands),
        normalized_hash=compute_hash(*map(compute_normalized_hash, commands)),
        writes=any(map(may_write, commands)),
    )


class ShellEnvironment(Environment):
    """Runs the commands of each reply in order, until one of them submits."""

    def __init__(
        self,
        task_prompt: str,
        config: EpisodeConfig,
        open_workspace: Callable[[], Awaitable[TrackedWorkspace]],
    ) -> None:
        self.max_turns = config.max_turns or DEFAULT_SHELL_TURNS
        self.tools = (BASH_TOOL,) if config.native_tools else ()
        self._task_prompt = task_prompt
        self._config = config
        self._open_workspace = open_workspace
        self._tracked_workspace: TrackedWorkspace | None = None
        self._snapshot = WorkspaceSnapshot("", "")
        self._open_lock = asyncio.Lock()
        self._executed_actions: tuple[Action, ...] = ()

    def get_initial_messages(self) -> Sequence[Message]:
        return [
            Message(role="system", content=self._render_prompt("shell_rules")),
            Message(role="user", content=self._task_prompt),
        ]

    def parse_action(self, reply: Message) -> Action | None:
        commands = extract_commands(reply, self._config.native_tools)
        return make_shell_action(commands) if commands else None

    def format_observation(
        self, reply: Message, observation: Observation | None
    ) -> Sequence[Message]:
        if observation is None:
            message_count = max(len(reply.tool_calls), 1)
            texts: Sequence[str] = [self._render_prompt("no_command")] * message_count
        else:
            texts = observation.outputs
        if not reply.tool_calls:
            return [Message(role="user", content="\n\n".join(texts))]
        # Servers reject a history in which any tool call, even a malformed one, has no response.
        return [
            Message(role="tool", content=text, tool_call_id=call.id)
            for call, text in zip(reply.tool_calls, texts, strict=True)
        ]

    async def step(self, action: Action) -> Observation:
        tracked_workspace = await self._get_tracked_workspace()
        self._executed_actions += (action,)
        outputs: list[str] = []
        exit_code, submitted = 0, False
        for command in action.commands:
            if submitted:
                outputs.append(self._render_prompt("not_run"))
                continue
            result = await tracked_workspace.run_command(command, self._config.command_timeout)
            exit_code = TIMEOUT_EXIT_CODE if result.timed_out else result.exit_code
            output = result.stdout + result.stderr
            submitted = tracked_workspace.is_expired or (
                exit_code == 0 and output.lstrip().partition("\n")[0].strip() == SUBMIT_MARKER
            )
            outputs.append(self._format_result(result, exit_code, output))
        previous_snapshot, self._snapshot = (
            self._snapshot,
            await tracked_workspace.take_snapshot(),
        )
        return Observation(
            outputs=tuple(outputs),
            exit_code=exit_code,
            mutated=previous_snapshot.all_files_hash != self._snapshot.all_files_hash,
            edited=previous_snapshot.original_files_hash != self._snapshot.original_files_hash,
            submitted=submitted,
            state=self._snapshot.all_files_hash,
        )

    async def try_action(self, action: Action) -> Observation:
        tracked_workspace = await self._get_tracked_workspace()
        workspace, trial = tracked_workspace.workspace, copy.copy(self)
        trial._tracked_workspace, trial._open_lock = None, asyncio.Lock()
        try:
            if workspace.supports_fork and not await workspace.has_background_processes():
                trial._tracked_workspace = await tracked_workspace.fork()
            else:  # A fork has no processes, so only a replay restores a running server.
                for earlier_action in self._executed_actions:
                    await trial.step(earlier_action)
            return await trial.step(action)
        finally:
            await trial.close()

    async def get_submission(self) -> str:
        return await self._tracked_workspace.get_submission() if self._tracked_workspace else ""

    async def close(self) -> None:
        tracked_workspace, self._tracked_workspace = self._tracked_workspace, None
        if tracked_workspace:
            await tracked_workspace.workspace.close()

    async def _get_tracked_workspace(self) -> TrackedWorkspace:
        async with self._open_lock:
            if self._tracked_workspace is None:
                tracked_workspace = await self._open_workspace()
                async with close_on_error(tracked_workspace.workspace):
                    self._snapshot = await tracked_workspace.take_snapshot()
                self._tracked_workspace = tracked_workspace
            return self._tracked_workspace

    def _format_result(self, result: CommandResult, exit_code: int, output: str) -> str:
        omitted = max(len(output) - 2 * _OUTPUT_HEAD_AND_TAIL_CHARS, 0)
        return self._render_prompt(
            "command_result",
            result=result,
            exit_code=exit_code,
            head=output[:_OUTPUT_HEAD_AND_TAIL_CHARS] if omitted else output,
            omitted=omitted,
            tail=output[-_OUTPUT_HEAD_AND_TAIL_CHARS:],
        )

    def _render_prompt(self, name: str, **values: object) -> str:
        return render_prompt(
            __package__, name, config=self._config, submit=SUBMIT_MARKER, **values
        ).rstrip("\n")


def _extract_tool_command(call: ToolCall) -> str:
    """Return the command of a well-formed bash tool call, or an empty string."""
    command = (call.parse_arguments() or {}).get("command")
    return command if call.name == "bash" and isinstance(command, str) and command.strip() else ""
