"""Prepares a workspace once, and forks it for each use."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from si2ca.core.errors import InfrastructureError

if TYPE_CHECKING:
    from si2ca.core.interfaces.executor import Workspace

T = TypeVar("T")

MAX_UNUSED_TEMPLATES = 8
"""The number of templates without an open fork that are kept, most recently used first."""


@dataclass
class _Template:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    prepared: "tuple[Workspace, Any] | None" = None
    forks: "list[Workspace]" = field(default_factory=list)
    pending_count: int = 0

    @property
    def is_used(self) -> bool:
        self.forks = [fork for fork in self.forks if not fork.closed]
        return bool(self.forks or self.pending_count)


class WorkspaceTemplates:
    """One executor's prepared workspaces. No untrusted code runs in them, only in their forks."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, _Template] = {}
        """Ordered from the least to the most recently used."""

    async def fork_template(
        self, key: Hashable, prepare: "Callable[[], Awaitable[tuple[Workspace, T]]]"
    ) -> "tuple[Workspace, T]":
        """Return a fork of the template for `key`, and the value that was prepared with it.

        Args:
            key: Identifies the result of `prepare`.
            prepare: Opens and fills a workspace. If forks are unsupported, it runs on every call.

        Returns:
            A workspace that the caller closes, and the second result of `prepare`.
        """
        template = self._templates[key] = self._templates.pop(key, _Template())
        template.pending_count += 1
        try:
            await self._close_unused_templates()
            if template.prepared:
                try:
                    return await self._fork_prepared(template, prepare)
                except InfrastructureError:
                    pass  # Its process or container may have exited, so prepare a new one.
            return await self._fork_prepared(template, prepare)
        finally:
            template.pending_count -= 1

    async def _fork_prepared(
        self, template: _Template, prepare: "Callable[[], Awaitable[tuple[Workspace, T]]]"
    ) -> "tuple[Workspace, T]":
        async with template.lock:
            prepared = template.prepared or await prepare()
            workspace, value = prepared
            if not workspace.supports_fork:
                return prepared
            template.prepared = prepared
        try:
            fork = await workspace.fork()
        except InfrastructureError:
            if template.prepared is prepared:
                template.prepared = None
                await workspace.close()
            raise
        template.forks.append(fork)
        return fork, value

    async def _close_unused_templates(self) -> None:
        unused_keys = [key for key, template in self._templates.items() if not template.is_used]
        for template in [self._templates.pop(key) for key in unused_keys[:-MAX_UNUSED_TEMPLATES]]:
            if template.prepared:
                await template.prepared[0].close()
