"""Runs forward passes, either batched over a paged cache or one sequence at a time."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from si2ca._plugins.models.local.engine.page_allocator import (
    PAGE_TOKENS,
    PageAllocator,
    count_pages,
)
from si2ca._plugins.models.local.engine.paged_attention import (
    AttentionStep,
    KeyValueCache,
    SequenceSpan,
    compute_paged_attention,
)
from si2ca._plugins.models.local.engine.sequences import BatchSequence

PAGED_FAMILIES = frozenset(
    {"gemma", "gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "smollm3"}
    | {"granitemoehybrid", "qwen2", "qwen3", "qwen3_moe"}
)
"""Model types that mix tokens only through causal attention, with or without a sliding window."""
_ATTENTION_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})


class ModelRunner(Protocol):
    """Runs the model and manages the cached state of each sequence."""

    max_prefill_tokens: int
    """The maximum number of prompt tokens to compute in one step."""

    def count_cached_tokens(self, sequence: BatchSequence) -> int:
        """Return the length of the sequence's prefix that can be reused from the cache."""

    def reserve_cache(self, sequence: BatchSequence) -> bool:
        """Reserve cache for all of the sequence's tokens, and return whether that succeeded.

        On the first success, `sequence.computed_count` is set to the length of the reused prefix.
        """

    def forward(
        self, token_counts: Mapping[BatchSequence, int]
    ) -> dict[BatchSequence, torch.Tensor]:
        """Compute the next `token_counts[sequence]` tokens, and return the logits still needed."""

    def share_prefix(self, sequence: BatchSequence) -> None:
        """Make the computed tokens of a running sequence available to other sequences."""

    def release_cache(self, sequence: BatchSequence) -> None:
        """Release the cache reserved for the sequence."""


def supports_paged_attention(config: Any) -> bool:
    """Return whether `PagedRunner` gives the same results as the model's built-in attention."""
    if config.model_type not in PAGED_FAMILIES:
        return False
    # Only some models of a hybrid family have recurrent layers.
    if not set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYER_TYPES:
        return False
    rope_parameters = config.rope_parameters or {}
    rope_configs = [rope_parameters] if "rope_type" in rope_parameters else rope_parameters.values()
    rope_types = {rope_config["rope_type"] for rope_config in rope_configs}
    # These rotary embeddings depend on the longest sequence in the batch.
    return rope_types.isdisjoint({"dynamic", "longrope"})


class PagedRunner:
    """Runs all sequences in one forward pass. Sequences with a common prefix share pages."""

    def __init__(
        self, model: Any, cache_bytes: float, key_dtype: torch.dtype = torch.float32
    ) -> None:
        # `AttentionStep` computes scores in `key_dtype`: 16 bits are too imprecise for some models.
        AttentionInterface.register("si2ca", compute_paged_attention)
        model.set_attn_implementation("si2ca")
        self._model = model
        # Large enough to amortize reading the weights, and on a CPU small enough for its cache.
        self.max_prefill_tokens = 256 if model.device.type == "cpu" else 2048
        self._cache = KeyValueCache(model, cache_bytes, key_dtype)
        self._allocator = PageAllocator(self._cache.page_count)
        self._page_tables: dict[BatchSequence, list[int]] = {}

    def count_cached_tokens(self, sequence: BatchSequence) -> int:
        return self._allocator.find_prefix(sequence.tokens[: sequence.next_logits_position])[0]

    def reserve_cache(self, sequence: BatchSequence) -> bool:
        if sequence not in self._page_tables:
            return self._admit_sequence(sequence)
        new_pages = self._allocator.allocate_pages(
            count_pages(len(sequence.tokens)) - len(self._page_tables[sequence])
        )
        for page in new_pages or ():
            self._cache.clear_page(page)
            self._page_tables[sequence].append(page)
        return new_pages is not None

    def _admit_sequence(self, sequence: BatchSequence) -> bool:
        length, cached_pages = self._allocator.find_prefix(
            sequence.tokens[: sequence.next_logits_position]
        )
        full_pages = cached_pages[: length // PAGE_TOKENS]
        self._allocator.retain_pages(full_pages)
        new_pages = self._allocator.allocate_pages(
            count_pages(len(sequence.tokens)) - len(full_pages)
        )
        if new_pages is None:
            self._allocator.release_pages(full_pages)
            return False
        # Copy before clearing: eviction may have put the partially shared page in `new_pages`.
        partial_pages = cached_pages[len(full_pages) :]
        if partial_pages:
            self._cache.copy_page(partial_pages[0], new_pages[0])
        for page in new_pages[len(partial_pages) :]:
            self._cache.clear_page(page)
        self._page_tables[sequence] = full_pages + new_pages
        sequence.computed_count = length
        return True

    def forward(
        self, token_counts: Mapping[BatchSequence, int]
    ) -> dict[BatchSequence, torch.Tensor]:
        sequences = sorted(token_counts, key=token_counts.__getitem__)
        spans = [
            SequenceSpan(
                sequence.computed_count,
                sequence.computed_count + token_counts[sequence],
                self._page_tables[sequence],
            )
            for sequence in sequences
        ]
        tokens: list[int] = []
        logits_ranges: list[range] = []
        for sequence, span in zip(sequences, spans, strict=True):
            skipped_count = max(sequence.next_logits_position - span.start, 0)
            logits_ranges.append(
                range(len(tokens) + skipped_count, len(tokens) + token_counts[sequence])
            )
            tokens += sequence.tokens[span.start : span.end]
        logits = self.compute_logits(
            tokens, spans, [index for logits_range in logits_ranges for index in logits_range]
        )
        for sequence, span in zip(sequences, spans, strict=True):
            if token_counts[sequence] > 1:
                self._allocator.cache_prefix(sequence.tokens[: span.end], span.pages)
        logits_counts = [len(logits_range) for logits_range in logits_ranges]
        return dict(zip(sequences, torch.split(logits, logits_counts), strict=True))

    def compute_logits(
        self, tokens: list[int], spans: Sequence[SequenceSpan], logits_indices: list[int]
    ) -> torch.Tensor:
        """Run the concatenated `tokens` of `spans`, and return the logits at `logits_indices`."""
        to_tensor = partial(torch.tensor, dtype=torch.long, device=self._model.device)
        step = AttentionStep(self._cache, spans)
        return self.call_model(to_tensor(tokens), step, to_tensor(logits_indices))

    def call_model(
        self, tokens: torch.Tensor, step: Any, logits_to_keep: torch.Tensor | int
    ) -> torch.Tensor:
        """Run the model, with `step` providing the positions and the attention."""
        logits: torch.Tensor = self._model(
            input_ids=tokens[None],
            position_ids=step.positions[None],
            logits_to_keep=logits_to_keep,
            use_cache=False,
            step=step,
        ).logits[0]
        return logits

    def share_prefix(self, sequence: BatchSequence) -> None:
        self._allocator.cache_prefix(
            sequence.tokens[: sequence.computed_count], self._page_tables[sequence]
        )

    def release_cache(self, sequence: BatchSequence) -> None:
        self.share_prefix(sequence)
        self._allocator.release_pages(self._page_tables.pop(sequence))


class SequentialRunner:
    """Runs one sequence at a time with the model's built-in cache. Supports any architecture."""

    # Some recurrent layers do not support chunked prefill.
    max_prefill_tokens = sys.maxsize

    def __init__(self, model: Any) -> None:
        self._model = model
        self._sequence: BatchSequence | None = None
        self._state: dict[str, Any] = {}
        rope = getattr(model.config, "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self._original_context_size = (
            rope["original_max_position_embeddings"] if is_longrope else None
        )

    def count_cached_tokens(self, sequence: BatchSequence) -> int:
        return 0

    def reserve_cache(self, sequence: BatchSequence) -> bool:
        self._sequence = self._sequence or sequence
        return self._sequence is sequence

    def forward(
        self, token_counts: Mapping[BatchSequence, int]
    ) -> dict[BatchSequence, torch.Tensor]:
        ((sequence, token_count),) = token_counts.items()
        start = sequence.computed_count
        if start == self._original_context_size:
            # LongRoPE rescales all keys once the sequence exceeds the original context size.
            start, self._state = 0, {}
        logits_count = sequence.computed_count + token_count - sequence.next_logits_position
        output = self._model(
            input_ids=torch.tensor([sequence.tokens[start:]], device=self._model.device),
            logits_to_keep=logits_count,
            use_cache=True,
            **self._state,
        )
        self._state = {name: state for name, state in output.items() if name != "logits"}
        return {sequence: output.logits[0, -logits_count:]}

    def share_prefix(self, sequence: BatchSequence) -> None:
        pass

    def release_cache(self, sequence: BatchSequence) -> None:
        self._sequence, self._state = None, {}
