"""Attention over a paged key-value cache, for sequences concatenated without padding."""

from collections.abc import Sequence
from functools import cache as memoize
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from si2ca._plugins.models.local.engine.page_allocator import PAGE_TOKENS, count_pages


class SequenceSpan(NamedTuple):
    """The positions of one sequence that a step computes, and the sequence's pages."""

    start: int
    end: int
    pages: list[int]


class LayerCache(NamedTuple):
    """One layer's cached keys and values, and its attention parameters."""

    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int | None


class KeyValueCache:
    """The keys and values of every layer, in pages."""

    def __init__(self, model: Any, size_bytes: float, key_dtype: torch.dtype) -> None:
        config = model.config
        self.head_count: int = config.num_attention_heads
        self.kv_head_count: int = config.num_key_value_heads
        self.head_dim: int = (
            getattr(config, "head_dim", None) or config.hidden_size // self.head_count
        )
        layer_count = config.num_hidden_layers
        page_bytes = (
            layer_count
            * self.kv_head_count
            * PAGE_TOKENS
            * self.head_dim
            * (key_dtype.itemsize + model.dtype.itemsize)
        )
        self.page_count = int(size_bytes // page_bytes)
        shape = (layer_count, self.page_count, self.kv_head_count)
        self.keys = torch.empty(
            *shape, self.head_dim, PAGE_TOKENS, dtype=key_dtype, device=model.device
        )
        self.values = torch.empty(
            *shape, PAGE_TOKENS, self.head_dim, dtype=model.dtype, device=model.device
        )

    def write_layer(
        self,
        layer_index: int,
        pages: torch.Tensor,
        slots: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store each token's key and value, and return all keys and values of the layer."""
        keys, values = self.keys[layer_index], self.values[layer_index]
        keys[pages, :, :, slots] = key.to(keys.dtype)
        values[pages, :, slots] = value
        return keys, values

    def clear_page(self, page: int) -> None:
        """Zero a page. Unused slots are read with weight 0, which would still propagate a NaN."""
        self.keys[:, page] = 0
        self.values[:, page] = 0

    def copy_page(self, source_page: int, page: int) -> None:
        self.keys[:, page] = self.keys[:, source_page]
        self.values[:, page] = self.values[:, source_page]


class AttentionStep:
    """One forward pass over `spans`, in which single-token spans must come first."""

    def __init__(self, cache: KeyValueCache, spans: Sequence[SequenceSpan]) -> None:
        self._cache = cache
        device = cache.keys.device
        token_positions = [
            (span, position) for span in spans for position in range(span.start, span.end)
        ]
        self.positions = torch.tensor([position for _, position in token_positions], device=device)
        self._pages = torch.tensor(
            [span.pages[position // PAGE_TOKENS] for span, position in token_positions],
            device=device,
        )
        self._slots = self.positions % PAGE_TOKENS
        decode_spans = [span for span in spans if span.end - span.start == 1]
        self._groups: list[_DecodeAttention | _PrefillAttention] = (
            [_DecodeAttention(cache, decode_spans)] if decode_spans else []
        )
        self._groups += [_PrefillAttention(cache, span) for span in spans[len(decode_spans) :]]

    def compute_attention(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """Cache the new keys and values, then attend. Tensors are (tokens, heads, head_dim)."""
        keys, values = self._cache.write_layer(
            module.layer_idx, self._pages, self._slots, key, value
        )
        layer = LayerCache(keys, values, scale, window)
        queries = torch.split(query, [group.token_count for group in self._groups])
        return torch.cat(
            [
                group.compute_attention(group_query, layer)
                for group, group_query in zip(self._groups, queries, strict=True)
            ]
        )


def _build_mask(
    positions: torch.Tensor, key_count: int, dtype: torch.dtype, window: int | None
) -> Any:
    """Return the additive causal and sliding-window mask for queries at `positions`."""
    distances = positions[..., None] - torch.arange(key_count, device=positions.device)
    return torch.where((distances < 0) | (distances >= (window or key_count)), -torch.inf, 0.0).to(
        dtype
    )


class _DecodeAttention:
    """Attention for the sequences that each add one token.

    Both matrix products are weighted sums of cached vectors. `embedding_bag` computes such sums
    directly from the cache, without gathering pages, repeating heads or reading padding.
    """

    def __init__(self, cache: KeyValueCache, spans: Sequence[SequenceSpan]) -> None:
        self.token_count = len(spans)
        device = cache.keys.device
        max_page_count = count_pages(max(span.end for span in spans))
        page_table = torch.tensor(
            [(span.pages + [0] * max_page_count)[:max_page_count] for span in spans], device=device
        )
        positions = torch.tensor([[span.start] for span in spans], device=device)
        self._get_mask = memoize(
            partial(_build_mask, positions, max_page_count * PAGE_TOKENS, torch.float32)
        )

        # A block is the part of one page that one query head reads.
        is_page_visible = torch.arange(max_page_count, device=device) * PAGE_TOKENS <= positions
        is_block_used = is_page_visible[:, None].expand(-1, cache.head_count, -1)
        kv_head = torch.arange(cache.head_count, device=device) // (
            cache.head_count // cache.kv_head_count
        )
        blocks = (page_table[:, None] * cache.kv_head_count + kv_head[:, None])[is_block_used][
            :, None
        ]
        self._used_block_indices = is_block_used.flatten().nonzero()[:, 0]
        self._query_indices = self._used_block_indices // max_page_count
        self._key_bags = _build_bags(blocks, cache.head_dim, is_block_used.flatten())
        self._value_bags = _build_bags(blocks, PAGE_TOKENS, is_block_used.sum(-1).flatten())

    def compute_attention(self, query: torch.Tensor, layer: LayerCache) -> torch.Tensor:
        keys, values, scale, window = layer
        weights = (query.float() * scale).flatten(0, 1).index_select(0, self._query_indices)
        scores = _sum_bags(keys, self._key_bags, weights).view(*query.shape[:2], -1)
        probabilities = scores.add_(self._get_mask(window)).softmax(-1)
        probabilities = probabilities.view(-1, PAGE_TOKENS).index_select(
            0, self._used_block_indices
        )
        return _sum_bags(values, self._value_bags, probabilities.to(values.dtype)).view(query.shape)


def _build_bags(
    blocks: torch.Tensor, vectors_per_block: int, bag_sizes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `embedding_bag` indices and offsets for bags of `bag_sizes` blocks each."""
    indices = (
        blocks.int() * vectors_per_block
        + torch.arange(vectors_per_block, device=blocks.device).int()
    )
    starts = torch.nn.functional.pad(bag_sizes.cumsum(0), (1, 0)) * vectors_per_block
    return indices.flatten(), starts.int()


def _sum_bags(
    pages: torch.Tensor, bags: tuple[torch.Tensor, torch.Tensor], weights: torch.Tensor
) -> torch.Tensor:
    indices, starts = bags
    return embedding_bag(
        indices,
        pages.flatten(0, 2),
        starts,
        mode="sum",
        per_sample_weights=weights.flatten(),
        include_last_offset=True,
    )


class _PrefillAttention:
    """Attention for one sequence that adds several tokens."""

    def __init__(self, cache: KeyValueCache, span: SequenceSpan) -> None:
        self.token_count = span.end - span.start
        device = cache.keys.device
        self._end = span.end
        self._pages = torch.tensor(span.pages[: count_pages(span.end)], device=device)
        positions = torch.arange(span.start, span.end, device=device)
        self._get_mask = memoize(partial(_build_mask, positions, span.end, cache.values.dtype))

    def compute_attention(self, query: torch.Tensor, layer: LayerCache) -> torch.Tensor:
        keys, values, scale, window = layer
        keys = keys.index_select(0, self._pages).to(query.dtype).permute(1, 0, 3, 2).flatten(1, 2)
        values = values.index_select(0, self._pages).transpose(0, 1).flatten(1, 2)
        return scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            keys[None, :, : self._end].contiguous(),
            values[None, :, : self._end],
            attn_mask=self._get_mask(window),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def compute_paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float,
    step: AttentionStep,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls in each layer."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return step.compute_attention(module, query, key, value, scaling, sliding_window)[None], None
