"""Anthropic's Messages protocol, which LiteLLM translates to and from Chat Completions."""

import json
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Raw
from pydantic_core import from_json, to_json

from si2ca._plugins.models.litellm.routing import import_litellm
from si2ca.core.interfaces.model import Reply
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import decode_json
from si2ca.proxy.conversation import ParsedMessage
from si2ca.proxy.openai_protocol import (
    JSON_NULL,
    MAX_CACHED_TOOL_LISTS,
    ChatRequest,
    Json,
    build_completion,
    parse_chat_message,
    require_part_types,
)

_BLOCK_TYPES = ("text", "tool_use", "tool_result", "thinking", "redacted_thinking")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_BILLING_PREFIX = "x-anthropic-billing-header:"
"""Starts a system block of Claude Code that is no part of the prompt, and may vary by request."""


class MessagesRequest(msgspec.Struct):
    """A request body. `ChatRequest` validates the sampling parameters."""

    messages: list[Raw]
    tools: Raw = JSON_NULL
    system: str | list[Json] | None = None
    model: Any = None
    stream: bool | None = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    max_tokens: Any = None
    stop_sequences: Any = None
    thinking: Any = None
    tool_choice: Json | None = None
    output_format: Json | None = None
    output_config: Json | None = None


decode_request = msgspec.json.Decoder(MessagesRequest, strict=False).decode


@cache
def load_adapter() -> Any:
    """Return LiteLLM's translator. The first call imports LiteLLM, which takes seconds."""
    import_litellm()
    from litellm.llms.anthropic.messages.adapters import transformation

    return transformation.LiteLLMAnthropicMessagesAdapter()


def translate_request(body: MessagesRequest, forward_thinking: bool) -> ChatRequest:
    """Return `body` in OpenAI's format, except for the messages: see `parse_anthropic_message`."""
    adapter, system = load_adapter(), body.system
    if isinstance(system, list):
        system = [block for block in system if not block["text"].startswith(_BILLING_PREFIX)]
    system_messages = [Raw(to_json({"role": "system", "content": system}))] if system else []
    fields = {name: getattr(body, name) for name in ("temperature", "top_p", "top_k", "max_tokens")}
    fields["messages"] = body.messages and system_messages + body.messages
    fields["stop"] = body.stop_sequences or None
    fields["thinking"] = body.thinking if forward_thinking else None
    if tools := _translate_tools(bytes(body.tools))[0]:
        fields["tools"] = tools
        if choice := body.tool_choice:
            fields["tool_choice"] = adapter.translate_anthropic_tool_choice_to_openai(choice)
            if choice.get("disable_parallel_tool_use"):
                fields["parallel_tool_calls"] = False
    if output_format := body.output_format or (body.output_config or {}).get("format"):
        fields["response_format"] = adapter.translate_anthropic_output_format_to_openai(
            output_format
        )
    return msgspec.convert(fields, ChatRequest, strict=False)


@lru_cache(maxsize=MAX_CACHED_TOOL_LISTS)
def _translate_tools(text: bytes) -> tuple[Raw | None, dict[str, str]]:
    """Return the JSON text in OpenAI's format, and the original of each name that was shortened."""
    tools = decode_json(text, from_json) or []
    for tool in tools:
        if "input_schema" not in tool:
            raise HttpError(400, f"the tool {tool.get('name')!r} needs an input_schema")
    translated, original_names = load_adapter().translate_anthropic_tools_to_openai(tools)
    definitions = [{"type": "function", "function": tool.get("function")} for tool in translated]
    return Raw(to_json(definitions)) if definitions else None, original_names


def parse_anthropic_message(raw_message: Json) -> list[ParsedMessage]:
    """Parse one item of `messages`. Each of its tool results becomes a separate message."""
    role, content = raw_message["role"], raw_message["content"]
    if isinstance(content, str) or role == "system":
        return parse_chat_message({"role": role, "content": content})
    if role not in ("user", "assistant"):
        raise HttpError(400, f"messages: the role {role!r} is neither user nor assistant")
    require_part_types(content, _BLOCK_TYPES)
    for block in content:
        if isinstance(block.get("content"), list):  # LiteLLM would drop other parts of a result.
            require_part_types(block["content"], ("text",))
    failed_ids = {block["tool_use_id"] for block in content if block.get("is_error")}
    parsed = []
    for item in load_adapter().translate_anthropic_messages_to_openai([raw_message]):
        # Only Anthropic's own models sign their thinking, and only they accept it as blocks.
        thinking = item.get("thinking_blocks") or ()
        signed_blocks = [block for block in thinking if block.get("signature") or block.get("data")]
        ((message, _),) = parse_chat_message(item | {"thinking_blocks": signed_blocks})
        parsed.append(ParsedMessage(message, message.tool_call_id in failed_ids))
    return parsed


def build_message(reply: Reply, response_id: str, body: MessagesRequest) -> Json:
    """Return `reply` as the response to the request `body`."""
    adapter, calls = load_adapter(), reply.message.tool_calls
    valid_calls = [call.replace(arguments=json.dumps(call.to_valid_arguments())) for call in calls]
    reply = reply.replace(message=reply.message.replace(tool_calls=valid_calls))
    completion = build_completion(reply, response_id, str(body.model))
    _, original_names = _translate_tools(bytes(body.tools))
    response = adapter.translate_openai_response_to_anthropic(
        import_litellm().ModelResponse(**completion), original_names
    )
    call_ids = (call.id for call in calls)
    for block in response["content"]:
        if block["type"] == "tool_use":
            block["id"] = next(call_ids)  # LiteLLM removes a Gemini signature from the id.
        elif block["type"] == "thinking":
            block["signature"] = block.get("signature") or ""
    return dict(response) | {"id": f"msg_{response_id}"}


def generate_events(message: Json) -> Iterable[bytes]:
    """Return the server-sent events that stream `message`."""
    from litellm.llms.anthropic.messages.native import fake_stream_iterator

    return list(fake_stream_iterator.FakeAnthropicMessagesStreamIterator(message))


def build_error(error: HttpError) -> Json:
    """Return the body of an error response."""
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    return {"type": "error", "error": {"type": error_type, "message": error.message}}
