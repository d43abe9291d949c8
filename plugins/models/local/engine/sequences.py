"""The sequences in a batch, for generating and for scoring replies."""

import math
import random
from collections.abc import Collection, Sequence
from concurrent.futures import Future

import torch

from si2ca._plugins.models.local.json_constraint import JsonConstraint
from si2ca.core.interfaces.model import Request


class BatchSequence:
    """Tokens to run through the model. Subclasses define how the logits are used."""

    def __init__(self, tokens: Sequence[int], first_logits_position: int) -> None:
        self.tokens = list(tokens)
        self.next_logits_position = first_logits_position
        """The first position whose logits are still needed."""
        self.computed_count = 0
        """The number of tokens whose keys and values are in the cache."""
        self.cache_hit_count: int | None = None
        """The number of tokens that were already cached when the sequence was first admitted."""
        self.duplicates: list[BatchSequence] = []
        """Samples of the same request with the same tokens so far, which reuse these logits."""
        self.finished = False
        self.future: Future[None] = Future()

    @property
    def pending_count(self) -> int:
        return len(self.tokens) - self.computed_count


class GenerationSequence(BatchSequence):
    """A reply being generated."""

    def __init__(
        self,
        prompt: Sequence[int],
        request: Request,
        sample_index: int,
        stop_token_ids: Collection[int],
        remaining_tokens: int,
    ) -> None:
        super().__init__(prompt, len(prompt) - 1)
        self.reply_tokens: list[int] = []
        self.alternatives: list[list[tuple[int, float]]] = []
        self.constraint: JsonConstraint | None = None
        self.request = request
        self.random = random.Random(request.get_sample_seed(sample_index))
        self._stop_token_ids = stop_token_ids
        self._max_reply_tokens = min(request.max_tokens, remaining_tokens)

    def append_token(self, token: int) -> None:
        if self.constraint:
            self.constraint.consume_token(token)
        self.reply_tokens.append(token)
        self.tokens.append(token)
        self.finished = (
            token in self._stop_token_ids or len(self.reply_tokens) >= self._max_reply_tokens
        )


class ScoringSequence(BatchSequence):
    """An existing reply, `tokens[start:]`, whose mean loss is being computed."""

    def __init__(self, tokens: Sequence[int], start: int) -> None:
        super().__init__(tokens[:-1], start - 1)
        self._targets = tokens[start:]
        self._losses: list[float] = []

    @property
    def loss(self) -> float:
        return math.fsum(self._losses) / len(self._losses)

    def consume_logits(self, logits: torch.Tensor) -> None:
        """Add the losses at consecutive positions, given their logits."""
        targets = self._targets[len(self._losses) :][: len(logits)]
        self._losses += torch.nn.functional.cross_entropy(
            logits.float(), torch.tensor(targets, device=logits.device), reduction="none"
        ).tolist()
        self.finished = len(self._losses) == len(self._targets)


def merge_duplicates(sequences: Sequence[BatchSequence]) -> list[BatchSequence]:
    """Return the sequences to compute, with equal samples of a request as their `duplicates`."""
    representatives: dict[object, BatchSequence] = {}
    for sequence in sequences:
        key = tuple(sequence.reply_tokens) if isinstance(sequence, GenerationSequence) else sequence
        if (representative := representatives.setdefault(key, sequence)) is not sequence:
            representative.duplicates.append(sequence)
    return list(representatives.values())
