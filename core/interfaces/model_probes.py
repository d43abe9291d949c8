"""Small fixed requests that detect a model's capabilities."""

from si2ca.core.interfaces.model import Message, Request

# Some hosted models reject a smaller `max_tokens`.
GREETING_PROBE = Request(
    messages=(Message(role="user", content="Say hello."),), temperature=0, max_tokens=16
)

_BASH_FUNCTION = {
    "name": "bash",
    "description": "Run a shell command.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
    },
}
TOOL_PROBE = Request(
    messages=(Message(role="user", content="Call the bash tool to run the command `ls`."),),
    tools=({"type": "function", "function": _BASH_FUNCTION},),
    temperature=0,
    max_tokens=256,
)
