"""Runs a batch of episodes through the rollout loop, with a trainer's model as the policy.

The episodes run concurrently on a background event loop. Whenever every unfinished episode needs a
reply, the calling thread generates them all in one batch. A slow episode joins a later batch.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakValueDictionary

from si2ca._plugins.reply_decoding import ReplyDecoder
from si2ca._plugins.trainers.context_encoder import ContextEncoder
from si2ca._plugins.trainers.grpo import Grpo
from si2ca.core.async_sandbox import AsyncSandbox
from si2ca.core.errors import BadInput, ContextOverflow
from si2ca.core.interfaces.episode import Arm, Episode
from si2ca.core.interfaces.model import Model, Reply, Request
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.trainer import TrainingJob
from si2ca.core.interfaces.usage import Usage
from si2ca.core.loop_thread import EventLoopThread
from si2ca.core.rollout.ledger import Ledger
from si2ca.core.runs.episode_runner import EpisodeRunner
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.training.token_trajectory import Sample, TokenTrajectory

MAX_WAIT_SECONDS = 10.0
"""How long a prompt waits for the episodes that are running a command or opening a workspace."""

# One candidate per turn: an action that a judge selected would not be a sample of the policy.
_ARM = Arm(model="student", strategy="standard", judge="random")


class SampledEpisode(NamedTuple):
    """A finished episode, with the token ids that the policy saw and sampled."""

    task: Task
    episode: Episode
    trajectory: TokenTrajectory


class EpisodeBatchRunner:
    """Runs batches of episodes for one training job. Closing it closes the job's executor.

    Args:
        job: Provides the executor and the episode options.
        options: Provides the limit on the tokens of a reply.
        max_length: The maximum number of tokens in an episode.
        encoder: Converts requests to token ids.
        decoder: Converts token ids to messages.
    """

    def __init__(
        self,
        job: TrainingJob[Task],
        options: Grpo,
        max_length: int,
        encoder: ContextEncoder,
        decoder: ReplyDecoder,
    ) -> None:
        self._options = RolloutOptions(
            tasks="", max_tokens=options.max_tokens, **job.episode_options
        )
        if self._options.tool_calls == "native" and not decoder.parses_tools:
            raise BadInput(f"cannot parse the tool calls of {job.model}; use --tool-calls fenced")
        self._policy = _QueuedPolicy(encoder=encoder, decoder=decoder, max_length=max_length)
        self._plugins = RunPlugins(self._options)
        self._plugins.executor = job.executor
        self._plugins.register_model(_ARM.model, self._policy, _ARM.model)
        self._loop_thread = EventLoopThread(AsyncSandbox(job.executor))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop_thread.close()

    def count_prompt_tokens(self, task: Task) -> int:
        """Return the length of the first prompt of `task`."""
        runner = self._create_runner(task, _MemoryLedger())
        config = self._loop_thread.run_coroutine(
            runner.make_episode_config(task, runner.wrap_model(self._policy, "policy"))
        )
        environment = self._plugins.create_environment(task, config)
        request = Request(
            messages=tuple(environment.get_initial_messages()), tools=environment.tools
        )
        return len(self._policy.encoder.encode_context(request, TokenTrajectory()))

    def run_episodes(
        self, tasks: Sequence[Task], generate: Callable[[list[list[int]]], list[Sample]]
    ) -> list[SampledEpisode]:
        """Run and grade one episode per item of `tasks`. `generate` samples a reply per prompt."""
        run_coroutine = self._loop_thread.run_coroutine
        ledger = _MemoryLedger()  # Its samples would be stale after an optimizer step.
        batch = self._policy.batch
        run_coroutine(batch.start([(self._create_runner(task, ledger), task) for task in tasks]))
        try:
            samples: dict[int, Sample] = {}
            while prompts := run_coroutine(batch.exchange_turn(samples)):
                samples = dict(zip(prompts, generate(list(prompts.values())), strict=True))
            episodes = run_coroutine(batch.wait_for_episodes())
        finally:
            run_coroutine(batch.cancel())
        return list(map(SampledEpisode, tasks, episodes, batch.trajectories))

    def _create_runner(self, task: Task, ledger: Ledger) -> EpisodeRunner:
        options = self._options
        if options.mode is None and task.default_mode == "repair":
            if (options.max_turns or 1) > 1:
                raise BadInput("--max-turns needs --mode repair or --mode shell for code tasks")
            options = options.replace(mode="answer")
        return EpisodeRunner(options, self._plugins, ledger)


class _Batch:
    """Running episodes, and their queues to and from the thread that generates."""

    async def start(self, jobs: Sequence[tuple[EpisodeRunner, Task]]) -> None:
        """Replace the previous episodes. Each episode's seed is its index."""
        self.trajectories = [TokenTrajectory() for _ in jobs]
        self._samples = [asyncio.Queue[Sample]() for _ in jobs]
        # An episode's index and its next prompt, or None if it needs no more replies.
        self._prompts = asyncio.Queue[tuple[int, list[int] | None]]()
        self._busy_indices = set(range(len(jobs)))
        self._futures: list[asyncio.Task[Episode]] = []
        for index, (runner, task) in enumerate(jobs):
            end_rollout = partial(_end_rollout, self._prompts, index)
            episode = runner.run_episode(task, _ARM, index, on_rollout_end=end_rollout)
            self._futures.append(asyncio.create_task(episode))
            self._futures[-1].add_done_callback(end_rollout)

    async def request_sample(self, index: int, prompt_ids: list[int]) -> Sample:
        """Queue a prompt of the episode `index`, and wait for its reply."""
        self._prompts.put_nowait((index, prompt_ids))
        return await self._samples[index].get()

    async def exchange_turn(self, samples: Mapping[int, Sample]) -> dict[int, list[int]]:
        """Deliver `samples`, and return the next prompts by index, or none if all have ended."""
        for index, sample in samples.items():
            self._samples[index].put_nowait(sample)
            self._busy_indices.add(index)
        prompts: dict[int, list[int]] = {}
        deadline = None
        while self._busy_indices:
            try:
                async with asyncio.timeout_at(deadline):
                    index, prompt = await self._prompts.get()
            except TimeoutError:
                break
            self._busy_indices.discard(index)
            if prompt:
                prompts[index] = prompt
                deadline = deadline or asyncio.get_running_loop().time() + MAX_WAIT_SECONDS
            elif self._futures[index].done():
                self._futures[index].result()  # Raises an error such as `BadInput` without delay.
        return dict(sorted(prompts.items()))

    async def wait_for_episodes(self) -> list[Episode]:
        return await asyncio.gather(*self._futures)

    async def cancel(self) -> None:
        for future in self._futures:
            future.cancel()
        await asyncio.gather(*self._futures, return_exceptions=True)


def _end_rollout(prompts: asyncio.Queue[Any], index: int, *_: object) -> None:
    prompts.put_nowait((index, None))


class _QueuedPolicy(Model):
    """Gets each reply from the thread that generates. A request's seed is its episode's index."""

    encoder: Any
    decoder: Any
    max_length: int

    @cached_property
    def batch(self) -> _Batch:
        return _Batch()

    async def generate(self, request: Request, draws: range) -> list[Reply]:
        trajectory = self.batch.trajectories[request.seed]
        context_ids = self.encoder.encode_context(request, trajectory)
        prompt_ids = trajectory.prompt_ids + trajectory.completion_ids + context_ids
        if len(prompt_ids) + request.max_tokens > self.max_length:
            raise ContextOverflow(f"the next reply could exceed max_length={self.max_length}")
        sample = await self.batch.request_sample(request.seed, prompt_ids)
        trajectory.append_turn(context_ids, sample)
        has_stopped = sample.ids[-1] in self.encoder.stop_token_ids
        content_ids = sample.ids[:-1] if has_stopped else sample.ids
        return [
            Reply(
                message=self.decoder.decode_message(request, prompt_ids, content_ids),
                finish_reason="stop" if has_stopped else "length",
                usage=Usage(prompt=len(prompt_ids), generated=len(sample.ids)),
            )
        ]

    async def supports_feature(self, feature: Literal["tools", "logprobs", "likelihoods"]) -> bool:
        return feature == "tools" and self.decoder.parses_tools


class _MemoryLedger(Ledger):
    """A ledger without a store or a budget."""

    def __init__(self) -> None:
        self._records: dict[str, str] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock_key(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def get_record(self, key: str) -> str | None:
        return self._records.get(key)

    async def put_records(
        self, records: Mapping[str, str], usage_by_purpose: Mapping[str, Usage] = {}
    ) -> None:
        self._records |= records

    @asynccontextmanager
    async def reserve_budget(self, get_upper_bound: Callable[[], Usage]) -> AsyncIterator[None]:
        yield
