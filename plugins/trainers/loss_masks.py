"""Converts a conversation to token sequences with loss only on the assistant's output.

The chat template's `generation` markers are not used. Instead, each reply follows the exact prompt
that the policy received. Replies are in one sequence as long as each prompt extends the previous
text. A new sequence starts where the template rewrites history, for example to strip reasoning.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Message
from si2ca.core.text.prefixes import get_common_prefix_length
from si2ca.core.training.chat_template import ChatEncoder
from si2ca.core.training.conversations import Conversation

IGNORE_INDEX = -100

_PLACEHOLDER_REPLY = Message(role="assistant", content="\ufdd2")
_OPEN_THINK_TAG = re.compile(r"<think>\s*\Z")


@dataclass
class LabeledSequence:
    """Token ids and their labels. A label is the token id, or `IGNORE_INDEX` for no loss."""

    input_ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)


class _RenderedTurn(NamedTuple):
    context: str
    """The text between the previous stop token of the same sequence, if any, and the reply."""
    reply: str
    stop: str
    starts_sequence: bool


class LossMaskBuilder:
    """Labels conversations for one tokenizer. `stop_token_ids` are the ids that end a reply."""

    def __init__(self, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        self._encoder = ChatEncoder(tokenizer)
        self._model_name = tokenizer.name_or_path
        self._eos_token: str = tokenizer.eos_token
        self._stop_pattern = compile_stop_pattern(tokenizer, stop_token_ids)
        self.shortened_reply_count = 0
        """Replies from which the template omitted reasoning, or text next to a tool call."""

    def label_conversation(self, conversation: Conversation) -> list[LabeledSequence]:
        """Return sequences in which each assistant reply is labeled exactly once."""
        reply_indices = [
            index
            for index, message in enumerate(conversation.messages)
            if message.role == "assistant"
        ]
        turns = self._render_turns_separately(conversation, reply_indices) or self._render_turns(
            conversation, reply_indices
        )
        sequences: list[LabeledSequence] = []
        previous_stop = ""
        for index, turn in zip(reply_indices, turns, strict=True):
            self._check_reply(conversation, conversation.messages[index], turn.reply)
            if turn.starts_sequence:
                sequences.append(LabeledSequence())
                previous_stop = ""
            self._append_turn(sequences[-1], previous_stop, turn.context, turn.reply + turn.stop)
            previous_stop = turn.stop
        return sequences

    def _render_turns(
        self, conversation: Conversation, reply_indices: list[int]
    ) -> Iterator[_RenderedTurn]:
        """Render each reply after its whole history. The time is quadratic in the turns."""
        text = ""
        prompt = self._render_prompt(conversation, reply_indices[0])
        for index, next_index in zip(reply_indices, [*reply_indices[1:], None], strict=True):
            if not prompt.startswith(text):
                text = ""
            next_prompt = self._render_prompt(conversation, next_index) if next_index else ""
            reply, stop = self._render_reply(conversation, index, prompt, next_prompt)
            yield _RenderedTurn(prompt[len(text) :], reply, stop, starts_sequence=not text)
            text, prompt = prompt + reply + stop, next_prompt

    def _render_turns_separately(
        self, conversation: Conversation, reply_indices: list[int]
    ) -> list[_RenderedTurn] | None:
        """Render each turn directly after the first prompt. The time is linear in the turns.

        Returns:
            None unless the turns add up to the true prompt of the last reply.
        """
        messages, first_index = conversation.messages, reply_indices[0]
        context = first_prompt = self._render_prompt(conversation, first_index)
        turns: list[_RenderedTurn] = []
        for index, next_index in pairwise(reply_indices):
            excerpt = conversation.replace(
                messages=messages[:first_index] + messages[index:next_index]
            )
            next_prompt = self._render_prompt(excerpt, len(excerpt.messages))
            reply, stop = self._render_reply(excerpt, first_index, first_prompt, next_prompt)
            if not next_prompt.startswith(text := first_prompt + reply + stop):
                return None
            turns.append(_RenderedTurn(context, reply, stop, starts_sequence=not turns))
            context = next_prompt[len(text) :]
        prompt = self._render_prompt(conversation, reply_indices[-1]) if turns else first_prompt
        if prompt != "".join(turn.context + turn.reply + turn.stop for turn in turns) + context:
            return None
        reply, stop = self._render_reply(conversation, reply_indices[-1], prompt, "")
        return [*turns, _RenderedTurn(context, reply, stop, starts_sequence=not turns)]

    def _render_prompt(self, conversation: Conversation, index: int) -> str:
        return self._encoder.render_messages(
            conversation.messages[:index], conversation.tools, add_generation_prompt=True
        )

    def _render_with_reply(self, conversation: Conversation, index: int, reply: Message) -> str:
        return self._encoder.render_messages(
            (*conversation.messages[:index], reply), conversation.tools, add_generation_prompt=False
        )

    def _render_reply(
        self, conversation: Conversation, index: int, prompt: str, next_prompt: str
    ) -> tuple[str, str]:
        """Return the text that the model should generate after `prompt`, and its stop token."""
        message = conversation.messages[index]
        full_text = self._render_with_reply(conversation, index, message)
        if full_text.startswith(prompt):
            reply = full_text[len(prompt) :]
        else:
            # The template renders the header of a finished turn differently from its prompt.
            placeholder_text = self._render_with_reply(conversation, index, _PLACEHOLDER_REPLY)
            reply = full_text[get_common_prefix_length(full_text, placeholder_text) :]
            if _OPEN_THINK_TAG.search(prompt) and "</think>" not in reply:
                inline_reasoning = message.content.rpartition("</think>")[0].removeprefix("<think>")
                reply = f"{message.reasoning or inline_reasoning.strip()}\n</think>\n\n{reply}"
        if stop_match := self._stop_pattern.search(reply):
            reply, stop_token = reply[: stop_match.start()], stop_match[0]
        else:
            # Some models end a turn with the role token of the next message.
            is_prefix_of_next = next_prompt.startswith(prompt + reply)
            stop_match = (
                self._stop_pattern.match(next_prompt, len(prompt + reply))
                if is_prefix_of_next
                else None
            )
            stop_token = stop_match[0] if stop_match else self._eos_token
        return reply, stop_token

    def _check_reply(self, conversation: Conversation, message: Message, reply: str) -> None:
        reply_characters = _remove_non_word_characters(reply)
        # Compare part by part, because templates that extract reasoning may reformat the content.
        has_text = all(
            _remove_non_word_characters(part) in reply_characters
            for part in re.split("</?think>", message.content)
        )
        calls = message.tool_calls
        if not (all(call.name in reply for call in calls) if calls else has_text):
            omitted_part = "a tool call" if calls else "the text"
            raise BadInput(
                f"the chat template of {self._model_name} omits {omitted_part} "
                f"from a reply in {conversation.id}"
                + ("; curate with --tool-calls fenced" if calls else "")
            )
        self.shortened_reply_count += not (
            has_text and _remove_non_word_characters(message.reasoning or "") in reply_characters
        )

    def _append_turn(
        self, sequence: LabeledSequence, previous_stop: str, context: str, reply: str
    ) -> None:
        # No merge crosses a special token, so starting at the previous stop token gives the
        # same ids as tokenizing the full sequence.
        context_ids = self._encoder.encode_text(previous_stop + context)
        ids = self._encoder.encode_text(previous_stop + context + reply)
        start = get_common_prefix_length(context_ids, ids)
        overlap_length = len(self._encoder.encode_text(previous_stop))
        sequence.input_ids += ids[overlap_length:]
        sequence.labels += [IGNORE_INDEX] * (start - overlap_length) + ids[start:]


def compile_stop_pattern(tokenizer: Any, stop_token_ids: Collection[int]) -> re.Pattern[str]:
    """Return a pattern that matches the text of any stop token."""
    stop_tokens = tokenizer.convert_ids_to_tokens(list(stop_token_ids))
    return re.compile("|".join(map(re.escape, sorted(stop_tokens, key=len, reverse=True))))


def _remove_non_word_characters(text: str) -> str:
    return re.sub(r"\W+", "", text)
