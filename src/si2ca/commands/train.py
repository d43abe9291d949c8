"""`si2ca train`: train a student on trajectories or on execution rewards."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Unpack

from pydantic import Field

from si2ca.commands.keyword_types import TrainKeywords
from si2ca.commands.option_types import ACCEPTS_PATH
from si2ca.core.errors import BadInput
from si2ca.core.events import log_to_file
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.scaffold import Scaffold
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.interfaces.trainer import Trainer, TrainerOutput, TrainingJob, is_main_process
from si2ca.core.metrics.pass_at_k import group_results_by_task
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import EpisodeOptions, Result, read_toml
from si2ca.core.runs.run_plugins import get_scaffold_revision
from si2ca.core.store import FILE_NAME, Store, make_run_directory_path
from si2ca.core.tasks.task_list import TaskList
from si2ca.core.training.contamination import (
    check_disjoint,
    load_training_records,
    make_training_records,
    split_validation,
    write_training_records,
)
from si2ca.core.training.conversations import Conversation, read_conversations
from si2ca.core.training.student import format_local_spec, get_student_name
from si2ca.core.values import compute_hash

TrainingExample = Conversation | Task

MAX_VALIDATION_PROBLEMS = 100


class TrainOptions(EpisodeOptions):
    """The options of `si2ca train`."""

    trainer: str = Field(description="sft or grpo, with options as in sft:epochs=1,lora_rank=8.")
    data: Annotated[str, ACCEPTS_PATH] = Field(
        description="For sft, an exported file or a curriculum. For grpo, a task source."
    )
    model: Annotated[str, ACCEPTS_PATH] = Field(
        description="The initial model or adapter: a hub id or a directory."
    )
    out: Path | None = Field(None, description="The student directory (default: one under runs/).")
    validation: Annotated[str | None, ACCEPTS_PATH] = Field(
        None, description="Data that selects the best checkpoint (default: a fraction of DATA)."
    )
    validation_share: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="Fraction of the problems used for validation; 0 selects the last checkpoint.",
    )
    mode: str | None = Field(
        None, description="For grpo, the episode mode (default: answer for code tasks, else shell)."
    )
    curriculum: Path | None = Field(None, description="Use only the tasks in this curriculum file.")
    pass_rates: Path | None = Field(
        None, description="An eval run directory, by whose pass rates the tasks are filtered."
    )
    min_pass_rate: float = Field(
        0, ge=0, le=1, description="With --pass-rates, exclude tasks at or below this rate."
    )
    max_pass_rate: float = Field(
        1, ge=0, le=1, description="With --pass-rates, exclude tasks at or above this rate."
    )
    only: tuple[str, ...] = Field(
        (), description="Use only the task with this id. May be repeated."
    )
    limit: int | None = Field(None, ge=1, description="Use only the first N rows or tasks.")
    executor: str = Field("subprocess", description="The executor that runs code for rewards.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="Random seed of the split, the data order and the sampling."
    )


class TrainResult(TrainerOutput, Result):
    """The metrics and the location of a trained student."""

    trainer: str
    model: str
    """The student's model spec, which `--model` accepts."""
    started_from: str
    flagged: dict[str, int]
    out: Path


def train(
    trainer: str | None = None, data: str | Path | None = None, **options: Unpack[TrainKeywords]
) -> TrainResult:
    """Train a student, resuming from the latest checkpoint in `out` if there is one.

    Args:
        trainer: A trainer spec, such as `sft:epochs=1`. If it is only the name of the trainer in
            `config`, the trainer options in that file apply.
        data: A file of conversations for `sft`, or a task source spec for `grpo`.
        **options: The fields of `TrainOptions`, and `config`, a TOML file of them.

    Returns:
        The student's model spec and the training metrics.

    Raises:
        BadInput: An option or the data is invalid, the validation data overlaps the training
            data, or `out` has other files or a run with different settings.
    """
    if config := options.get("config"):
        configured_trainer = str(read_toml(config).get("trainer", ""))
        if trainer and trainer.lower() == get_spec_name(configured_trainer):
            trainer = configured_trainer
    return _run_training(TrainOptions.load(trainer=trainer, data=data, **options))


def _run_training(options: TrainOptions) -> TrainResult:
    plugins = PluginInstances(options.plugin)
    trainer = plugins.get_instance(Trainer, options.trainer)
    episode_options = options.model_dump(
        mode="json", include=set(EpisodeOptions.model_fields), exclude_defaults=True
    )
    episode_settings = {name: value for name, value in episode_options.items() if name != "plugin"}
    episode_settings |= options.get_system_prompt_setting()
    if episode_settings and trainer.example_kind != "tasks":
        flag = min(episode_settings).replace("_", "-")
        raise BadInput(f"--{flag} applies only to a trainer that runs episodes, such as grpo")
    scaffold = plugins.get_instance(Scaffold, options.mode) if options.mode else Scaffold()
    if scaffold_revision := get_scaffold_revision(scaffold):
        episode_settings["scaffold_revision"] = compute_hash(*scaffold_revision)
    # A trainer that runs code closes the executor itself, on its own event loop.
    executor = plugins.get_instance(Executor, options.executor)
    model = get_student_name(options.model)
    inherited_records = load_training_records(model)

    def load_examples(data: str) -> tuple[list[TrainingExample], dict[str, int]]:
        if trainer.example_kind == "conversations":
            return list(read_conversations(data)), {}
        tasks = TaskList(plugins.get_instance(TaskSource, data))
        for path in tasks.source.files():
            executor.hide(path)
        return list(tasks), tasks.flag_counts

    examples, flag_counts = load_examples(options.data)
    examples = _filter_examples(examples, options)
    if options.validation:
        validation, _ = load_examples(options.validation)
        check_disjoint(validation, examples, "validation")
    else:
        examples, validation = split_validation(
            examples,
            options.validation_share,
            options.seed,
            inherited_records,
            MAX_VALIDATION_PROBLEMS,
        )
    settings = {
        "command": "train",
        "trainer": plugins.registry.get_spec(Trainer, trainer),
        "model": model,
        "model_files": plugins.get_instance(Model, format_local_spec(model)).get_revision(),
        "executor": plugins.registry.get_spec(Executor, executor),
        "seed": options.seed,
        "episode_options": episode_settings,
        "data_digest": compute_hash(*(example.digest for example in examples)),
        "validation_digest": compute_hash(*(example.digest for example in validation)),
    }
    # Empty episode options are not hashed, so that runs that predate them keep their directory.
    hashed_settings = (item for item in settings.items() if item[1] != {})
    run_directory = options.out or make_run_directory_path("train", *hashed_settings)
    output_directory = run_directory.expanduser().resolve()
    job = TrainingJob(
        model, examples, validation, output_directory, options.seed, executor, episode_options
    )
    result_fields = {
        "trainer": settings["trainer"],
        "started_from": model,
        "flagged": flag_counts,
        "model": format_local_spec(output_directory),
        "out": run_directory,
    }
    if not is_main_process():
        # In distributed training, only the main process writes to the store.
        result = _load_stored_result(output_directory) or dict(trainer.train(job))
        return TrainResult(**result | result_fields)
    _create_output_directory(output_directory)
    with Store(run_directory, write=True) as store, log_to_file(output_directory / "events.jsonl"):
        _check_or_save_settings(store, job, settings, options.data)
        if not (result := store.get_metadata("result")):
            records = [
                *inherited_records,
                *make_training_records(examples),
                *make_training_records(validation, "selected"),
            ]
            write_training_records(output_directory, records)
            result = TrainResult(**dict(trainer.train(job)) | result_fields).model_dump(mode="json")
            store.put_metadata("result", result)
        shutil.rmtree(job.checkpoints_directory, ignore_errors=True)
        return TrainResult(**result | result_fields)


def _filter_examples(
    examples: list[TrainingExample], options: TrainOptions
) -> list[TrainingExample]:
    if not examples:
        raise BadInput(f"{options.data}: has no row to train on")
    if task_ids := set(options.only):
        if unknown_ids := task_ids - {example.id for example in examples}:
            raise BadInput(f"{options.data}: has no usable task with the id {min(unknown_ids)!r}")
        examples = [example for example in examples if example.id in task_ids]
    if options.curriculum:
        task_ids = {row.id for row in read_conversations(options.curriculum)}
        if not (examples := [example for example in examples if example.id in task_ids]):
            raise BadInput(f"{options.curriculum}: has none of the tasks of {options.data}")
    if options.pass_rates:
        with Store(options.pass_rates) as store:
            evaluated_model = (store.get_metadata("settings") or {}).get("model")
            results = group_results_by_task(
                outcome
                for outcome in store.outcomes()
                if evaluated_model in (None, outcome.arm.model)
            )
        min_rate, max_rate = options.min_pass_rate, options.max_pass_rate
        task_ids = {
            task_id for task_id, solved in results.items() if min_rate < fmean(solved) < max_rate
        }
        if not (examples := [example for example in examples if example.id in task_ids]):
            raise BadInput(
                f"{options.pass_rates}: no task's pass rate is between "
                f"{min_rate:g} and {max_rate:g}; measure them with eval --samples 8"
            )
    return examples[: options.limit]


def _create_output_directory(directory: Path) -> None:
    if directory.is_dir() and not (directory / FILE_NAME).exists() and any(directory.iterdir()):
        raise BadInput(
            f"{directory}: contains other files that training could overwrite; change --out"
        )
    # `Store` adds a .gitignore to a directory that it creates, which would empty a hub upload.
    with suppress(OSError):
        directory.mkdir(parents=True)


def _load_stored_result(directory: Path) -> dict[str, Any] | None:
    with suppress(BadInput), Store(directory) as store:
        return store.get_metadata("result")  # type: ignore[no-any-return]
    return None


def _check_or_save_settings(
    store: Store, job: TrainingJob[Any], settings: dict[str, Any], data: str
) -> None:
    """Allow the settings to change until a checkpoint exists, and require a match afterwards."""
    process_settings = {"processes": int(os.environ.get("WORLD_SIZE", "1"))}
    defaults: dict[str, Any] = {"episode_options": {}}
    stored_settings = store.get_metadata("settings") or settings
    if stored_settings["command"] != "train" or store.get_metadata("result"):
        store.check_or_save_settings(settings, defaults)
    elif job.list_complete_checkpoints():
        store.check_or_save_settings(settings | process_settings, defaults)
    else:
        store.put_metadata("settings", settings | process_settings | {"data": data})
