"""A Triton kernel that attends over the paged key-value cache in place, with an online softmax."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from si2ca._plugins.models.local.engine.page_allocator import PAGE_TOKENS
from si2ca._plugins.models.local.engine.paged_attention import KeyValueCache, SequenceSpan

_MIN_TILE_SIZE = 16
"""The smallest matrix dimension that `tl.dot` accepts."""
_PREFILL_TILE_ROWS = 64
_NO_WINDOW = 1 << 30


@triton.jit  # type: ignore[untyped-decorator]
def _attend_to_pages(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    outputs,
    tiles,
    page_tables,
    scale,
    window,
    kv_head_count: tl.constexpr,
    group_size: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    row_count: tl.constexpr,
    page_tokens: tl.constexpr,
):
    """Compute one tile of tokens, for the query heads that share one key-value head."""
    tile = tiles + tl.program_id(0) * 4
    first_token, token_count = tl.load(tile), tl.load(tile + 1)
    start, page_table = tl.load(tile + 2), page_tables + tl.load(tile + 3)
    kv_head = tl.program_id(1)
    rows, dims, slots = tl.arange(0, row_count), tl.arange(0, padded_dim), tl.arange(0, page_tokens)
    tokens = rows // group_size
    heads = ((first_token + tokens) * kv_head_count + kv_head) * group_size + rows % group_size
    offsets = heads[:, None] * head_dim + dims[None, :]
    is_used = (tokens < token_count)[:, None] & (dims < head_dim)[None, :]
    query = tl.load(queries + offsets, mask=is_used, other=0.0)

    max_score = tl.full([row_count], -1e30, tl.float32)
    weight_sum = tl.zeros([row_count], tl.float32)
    output = tl.zeros([row_count, padded_dim], tl.float32)
    first_page = tl.maximum(start - window + 1, 0) // page_tokens
    for index in range(first_page, tl.cdiv(start + token_count, page_tokens)):
        page = tl.load(page_table + index).to(tl.int64)
        base = (page * kv_head_count + kv_head) * (head_dim * page_tokens)
        key_offsets = dims[:, None] * page_tokens + slots[None, :]
        key = tl.load(keys + base + key_offsets, mask=dims[:, None] < head_dim, other=0.0)
        value_offsets = slots[:, None] * head_dim + dims[None, :]
        value = tl.load(values + base + value_offsets, mask=dims[None, :] < head_dim, other=0.0)
        distances = (start + tokens)[:, None] - (index * page_tokens + slots)[None, :]
        scores = tl.dot(query, key, input_precision="ieee") * scale
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        decay = tl.exp(max_score - new_max_score)
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.dot(
            weights.to(value.dtype), value, input_precision="ieee"
        )
        max_score = new_max_score
    tl.store(outputs + offsets, (output / weight_sum[:, None]).to(query.dtype), mask=is_used)


def _get_tile_size(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _MIN_TILE_SIZE)


def describe_step(
    cache: KeyValueCache, tokens: Sequence[int], spans: Sequence[SequenceSpan]
) -> tuple[torch.Tensor, int]:
    """Return a step's description for `CudaAttentionStep`, on the CPU, and its tile count."""
    tile_tokens = max(_PREFILL_TILE_ROWS * cache.kv_head_count // cache.head_count, 1)
    positions: list[int] = []
    pages: list[int] = []
    tiles: list[int] = []
    page_tables: list[int] = []
    for span in spans:
        for start in range(span.start, span.end, tile_tokens):
            first_token = len(positions) + start - span.start
            tiles += (first_token, min(tile_tokens, span.end - start), start, len(page_tables))
        positions += range(span.start, span.end)
        pages += [span.pages[index // PAGE_TOKENS] for index in range(span.start, span.end)]
        page_tables += span.pages
    description = [*tiles, *tokens, *positions, *pages, *page_tables]
    return torch.tensor(description, dtype=torch.int32), len(tiles) // 4


class CudaAttentionStep:
    """One forward pass. It reads only `description`, on the GPU, so a CUDA graph can replay it."""

    def __init__(
        self, cache: KeyValueCache, description: torch.Tensor, token_count: int, tile_count: int
    ) -> None:
        self._cache = cache
        self._description = description
        self._tile_count = tile_count
        token_fields = description[4 * tile_count :][: 3 * token_count]
        self.tokens, self.positions, self._pages = token_fields.long().view(3, -1)
        self._slots = self.positions % PAGE_TOKENS
        # A copy is aligned, so that Triton compiles one kernel for every step.
        self._page_tables = description[4 * tile_count + 3 * token_count :].clone()
        group_size = cache.head_count // cache.kv_head_count
        min_row_count = 1 if tile_count == token_count else _PREFILL_TILE_ROWS
        self._row_count = _get_tile_size(max(group_size, min_row_count))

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
        cache = self._cache
        keys, values = cache.write_layer(module.layer_idx, self._pages, self._slots, key, value)
        query = query.contiguous()
        output = torch.empty_like(query)
        _attend_to_pages[self._tile_count, cache.kv_head_count](
            *(query, keys, values, output, self._description, self._page_tables),
            *(float(scale), window or _NO_WINDOW),
            kv_head_count=cache.kv_head_count,
            group_size=cache.head_count // cache.kv_head_count,
            head_dim=cache.head_dim,
            padded_dim=_get_tile_size(cache.head_dim),
            row_count=self._row_count,
            page_tokens=PAGE_TOKENS,
            # Prefetching large pages would exceed the shared memory of consumer GPUs.
            num_stages=2 if cache.head_dim * query.itemsize <= 256 else 1,
        )
        return output
