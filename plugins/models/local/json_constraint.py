"""Constrained decoding: restricts a reply to the tokens that a JSON schema allows."""

from collections.abc import Collection
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from si2ca.core.errors import BadInput


class JsonConstraint:
    """The state of one reply in the grammar of a JSON schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "JsonConstraint":
        return JsonConstraint(self._matcher.deep_copy())

    def compute_forbidden_mask(self) -> torch.Tensor:
        """Return, for each token in the vocabulary, whether it cannot come next."""
        bias = bytearray(self._matcher.compute_logit_bias())
        return torch.frombuffer(bias, dtype=torch.uint8) == 0

    def consume_token(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def check_state(self) -> None:
        """Raise `BadInput` if the schema is invalid, or the text so far does not match it."""
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise BadInput(f"local: cannot enforce json_schema: {cause}")


class SchemaCompiler:
    """Compiles JSON schemas for one vocabulary."""

    def __init__(
        self, tokenizer: Any, vocabulary_size: int, stop_token_ids: Collection[int]
    ) -> None:
        self._tokenizer = from_tokenizer(
            tokenizer, max(vocabulary_size, len(tokenizer)), sorted(stop_token_ids)
        )

    def compile_schema(self, schema: dict[str, Any], prefill: str) -> JsonConstraint:
        """Return the constraint for text that continues `prefill`."""
        # Unbounded whitespace would let a weak model fill `max_tokens` with blank lines.
        grammar = LLMatcher.grammar_from_json_schema(
            schema,
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.consume_tokens(self._tokenizer.tokenize_str(prefill))
        constraint = JsonConstraint(matcher)
        constraint.check_state()
        return constraint
