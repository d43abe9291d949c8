"""Converts logged items of OpenAI's Responses API to chat messages."""

from typing import Any, Literal

from si2ca.core.formats.transcript import LoggedRecord, LoggedText


class _OutputItem(LoggedRecord):
    type: Literal["message", "reasoning", "function_call"]
    content: LoggedText = ""
    summary: LoggedText = ""
    call_id: str = ""
    name: str = ""
    arguments: Any = ""


class _ResponseUsage(LoggedRecord):
    input_tokens: int = 0
    output_tokens: int = 0


class _Response(LoggedRecord):
    output: list[_OutputItem]
    status: str = "completed"
    usage: _ResponseUsage = _ResponseUsage()


def to_chat_message(item: Any) -> Any:
    """Convert a response or a function call's output. Any other value is returned unchanged."""
    if not isinstance(item, dict):
        return item
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if item.get("object") != "response":
        return item
    response = _Response.model_validate(item)
    reasoning = [i.content or i.summary for i in response.output if i.type == "reasoning"]
    return {
        "role": "assistant",
        "content": "\n\n".join(i.content for i in response.output if i.type == "message"),
        "reasoning_content": "\n\n".join(filter(None, reasoning)) or None,
        "tool_calls": [
            {"id": i.call_id, "function": {"name": i.name, "arguments": i.arguments}}
            for i in response.output
            if i.type == "function_call"
        ],
        "finish_reason": "stop" if response.status == "completed" else "length",
        "usage": {
            "prompt_tokens": response.usage.input_tokens,
            "completion_tokens": response.usage.output_tokens,
        },
    }
