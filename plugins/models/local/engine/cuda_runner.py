"""The runner for NVIDIA GPUs: Triton attention, and CUDA graphs for decoding steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from si2ca._plugins.models.local.engine.cuda_attention import CudaAttentionStep, describe_step
from si2ca._plugins.models.local.engine.paged_attention import SequenceSpan
from si2ca._plugins.models.local.engine.runners import PagedRunner

_BATCH_SIZE_STEP = 16
"""Decoding batches are padded to a multiple of this size, so that few graphs are captured."""


class _DecodeGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    description: torch.Tensor
    logits: torch.Tensor


class CudaRunner(PagedRunner):
    """Replays decoding steps as CUDA graphs, since launching kernels takes longer than they run."""

    def __init__(self, model: Any, cache_bytes: float) -> None:
        super().__init__(model, cache_bytes, key_dtype=model.dtype)
        # Routing tokens to experts has data-dependent shapes, which a graph cannot capture.
        has_experts = any("Experts" in type(module).__name__ for module in model.modules())
        self._padding_pages = None if has_experts else self._allocator.allocate_pages(1)
        for page in self._padding_pages or ():
            self._cache.clear_page(page)
        self._graphs: dict[int, _DecodeGraph] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()

    def compute_logits(
        self, tokens: list[int], spans: Sequence[SequenceSpan], logits_indices: list[int]
    ) -> torch.Tensor:
        device = self._model.device
        with torch.cuda.device(device):
            if self._padding_pages and len(tokens) == len(spans) == len(logits_indices):
                return self._replay_graph(tokens, spans, SequenceSpan(0, 1, self._padding_pages))
            description, tile_count = describe_step(self._cache, tokens, spans)
            step = CudaAttentionStep(self._cache, description.to(device), len(tokens), tile_count)
            indices = torch.tensor(logits_indices, dtype=torch.long, device=device)
            return self.call_model(step.tokens, step, indices)

    def _replay_graph(
        self, tokens: list[int], spans: Sequence[SequenceSpan], padding_span: SequenceSpan
    ) -> torch.Tensor:
        padding_count = -len(tokens) % _BATCH_SIZE_STEP
        description, batch_size = describe_step(
            self._cache, tokens + [0] * padding_count, [*spans, *[padding_span] * padding_count]
        )
        graph = self._graphs.get(batch_size)
        if graph is None or len(graph.description) < len(description):
            graph = self._graphs[batch_size] = self._capture_graph(description, batch_size)
        graph.description[: len(description)].copy_(description)
        graph.graph.replay()
        return graph.logits[: len(tokens)]

    def _capture_graph(self, description: torch.Tensor, batch_size: int) -> _DecodeGraph:
        # The page tables at the end of the description grow with the sequences.
        buffer = torch.nn.functional.pad(description, (0, 16 * len(description)))
        buffer = buffer.to(self._model.device)

        def run_step() -> torch.Tensor:
            step = CudaAttentionStep(self._cache, buffer, batch_size, batch_size)
            return self.call_model(step.tokens, step, 0)

        if not self._graphs:
            run_step()  # Compiles the kernel, which cannot happen during capture.
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.graph(graph, self._memory_pool, stream, capture_error_mode="thread_local"):
            logits = run_step()
        return _DecodeGraph(graph, buffer, logits)
