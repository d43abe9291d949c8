"""Prepacks linear weights for the CPU, which avoids reordering them in every multiplication."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_MADV_PAGEOUT = 21


def convert_weights(model: Any, dtype: torch.dtype, keep_originals: bool) -> None:
    """Convert a model on a CPU to `dtype`, and on x86 prepack its linear layers.

    Layers are converted one at a time, so that the model is never held whole in float32 unless
    `keep_originals` is set.
    """
    if model.device.type != "cpu":
        return
    can_pack = torch.backends.cpu.get_cpu_capability().startswith("AVX") and (
        dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    # The output layer, which is last, has the largest temporary copy: convert it first.
    for module in reversed(list(model.modules())) if can_pack else ():
        if type(module) is torch.nn.Linear and module.weight.dtype.itemsize <= dtype.itemsize:
            bias = None if module.bias is None else module.bias.to(dtype)
            module.forward = _make_packed_forward(module.weight.to(dtype), bias)  # type: ignore[method-assign,assignment]
            if not keep_originals:
                _release_memory(module.weight)
                # LoRA layers read the dtype of this weight.
                module.weight = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    if dtype == torch.float32:
        model.float()


def _release_memory(weight: torch.Tensor) -> None:
    """Let Linux reclaim the memory-mapped checkpoint pages of `weight`. Its values stay valid."""
    if sys.platform == "linux":
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), _MADV_PAGEOUT
        )


def _make_packed_forward(
    weight: torch.Tensor, bias: torch.Tensor | None
) -> Callable[[torch.Tensor], Any]:
    # Small batches are memory-bound. FBGEMM reads float16 weights, but computes in float32.
    if _has_fbgemm() and _is_exact_in_float16(weight):
        packed_half_weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return partial(torch.ops.quantized.linear_dynamic_fp16, W_prepack=packed_half_weight)
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, packed_weight, bias, "none", [], "")


def _has_fbgemm() -> bool:
    is_available = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    return is_available and torch.backends.quantized.engine in ("x86", "fbgemm")


def _is_exact_in_float16(weight: torch.Tensor) -> bool:
    """Return whether float16 is accurate to float32 epsilon, as for weights saved in 16 bits."""
    if weight.dtype != torch.float32:
        return False
    # Chunks that fit the CPU cache are several times faster than the full tensor.
    error_norm = torch.stack(
        [(chunk - chunk.half()).norm() for chunk in torch.split(weight, 64)]
    ).norm()
    return bool(error_norm <= weight.norm() * torch.finfo(torch.float32).eps)
