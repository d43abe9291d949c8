"""The `local` model. torch and transformers are imported on first use."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Likelihood, Message, Model, Reply, Request
from si2ca.core.interfaces.usage import Usage
from si2ca.core.values import compute_hash

if TYPE_CHECKING:
    from si2ca._plugins.models.local.engine.scheduler import BatchScheduler
    from si2ca._plugins.models.local.engine.sequences import BatchSequence
    from si2ca._plugins.models.local.tokenization import RequestCodec

_MODEL_FILE_EXTENSIONS = ("safetensors", "bin", "json", "jinja")
# transformers patches global state while loading, so concurrent loads would lose weights.
_load_lock = threading.Lock()


class LocalModel(Model):
    """A transformers model that runs in this process and batches concurrent requests."""

    main_option = "name"
    operational = frozenset({"device", "batch", "cache_gb"})

    name: str = Field(
        min_length=1, description="A hub id, a model directory or a PEFT adapter directory."
    )
    device: str | None = Field(
        default=None, description="A torch device, such as cuda:1. Default: a GPU if available."
    )
    dtype: Literal["bfloat16", "float32"] | None = Field(
        default=None, description="Default: bfloat16 if the hardware supports it, else float32."
    )
    thinking: bool | None = Field(
        default=None, description="Whether the model reasons first. Default: its chat template's."
    )
    batch: int = Field(default=64, ge=1, description="Maximum number of concurrent sequences.")
    cache_gb: float | None = Field(
        default=None,
        gt=0,
        description="Key-value cache size in GB. Default: 3, or half of the free GPU memory.",
    )

    async def generate(self, request: Request, draws: range) -> list[Reply]:
        codec, _ = await self._wait_until_loaded()
        sequences = codec.encode_generation(request, draws)
        await self._run_sequences(sequences)
        # Use the minimum: later samples hit the cache only because the first computed the prompt.
        cached_token_count = min(
            (sequence.cache_hit_count or 0 for sequence in sequences), default=0
        )
        return [codec.decode_reply(request, sequence, cached_token_count) for sequence in sequences]

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        codec, _ = await self._wait_until_loaded()
        sequences = codec.encode_scoring(request, replies)
        await self._run_sequences(sequences)
        return [
            Likelihood(
                loss=sequence.loss,
                usage=Usage(
                    prompt=sequence.computed_count + 1, cached=sequence.cache_hit_count or 0
                ),
            )
            for sequence in sequences
        ]

    async def supports_feature(self, feature: Literal["tools", "logprobs", "likelihoods"]) -> bool:
        return feature != "tools" or (await self._wait_until_loaded())[0].parses_tools

    async def get_context_size(self) -> int:
        return (await self._wait_until_loaded())[0].context_size

    def get_revision(self) -> str:
        directory = Path(self.name).expanduser()
        files = sorted(
            file
            for extension in _MODEL_FILE_EXTENSIONS
            for file in directory.glob(f"*.{extension}")
        )
        file_stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return compute_hash(*file_stats) if file_stats else ""

    def compute_price(self, usage: Usage) -> float:
        return 0.0

    async def close(self) -> None:
        load_future = self.__dict__.pop("_load_future", None)
        if load_future is None:
            return
        if load_future.done() and not load_future.exception():
            load_future.result()[1].stopped = True
        await asyncio.to_thread(self.__dict__.pop("_worker").shutdown)

    async def _wait_until_loaded(self) -> "tuple[RequestCodec, BatchScheduler]":
        load_future = self._load_future
        if not load_future.done():
            # Canceling one caller must not cancel loading. `result` below raises any failure.
            await asyncio.shield(
                asyncio.gather(asyncio.wrap_future(load_future), return_exceptions=True)
            )
        return load_future.result()

    async def _run_sequences(self, sequences: "Sequence[BatchSequence]") -> None:
        _, scheduler = await self._wait_until_loaded()
        scheduler.add_sequences(sequences)
        self._worker.submit(scheduler.run_until_idle)
        await gather_or_cancel(asyncio.wrap_future(sequence.future) for sequence in sequences)

    @cached_property
    def _worker(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="si2ca-local")

    @cached_property
    def _load_future(self) -> "Future[tuple[RequestCodec, BatchScheduler]]":
        # The context holds the event listeners.
        return self._worker.submit(copy_context().run, self._load_with_lock)

    def _load_with_lock(self) -> "tuple[RequestCodec, BatchScheduler]":
        with _load_lock:
            return self._load_model()

    def _load_model(self) -> "tuple[RequestCodec, BatchScheduler]":
        try:
            from si2ca._plugins import model_loading
            from si2ca._plugins.models.local.engine import runners, weight_packing
            from si2ca._plugins.models.local.engine.runner_selection import create_paged_runner
            from si2ca._plugins.models.local.engine.scheduler import BatchScheduler
            from si2ca._plugins.models.local.tokenization import RequestCodec
        except ModuleNotFoundError as error:
            raise BadInput(f"local: needs {error.name}: pip install 'si2ca[local]'") from error

        model, tokenizer, dtype = model_loading.load_model(self.name, self.device, self.dtype)
        codec = RequestCodec(model, tokenizer, self.thinking)
        is_paged = runners.supports_paged_attention(model.config)
        # Unknown architectures and adapters may read a layer's weight without calling the layer.
        adapters = getattr(model, "peft_config", {}).values()
        reads_weights = not is_paged or not all(map(model_loading.is_plain_lora, adapters))
        weight_packing.convert_weights(model, dtype, keep_originals=reads_weights)
        if not is_paged:
            return codec, BatchScheduler(runners.SequentialRunner(model), self.batch)
        return codec, BatchScheduler(create_paged_runner(model, self.cache_gb), self.batch)
