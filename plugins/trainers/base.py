"""The base class and the common options of the built-in trainers."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.trainer import Trainer


class TrlTrainerBase(Trainer):
    """Trains a LoRA adapter or all weights with AdamW, warm-up and cosine decay."""

    operational = frozenset({"micro_batch", "recompute"})

    epochs: float = Field(2, gt=0, le=10_000, description="Number of passes over the data.")
    steps: int | None = Field(
        None, ge=1, description="Number of optimizer steps; overrides epochs."
    )
    lora_rank: int = Field(
        32,
        ge=0,
        le=4096,
        description="Rank of LoRA on the attention and MLP projections; 0 trains all weights.",
    )
    lora_alpha: int | None = Field(None, ge=1, description="LoRA alpha. Default: 2 * lora_rank.")
    learning_rate: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Peak learning rate. Default: 1e-4 (sft) or 1e-5 (grpo); lower without LoRA.",
    )
    final_rate: float = Field(
        0.1, ge=0, le=1, description="Final learning rate, as a fraction of the peak."
    )
    warmup: float = Field(0.03, ge=0, lt=1, description="Fraction of steps used for warm-up.")
    weight_decay: float = Field(0.1, ge=0, le=1, description="AdamW weight decay.")
    beta2: float = Field(0.95, gt=0, lt=1, description="AdamW beta2.")
    checkpoint_steps: int | None = Field(
        None,
        ge=1,
        description="Steps between validated checkpoints. Default: a quarter of all, at most 100.",
    )
    recompute: bool | None = Field(
        None,
        description="Use activation checkpointing to save memory. Default: on a GPU, as needed.",
    )


@contextmanager
def require_train_extra() -> Iterator[None]:
    """Convert a missing training library into a `BadInput` that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(f"training needs {error.name}: pip install 'si2ca[train]'") from error
