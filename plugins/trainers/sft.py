"""The `sft` trainer."""

from pydantic import Field

from si2ca._plugins.trainers.base import TrlTrainerBase, require_train_extra
from si2ca.core.interfaces.trainer import TrainerOutput, TrainingJob
from si2ca.core.training.conversations import Conversation


class Sft(TrlTrainerBase):
    """Supervised fine-tuning on trajectories, with loss only on assistant tokens."""

    operational = TrlTrainerBase.operational | {"micro_batch_tokens"}

    batch: int = Field(8, ge=1, description="Sequences per step, across all devices.")
    micro_batch: int | None = Field(
        None, ge=1, description="Maximum sequences per backward pass. Default: no limit."
    )
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Token budget of a backward pass. Default: 4096, or 256 on a CPU.",
    )
    max_length: int = Field(
        131_072,
        ge=2,
        description="Drop rows with more tokens than this or than the model's context size.",
    )

    def train(self, job: TrainingJob[Conversation]) -> TrainerOutput:
        with require_train_extra():
            from si2ca._plugins.trainers.sft_trl import train_sft

        return train_sft(self, job)
