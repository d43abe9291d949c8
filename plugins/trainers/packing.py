"""Concatenates sequences without padding, and probes whether a model and a device allow that."""

from collections.abc import Sequence
from typing import Any

import torch

from si2ca._plugins.trainers.loss_masks import IGNORE_INDEX

_MIN_PROBED_TOKENS = 256
# A float32 gradient, two AdamW moments, and one temporary or communication buffer.
_TRAINING_BYTES_PER_PARAMETER = 16
_USABLE_MEMORY_FRACTION = 0.8


def group_by_token_budget(
    lengths: Sequence[int], max_tokens: int, max_sequences: int, min_groups: int = 1
) -> list[list[int]]:
    """Group the indices of `lengths` by first-fit decreasing.

    Args:
        lengths: The number of tokens in each sequence.
        max_tokens: The maximum total length of a group. A longer sequence gets its own group.
        max_sequences: The maximum number of sequences in a group.
        min_groups: The minimum number of groups, at most `len(lengths)`.
    """
    groups: list[list[int]] = []
    token_counts: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        for group_index, group in enumerate(groups):
            if token_counts[group_index] + lengths[index] <= max_tokens and (
                len(group) < max_sequences
            ):
                group.append(index)
                token_counts[group_index] += lengths[index]
                break
        else:
            groups.append([index])
            token_counts.append(lengths[index])
    while len(groups) < min_groups:
        groups.append([max(groups, key=len).pop()])
    return groups


def pack_sequences(
    input_ids: Sequence[torch.Tensor], labels: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return model inputs in one row. transformers masks attention where the positions restart."""
    positions = torch.cat([torch.arange(len(ids), device=ids.device) for ids in input_ids])
    return {
        "input_ids": torch.cat(list(input_ids))[None],
        "labels": torch.cat(list(labels)).masked_fill(positions == 0, IGNORE_INDEX)[None],
        "position_ids": positions[None],
    }


def isolates_packed_sequences(model: Any) -> bool:
    """Return whether a packed sequence is independent of the one before it.

    This is false for recurrent and convolutional layers, and where attention ignores positions.
    """
    length = 4
    try:
        return not _compute_embedding_gradient(model, [length, length])[0, :length].any()
    except (TypeError, ValueError):  # The model does not accept `position_ids`.
        return False


def find_activation_capacity(model: Any, max_tokens: int) -> int:
    """Return how many tokens, up to `max_tokens`, fit a CUDA device without recomputation."""
    device = model.device
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    available_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    max_bytes = (
        _USABLE_MEMORY_FRACTION * available_bytes - _TRAINING_BYTES_PER_PARAMETER * trainable_count
    )

    def fits_memory(lengths: list[int]) -> bool:
        torch.cuda.reset_peak_memory_stats(device)
        try:
            _compute_embedding_gradient(model, lengths)
        except torch.OutOfMemoryError:
            return False
        return bool(torch.cuda.max_memory_allocated(device) <= max_bytes)

    token_count = max_tokens
    # One sequence and several use different attention kernels.
    while token_count >= _MIN_PROBED_TOKENS and not (
        fits_memory([token_count]) and fits_memory([token_count // 2] * 2)
    ):
        token_count //= 2
    torch.cuda.empty_cache()
    return token_count if token_count >= _MIN_PROBED_TOKENS else 0


def _compute_embedding_gradient(model: Any, lengths: list[int]) -> torch.Tensor:
    """Return the gradient of the last packed sequence's loss with respect to all embeddings."""
    embedding = model.get_input_embeddings()
    ids = torch.arange(sum(lengths), device=model.device) % embedding.weight.shape[0]
    inputs = pack_sequences(ids.split(lengths), ids.split(lengths))
    inputs["labels"][:, : sum(lengths[:-1])] = IGNORE_INDEX
    embeddings = []

    def record_embeddings(module: Any, arguments: Any, output: torch.Tensor) -> torch.Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with embedding.register_forward_hook(record_embeddings):
        loss = model(**inputs, fused_lm_head=True).loss
    return torch.autograd.grad(loss, embeddings[0])[0]
