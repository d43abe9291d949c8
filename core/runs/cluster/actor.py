"""The Ray actor that runs episodes on one node."""

import asyncio
import pickle
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from si2ca.core.errors import Si2caError
from si2ca.core.events import add_listener
from si2ca.core.interfaces.episode import Arm, Episode
from si2ca.core.interfaces.model import Model
from si2ca.core.plugin_loading.registry import load_plugin_file
from si2ca.core.runs.cluster.file_transfer import unpack_files
from si2ca.core.runs.cluster.remote_ledger import RemoteLedger, RpcRequest
from si2ca.core.runs.episode_runner import EpisodeRunner
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins


class NodeActor:
    """An `EpisodeRunner` that uses the driver's ledger.

    Methods return a `Si2caError` instead of raising it, because Ray wraps raised exceptions.
    """

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="si2ca-node-")
        self._running_episodes: set[asyncio.Task[Episode]] = set()

    async def start(
        self, options: RolloutOptions, plugin_archives: Mapping[str, bytes]
    ) -> Si2caError | None:
        """Load the driver's plugin files, under the module names that its pickles refer to."""
        try:
            files = {name: self._unpack_files(archive) for name, archive in plugin_archives.items()}
            self._plugins = RunPlugins(options.replace(plugin=tuple(files.values())))
            sys.modules.update({name: load_plugin_file(file) for name, file in files.items()})
            self._plugins.executor.hide(Path(self._directory.name))
        except Si2caError as error:
            return error
        has_budget = options.budget_tokens is not None or options.budget_money is not None
        self._ledger = RemoteLedger(has_budget)
        self._episode_runner = EpisodeRunner(options, self._plugins, self._ledger)
        return None

    async def register_model(
        self, name: str | None, pickled_model: bytes, identity: str, archive: bytes | None
    ) -> None:
        """Add the driver's policy `name`, or its judge model if `name` is None."""
        model: Model = pickle.loads(pickled_model)
        if archive is not None and model.main_option:
            model = model.replace(**{model.main_option: str(self._unpack_files(archive))})
        self._plugins.register_model(name, model, identity)

    async def run_episode(
        self, pickled_task: bytes, arm: Arm, seed: int, episode_to_regrade: Episode | None
    ) -> Episode | Si2caError:
        """Run one episode, and forward its events to the driver."""
        with add_listener(partial(self._ledger.send_request, "emit_event")):
            running_episode = asyncio.create_task(
                self._episode_runner.run_episode(
                    pickle.loads(pickled_task), arm, seed, episode_to_regrade
                )
            )
        self._running_episodes.add(running_episode)
        try:
            return await running_episode
        except Si2caError as error:
            return error
        finally:
            self._running_episodes.discard(running_episode)

    async def get_requests(self) -> list[RpcRequest]:
        return await self._ledger.get_requests()

    async def deliver_response(self, request_id: int, response: object) -> None:
        self._ledger.deliver_response(request_id, response)

    async def close(self) -> None:
        for running_episode in self._running_episodes:
            running_episode.cancel()
        await asyncio.gather(*self._running_episodes, return_exceptions=True)
        await self._plugins.close()
        self._directory.cleanup()

    def _unpack_files(self, archive: bytes) -> Path:
        return unpack_files(archive, Path(tempfile.mkdtemp(dir=self._directory.name)))
