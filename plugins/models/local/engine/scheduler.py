"""Continuous batching: sequences enter and leave the batch between forward passes."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress

import torch

from si2ca._plugins.models.local.engine.runners import ModelRunner
from si2ca._plugins.models.local.engine.sampling import sample_next_tokens
from si2ca._plugins.models.local.engine.sequences import (
    BatchSequence,
    GenerationSequence,
    ScoringSequence,
    merge_duplicates,
)
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.text.prefixes import get_common_prefix_length

MIN_SHARED_PREFIX_TOKENS = 16
"""A sequence waits for another to compute their common prefix if that saves this many tokens."""


class BatchScheduler:
    """Runs sequences to completion in one thread. Any thread may call `add_sequences`."""

    def __init__(self, runner: ModelRunner, max_batch_size: int) -> None:
        self._runner = runner
        self._max_batch_size = max_batch_size
        self._incoming = deque[Sequence[BatchSequence]]()
        self._waiting: list[BatchSequence] = []
        self._running: list[BatchSequence] = []
        self._cache_full = False
        self.stopped = False

    def add_sequences(self, sequences: Sequence[BatchSequence]) -> None:
        """Queue the sequences of one request."""
        self._incoming.append(sequences)

    def run_until_idle(self) -> None:
        """Run steps until every sequence has finished."""
        with torch.inference_mode():
            while self._incoming or self._waiting or self._running:
                try:
                    self._run_step()
                except Exception as error:
                    # Propagate errors such as out-of-memory to the callers, which would hang.
                    failure = InfrastructureError(f"the local model failed: {error}")
                    failure.__cause__ = error
                    for sequence in list(self._running or self._waiting):
                        self._finish_sequence(sequence, failure)

    def _run_step(self) -> None:
        while self._incoming:
            self._waiting += merge_duplicates(self._incoming.popleft())
        for sequence in self._running + self._waiting:
            if self.stopped or sequence.future.cancelled():
                self._finish_sequence(sequence, InfrastructureError("the local model was closed"))
        self._reserve_decode_capacity()
        self._admit_sequences()
        token_counts = self._plan_step()
        if not token_counts:
            return
        next_logits: dict[GenerationSequence, torch.Tensor] = {}
        for sequence, logits in self._runner.forward(token_counts).items():
            sequence.computed_count += token_counts[sequence]
            if not len(logits):
                continue
            for member in (sequence, *sequence.duplicates):
                member.next_logits_position = sequence.computed_count
                member.cache_hit_count = sequence.cache_hit_count
                if isinstance(member, GenerationSequence):
                    next_logits[member] = logits
                elif isinstance(member, ScoringSequence):
                    member.consume_logits(logits)
        sample_next_tokens(next_logits)
        for sequence in token_counts:
            if sequence.duplicates:
                self._split_duplicates(sequence)
            if sequence.finished:
                self._finish_sequence(sequence)

    def _split_duplicates(self, sequence: BatchSequence) -> None:
        """Schedule separately the duplicates that have just sampled a different token."""
        diverged = [
            other for other in sequence.duplicates if other.tokens[-1] != sequence.tokens[-1]
        ]
        if not diverged:
            return
        sequence.duplicates = [other for other in sequence.duplicates if other not in diverged]
        self._runner.share_prefix(sequence)
        for other in merge_duplicates(diverged):
            self._waiting.insert(0, other)
            if other.finished:
                self._finish_sequence(other)

    def _reserve_decode_capacity(self) -> None:
        """Reserve cache for each running sequence's next token, preempting the newest if needed."""
        for sequence in list(self._running):
            while sequence in self._running and not self._runner.reserve_cache(sequence):
                newest = self._running.pop()
                self._runner.release_cache(newest)
                self._waiting.insert(0, newest)
                self._cache_full = True

    def _admit_sequences(self) -> None:
        # A full cache gains capacity only when a sequence finishes. Retrying earlier would
        # evict cached prefixes for nothing.
        if self._cache_full and self._running:
            return
        for sequence in self._waiting[: self._max_batch_size]:
            prefilling = [other for other in self._running if other.pending_count > 1]
            backlog = sum(other.pending_count for other in prefilling)
            if (
                len(self._running) >= self._max_batch_size
                or backlog >= self._runner.max_prefill_tokens
            ):
                return
            prefix = sequence.tokens[: sequence.next_logits_position]
            pending_prefix_length = max(
                (get_common_prefix_length(prefix, other.tokens) for other in prefilling), default=0
            )
            if (
                pending_prefix_length
                >= self._runner.count_cached_tokens(sequence) + MIN_SHARED_PREFIX_TOKENS
            ):
                continue
            if self._runner.reserve_cache(sequence):
                self._waiting.remove(sequence)
                self._running.append(sequence)
                sequence.cache_hit_count = (
                    sequence.computed_count
                    if sequence.cache_hit_count is None
                    else sequence.cache_hit_count
                )
            elif self._running:
                self._cache_full = True
                return
            else:
                token_count = len(sequence.tokens)
                self._finish_sequence(
                    sequence,
                    BadInput(f"local: {token_count} tokens exceed the cache; increase cache_gb"),
                )

    def _plan_step(self) -> dict[BatchSequence, int]:
        """Return how many tokens of each sequence to compute in the next forward pass."""
        token_counts = {}
        budget = self._runner.max_prefill_tokens
        for sequence in self._running:
            if sequence.pending_count == 1:
                token_counts[sequence] = 1
            elif budget:
                token_counts[sequence] = min(sequence.pending_count, budget)
                budget -= token_counts[sequence]
        return token_counts

    def _finish_sequence(self, sequence: BatchSequence, error: Exception | None = None) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            self._runner.release_cache(sequence)
            self._cache_full = False
        else:
            self._waiting.remove(sequence)
        for member in (sequence, *sequence.duplicates):
            with suppress(InvalidStateError):  # The future was canceled.
                if error:
                    member.future.set_exception(error)
                else:
                    member.future.set_result(None)
