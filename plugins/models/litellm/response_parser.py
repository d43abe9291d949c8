"""Parses a chat completion response into `Reply` values."""

import json
import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from si2ca._plugins.models.litellm.errors import EMPTY_REPLY, RequestError
from si2ca.core.interfaces.model import Message, Reply, Request, Token, ToolCall
from si2ca.core.interfaces.usage import Usage
from si2ca.core.values import compute_hash

_SURROGATE = re.compile("[\ud800-\udfff]")
TOOL_CALL_FIELDS_KEY = "tool_call_fields"
"""The key in `Message.provider_fields` of the fields to send back with each tool call, by id."""
_FAILED_FINISH_REASONS = ("abort", "error", "network_error", "insufficient_system_resource")
_ROUND_TRIP_FIELDS = ("thinking_blocks", "reasoning_details", "reasoning_items")
_BYTES_PER_TOKEN = 3
"""Lower than for typical text, so that token counts are overestimated and budgets hold."""


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows but UTF-8 and tokenizers reject."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def parse_chat_completion(response: Any, request: Request, draws: range) -> list[Reply]:
    """Return one reply per choice. A malformed `response` raises a built-in exception."""
    choices = sorted(response["choices"], key=lambda choice: choice.get("index") or 0)[: len(draws)]
    if not choices or any(map(_is_failed_choice, choices)):
        raise ValueError("the response has no choices, or an aborted or failed one")
    messages = [
        parse_message(choice["message"], request, sample_index)
        for choice, sample_index in zip(choices, draws, strict=False)
    ]
    usage = response.get("usage") or {}
    for choice, message in zip(choices, messages, strict=True):
        if _is_missing_output(choice, message, usage):
            reason = str(choice.get("finish_reason"))[:40]
            raise RequestError(EMPTY_REPLY, f"the reply has no content (finish_reason={reason})")
    prompt_tokens = usage.get("prompt_tokens") or _estimate_tokens(request.messages, request.tools)
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    timings = response.get("timings") or {}
    cached_tokens = min(prompt_tokens, cached_tokens or timings.get("cache_n") or 0)
    estimated_counts = [_estimate_tokens([message]) for message in messages]
    completion_tokens = usage.get("completion_tokens")
    if not completion_tokens:
        generated_counts = [min(request.max_tokens, count) for count in estimated_counts]
    elif completion_tokens == timings.get("predicted_n"):
        # llama-server counts only the first choice's tokens, so the others are scaled from it.
        generated_counts = [
            min(request.max_tokens, math.ceil(completion_tokens * count / estimated_counts[0]))
            for count in estimated_counts
        ]
    else:
        generated_counts = _split_proportionally(completion_tokens, estimated_counts)
    return [
        Reply(
            message=message,
            finish_reason=choice.get("finish_reason") or "stop",
            usage=Usage(prompt=prompt_tokens, cached=cached_tokens, generated=generated),
            tokens=_parse_logprobs(choice) if request.top_logprobs else (),
            **_parse_token_ids(response, choice) if request.return_token_ids else {},
        )
        for choice, message, generated in zip(choices, messages, generated_counts, strict=True)
    ]


def make_truncated_reply(request: Request) -> Reply:
    """Return the reply of a request that used all of `max_tokens` and returned no text."""
    prompt_tokens = _estimate_tokens(request.messages, request.tools)
    return Reply(
        message=Message(role="assistant"),
        finish_reason="length",
        usage=Usage(prompt=prompt_tokens, generated=request.max_tokens),
        shares_prompt=False,
    )


def _is_failed_choice(choice: dict[str, Any]) -> bool:
    # LiteLLM maps a finish reason that it does not know to `stop`.
    native_reason = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
    reasons = (choice.get("finish_reason"), native_reason)
    return any(str(reason).lower() in _FAILED_FINISH_REASONS for reason in reasons)


def _is_missing_output(choice: dict[str, Any], message: Message, usage: dict[str, Any]) -> bool:
    """Return whether the endpoint lost the output, as opposed to the model generating none."""
    if message.tool_calls or message.reasoning or choice.get("finish_reason") == "length":
        return False
    # A model that stops at once still generates the end-of-sequence token.
    is_generated = choice["message"].get("content") is not None and usage.get("completion_tokens")
    return not message.content and (not is_generated or choice.get("finish_reason") != "stop")


def parse_message(raw_message: dict[str, Any], request: Request, sample_index: int) -> Message:
    """Parse an assistant message. `request` and `sample_index` seed any missing tool call ids."""
    # LiteLLM moves the fields that it does not know into `provider_specific_fields`.
    specific_fields = raw_message.get("provider_specific_fields") or {}
    raw_message = specific_fields | {name: value for name, value in raw_message.items() if value}
    content = raw_message.get("content") or raw_message.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    tool_call_fields = {}
    calls: dict[str, ToolCall] = {}
    for call_index, call in enumerate(raw_message.get("tool_calls") or ()):
        name, arguments = call["function"].get("name"), call["function"].get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        call_id = replace_surrogates(str(call.get("id") or ""))
        if not call_id or call_id in calls:
            call_id = compute_hash(request.digest, sample_index, call_index)[:9]
        calls[call_id] = ToolCall(
            id=call_id, name=replace_surrogates(name or ""), arguments=replace_surrogates(arguments)
        )
        # Gemini's OpenAI-compatible API puts its thought signature here.
        if extra_content := call.get("extra_content"):
            tool_call_fields[call_id] = {"extra_content": extra_content}
    provider_fields = {
        name: raw_message[name] for name in _ROUND_TRIP_FIELDS if raw_message.get(name)
    }
    if tool_call_fields:
        provider_fields[TOOL_CALL_FIELDS_KEY] = tool_call_fields
    if signatures := specific_fields.get("thought_signatures"):
        provider_fields["provider_specific_fields"] = {"thought_signatures": signatures}
    return Message(
        role="assistant",
        # Some servers repeat the prefill.
        content=replace_surrogates(content).removeprefix(request.prefill),
        reasoning=replace_surrogates(
            raw_message.get("reasoning_content") or raw_message.get("reasoning") or ""
        )
        or None,
        tool_calls=tuple(calls.values()),
        provider_fields=json.loads(
            replace_surrogates(json.dumps(provider_fields, ensure_ascii=False))
        )
        if provider_fields
        else None,
    )


def _parse_logprobs(choice: dict[str, Any]) -> tuple[Token, ...]:
    tokens = []
    for entry in (choice.get("logprobs") or {}).get("content") or ():
        alternatives: dict[str, float] = {}
        for alternative in (*(entry.get("top_logprobs") or ()), entry):
            # Negative infinity, which some servers send as null, cannot be stored as JSON.
            if alternative["logprob"] is not None and math.isfinite(alternative["logprob"]):
                alternatives.setdefault(
                    replace_surrogates(alternative["token"]), alternative["logprob"]
                )
        tokens.append(Token(text=replace_surrogates(entry["token"]), alternatives=alternatives))
    return tuple(tokens)


def _parse_token_ids(response: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
    """Return the token fields of a `Reply`. SGLang puts the prompt's ids in each choice."""
    token_ids = choice.get("token_ids") or choice.get("response_token_ids") or ()
    entries = (choice.get("logprobs") or {}).get("content") or ()
    logprobs = [entry.get("logprob") for entry in entries]
    is_aligned = len(logprobs) == len(token_ids) and all(
        logprob is not None and math.isfinite(logprob) for logprob in logprobs
    )
    prompt_ids = response.get("prompt_token_ids") or choice.get("prompt_token_ids") or ()
    return {
        "token_ids": token_ids,
        "token_logprobs": logprobs if is_aligned else (),
        "prompt_token_ids": prompt_ids,
    }


def _estimate_tokens(messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()) -> int:
    texts = [json.dumps(tool) for tool in tools]
    for message in messages:
        texts += [message.content, message.reasoning or ""]
        texts += [call.name + call.arguments for call in message.tool_calls]
    return len("".join(texts).encode()) // _BYTES_PER_TOKEN + len(messages)


def _split_proportionally(total: int, weights: Sequence[int]) -> list[int]:
    """Split `total` into integers that are proportional to `weights` and sum to `total`."""
    boundaries = [total * weight // sum(weights) for weight in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(boundaries)]
