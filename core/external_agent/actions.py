"""Infers actions and observations from an external agent's messages, without executing anything."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from si2ca.core.environments.shell import extract_commands, make_shell_action
from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.model import Message, Reply, ToolCall
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.values import compute_hash

_SHELL_TOOL = re.compile(r"bash|shell|terminal|command|cmd|^(exec|execute|run|sh)$", re.IGNORECASE)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_EDITING_WORDS = {
    "edit",
    "replace",
    "patch",
    "diff",
    "insert",
    "delete",
    "remove",
    "rename",
    "move",
}
_WRITING_WORDS = {"write", "create", "append", *_EDITING_WORDS}
_NON_FILE_WORDS = {"todo", "todos", "task", "plan", "memory", "stdin", "git"}
_EDITING_COMMAND = re.compile(r"\b(sed|perl)\b[^\n|;&]{0,200}? -[a-zA-Z]*i|\bgit apply\b|\bpatch\b")
_ERROR_PREFIX = re.compile(r"\s*(error\b|<tool_use_error>)", re.IGNORECASE)
_EXIT_CODE_PATTERN = re.compile(
    r"(?:returncode|exit[ _](?:code|status)|exited with code)\W{1,4}?(-?\d{1,9})", re.IGNORECASE
)


class ReportedTurn(NamedTuple):
    """A turn in the history that an agent sends."""

    messages: tuple[Message, ...]
    """An assistant message, and the messages up to the next one."""
    has_error: bool
    """Whether the agent marked a tool result as an error."""


class InferredTurn(NamedTuple):
    """What a `ReportedTurn` did. `action` and `observation` are None without a valid action."""

    action: Action | None
    observation: Observation | None
    progress: Progress
    """The progress after this turn."""
    uses_tools: bool
    """Whether this turn or an earlier one has a tool call."""


def infer_turns(
    turns: Iterable[ReportedTurn], earlier_turns: Sequence[InferredTurn] = ()
) -> Iterator[InferredTurn]:
    """Yield the result of each of `turns`, which follow `earlier_turns` in a conversation."""
    progress = earlier_turns[-1].progress if earlier_turns else Progress()
    uses_tools = bool(earlier_turns) and earlier_turns[-1].uses_tools
    action_hashes = {turn.action.normalized_hash for turn in earlier_turns if turn.action}
    for turn in turns:
        observation, is_repeated = None, False
        if action := _infer_action(turn.messages[0], uses_tools=uses_tools):
            observation = _infer_observation(turn, action)
            is_repeated = action.normalized_hash in action_hashes
            action_hashes.add(action.normalized_hash)
        progress = progress.advance_turn(observation, is_repeated)
        uses_tools = uses_tools or bool(turn.messages[0].tool_calls)
        yield InferredTurn(action, observation, progress, uses_tools)


def find_exit_code(output: str) -> int | None:
    """Return the exit code that an agent wrote at the start or the end of a command's output."""
    match = _EXIT_CODE_PATTERN.search(output, 0, 64) or _EXIT_CODE_PATTERN.search(output[-64:])
    return int(match[1]) if match else None


def parse_candidate(tools: Sequence[dict[str, Any]], reply: Reply) -> Action | None:
    """Return the action of `reply`, or None if an agent with these `tools` could not act on it.

    A reply without a command is a valid action: it is how many agents end an episode.
    """
    if not reply.is_complete:
        return None
    message = reply.message
    tool_names = {tool["function"]["name"] for tool in tools}
    if any(call.name not in tool_names for call in message.tool_calls):
        return None
    action = _infer_action(message, uses_tools=bool(tools))
    if action or message.tool_calls:
        return action
    answer = message.separate_reasoning().content.strip()
    return Action(commands=(answer,), normalized_hash=compute_hash("answer", *answer.split()))


def _infer_action(message: Message, *, uses_tools: bool) -> Action | None:
    """Return the tool calls or fenced commands of `message`, or None if it has no valid ones."""
    if not message.tool_calls:
        commands = [] if uses_tools else extract_commands(message, native=False)
        return make_shell_action(commands) if commands else None
    actions = [
        action
        for call in message.tool_calls
        if (action := _infer_call_action(call.name, call.arguments))
    ]
    if len(actions) < len(message.tool_calls):
        return None
    if len(actions) == 1:
        return actions[0]
    return Action(
        commands=tuple(action.text for action in actions),
        normalized_hash=compute_hash(*(action.normalized_hash for action in actions)),
        writes=any(action.writes for action in actions),
    )


def _infer_observation(turn: ReportedTurn, action: Action) -> Observation:
    """Return the result of the turn's `action`, as far as the messages that follow it show."""
    message, *response = turn.messages
    outputs = [m.content for m in response if m.role == "tool"] or [m.content for m in response]
    last_output = outputs[-1] if outputs else ""
    exit_code = find_exit_code(last_output)
    is_tool_error = exit_code is None and bool(turn.has_error or _ERROR_PREFIX.match(last_output))
    mutated = action.writes and not is_tool_error
    return Observation(
        outputs=tuple(outputs),
        exit_code=exit_code or int(is_tool_error),
        mutated=mutated,
        edited=mutated and _is_edit(message, action),
    )


def _is_edit(message: Message, action: Action) -> bool:
    has_edit_tool = any(_get_operation_words(call) & _EDITING_WORDS for call in message.tool_calls)
    return has_edit_tool or bool(_EDITING_COMMAND.search(action.text))


@lru_cache(maxsize=4096)  # A candidate returns in the history of the next request.
def _infer_call_action(name: str, arguments_text: str) -> Action | None:
    call = ToolCall(id="", name=name, arguments=arguments_text)
    if (arguments := call.parse_arguments()) is None:
        return None
    if (command := _get_shell_command(call.name, arguments)) is not None:
        return make_shell_action([command]) if command.strip() else None
    text = f"{call.name} {json.dumps(arguments, sort_keys=True, ensure_ascii=False)}"
    writes = bool(_get_operation_words(call) & _WRITING_WORDS)
    return Action(commands=(text,), normalized_hash=compute_hash(text), writes=writes)


def _get_shell_command(tool_name: str, arguments: dict[str, Any]) -> str | None:
    command = arguments.get("command", arguments.get("cmd"))
    if not _SHELL_TOOL.search(tool_name) or not isinstance(command, str | list):
        return None
    return command if isinstance(command, str) else shlex.join(map(str, command))


def _get_operation_words(call: ToolCall) -> set[str]:
    """Return the words of the tool's name or, for a tool with subcommands, of the subcommand."""
    if _SHELL_TOOL.search(call.name):
        return set()
    subcommand = (call.parse_arguments() or {}).get("command")
    name = subcommand if isinstance(subcommand, str) and subcommand.isidentifier() else call.name
    words = {word.lower() for word in _NAME_WORD.findall(name)}
    return set() if words & _NON_FILE_WORDS else words
