"""Schedules episodes on the nodes of a Ray cluster, and reschedules those of a lost node."""

import asyncio
import logging
import pickle
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from si2ca.core.errors import BadInput, RunStoppedError, Si2caError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.episode import Arm, Episode
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.task import Task
from si2ca.core.plugin_loading.path_options import get_main_option_path
from si2ca.core.plugin_loading.registry import load_plugin_file
from si2ca.core.rollout.ledger import Ledger
from si2ca.core.runs.cluster.actor import NodeActor
from si2ca.core.runs.cluster.file_transfer import pack_files
from si2ca.core.runs.cluster.remote_ledger import LedgerServer
from si2ca.core.runs.options import RolloutOptions
from si2ca.core.runs.run_plugins import RunPlugins

try:
    import ray
    from ray.exceptions import ActorUnschedulableError, RayActorError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError:
    raise BadInput("--ray needs Ray: install si2ca with its `ray` extra") from None

_NODE_LOST_ERRORS = (RayActorError, ActorUnschedulableError)
_MAX_NODE_LOSSES_PER_EPISODE = 4
_NODE_POLL_INTERVAL_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 30


class _SerializedModel(NamedTuple):
    """The arguments of `NodeActor.register_model` that follow the name."""

    pickled_model: bytes
    identity: str
    archive_reference: Any


@asynccontextmanager
async def open_cluster(
    options: RolloutOptions, plugins: RunPlugins, ledger: Ledger
) -> AsyncIterator["Cluster"]:
    """Connect to the cluster at `options.ray`, or reuse this process's existing connection."""
    was_connected = ray.is_initialized()
    if not was_connected:
        try:
            ray.init(options.ray, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise BadInput(f"no Ray cluster at {options.ray}: {error}") from None
    cluster = Cluster(options, plugins, ledger)
    try:
        yield cluster
    finally:
        await cluster.close()
        if not was_connected:
            ray.shutdown()


class Cluster:
    """Runs one actor on each node that has CPUs. Nodes may join and leave during a run."""

    def __init__(self, options: RolloutOptions, plugins: RunPlugins, ledger: Ledger) -> None:
        self._options = options
        self._plugins = plugins
        self._ledger = ledger
        self._plugin_archives = {
            load_plugin_file(file).__name__: pack_files(file)
            for file in plugins.registry.plugin_files
        }
        self._serialized_models: dict[str | None, _SerializedModel | None] = {}
        self._nodes: dict[str, _NodeHandle] = {}
        self._last_poll_time = -float("inf")

    async def run_episode(
        self, task: Task, arm: Arm, seed: int, episode_to_regrade: Episode | None
    ) -> Episode:
        """Run an episode on the least loaded node. If that node is lost, resume on another."""
        models = {name: self._get_serialized_model(name) for name in (arm.model, None)}
        for _ in range(_MAX_NODE_LOSSES_PER_EPISODE):
            node = self._get_least_loaded_node()
            with suppress(*_NODE_LOST_ERRORS):
                return await node.run_episode(
                    models, pickle.dumps(task.to_portable()), arm, seed, episode_to_regrade
                )
            if not node.is_terminated:
                node.terminate()
                emit_event(
                    "node_lost", message="a node was lost; its episodes resume on other nodes"
                )
        raise RunStoppedError(
            f"the node running task {task.id} was lost {_MAX_NODE_LOSSES_PER_EPISODE} times"
        )

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self._nodes.values()))

    def _get_serialized_model(self, name: str | None) -> _SerializedModel | None:
        """Serialize the policy `name` once. None selects the separate judge model, if any."""
        if name not in self._serialized_models:
            plugins = self._plugins
            model = plugins.get_model(name) if name else plugins.get_separate_judge_model()
            self._serialized_models[name] = self._serialize_model(model) if model else None
        return self._serialized_models[name]

    def _serialize_model(self, model: Model) -> _SerializedModel:
        path = get_main_option_path(model)
        archive_reference = ray.put(pack_files(path)) if path else None
        identity = self._plugins.get_model_identity(model)
        # `replace` copies the options without the cached connections and weights.
        return _SerializedModel(pickle.dumps(model.replace()), identity, archive_reference)

    def _get_least_loaded_node(self) -> "_NodeHandle":
        live_nodes = [node for node in self._nodes.values() if not node.is_terminated]
        if not live_nodes or time.monotonic() - self._last_poll_time > _NODE_POLL_INTERVAL_SECONDS:
            self._last_poll_time = time.monotonic()
            live_nodes += self._start_new_actors()
        if not live_nodes:
            raise RunStoppedError("the Ray cluster has no node with CPUs")
        return min(live_nodes, key=lambda node: node.episode_count)

    def _start_new_actors(self) -> list["_NodeHandle"]:
        new_nodes = []
        for node_info in ray.nodes():
            node_id = node_info["NodeID"]
            has_actor = node_id in self._nodes and not self._nodes[node_id].is_terminated
            if node_info["Alive"] and node_info["Resources"].get("CPU") and not has_actor:
                node = _NodeHandle(node_id, self._options, self._plugin_archives, self._ledger)
                self._nodes[node_id] = node
                new_nodes.append(node)
        return new_nodes


class _NodeHandle:
    """The driver's handle to the actor on one node. It also serves that actor's ledger calls."""

    def __init__(
        self,
        node_id: str,
        options: RolloutOptions,
        plugin_archives: Mapping[str, bytes | None],
        ledger: Ledger,
    ) -> None:
        self.episode_count = 0
        self.is_terminated = False
        self._actor: Any = (
            ray.remote(NodeActor)
            .options(
                num_cpus=0,
                max_concurrency=4 * options.workers + 8,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                # A `local:` model can use the GPU without reserving it, so a server can share it.
                runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
            )
            .remote()
        )
        self._start_reference = self._actor.start.remote(options, plugin_archives)
        self._model_registrations: dict[str | None, Any] = {}
        self._server = LedgerServer(ledger, self._actor.deliver_response.remote)
        self._polling_task = asyncio.create_task(self._poll_requests())

    async def run_episode(
        self,
        models: Mapping[str | None, _SerializedModel | None],
        pickled_task: bytes,
        arm: Arm,
        seed: int,
        episode_to_regrade: Episode | None,
    ) -> Episode:
        self.episode_count += 1
        try:
            await _get_result(self._start_reference)
            for name, model in models.items():
                if model is not None:
                    if name not in self._model_registrations:
                        registration = self._actor.register_model.remote(name, *model)
                        self._model_registrations[name] = registration
                    await _get_result(self._model_registrations[name])
            reference = self._actor.run_episode.remote(pickled_task, arm, seed, episode_to_regrade)
            episode: Episode = await _get_result(reference)
            return episode
        finally:
            self.episode_count -= 1

    def terminate(self) -> None:
        self.is_terminated = True
        self._polling_task.cancel()
        self._server.close()
        ray.kill(self._actor)

    async def close(self) -> None:
        if not self.is_terminated:
            with suppress(TimeoutError, RayTaskError, *_NODE_LOST_ERRORS):
                await asyncio.wait_for(self._actor.close.remote(), _CLOSE_TIMEOUT_SECONDS)
            self.terminate()

    async def _poll_requests(self) -> None:
        # If the actor fails, its `run_episode` calls raise the same error and report it.
        with suppress(RayTaskError, *_NODE_LOST_ERRORS):
            await self._start_reference
            while True:
                for request in await self._actor.get_requests.remote():
                    self._server.dispatch_request(request)


async def _get_result(reference: Any) -> Any:
    """Await a Ray object reference, and raise the result if it is a `Si2caError`."""
    try:
        result = await reference
    except RayTaskError as error:
        if isinstance(error.cause, ImportError):
            raise BadInput(f"a package is not installed on a node: {error.cause}") from error
        raise
    if isinstance(result, Si2caError):
        raise result
    return result
