"""Creates each plugin once from its spec, and closes it at the end of a command."""

from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import hide_paths
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.plugin_loading.error_attribution import attribute_errors
from si2ca.core.plugin_loading.registry import Registry, is_third_party
from si2ca.core.plugin_loading.validation import check_task_source

P = TypeVar("P", bound=Plugin)


class PluginInstances:
    """A cache of plugin instances, from the installed packages and from `plugin_files`.

    As an async context manager, it closes its models and executors on exit.
    """

    def __init__(self, plugin_files: Iterable[str | Path] = ()) -> None:
        self.registry = Registry(plugin_files)
        self._instances: dict[tuple[Hashable, ...], Any] = {}

    def get_instance(
        self, base: type[P], spec: str, api_base: str | None = None, **defaults: Hashable
    ) -> P:
        """Return the instance for `spec`. Specs that set the same options share one instance.

        `api_base` and `defaults` apply if the plugin has such options and `spec` omits them.
        """
        key = (base, spec, api_base, *defaults.items())
        if key not in self._instances:
            plugin = self.registry.create_plugin(base, spec, api_base=api_base, **defaults)
            content_key = (type(plugin), plugin.digest, None)
            self._instances[key] = self._instances.setdefault(content_key, plugin)
            if isinstance(plugin, TaskSource) and is_third_party(type(plugin)):
                with self.wrap_plugin_errors():
                    check_task_source(plugin)
        return cast(P, self._instances[key])

    def add_alias(self, base: type[P], spec: str, plugin: P) -> None:
        """Make `get_instance` return `plugin` for `spec`, unless `spec` is already cached."""
        self._instances.setdefault((base, spec, None), plugin)

    @asynccontextmanager
    async def open_executor(
        self, spec: str, hidden_paths: Iterable[Path] = (), **defaults: Hashable
    ) -> AsyncIterator[Executor]:
        """Yield the executor for `spec` with `hidden_paths` hidden, and close it on exit."""
        executor = self.get_instance(Executor, spec, None, **defaults)
        async with hide_paths(executor, hidden_paths):
            yield executor

    def wrap_plugin_errors(self) -> AbstractContextManager[None]:
        """Return a context that reports a bug in a third-party instance as `BadInput`."""
        return attribute_errors(self._instances.values())

    async def close(self) -> None:
        """Close every model and executor, even if closing one of them fails."""
        async with AsyncExitStack() as stack:
            for plugin in {id(plugin): plugin for plugin in self._instances.values()}.values():
                if isinstance(plugin, Model | Executor):
                    stack.push_async_callback(plugin.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
