"""Loads transformers models and tokenizers for the `local` model and the trainers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from si2ca.core.errors import BadInput


def load_model(name: str, device: str | None, dtype: str | None) -> tuple[Any, Any, torch.dtype]:
    """Load a model for inference, and its tokenizer.

    Args:
        name: A hub id, a model directory or a PEFT adapter directory.
        device: A torch device, or None for CUDA if it is available and the CPU otherwise.
        dtype: The name of a torch dtype, or None for the fastest one on the device.

    Returns:
        The model, in evaluation mode with gradients disabled, the tokenizer, and the dtype to
        compute in. For float32 on a CPU, the weights may still have the checkpoint's 16 bits, so
        that the caller can convert one layer at a time.

    Raises:
        BadInput: The device is unusable, or the model cannot be loaded.
    """
    try:
        torch_device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=torch_device)
    except (RuntimeError, AssertionError) as error:
        raise BadInput(
            f"local: cannot use the device {device}: {_get_first_line(error)}"
        ) from error
    torch_dtype = getattr(torch, dtype) if dtype else get_fastest_dtype(torch_device)
    try:
        with silence_transformers():
            defer_upcast = torch_device.type == "cpu" and torch_dtype == torch.float32
            model, tokenizer = _load_pretrained(name, torch_dtype, defer_upcast)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise BadInput(f"local: cannot load {name}: {_get_first_line(error)}") from error
    # The cleanup removes spaces before punctuation, which corrupts code.
    tokenizer.clean_up_tokenization_spaces = False
    return model.to(torch_device).eval().requires_grad_(False), tokenizer, torch_dtype


def is_plain_lora(adapter_config: Any) -> bool:
    """Return whether a PEFT adapter only adds low-rank terms to the outputs of base layers."""
    extensions = ("use_dora", "modules_to_save", "target_parameters", "trainable_token_indices")
    return (
        adapter_config.peft_type == "LORA"
        and adapter_config.bias == "none"
        and not any(getattr(adapter_config, name, None) for name in extensions)
    )


def _load_pretrained(name: str, dtype: torch.dtype, defer_upcast: bool) -> tuple[Any, Any]:
    directory = Path(name).expanduser()
    if (directory / "adapter_config.json").is_file():
        from peft import PeftConfig, PeftModel

        config = PeftConfig.from_pretrained(directory)
        model, tokenizer = _load_pretrained(
            config.base_model_name_or_path, dtype, defer_upcast and is_plain_lora(config)
        )
        if (directory / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        # Do not merge the adapter: 16-bit weights would round most of a small update to zero.
        return PeftModel.from_pretrained(model, directory).get_base_model(), tokenizer
    if name.startswith(("/", ".", "~")) and not directory.is_dir():
        raise FileNotFoundError("no such directory")
    source = str(directory) if directory.is_dir() else name
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        source,
        dtype="auto" if defer_upcast else dtype,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if defer_upcast and any(
        buffer.dtype in (torch.float16, torch.bfloat16) for buffer in model.buffers()
    ):
        # Buffers that were computed in 16 bits are rounded, so they cannot be upcast exactly.
        return _load_pretrained(name, dtype, defer_upcast=False)
    if loading_info["missing_keys"]:  # transformers has initialized them randomly.
        raise ValueError(
            f"the checkpoint lacks weights such as {min(loading_info['missing_keys'])}"
        )
    return model, AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device supports it natively, and float32 otherwise."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def get_context_size(model: Any, tokenizer: Any) -> int:
    """Return the maximum number of tokens in a sequence."""
    config = model.config.get_text_config()
    return int(getattr(config, "max_position_embeddings", tokenizer.model_max_length))


def get_stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Return the ids of the tokens that end generation."""
    stop_token_ids = model.generation_config.eos_token_id
    stop_token_ids = [
        tokenizer.eos_token_id,
        *(stop_token_ids if isinstance(stop_token_ids, list) else [stop_token_ids]),
    ]
    return {token_id for token_id in stop_token_ids if token_id is not None}


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress warnings and the progress bars of transformers."""
    verbosity, progress_bar_enabled = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if progress_bar_enabled:
            logging.enable_progress_bar()


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
