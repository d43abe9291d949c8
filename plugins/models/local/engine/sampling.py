"""Samples the next token of every sequence in a batch, each with its own random generator."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from si2ca._plugins.models.local.engine.sequences import GenerationSequence


def sample_next_tokens(logits_by_sequence: Mapping[GenerationSequence, torch.Tensor]) -> None:
    """Append a token to each sequence, given its logits of shape (1, vocabulary size)."""
    groups = defaultdict[tuple[float, int, float, int], list[GenerationSequence]](list)
    for sequence in logits_by_sequence:
        request = sequence.request
        parameters = (request.temperature, request.top_k or 0, request.top_p, request.top_logprobs)
        groups[parameters].append(sequence)
    for (temperature, top_k, top_p, logprob_count), sequences in groups.items():
        logits = torch.cat([logits_by_sequence[sequence] for sequence in sequences]).float()
        quantiles = torch.tensor([[1 - sequence.random.random()] for sequence in sequences])
        tokens = _select_tokens(
            _apply_constraints(sequences, logits),
            quantiles.to(logits.device),
            temperature,
            top_k,
            top_p,
        )
        if logprob_count:
            _record_alternatives(sequences, logits, tokens, logprob_count)
        for sequence, token in zip(sequences, tokens.tolist(), strict=True):
            sequence.append_token(token)


def _apply_constraints(
    sequences: Sequence[GenerationSequence], logits: torch.Tensor
) -> torch.Tensor:
    """Return the logits with negative infinity for each token that a JSON schema forbids."""
    if not any(sequence.constraint for sequence in sequences):
        return logits
    is_forbidden = torch.zeros(logits.shape, dtype=torch.bool)
    for row, sequence in zip(is_forbidden, sequences, strict=True):
        if sequence.constraint:
            row.copy_(sequence.constraint.compute_forbidden_mask()[: len(row)])
    return logits.masked_fill(is_forbidden.to(logits.device), -torch.inf)


def _record_alternatives(
    sequences: Sequence[GenerationSequence], logits: torch.Tensor, tokens: torch.Tensor, count: int
) -> None:
    """Record the log probabilities of the `count` most likely tokens and of the sampled one."""
    ids = torch.cat([logits.topk(min(count, logits.shape[1])).indices, tokens[:, None]], 1)
    logprobs = logits.log_softmax(1).gather(1, ids)
    for sequence, row_ids, row in zip(sequences, ids.tolist(), logprobs.tolist(), strict=True):
        sequence.alternatives.append(list(zip(row_ids, row, strict=True)))


def _select_tokens(
    logits: torch.Tensor, quantiles: torch.Tensor, temperature: float, top_k: int, top_p: float
) -> torch.Tensor:
    """Return each row's token at its quantile of the temperature, top-k and top-p distribution."""
    if temperature < 1e-5:  # Dividing by a smaller value could overflow.
        return logits.argmax(1)
    ids = None
    if 0 < top_k < logits.shape[1]:
        logits, ids = logits.topk(top_k)
    probabilities = (logits / temperature).softmax(1)
    if top_p < 1:
        # The tokens below this bound sum to less than 1 - top_p, so they need no sorting.
        bound = (1 - top_p) / probabilities.shape[1] / 2
        probabilities, order = probabilities.topk(int((probabilities >= bound).sum(1).max()))
        probabilities[:, 1:] *= probabilities.cumsum(1)[:, :-1] < top_p
        ids = order if ids is None else ids.gather(1, order)
    cumulative = probabilities.cumsum(1)
    indices = torch.searchsorted(cumulative, cumulative[:, -1:] * quantiles)
    return (indices if ids is None else ids.gather(1, indices))[:, 0]
