"""OpenAI's Chat Completions protocol, which is also the proxy's internal format."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct
from pydantic_core import from_json, to_json

from si2ca._plugins.models.litellm.response_parser import TOOL_CALL_FIELDS_KEY, parse_message
from si2ca.core.interfaces.model import Message, Reply, Request
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import decode_json
from si2ca.core.values import compute_hash
from si2ca.proxy.conversation import ParsedMessage

Json = dict[str, Any]

_EMPTY_REQUEST = Request(messages=())
_ERROR_TYPES = {401: "authentication_error", 402: "insufficient_quota", 429: "rate_limit_error"}

JSON_NULL = Raw(b"null")
MAX_CACHED_TOOL_LISTS = 64


class _ForwardedFields(Struct, kw_only=True):
    """An allowlist, because LiteLLM reads fields such as `api_base` and `api_key` from a body."""

    stop: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    response_format: Any = None
    reasoning_effort: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    repetition_penalty: Any = None
    min_p: Any = None
    logit_bias: Any = None
    chat_template_kwargs: Any = None
    thinking: Any = None
    verbosity: Any = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(_ForwardedFields, kw_only=True):
    """A request body. The fields that an agent repeats in every request stay JSON text."""

    messages: Annotated[list[Raw], Meta(min_length=1)]
    tools: Raw = JSON_NULL
    model: Any = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=5)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    functions: None = None
    """The predecessor of `tools`, which is not supported."""

    def get_forwarded_fields(self) -> Json:
        """Return the fields that the model's server gets unchanged."""
        names = _ForwardedFields.__struct_fields__
        return {name: value for name in names if (value := getattr(self, name)) is not None}


decode_request = msgspec.json.Decoder(ChatRequest, strict=False).decode


class Tools(NamedTuple):
    """The tool definitions of a request."""

    definitions: tuple[Json, ...]
    digest: str


@lru_cache(maxsize=MAX_CACHED_TOOL_LISTS)
def parse_tools(text: bytes) -> Tools:
    """Parse the JSON text of `tools`. A malformed one raises a built-in exception."""
    definitions = tuple(decode_json(text, from_json) or ())
    for tool in definitions:
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise HttpError(400, "tools: only named tools that the agent itself runs are supported")
    return Tools(definitions, compute_hash(text))


def parse_chat_message(raw_message: Json) -> list[ParsedMessage]:
    """Parse one item of `messages`. A malformed one raises a built-in exception."""
    role, content = raw_message["role"], raw_message.get("content") or ""
    if isinstance(content, list):
        require_part_types(content, ("text",))
        content = ("" if role == "assistant" else "\n").join(part["text"] for part in content)
    if role == "assistant":
        message = parse_message(raw_message | {"content": content}, _EMPTY_REQUEST, 0)
    else:
        role = "system" if role == "developer" else role
        message = Message(role=role, content=content, tool_call_id=raw_message.get("tool_call_id"))
    return [ParsedMessage(message)]


def require_part_types(parts: Sequence[Json], supported_types: Sequence[str]) -> None:
    """Raise `HttpError` for content, such as an image, that the policy would not receive."""
    for part in parts:
        if part["type"] not in supported_types:
            raise HttpError(400, f"content of type {part['type']!r} is not supported; send text")


def build_completion(reply: Reply, response_id: str, model: str) -> Json:
    """Return the response that a server would have sent if it had sampled only `reply`."""
    message, usage = reply.message, reply.usage
    provider_fields = dict(message.provider_fields or {})
    call_fields = provider_fields.pop(TOOL_CALL_FIELDS_KEY, {})
    body: Json = {"role": "assistant", "content": message.content} | provider_fields
    if message.reasoning:
        body["reasoning_content"] = message.reasoning
    finish_reason = reply.finish_reason
    if message.tool_calls:
        finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        body["content"] = message.content or None
        body["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            | call_fields.get(call.id, {})
            for call in message.tool_calls
        ]
    choice = {"index": 0, "message": body, "finish_reason": finish_reason}
    return {
        "id": f"chatcmpl-{response_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"logprobs": _build_logprobs(reply)}],
        "usage": {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        },
    }


def generate_events(completion: Json, include_usage: bool) -> Iterator[bytes]:
    """Yield the server-sent events that stream `completion`."""
    (choice,) = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
    header = completion | {"object": "chat.completion.chunk", "usage": None}
    first_choice = {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
    last_choice = {"delta": {}, "finish_reason": choice["finish_reason"]}
    chunks = [header | {"choices": [{"index": 0} | item]} for item in (first_choice, last_choice)]
    if include_usage:
        chunks.append(header | {"choices": [], "usage": completion["usage"]})
    for chunk in chunks:
        yield b"data: " + to_json(chunk) + b"\n\n"
    yield b"data: [DONE]\n\n"


def build_error(error: HttpError) -> Json:
    """Return the body of an error response."""
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    return {
        "error": {"message": error.message, "type": error_type, "param": None, "code": error.code}
    }


def _build_logprobs(reply: Reply) -> Json | None:
    content = [
        {
            "token": token.text,
            "logprob": token.alternatives.get(token.text, -9999.0),  # OpenAI's negative infinity.
            "top_logprobs": [{"token": t, "logprob": p} for t, p in token.alternatives.items()],
        }
        for token in reply.tokens
    ]
    return {"content": content} if content else None
