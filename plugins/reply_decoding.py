"""Converts generated token ids to messages, for the `local` model and the trainers."""

import json
from typing import Any

from transformers.cli.serving.utils import get_response_template

from si2ca.core.interfaces.model import Message, Request, ToolCall
from si2ca.core.training.chat_template import ChatEncoder
from si2ca.core.values import compute_hash

_HERMES_FIELDS = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
    "tool_calls": {
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "content": {"content": "text", "repeats": True, "join": "\n"},
}
"""The response fields of the Hermes format: one JSON object in each `<tool_call>` element."""


class ReplyDecoder:
    """Parses the reasoning, text and tool calls in the replies of one model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._response_template = get_response_template(
            tokenizer, model.config
        ) or _infer_response_template(tokenizer)

    @property
    def parses_tools(self) -> bool:
        """Whether the model's templates can render tool definitions and parse tool calls."""
        renders_tools = "tools" in str(self._tokenizer.chat_template)
        return renders_tools and "tool_calls" in (self._response_template or {}).get("fields", ())

    def decode_message(
        self, request: Request, prompt_ids: list[int], content_ids: list[int]
    ) -> Message:
        """Convert a reply to a message. A reply that cannot be parsed is kept whole, as text.

        Args:
            request: The request that was answered.
            prompt_ids: The token ids of the prompt.
            content_ids: The generated token ids, without the stop token.

        Returns:
            The assistant message.
        """
        # A JSON reply may mention delimiters such as `<tool_call>` in its strings.
        is_parsed = self._response_template and request.json_schema is None
        message = self._parse_message(request, prompt_ids, content_ids) if is_parsed else None
        text = self._decode_text(content_ids, prompt_ids[-1:])
        if message is None or (message.tool_calls and not request.tools):
            return Message(role="assistant", content=text)
        # The parser strips whitespace, so a reply without delimiters keeps its exact text.
        is_plain = message.content.strip() == self._tokenizer.decode(content_ids).strip()
        return message.replace(content=text) if is_plain else message

    def _decode_text(self, ids: list[int], prefix_ids: list[int]) -> str:
        # Decoded alone, a reply that continues a prefill can lose its leading space.
        prefix, full_text = self._tokenizer.batch_decode(
            [prefix_ids, prefix_ids + ids],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return str(full_text.removeprefix(prefix))

    def _parse_message(self, request: Request, prompt: list[int], ids: list[int]) -> Message | None:
        """Parse the reasoning, text and tool calls of a reply. Return None if it is malformed."""
        try:
            parsed = self._tokenizer.parse_response(
                [ids], self._response_template, prefix=prompt, tools=list(request.tools)
            )[0]
            calls = [call["function"] for call in parsed.get("tool_calls") or ()]
            content = (parsed.get("content") or "").strip()
            # The parser includes the prefill in the content, and strips surrounding whitespace.
            if content.startswith(request.prefill.strip()):
                content = content[len(request.prefill.lstrip()) :]
            return Message(
                role="assistant",
                content=content,
                reasoning=parsed.get("reasoning_content") or parsed.get("thinking") or None,
                tool_calls=tuple(
                    ToolCall(
                        # Mistral's templates require nine alphanumeric characters.
                        id=compute_hash(request.digest, ids, call_index)[:9],
                        name=call["name"],
                        arguments=_serialize_arguments(call.get("arguments", {})),
                    )
                    for call_index, call in enumerate(calls)
                ),
            )
        except (ValueError, KeyError, TypeError):
            return None


def _serialize_arguments(arguments: Any) -> str:
    # Some models, such as Granite, at times write the arguments as a string that contains JSON.
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _infer_response_template(tokenizer: Any) -> dict[str, Any] | None:
    """Return a response template if the chat template asks for tool calls in the Hermes format."""
    template = str(tokenizer.chat_template)
    if "<tool_call>" not in template or "<function=" in template:
        return None
    encoder = ChatEncoder(tokenizer)
    messages = [Message(role="user")]
    history, prompt = (encoder.render_messages(messages, (), flag) for flag in (False, True))
    assistant_header = prompt.removeprefix(history).partition("<think>")[0]
    return {"defaults": {}, "start_anchor": assistant_header, "fields": _HERMES_FIELDS}
