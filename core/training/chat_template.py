"""Renders conversations with a transformers chat template and converts them to token ids."""

import json
import re
from collections.abc import Sequence
from typing import Any

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Message, ToolCall

# Unicode noncharacters, inserted into special-token text that occurs in a message so that it is
# tokenized as ordinary text.
_ESCAPE_MARKER = "\ufdd0\ufdd1"


def to_template_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert messages to `apply_chat_template` input, with tool arguments as objects."""
    tool_names_by_id: dict[str, str] = {}
    entries = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            # Model families use different keys for reasoning.
            entry["reasoning_content"] = entry["thinking"] = message.reasoning
        if message.tool_calls:
            entry["tool_calls"] = [_to_template_call(call) for call in message.tool_calls]
            tool_names_by_id |= {call.id: call.name for call in message.tool_calls}
        if message.tool_call_id is not None:
            entry["tool_call_id"] = message.tool_call_id
            entry["name"] = tool_names_by_id.get(message.tool_call_id, "")
        entries.append(entry)
    return entries


def _to_template_call(call: ToolCall) -> dict[str, Any]:
    if (arguments := call.parse_arguments()) is None:
        # Templates need an object. Wrap invalid JSON, so that the model still sees its output.
        arguments = {"arguments": call.arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _inline_structured_fields(entry: dict[str, Any]) -> dict[str, Any]:
    """Write a template message's reasoning and tool calls into its content, in Hermes format."""
    reasoning = entry.get("reasoning_content")
    parts = [
        f"<think>\n{reasoning}\n</think>" if reasoning else "",
        entry["content"],
        *(
            f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
            for call in entry.get("tool_calls", ())
        ),
    ]
    return {"role": entry["role"], "content": "\n".join(filter(None, parts))}


class ChatEncoder:
    """Converts conversations to token ids. Only the template can produce a special token.

    `thinking` turns the template's reasoning mode on or off. None keeps its default.
    """

    def __init__(self, tokenizer: Any, thinking: bool | None = None) -> None:
        if not tokenizer.chat_template:
            raise BadInput(
                f"{tokenizer.name_or_path} has no chat template: use an instruction-tuned model"
            )
        self.tokenizer = tokenizer
        # Model families use different variables for the reasoning mode.
        self._template_variables = (
            {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        )
        # Some templates, such as SmolLM3's, ask for tool calls but render only `content`.
        template = str(tokenizer.chat_template)
        self._renders_only_content = "<tool_call>" in template and "tool_calls" not in template
        self._special_token_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        longest_first = sorted(self._special_token_ids, key=len, reverse=True)
        self._special_token_pattern = re.compile(
            f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"
        )

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = (), prefill: str = ""
    ) -> list[int]:
        """Return the token ids that precede the assistant's next reply, including `prefill`."""
        return self.encode_text(
            self.render_messages(messages, tools, add_generation_prompt=True)
            + self._escape_special_tokens(prefill)
        )

    def encode_conversation(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()
    ) -> list[int]:
        """Return the token ids of `messages`, without a generation prompt."""
        return self.encode_text(self.render_messages(messages, tools, add_generation_prompt=False))

    def render_messages(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        add_generation_prompt: bool,
    ) -> str:
        """Apply the chat template, and return escaped text for `encode_text`."""
        from jinja2 import TemplateError

        entries = self._escape_special_tokens(to_template_messages(messages))
        if self._renders_only_content:
            entries = list(map(_inline_structured_fields, entries))
        try:
            text: str = self.tokenizer.apply_chat_template(
                entries,
                tools=self._escape_special_tokens(list(tools)) or None,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._template_variables,
            )
        except TemplateError as error:
            name = self.tokenizer.name_or_path
            raise BadInput(f"the chat template of {name} rejected the messages: {error}") from error
        return text

    def _escape_special_tokens(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_token_pattern.sub(
                lambda match: match[0][0] + _ESCAPE_MARKER + match[0][1:], value
            )
        if isinstance(value, list):
            return [self._escape_special_tokens(item) for item in value]
        if isinstance(value, dict):
            return {
                self._escape_special_tokens(key): self._escape_special_tokens(item)
                for key, item in value.items()
            }
        return value

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of text returned by `render_messages`."""
        if _ESCAPE_MARKER not in text:
            return self._tokenize_text(text, split_special_tokens=False)
        ids = []
        for piece in self._special_token_pattern.split(text):
            if piece in self._special_token_ids:
                ids.append(self._special_token_ids[piece])
            else:
                ids += self._tokenize_text(
                    piece.replace(_ESCAPE_MARKER, ""), split_special_tokens=True
                )
        return ids

    def _tokenize_text(self, text: str, split_special_tokens: bool) -> list[int]:
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids
