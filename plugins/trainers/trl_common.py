"""Model loading, checkpointing and resuming for the TRL-based trainers."""

import gc
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PrinterCallback, TrainerCallback, TrainingArguments, set_seed

from si2ca._plugins import model_loading
from si2ca._plugins.trainers.base import TrlTrainerBase
from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.events import report_progress
from si2ca.core.interfaces.trainer import TrainingJob
from si2ca.core.training.student import get_base_model

_DEFAULT_CHECKPOINT_COUNT = 4
_MAX_DEFAULT_CHECKPOINT_STEPS = 100
# cuDNN is excluded because it builds a new kernel for every sequence length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class NoTelemetryMixin:
    """Disables the telemetry and the model card of a TRL trainer."""

    def _send_telemetry(self) -> None:
        pass

    def create_model_card(self, *_: Any, **__: Any) -> None:
        pass


class TrainingSession:
    """Loads the model, builds TRL's arguments and runs training in one process."""

    def __init__(self, options: TrlTrainerBase, job: TrainingJob[Any]) -> None:
        self._options, self._job = options, job
        self._on_cpu = not torch.accelerator.is_available()
        # This initializes the process group, so it blocks until the main process has opened the
        # output directory.
        process_arguments = TrainingArguments(
            str(job.checkpoints_directory), use_cpu=self._on_cpu, report_to="none"
        )
        self.process_count: int = process_arguments.world_size
        self._bf16 = model_loading.get_fastest_dtype(process_arguments.device) == torch.bfloat16
        set_seed(job.seed)
        self.model, self.tokenizer = self._load_model()
        self.context_size = model_loading.get_context_size(self.model, self.tokenizer)

    def _load_model(self) -> tuple[Any, Any]:
        name, rank = self._job.model, self._options.lora_rank
        alpha = self._options.lora_alpha or 2 * rank
        is_adapter = Path(name, "adapter_config.json").is_file()
        base = (get_base_model(name) or name) if is_adapter else name
        # Trainable weights stay in float32, because bfloat16 would round most updates to zero.
        model, tokenizer, dtype = model_loading.load_model(
            base, "cpu", "bfloat16" if rank and self._bf16 else "float32"
        )
        if dtype == torch.float32:  # Loading may have deferred the conversion.
            model = model.float()
        if is_adapter:
            if Path(name, "tokenizer_config.json").is_file():
                tokenizer = type(tokenizer).from_pretrained(name)
            model = PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")
            if not rank:
                return model.merge_and_unload().requires_grad_(), tokenizer
            self._check_adapter_options(model.active_peft_config)
            return model, tokenizer
        if not rank:
            return model.requires_grad_(), tokenizer
        lora_config = LoraConfig(
            r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        return get_peft_model(model, lora_config), tokenizer

    def _check_adapter_options(self, config: Any) -> None:
        for option, name in (("lora_rank", "r"), ("lora_alpha", "lora_alpha")):
            actual, requested = getattr(config, name, None), getattr(self._options, option)
            if option in self._options.model_fields_set and requested not in (None, actual):
                raise BadInput(
                    f"{self._job.model} is an adapter with {option}={actual}, not {requested}; "
                    f"omit {option} to continue training it, "
                    "or set lora_rank=0 to train all weights"
                )

    def build_arguments(
        self,
        config_class: Any,
        *,
        steps_per_epoch: int,
        default_learning_rate: float,
        **extra_arguments: Any,
    ) -> Any:
        """Instantiate TRL's `config_class` from the trainer options and `extra_arguments`."""
        options, job = self._options, self._job
        steps = options.steps or math.ceil(options.epochs * steps_per_epoch)
        checkpoint_steps = options.checkpoint_steps or min(
            math.ceil(steps / _DEFAULT_CHECKPOINT_COUNT), _MAX_DEFAULT_CHECKPOINT_STEPS
        )
        recompute = not self._on_cpu if options.recompute is None else options.recompute
        has_validation = bool(job.validation)
        arguments = config_class(
            output_dir=str(job.checkpoints_directory),
            seed=job.seed,
            use_cpu=self._on_cpu,
            bf16=self._bf16,
            activation_checkpointing=recompute,
            ddp_find_unused_parameters=False,
            max_steps=steps,
            pad_to_multiple_of=None,
            learning_rate=options.learning_rate or default_learning_rate,
            lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr_rate": options.final_rate},
            # Round down: the first warm-up step has learning rate 0, which would waste a large
            # part of a short run.
            warmup_steps=int(options.warmup * steps),
            weight_decay=options.weight_decay,
            adam_beta2=options.beta2,
            save_steps=checkpoint_steps,
            save_total_limit=2,
            eval_steps=checkpoint_steps,
            eval_strategy="steps" if has_validation else "no",
            eval_on_start=has_validation and not job.list_complete_checkpoints(),
            load_best_model_at_end=has_validation,
            logging_steps=1,
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            report_to="none",
            **extra_arguments,
        )
        # TRL does not support DataParallel. Multiple devices require `accelerate launch`.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        return arguments

    def run_trainer(
        self, trainer: Any, metric: str, validation_log_key: str, metric_names: Mapping[str, str]
    ) -> dict[str, Any]:
        """Train or resume, then save the best checkpoint.

        Args:
            trainer: The TRL trainer.
            metric: The name of the main metric in the output.
            validation_log_key: The key under which `trainer` logs that metric in validation.
            metric_names: The output name for each log key to include in the training curve.

        Returns:
            The step, metric and curve fields of `TrainerOutput`.
        """
        job = self._job
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_CheckpointCallback(job))
        complete_checkpoints = job.list_complete_checkpoints()
        if trainer.is_world_process_zero():
            for incomplete_checkpoint in set(job.checkpoints_directory.glob("checkpoint-*")) - set(
                complete_checkpoints
            ):
                shutil.rmtree(incomplete_checkpoint)
        latest_checkpoint = max(
            complete_checkpoints,
            key=lambda directory: int(directory.name.rpartition("-")[2]),
            default=None,
        )
        trainer.train(resume_from_checkpoint=str(latest_checkpoint) if latest_checkpoint else None)
        trainer.save_model(str(job.output_directory))
        trainer.accelerator.wait_for_everyone()
        state = trainer.state
        return {
            "steps": state.global_step,
            "best_step": state.best_global_step or state.global_step,
            "metric": metric,
            "curve": _extract_curve(state.log_history, metric_names),
            "validation_curve": _extract_curve(state.log_history, {validation_log_key: metric}),
        }


@contextmanager
def manage_training_resources() -> Iterator[None]:
    """Silence transformers, explain out-of-memory errors, and free device memory on exit."""
    try:
        with model_loading.silence_transformers(), sdpa_kernel(_ATTENTION_BACKENDS):
            yield
    except torch.OutOfMemoryError as error:
        raise RunStoppedError(
            "the device ran out of memory: set recompute=true, or reduce micro_batch_tokens (sft), "
            "micro_batch or generation_tokens (grpo), or max_length"
        ) from error
    finally:
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()


class _CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Reports progress, stops on divergence, and marks saved checkpoints as complete."""

    def __init__(self, job: TrainingJob[Any]) -> None:
        self._job = job

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            report_progress("train", state.global_step, state.max_steps)

    on_train_begin = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if not math.isfinite(logs.get("loss", 0) + logs.get("grad_norm", 0)):
            raise RunStoppedError(
                f"training diverged at step {state.global_step}: reduce learning_rate"
            )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()
        if state.is_world_process_zero:
            self._job.mark_checkpoint_complete(
                self._job.checkpoints_directory / f"checkpoint-{state.global_step}"
            )


def _extract_curve(
    history: list[dict[str, Any]], metric_names: Mapping[str, str]
) -> list[dict[str, float]]:
    points = (
        {
            metric_name: entry[log_key]
            for log_key, metric_name in metric_names.items()
            if entry.get(log_key) is not None
        }
        for entry in history
    )
    return [
        {"step": entry["step"]} | point
        for entry, point in zip(history, points, strict=True)
        if point
    ]
