"""The trainer interface."""

import os
import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from si2ca.core.files.writing import write_atomically
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.values import FrozenModel

SEEN_FILE = "seen.jsonl"
"""The file in a model's directory that lists the problems it was trained or validated on."""

E = TypeVar("E")


def is_main_process() -> bool:
    """Return whether this process has rank 0, or was not started by `accelerate launch`."""
    return os.environ.get("RANK", "0") == "0"


@dataclass(frozen=True)
class TrainingJob(Generic[E]):
    """The input of a trainer. `examples` and `validation` have no problem in common."""

    model: str
    """The Hub id or absolute directory of the model or adapter to start from."""
    examples: Sequence[E]
    """The training examples, of the type that `Trainer.example_kind` selects."""
    validation: Sequence[E]
    """The examples for selecting the best checkpoint. May be empty."""
    output_directory: Path
    """The directory in which to save the trained model."""
    seed: int
    executor: Executor
    """Grades generated code, for trainers that need rewards."""
    episode_options: Mapping[str, Any] = field(default_factory=dict)
    """For trainers that run episodes: options such as `mode`, if they differ from the default."""

    @property
    def checkpoints_directory(self) -> Path:
        """The parent of the checkpoint directories. It is deleted once the model is saved."""
        return self.output_directory / "checkpoints"

    def mark_checkpoint_complete(self, checkpoint: Path) -> None:
        """Mark a checkpoint as safe to resume from, by copying `SEEN_FILE` into it.

        Args:
            checkpoint: A fully written subdirectory of `checkpoints_directory`.
        """
        with write_atomically(checkpoint / SEEN_FILE) as temporary_path:
            shutil.copyfile(self.output_directory / SEEN_FILE, temporary_path)

    def list_complete_checkpoints(self) -> list[Path]:
        """Return the checkpoint directories that were marked complete, in no particular order."""
        return [marker.parent for marker in self.checkpoints_directory.glob(f"*/{SEEN_FILE}")]


class TrainerOutput(FrozenModel):
    """The statistics of a completed training job."""

    examples: int
    """The number of training examples that were used."""
    validation_examples: int
    dropped: dict[str, int] = {}
    """The number of examples that were excluded, by reason."""
    steps: int
    """The number of optimizer steps."""
    best_step: int
    """The step whose weights were saved."""
    metric: str
    """The key of the main metric in the curves, such as `loss` or `reward`."""
    curve: list[dict[str, float]] = []
    """One entry per step, with `step`, the main metric and any other logged values."""
    validation_curve: list[dict[str, float]] = []
    """Entries with `step` and the main metric on the validation examples, starting at step 0."""
    figures: dict[str, float] = {}
    """Other summary metrics, by name."""


class Trainer(Plugin):
    """Trains a student model. Register subclasses with the `si2ca_trainers` hook."""

    example_kind: ClassVar[Literal["conversations", "tasks"]] = "conversations"
    """Whether the examples are `Conversation`s from a file or `Task`s from a task source."""

    @abstractmethod
    def train(self, job: TrainingJob[Any]) -> TrainerOutput:
        """Train a model, resuming from a complete checkpoint if there is one.

        Save a model or adapter that `local:` can load in `job.output_directory`. Under
        `accelerate launch`, every process calls this method.

        Args:
            job: The base model, the examples and the output directory.

        Returns:
            The example counts and the training curves.

        Raises:
            BadInput: The model, the examples or an option is unusable, or a dependency is missing.
        """
