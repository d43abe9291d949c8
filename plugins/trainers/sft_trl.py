"""Supervised fine-tuning with TRL's SFTTrainer."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy
from accelerate.utils import gather_object
from datasets import Dataset
from peft.helpers import disable_input_dtype_casting
from transformers import GradientCheckpointingLayer
from trl import SFTConfig, SFTTrainer

from si2ca._plugins.model_loading import get_context_size, get_stop_token_ids
from si2ca._plugins.trainers.loss_masks import IGNORE_INDEX, LossMaskBuilder
from si2ca._plugins.trainers.packing import (
    find_activation_capacity,
    group_by_token_budget,
    isolates_packed_sequences,
    pack_sequences,
)
from si2ca._plugins.trainers.sft import Sft
from si2ca._plugins.trainers.trl_common import (
    NoTelemetryMixin,
    TrainingSession,
    manage_training_resources,
)
from si2ca.core.errors import BadInput
from si2ca.core.events import emit_event, report_progress
from si2ca.core.interfaces.trainer import TrainerOutput, TrainingJob, is_main_process
from si2ca.core.training.conversations import Conversation

LORA_LEARNING_RATE = 1e-4
FULL_LEARNING_RATE = 5e-6
# Attention over a packed row costs the square of its length. A CPU is saturated by short rows.
CPU_MICRO_BATCH_TOKENS = 256
GPU_MICRO_BATCH_TOKENS = 4096


class _PackingSftTrainer(NoTelemetryMixin, SFTTrainer):  # type: ignore[misc]
    """Splits each batch into backward passes by a token budget, without padding."""

    def __init__(self, options: Sft, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        device_type = self.args.device.type
        self._max_tokens = options.micro_batch_tokens or (
            CPU_MICRO_BATCH_TOKENS if device_type == "cpu" else GPU_MICRO_BATCH_TOKENS
        )
        self._max_sequences = 1
        self._activation_capacity = 0
        with self.accelerator.autocast():
            if isolates_packed_sequences(self.model):
                self._max_sequences = options.micro_batch or options.batch
                if options.recompute is None and device_type == "cuda":
                    context_size = get_context_size(self.model, self.processing_class)
                    self._activation_capacity = find_activation_capacity(
                        self.model, min(self._max_tokens, context_size)
                    )
        self._layers = [
            module
            for module in self.model.modules()
            if isinstance(module, GradientCheckpointingLayer)
        ]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        lengths = inputs["attention_mask"].sum(1).tolist()
        group_sequences = partial(
            group_by_token_budget, lengths, self._max_tokens, self._max_sequences
        )
        # Each pass communicates with the other processes, so all must run equally many.
        groups = group_sequences(max(gather_object([len(group_sequences())])))
        self.current_gradient_accumulation_steps = len(groups)
        loss = 0
        for group in groups:
            packed_inputs = pack_sequences(
                [inputs["input_ids"][index, : lengths[index]] for index in group],
                [inputs["labels"][index, : lengths[index]] for index in group],
            )
            if self._activation_capacity:
                recompute = packed_inputs["input_ids"].numel() > self._activation_capacity
                for layer in self._layers:
                    layer.gradient_checkpointing = recompute
            with nullcontext() if group is groups[-1] else self.accelerator.no_sync(model):
                loss += super().training_step(model, packed_inputs, num_items_in_batch)
        return loss


@manage_training_resources()
def train_sft(options: Sft, job: TrainingJob[Conversation]) -> TrainerOutput:
    """Fine-tune `job.model` on the conversations of `job`."""
    session = TrainingSession(options, job)
    mask_builder = LossMaskBuilder(
        session.tokenizer, get_stop_token_ids(session.model, session.tokenizer)
    )
    max_length = min(options.max_length, session.context_size)
    token_counts: Counter[str] = Counter()
    examples, row_count = _build_dataset(
        job.examples, mask_builder, max_length, token_counts, "training"
    )
    validation, validation_row_count = _build_dataset(
        job.validation, mask_builder, max_length, Counter(), "validation"
    )
    dropped_count = len(job.examples) + len(job.validation) - row_count - validation_row_count
    if dropped_count:
        emit_event(
            "rows_dropped", message=f"Dropped {dropped_count} rows longer than {max_length} tokens."
        )
    if shortened_count := mask_builder.shortened_reply_count:
        message = f"The chat template omits reasoning or text from {shortened_count} replies."
        emit_event("replies_shortened", message=message)
    sequences_per_process = math.ceil(options.batch / session.process_count)
    arguments = session.build_arguments(
        SFTConfig,
        steps_per_epoch=math.ceil(len(examples) / (sequences_per_process * session.process_count)),
        per_device_train_batch_size=sequences_per_process,
        default_learning_rate=LORA_LEARNING_RATE if options.lora_rank else FULL_LEARNING_RATE,
        per_device_eval_batch_size=1,
        metric_for_best_model="eval_loss",
        prediction_loss_only=True,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    # Under autocast, PEFT's cast of each input to the adapter's float32 would be undone at once.
    with disable_input_dtype_casting(session.model, active=arguments.bf16):
        trainer = _PackingSftTrainer(
            options,
            session.model,
            arguments,
            train_dataset=examples,
            eval_dataset=validation or None,
            processing_class=session.tokenizer,
        )
        fields = session.run_trainer(
            trainer, "loss", "eval_loss", {"loss": "loss", "learning_rate": "learning_rate"}
        )
    return TrainerOutput(
        examples=row_count,
        validation_examples=validation_row_count,
        dropped={"too_long": dropped_count} if dropped_count else {},
        figures=dict(token_counts)
        | {"sequences": len(examples), "shortened_replies": shortened_count},
        **fields,
    )


def _build_dataset(
    rows: Sequence[Conversation],
    mask_builder: LossMaskBuilder,
    max_length: int,
    token_counts: Counter[str],
    split_name: str,
) -> tuple[Any, int]:
    """Return the sequences of the rows that fit `max_length`, and the number of those rows."""
    ids, labels, row_count = [], [], 0
    for row_number, row in enumerate(rows, 1):
        sequences = mask_builder.label_conversation(row)
        if all(len(sequence.input_ids) <= max_length for sequence in sequences):
            row_count += 1
            for sequence in sequences:
                ids.append(numpy.array(sequence.input_ids, numpy.int32))
                labels.append(numpy.array(sequence.labels, numpy.int32))
                token_counts["tokens"] += len(sequence.labels)
                token_counts["trained_tokens"] += len(sequence.labels) - sequence.labels.count(
                    IGNORE_INDEX
                )
        if is_main_process():
            report_progress(f"label {split_name} rows", row_number, len(rows))
    if rows and not row_count:
        raise BadInput(
            f"all {len(rows)} {split_name} rows have over {max_length} tokens, "
            "the limit set by max_length and the model's context size"
        )
    return Dataset.from_dict({"input_ids": ids, "labels": labels}), row_count
