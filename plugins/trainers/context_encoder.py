"""Encodes the prompts and observations of a multi-turn episode, without its sampled replies."""

import secrets
from collections.abc import Collection, Sequence
from typing import Any

from si2ca._plugins.trainers.loss_masks import compile_stop_pattern
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Message, Request
from si2ca.core.training.chat_template import ChatEncoder
from si2ca.core.training.token_trajectory import TokenTrajectory


class ContextEncoder:
    """Encodes what a request adds to a trajectory: the first prompt, or the latest observation."""

    def __init__(self, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        self.stop_token_ids = frozenset(stop_token_ids)
        self._encoder = ChatEncoder(tokenizer)
        self._stop_pattern = compile_stop_pattern(tokenizer, stop_token_ids)
        # A random marker cannot occur in a task or an observation.
        self._marker = secrets.token_hex(16)

    def encode_context(self, request: Request, trajectory: TokenTrajectory) -> list[int]:
        """Return the ids between the end of `trajectory` and the reply to `request`."""
        if not trajectory.prompt_ids:
            return self._encoder.encode_prompt(request.messages, request.tools)
        stop, text = self._render_observation(request)
        # Starting at the stop token gives the ids that the text has inside a conversation.
        ids = self._encoder.encode_text(stop + text)
        has_stopped = trajectory.completion_ids[-1] in self.stop_token_ids
        return ids[len(self._encoder.encode_text(stop)) :] if has_stopped else ids

    def _render_observation(self, request: Request) -> tuple[str, str]:
        """Return the stop token after the last reply, and the text from there to the next reply.

        A marker replaces the reply, and earlier turns are omitted, so the result is the same even
        if the template rewrites history.
        """
        messages, marker = request.messages, self._marker
        reply_indices = [i for i, message in enumerate(messages) if message.role == "assistant"]
        reply, responses = messages[reply_indices[-1]], messages[reply_indices[-1] + 1 :]
        marked_reply = Message(
            role="assistant",
            content="" if reply.tool_calls else marker,
            tool_calls=tuple(
                call.replace(arguments=f'{{"command": "{marker}"}}') for call in reply.tool_calls
            ),
        )

        def render_after_reply(responses: Sequence[Message]) -> str:
            text = self._encoder.render_messages(
                (*messages[: reply_indices[0]], marked_reply, *responses),
                request.tools,
                add_generation_prompt=True,
            )
            if marker not in text:
                name = self._encoder.tokenizer.name_or_path
                raise BadInput(f"the chat template of {name} omits earlier replies or tool calls")
            return text.rpartition(marker)[2]

        text = render_after_reply(responses)
        response_marker = marker[::-1]
        # A stop token that follows the first response ends that response, and not the reply.
        separator = render_after_reply(
            [response.replace(content=response_marker) for response in responses]
        ).partition(response_marker)[0]
        if match := self._stop_pattern.search(text, 0, len(separator)):
            return match[0], text[match.end() :]
        return "", text
