"""Builds OpenAI-format request bodies, and detects which optional fields an endpoint rejects."""

import json
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import msgspec

from si2ca._plugins.models.litellm.errors import RequestError
from si2ca._plugins.models.litellm.response_parser import TOOL_CALL_FIELDS_KEY, replace_surrogates
from si2ca._plugins.models.litellm.routing import Route
from si2ca.core.events import emit_event
from si2ca.core.interfaces.model import Message, Request, ToolCall

T = TypeVar("T")
Body = dict[str, Any]

# Each optional field, and a pattern that matches a server's error message about it.
_OPTIONAL_FIELD_PATTERNS = {
    "n": r"(?<![\w\\/-])n(?![\w/-])|n_cmpl|candidate_?count|one completion choice",
    "top_k": r"top_?k",
    "top_k=-1": r"top_?k",
    "prefill": r"continue_final_message|add_generation_prompt|prefill|final assistant",
    "json_schema": r"response_format|schema|grammar",
    "top_logprobs": r"top_logprobs|logprobs of \d+",
    "logprobs": r"logprobs",
    "return_token_ids": r"token_ids|logprobs",
    "cache_control": r"cache_control",
    "reasoning": r"\breasoning\b",
    "reasoning_content": r"reasoning_content",
    "seed": r"seed",
    "top_p": r"top_?p",
    "temperature": r"temperature",
    "max_tokens": r"max_completion_tokens.? instead",
}
_DROP_ONLY_IF_NAMED = {"temperature", "max_tokens"}
_DROP_WITHOUT_WARNING = {"top_k=-1", "reasoning", "max_tokens", "return_token_ids"}
# An error that echoes the whole request mentions every field, so it identifies none.
_ECHOED_REQUEST_PATTERN = re.compile(r"""max_tokens\\?['"]: ?\d""")
_FALLBACK_TOP_LOGPROBS = 5
_MAX_CACHE_MARKERS = 4
# Newer vLLM releases read `reasoning`; other servers read `reasoning_content`.
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TRANSFORMERS_SERVE_ERROR = "Unexpected fields in the request"


class RequestBuilder:
    """Builds request bodies for one endpoint, omitting the fields known to be unsupported."""

    def __init__(self, route: Route, extra: Body, use_n: bool) -> None:
        self.unsupported_fields: set[str] = set() if use_n else {"n"}
        self._supported_fields: set[str] = set()
        self._route = route
        self._extra = extra
        self._is_transformers_serve = False
        if "claude" not in route.model.lower() and route.provider != "anthropic":
            # Other providers cache automatically, and on Gemini a marker creates a cache that is
            # billed by the hour.
            self.unsupported_fields.add("cache_control")
        if not route.is_openai_compatible:
            self.unsupported_fields |= {"top_k=-1", "reasoning", "return_token_ids"}
            if not route.model_info.get("supports_assistant_prefill"):
                self.unsupported_fields.add("prefill")
            if route.provider in ("openai", "azure"):
                self.unsupported_fields.add("top_k")

    async def send_with_fallback(
        self, request: Request, draws: range, send: Callable[[Body], Awaitable[T]]
    ) -> T:
        """Await `send(body)`, retrying without the optional fields that the server rejects.

        If an error identifies no field, each unconfirmed field is omitted in turn, and then all of
        them. Fields are marked unsupported only after a request without them succeeds.
        """
        rejected_fields: set[str] = set()
        trial_omission: set[str] = set()
        remaining_trials: list[set[str]] | None = None
        omit_max_tokens = False
        while True:
            body, sent_fields = self.build_body(
                request, draws, self.unsupported_fields | rejected_fields | trial_omission
            )
            if omit_max_tokens:
                body.pop("max_tokens", None)
            try:
                response = await send(body)
            except RequestError as error:
                if error.prompt_fits and not omit_max_tokens:
                    # The server then generates until its context is full, which is below
                    # max_tokens.
                    omit_max_tokens = True
                elif not error.is_bad_request:
                    raise
                elif _TRANSFORMERS_SERVE_ERROR in error.text and "generation_config" not in body:
                    self._is_transformers_serve = True
                elif rejected_field := _find_rejected_field(error, sent_fields):
                    rejected_fields.add(rejected_field)
                else:
                    if remaining_trials is None:
                        unconfirmed_fields = [
                            name for name in sent_fields if name not in self._supported_fields
                        ]
                        remaining_trials = [
                            {name} for name in unconfirmed_fields if name not in _DROP_ONLY_IF_NAMED
                        ]
                        remaining_trials += [set().union(*remaining_trials)] * (
                            len(remaining_trials) > 1
                        )
                    if not remaining_trials:
                        raise
                    trial_omission = remaining_trials.pop(0)
            else:
                self._supported_fields.update(sent_fields)
                for name in rejected_fields | trial_omission:
                    self.mark_unsupported(name)
                return response

    def mark_unsupported(self, name: str) -> None:
        """Omit the field `name` from later requests, and emit a warning the first time."""
        if name not in self.unsupported_fields | _DROP_WITHOUT_WARNING:
            consequence = "sending one request per sample" if name == "n" else "omitting it"
            emit_event(
                "field_refused",
                message=f"{self._route.model} does not support {name}: {consequence}",
            )
        self.unsupported_fields.add(name)

    def build_body(
        self, request: Request, draws: range, omitted_fields: Collection[str]
    ) -> tuple[Body, list[str]]:
        """Return the request body and the names of the optional fields that it includes.

        The items of `messages` may be `msgspec.Raw`, so encode the body with msgspec.
        """
        sent_fields: set[str] = set()

        def include_field(name: str) -> bool:
            if name not in omitted_fields:
                sent_fields.add(name)
            return name in sent_fields

        messages = _encode_messages(request, include_field)
        body: Body = {"messages": messages} | self._build_sampling_fields(
            request, draws, include_field
        )
        body |= request.provider_fields or {}
        if request.return_token_ids and include_field("return_token_ids"):
            body |= {"return_token_ids": True, "logprobs": True}
        if request.tools:
            body["tools"] = list(request.tools)
        if request.top_logprobs and include_field("logprobs"):
            use_requested_count = request.top_logprobs <= _FALLBACK_TOP_LOGPROBS or include_field(
                "top_logprobs"
            )
            body["logprobs"] = True
            body["top_logprobs"] = (
                request.top_logprobs if use_requested_count else _FALLBACK_TOP_LOGPROBS
            )
        if request.json_schema is not None and include_field("json_schema"):
            schema = {"name": "reply", "schema": request.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        # Constrained decoding starts at the first generated token, so it excludes a prefill.
        elif request.prefill and include_field("prefill"):
            prefill: Body = {"role": "assistant", "content": replace_surrogates(request.prefill)}
            messages.append(prefill)
            if self._route.is_openai_compatible:
                body |= {"continue_final_message": True, "add_generation_prompt": False}
            else:
                prefill["prefix"] = True
        return body | self._extra, [
            name for name in _OPTIONAL_FIELD_PATTERNS if name in sent_fields
        ]

    def _build_sampling_fields(
        self, request: Request, draws: range, include_field: Callable[[str], bool]
    ) -> Body:
        body: Body = {
            "temperature": request.temperature,
            "seed": request.get_sample_seed(draws.start),
        }
        # Servers reject these fields with greedy decoding, which would mark them as unsupported for
        # all requests.
        if request.temperature > 0:
            body |= {"top_p": request.top_p} | ({"n": len(draws)} if len(draws) > 1 else {})
        body = {name: value for name, value in body.items() if include_field(name)}
        body["max_tokens" if include_field("max_tokens") else "max_completion_tokens"] = (
            request.max_tokens
        )
        if self._is_transformers_serve:
            # Without this, `transformers serve` ignores the temperature and decodes greedily.
            config = {"do_sample": request.temperature > 0, "top_k": request.top_k or 0}
            body["generation_config"] = json.dumps(config)
        elif include_field("top_k" if request.top_k else "top_k=-1"):
            # -1 disables top-k. Omitting it would apply the server's default, usually a limit.
            body["top_k"] = request.top_k or -1
        return body


def _find_rejected_field(error: RequestError, sent_fields: Sequence[str]) -> str | None:
    if _ECHOED_REQUEST_PATTERN.search(error.text):
        return None
    return next(
        (
            name
            for name in sent_fields
            if re.search(_OPTIONAL_FIELD_PATTERNS[name], error.text, re.IGNORECASE)
        ),
        None,
    )


def _encode_messages(
    request: Request, include_field: Callable[[str], bool]
) -> list[msgspec.Raw | Body]:
    has_reasoning = any(map(attrgetter("reasoning"), request.messages))
    reasoning_fields = list(filter(include_field, _REASONING_FIELDS)) if has_reasoning else []
    cache_key = " ".join(["_openai_json", *reasoning_fields])

    def encode_and_cache(message: Message) -> msgspec.Raw:
        # Cached like `digest`, because every later request of the episode repeats the message.
        encoded = msgspec.json.encode(_serialize_message(message, reasoning_fields))
        vars(message)[cache_key] = raw_message = msgspec.Raw(encoded)
        return raw_message

    messages: list[msgspec.Raw | Body] = [
        message.__dict__.get(cache_key) or encode_and_cache(message) for message in request.messages
    ]
    for index in sorted(set(request.cache_after))[-_MAX_CACHE_MARKERS:]:
        if request.messages[index].content and include_field("cache_control"):
            marked = _serialize_message(request.messages[index], reasoning_fields)
            marker = {"cache_control": {"type": "ephemeral"}}
            marked["content"] = [{"type": "text", "text": marked["content"]} | marker]
            messages[index] = marked
    return messages


def _serialize_message(message: Message, reasoning_fields: Sequence[str]) -> Body:
    serialized: Body = {"role": message.role, "content": replace_surrogates(message.content)}
    provider_fields = dict(message.provider_fields or {})
    tool_call_fields = provider_fields.pop(TOOL_CALL_FIELDS_KEY, {})
    if message.tool_calls:
        serialized["tool_calls"] = [
            _serialize_tool_call(call) | tool_call_fields.get(call.id, {})
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        serialized["tool_call_id"] = message.tool_call_id
    serialized |= provider_fields
    if message.reasoning:
        serialized |= dict.fromkeys(reasoning_fields, replace_surrogates(message.reasoning))
    return serialized


def _serialize_tool_call(call: ToolCall) -> Body:
    """Serialize `call` with a valid name and JSON arguments, so that every server accepts it."""
    arguments = replace_surrogates(call.arguments) or "{}"
    if call.parse_arguments() is None:
        arguments = json.dumps({"arguments": arguments})
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
