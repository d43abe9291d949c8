"""The `grpo` trainer."""

from typing import Literal

from pydantic import Field

from si2ca._plugins.trainers.base import TrlTrainerBase, require_train_extra
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.trainer import TrainerOutput, TrainingJob


class Grpo(TrlTrainerBase):
    """Group relative policy optimization (GRPO), on episodes graded by hidden tests."""

    example_kind = "tasks"
    operational = TrlTrainerBase.operational | {
        *("generation_tokens", "vllm", "vllm_url", "vllm_memory_fraction")
    }

    final_rate: float = Field(
        0, ge=0, le=1, description="Final learning rate, as a fraction of the peak."
    )
    warmup: float = Field(0.05, ge=0, lt=1, description="Fraction of steps used for warm-up.")
    weight_decay: float = Field(0, ge=0, le=1, description="AdamW weight decay.")
    beta2: float = Field(0.999, gt=0, lt=1, description="AdamW beta2.")
    micro_batch: int = Field(2, ge=1, description="Maximum sequences per backward pass.")
    batch: int = Field(4, ge=1, description="Tasks per step, across all devices.")
    generations: int = Field(6, ge=2, le=1024, description="Episodes sampled per task.")
    validation_generations: int = Field(
        2, ge=1, le=1024, description="Episodes sampled per validation task."
    )
    temperature: float = Field(0.8, gt=0, le=5, description="Sampling temperature.")
    max_tokens: int = Field(512, ge=1, description="Maximum new tokens per reply.")
    max_length: int = Field(
        32_768, ge=2, description="Maximum tokens per episode, including prompt and observations."
    )
    format_bonus: float = Field(
        0.1, ge=0, le=1, description="Reward for replies that all contain valid code or commands."
    )
    partial_credit: bool | None = Field(
        None,
        description="Reward the fraction of tests passed. Default: on, except for repositories.",
    )
    replacement_rounds: int = Field(
        2, ge=0, le=100, description="Maximum times per step to replace groups with equal rewards."
    )
    kl_coefficient: float = Field(
        0, ge=0, le=100, description="Weight of the KL divergence from the initial model."
    )
    generation_tokens: int = Field(
        131_072, ge=1, description="Token budget of a generation batch, without vLLM."
    )
    vllm: Literal["colocate", "server"] | None = Field(
        None, description="Generate with vLLM, on the training GPUs or on TRL's vLLM server."
    )
    vllm_url: str = Field("http://127.0.0.1:8000", description="With vllm=server, its URL.")
    vllm_memory_fraction: float = Field(
        0.3, gt=0, lt=1, description="With vllm=colocate, its fraction of each GPU's memory."
    )

    def train(self, job: TrainingJob[Task]) -> TrainerOutput:
        with require_train_extra():
            from si2ca._plugins.trainers.grpo_trl import train_grpo

        return train_grpo(self, job)
