"""Chooses the fastest runner that works for a model on its device."""

from collections.abc import Callable
from typing import Any

import torch

from si2ca._plugins.models.local.engine.runners import ModelRunner, PagedRunner
from si2ca._plugins.models.local.engine.sequences import BatchSequence
from si2ca.core.events import emit_event

_DEFAULT_CPU_CACHE_BYTES = 3e9
_PROBE_CACHE_BYTES = 3e8
_PROBE_PREFILL_TOKENS = 70
_MAX_RELATIVE_ERROR = 0.1
"""Allows for rounding in bfloat16."""


def create_paged_runner(model: Any, cache_gb: float | None) -> PagedRunner:
    """Return `CudaRunner` if it works on the model's device, and `PagedRunner` otherwise."""
    if model.device.type != "cuda":
        return PagedRunner(model, cache_gb * 1e9 if cache_gb else _DEFAULT_CPU_CACHE_BYTES)
    runner_class: Callable[[Any, float], PagedRunner] = PagedRunner
    try:
        from si2ca._plugins.models.local.engine.cuda_runner import CudaRunner

        check_runner(CudaRunner(model, _PROBE_CACHE_BYTES), PagedRunner(model, _PROBE_CACHE_BYTES))
        runner_class = CudaRunner
    except Exception as error:
        # Triton is missing on some platforms, and needs a C compiler and a supported GPU.
        cause = str(error).strip().partition("\n")[0]
        message = f"local: Triton attention is unavailable, so decoding is slower: {cause}"
        emit_event("warning", message=message)
    free_bytes, _ = torch.cuda.mem_get_info(model.device)
    return runner_class(model, cache_gb * 1e9 if cache_gb else free_bytes / 2)


def check_runner(runner: ModelRunner, reference_runner: ModelRunner) -> None:
    """Raise `ValueError` unless both runners compute the same logits for a test sequence."""
    logits, expected = map(_compute_probe_logits, (runner, reference_runner))
    error = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error <= _MAX_RELATIVE_ERROR:
        raise ValueError(f"its logits have a relative error of {error:.2g}")


@torch.inference_mode()
def _compute_probe_logits(runner: ModelRunner) -> torch.Tensor:
    """Return the logits of one prefill step and two decoding steps."""
    sequence = BatchSequence(range(_PROBE_PREFILL_TOKENS), _PROBE_PREFILL_TOKENS - 1)
    rows = []
    for next_token in range(3):
        runner.reserve_cache(sequence)
        # A later step may overwrite the returned tensor.
        rows.append(runner.forward({sequence: sequence.pending_count})[sequence].clone())
        sequence.computed_count = sequence.next_logits_position = len(sequence.tokens)
        sequence.tokens.append(next_token)
    return torch.cat(rows).float()
