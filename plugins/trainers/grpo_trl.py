"""Reinforcement learning from execution rewards with TRL's GRPOTrainer."""

import math
import random
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.import_utils import is_vllm_available

from si2ca._plugins.model_loading import get_stop_token_ids
from si2ca._plugins.reply_decoding import ReplyDecoder
from si2ca._plugins.trainers.context_encoder import ContextEncoder
from si2ca._plugins.trainers.episode_batch import EpisodeBatchRunner, SampledEpisode
from si2ca._plugins.trainers.group_sampling import compute_episode_reward, sample_groups
from si2ca._plugins.trainers.grpo import Grpo
from si2ca._plugins.trainers.trl_common import (
    NoTelemetryMixin,
    TrainingSession,
    manage_training_resources,
)
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.trainer import TrainerOutput, TrainingJob
from si2ca.core.training.token_trajectory import Sample, TokenTrajectory

LORA_LEARNING_RATE = 1e-5
FULL_LEARNING_RATE = 1e-6
MAX_UNGRADED_BATCHES = 3

_EPISODE_METRICS = (
    *("reward", "equal_groups", "replaced_groups", "turns"),
    *("cut_off", "errors", "reward_seconds"),
)
_METRIC_NAMES_BY_LOG_KEY = {f"episodes/{name}": name for name in _EPISODE_METRICS} | {
    "kl": "kl",
    "learning_rate": "learning_rate",
    "step_time": "seconds",
}


def _get_episode_rewards(episode_reward: list[float | None], **_: Any) -> list[float | None]:
    return episode_reward


class _EpisodeGrpoTrainer(NoTelemetryMixin, GRPOTrainer):  # type: ignore[misc]
    """Trains on whole episodes. The dataset's prompts are task ids."""

    def __init__(
        self,
        options: Grpo,
        runner: EpisodeBatchRunner,
        tasks: Sequence[Task],
        validation_tasks: Sequence[Task],
        **arguments: Any,
    ) -> None:
        super().__init__(
            reward_funcs=_get_episode_rewards,
            rollout_func=self._sample_completions,
            train_dataset=_build_dataset(tasks),
            eval_dataset=_build_dataset(validation_tasks) if validation_tasks else None,
            **arguments,
        )
        self._options, self._runner = options, runner
        self._tasks = {task.id: task for task in tasks}
        self._validation_tasks = {task.id: task for task in validation_tasks}
        self._validation_rewards: list[tuple[str, float | None]] = []
        self._consecutive_ungraded_batches = 0
        self._generation_seconds = 0.0
        self._shares_vllm_server = options.vllm == "server" and self.accelerator.num_processes > 1
        if self.ref_model is not None:
            # TRL loads the reference by name, which would omit a merged adapter.
            self.ref_model.load_state_dict(self.model.state_dict())

    def _sample_completions(self, task_ids: list[str], _: Any) -> dict[str, Any]:
        """Return one episode per task id, in the format of TRL's `rollout_func`."""
        options = self._options
        start, self._generation_seconds = perf_counter(), 0.0
        if self.model.training:
            episodes, metrics = sample_groups(
                [self._tasks[task_id] for task_id in task_ids[:: options.generations]],
                list(self._tasks.values()),
                self._run_episodes,
                options,
                random.Random(f"{self.args.seed}/{self.state.global_step}/{task_ids[0]}"),
            )
            metrics["reward_seconds"] = perf_counter() - start - self._generation_seconds
            for name, value in metrics.items():
                self._log_metric(f"episodes/{name}", value)
        else:
            episodes = self._run_episodes([self._validation_tasks[key] for key in task_ids])
        # Requests to the server are collective operations, so a finished process still joins them.
        while self._shares_vllm_server and any(gather_object([False])):
            self._generate_single_turn([], None, 1)
        rewards = [compute_episode_reward(sampled, options) for sampled in episodes]
        self._check_rewards(rewards)
        if not self.model.training:
            self._validation_rewards += zip(task_ids, rewards, strict=True)
        # An episode without a reward contributes no token to the loss or to the KL term.
        stop_ids = [self._tokenizer.eos_token_id]
        masked_trajectory = TokenTrajectory(stop_ids, stop_ids, [0], [0.0])
        trajectories = [
            masked_trajectory if reward is None else sampled.trajectory
            for sampled, reward in zip(episodes, rewards, strict=True)
        ]
        return {
            "prompt_ids": [trajectory.prompt_ids for trajectory in trajectories],
            "completion_ids": [trajectory.completion_ids for trajectory in trajectories],
            "env_mask": [trajectory.loss_mask for trajectory in trajectories],
            "logprobs": [item.logprobs for item in trajectories] if self.use_vllm else None,
            "episode_reward": rewards,
        }

    def _run_episodes(self, tasks: Sequence[Task]) -> list[SampledEpisode]:
        episodes = self._runner.run_episodes(tasks, self._generate_replies)
        if errors := [error for sampled in episodes if (error := sampled.episode.outcome.error)]:
            message = f"{len(errors)} of {len(episodes)} episodes got no reward: {errors[0]}"
            emit_event("reward_error", message=message)
        return episodes

    def _check_rewards(self, rewards: Sequence[float | None]) -> None:
        has_reward = any(reward is not None for reward in rewards)
        self._consecutive_ungraded_batches = (
            0 if has_reward else self._consecutive_ungraded_batches + 1
        )
        if self._consecutive_ungraded_batches >= MAX_UNGRADED_BATCHES:
            raise InfrastructureError(
                f"{MAX_UNGRADED_BATCHES} consecutive batches got no reward because grading failed"
            )

    def _generate_replies(self, prompts: list[list[int]]) -> list[Sample]:
        start, options = perf_counter(), self._options
        if self._shares_vllm_server:
            gather_object([True])
        # transformers pads a batch to its longest prompt. vLLM manages its own memory.
        padded_length = max(map(len, prompts)) + options.max_tokens
        batch_size = (
            len(prompts) if self.use_vllm else max(options.generation_tokens // padded_length, 1)
        )
        samples: list[Sample] = []
        for offset in range(0, len(prompts), batch_size):
            batch = prompts[offset : offset + batch_size]
            ids, logprobs, _ = self._generate_single_turn(batch, None, 1)
            samples += map(Sample, map(list, ids), logprobs or [None] * len(batch))
        self._generation_seconds += perf_counter() - start
        return samples

    def save_model(self, output_dir: str, **arguments: Any) -> None:
        """Save the student, without the copy of the initial adapter that TRL adds for KL."""
        super().save_model(output_dir, **arguments)
        if self.args.should_save:
            shutil.rmtree(Path(output_dir, "ref"), ignore_errors=True)

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> tuple[None, ...]:
        """Compute rewards only, because validation does not use the loss."""
        self._sample_completions([row["prompt"] for row in inputs], self)
        return None, None, None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Sample with the same seed at every checkpoint, and weight all tasks equally."""
        self._validation_rewards.clear()
        device = self.args.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.manual_seed(self.args.seed + self.args.process_index)
            output = super().evaluation_loop(*args, **kwargs)
        rewards_by_task = defaultdict(list)
        for task_id, value in gather_object(self._validation_rewards):
            if value is not None:
                rewards_by_task[task_id].append(value)
        if not rewards_by_task:
            raise InfrastructureError("grading failed for every validation episode")
        mean = output.metrics["eval_task_reward"] = fmean(map(fmean, rewards_by_task.values()))
        # Sparse rewards often tie. Break ties in favor of the later checkpoint.
        output.metrics["eval_rank"] = mean + 1e-12 * self.state.global_step
        return output


@manage_training_resources()
def train_grpo(options: Grpo, job: TrainingJob[Task]) -> TrainerOutput:
    """Train `job.model` with GRPO on the tasks of `job`."""
    if options.vllm and not is_vllm_available():
        raise BadInput(f"grpo: vllm={options.vllm} needs vLLM: pip install 'trl[vllm]'")
    session = TrainingSession(options, job)
    model, tokenizer = session.model, session.tokenizer
    max_length = min(options.max_length, session.context_size)
    max_prompt_tokens = max_length - options.max_tokens
    encoder = ContextEncoder(tokenizer, get_stop_token_ids(model, tokenizer))
    decoder = ReplyDecoder(model, tokenizer)
    with EpisodeBatchRunner(job, options, max_length, encoder, decoder) as runner:
        tasks = _drop_long_tasks(job.examples, runner, max_prompt_tokens, session.process_count)
        validation = _drop_long_tasks(
            job.validation, runner, max_prompt_tokens, min(len(job.validation), 1)
        )
        dropped_count = len(job.examples) + len(job.validation) - len(tasks) - len(validation)
        if dropped_count:
            message = f"Dropped {dropped_count} tasks longer than {max_prompt_tokens} tokens."
            emit_event("tasks_dropped", message=message)
        trainer = _EpisodeGrpoTrainer(
            options,
            runner,
            tasks,
            validation,
            model=model,
            args=_build_arguments(session, options, len(tasks), max_length),
            processing_class=tokenizer,
        )
        fields = session.run_trainer(
            trainer, "reward", "eval_task_reward", _METRIC_NAMES_BY_LOG_KEY
        )
    means = {
        name: fmean([point[name] for point in fields["curve"] if name in point] or [0])
        for name in _METRIC_NAMES_BY_LOG_KEY.values()
    }
    return TrainerOutput(
        examples=len(tasks),
        validation_examples=len(validation),
        dropped={"too_long": dropped_count} if dropped_count else {},
        figures={f"{name}_share": means[name] for name in ("equal_groups", "cut_off", "errors")}
        | {
            "reward_time_share": means["reward_seconds"] / means["seconds"],
            "replaced_groups": round(
                means["replaced_groups"] * fields["steps"] * session.process_count
            ),
            "mean_turns": round(means["turns"], 2),
        },
        **fields,
    )


def _build_arguments(
    session: TrainingSession, options: Grpo, task_count: int, max_length: int
) -> Any:
    # TRL drops an incomplete batch, so the batch must not be larger than the dataset.
    tasks_per_process = min(
        math.ceil(options.batch / session.process_count), task_count // session.process_count
    )
    episodes_per_process = tasks_per_process * options.generations
    micro_batch_size = max(
        size
        for size in range(1, episodes_per_process + 1)[: options.micro_batch]
        if not episodes_per_process % size
    )
    validation_generations = options.validation_generations
    return session.build_arguments(
        GRPOConfig,
        steps_per_epoch=task_count // (tasks_per_process * session.process_count),
        default_learning_rate=LORA_LEARNING_RATE if options.lora_rank else FULL_LEARNING_RATE,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=episodes_per_process // micro_batch_size,
        num_generations=options.generations,
        num_generations_eval=validation_generations,
        per_device_eval_batch_size=math.ceil(episodes_per_process / validation_generations)
        * validation_generations,
        metric_for_best_model="eval_rank",
        temperature=options.temperature,
        max_completion_length=options.max_tokens,
        disable_dropout=True,
        beta=options.kl_coefficient,
        use_vllm=options.vllm is not None,
        vllm_mode=options.vllm or "colocate",
        vllm_server_base_url=options.vllm_url,
        vllm_gpu_memory_utilization=options.vllm_memory_fraction,
        vllm_max_model_length=max_length,
    )


def _drop_long_tasks(
    tasks: Sequence[Task], runner: EpisodeBatchRunner, max_prompt_tokens: int, min_task_count: int
) -> list[Task]:
    """Return the tasks whose first prompt fits `max_prompt_tokens`."""
    kept_tasks = [task for task in tasks if runner.count_prompt_tokens(task) <= max_prompt_tokens]
    if len(kept_tasks) < min_task_count:
        raise BadInput(
            f"{len(kept_tasks)} of {len(tasks)} prompts fit max_length and the model's context "
            f"together with max_tokens, but at least {min_task_count} are required; "
            "reduce max_tokens"
        )
    return kept_tasks


def _build_dataset(tasks: Sequence[Task]) -> Any:
    return Dataset.from_dict({"prompt": [task.id for task in tasks]})
