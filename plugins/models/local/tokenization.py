"""Converts requests to token sequences, and finished sequences to replies."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from si2ca._plugins.model_loading import get_context_size, get_stop_token_ids
from si2ca._plugins.models.local.engine.sequences import GenerationSequence, ScoringSequence
from si2ca._plugins.models.local.json_constraint import SchemaCompiler
from si2ca._plugins.reply_decoding import ReplyDecoder
from si2ca.core.errors import ContextOverflow
from si2ca.core.interfaces.model import Message, Reply, Request, Token
from si2ca.core.interfaces.usage import Usage
from si2ca.core.text.prefixes import get_common_prefix_length
from si2ca.core.training.chat_template import ChatEncoder


class RequestCodec:
    """Encodes requests and decodes replies for one model."""

    def __init__(self, model: Any, tokenizer: Any, thinking: bool | None = None) -> None:
        self._tokenizer = tokenizer
        self._encoder = ChatEncoder(tokenizer, thinking)
        self._direct_encoder = ChatEncoder(tokenizer, thinking=False)
        self._thinking = thinking
        self._vocabulary_size: int = model.config.get_text_config().vocab_size
        self.context_size = get_context_size(model, tokenizer)
        self._stop_token_ids = get_stop_token_ids(model, tokenizer)
        self._decoder = ReplyDecoder(model, tokenizer)
        self.parses_tools = self._decoder.parses_tools

    def encode_generation(
        self, request: Request, sample_indices: range
    ) -> list[GenerationSequence]:
        """Return one sequence to generate for each sample index."""
        # A schema or a prefill fixes the start of the reply, which leaves no room for reasoning.
        is_direct = request.json_schema is not None or (request.prefill and not self._thinking)
        encoder = self._direct_encoder if is_direct else self._encoder
        prompt = encoder.encode_prompt(request.messages, request.tools, request.prefill)
        self._check_context_size(len(prompt) + 1)
        remaining_tokens = self.context_size - len(prompt)
        sequences = [
            GenerationSequence(
                prompt, request, sample_index, self._stop_token_ids, remaining_tokens
            )
            for sample_index in sample_indices
        ]
        if request.json_schema is not None:
            constraint = self._schema_compiler.compile_schema(request.json_schema, request.prefill)
            for sequence in sequences:
                sequence.constraint = constraint.copy()
        return sequences

    @cached_property
    def _schema_compiler(self) -> SchemaCompiler:
        return SchemaCompiler(self._tokenizer, self._vocabulary_size, self._stop_token_ids)

    def encode_scoring(self, request: Request, replies: Sequence[Message]) -> list[ScoringSequence]:
        """Return one sequence to score for each reply."""
        prompt = self._encoder.encode_prompt(request.messages, request.tools, request.prefill)
        sequences = []
        for reply in replies:
            full_reply = reply.replace(content=request.prefill + reply.content)
            tokens = self._encoder.encode_conversation(
                (*request.messages, full_reply), request.tools
            )
            start = min(get_common_prefix_length(prompt, tokens), len(tokens) - 1)
            # Exclude what the template appends after the stop token: the model never generates it.
            ends = [
                index + 1
                for index in range(start, len(tokens))
                if tokens[index] in self._stop_token_ids
            ]
            tokens = tokens[: min(ends, default=None)]
            self._check_context_size(len(tokens))
            sequences.append(ScoringSequence(tokens, start))
        return sequences

    def _check_context_size(self, token_count: int) -> None:
        if token_count > self.context_size:
            raise ContextOverflow(
                f"{token_count} tokens exceed the model's context size of {self.context_size}"
            )

    def decode_reply(
        self, request: Request, sequence: GenerationSequence, cached_token_count: int
    ) -> Reply:
        """Convert a finished sequence to a reply."""
        if sequence.constraint:
            sequence.constraint.check_state()
        prompt = sequence.tokens[: -len(sequence.reply_tokens)]
        stopped = sequence.reply_tokens[-1] in self._stop_token_ids
        content_ids = sequence.reply_tokens[:-1] if stopped else sequence.reply_tokens
        message = self._decoder.decode_message(request, prompt, content_ids)
        stop_reason = "tool_calls" if message.tool_calls else "stop"
        return Reply(
            message=message,
            finish_reason=stop_reason if stopped else "length",
            usage=Usage(
                prompt=len(prompt), cached=cached_token_count, generated=len(sequence.reply_tokens)
            ),
            tokens=tuple(map(self._decode_token, sequence.reply_tokens, sequence.alternatives)),
        )

    def _decode_token(self, token_id: int, alternatives: list[tuple[int, float]]) -> Token:
        logprobs: dict[str, float] = {}
        for token, logprob in alternatives:
            logprobs.setdefault(self._tokenizer.decode([token]), logprob)
        return Token(text=self._tokenizer.decode([token_id]), alternatives=logprobs)
