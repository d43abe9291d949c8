"""A scaffold that adds a file-editing tool: `--plugin file_editing.py --mode file-editing`."""

import shlex
from collections.abc import Sequence

from si2ca import (
    Action,
    Environment,
    EnvironmentWrapper,
    EpisodeConfig,
    Executor,
    Message,
    Scaffold,
    Task,
    ToolCall,
    hookimpl,
    make_shell_action,
)

PARAMETER_NAMES = ["path", "old_text", "new_text"]
EDIT_TOOL = {
    "type": "function",
    "function": {
        "name": "edit_file",
        "description": "Replace the only occurrence of old_text in a file. "
        "If old_text is empty, write new_text as the whole file.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": "string"} for name in PARAMETER_NAMES},
            "required": PARAMETER_NAMES,
        },
    },
}
EDIT_PROGRAM = """import os, sys
path, old, new = map(os.fsencode, sys.argv[1:])
content = open(path, "rb").read() if old else b""
if content.count(old) != 1:
    sys.exit(f"old_text occurs {content.count(old)} times; it must occur once")
open(path, "wb").write(content.replace(old, new))
print("Edited.")"""


class FileEditingEnvironment(EnvironmentWrapper):
    """Translates each edit to a shell command, so it runs in the sandbox and can be replayed."""

    def __init__(self, wrapped: Environment) -> None:
        super().__init__(wrapped)
        self.tools = (*wrapped.tools, EDIT_TOOL)

    def get_initial_messages(self) -> Sequence[Message]:
        system, *others = self.wrapped.get_initial_messages()
        content = f"{system.content}\n\nTo change a file, call the `edit_file` tool instead."
        return [system.replace(content=content), *others]

    def parse_action(self, reply: Message) -> Action | None:
        commands = [translate_tool_call(call) for call in reply.tool_calls]
        if not commands or not all(commands):
            return None
        action = make_shell_action(commands)
        has_edit = any(call.name == "edit_file" for call in reply.tool_calls)
        return action.replace(writes=action.writes or has_edit)


def translate_tool_call(call: ToolCall) -> str:
    """Return the shell command for a tool call, or an empty string if the call is malformed."""
    arguments = call.parse_arguments() or {}
    values = [arguments.get(name) for name in PARAMETER_NAMES]
    if call.name == "edit_file" and all(isinstance(value, str) for value in values):
        return shlex.join(["python3", "-Ic", EDIT_PROGRAM, *map(str, values)])
    command = arguments.get("command")
    return command if call.name == "bash" and isinstance(command, str) else ""


class FileEditing(Scaffold):
    """The shell mode, with an edit_file tool beside bash."""

    def create_environment(
        self, task: Task, config: EpisodeConfig, executor: Executor
    ) -> Environment:
        shell = task.create_environment(config.replace(native_tools=True), executor)
        return FileEditingEnvironment(shell)


@hookimpl
def si2ca_modes() -> dict[str, type[Scaffold]]:
    return {"file-editing": FileEditing}
