"""The pluggy hooks through which packages, including si2ca itself, register plugin classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from si2ca.core.interfaces.executor import Executor
    from si2ca.core.interfaces.judge import Judge
    from si2ca.core.interfaces.model import Model
    from si2ca.core.interfaces.scaffold import Scaffold
    from si2ca.core.interfaces.strategy import Strategy
    from si2ca.core.interfaces.task import TaskSource
    from si2ca.core.interfaces.trainer import Trainer

hookspec = pluggy.HookspecMarker("si2ca")
hookimpl = pluggy.HookimplMarker("si2ca")


class HookSpecs:
    """The hooks that a plugin module can implement, as functions decorated with `@hookimpl`.

    Each hook returns `{name: class}`, or None to register nothing. The name is what users type
    in a spec. It is case-insensitive and must be unique among the plugins of its kind.
    """

    @hookspec
    def si2ca_task_sources(self) -> Mapping[str, type[TaskSource]] | None:
        """Return `TaskSource` subclasses by name, for the `TASKS` argument."""

    @hookspec
    def si2ca_executors(self) -> Mapping[str, type[Executor]] | None:
        """Return `Executor` subclasses by name, for `--executor`."""

    @hookspec
    def si2ca_modes(self) -> Mapping[str, type[Scaffold]] | None:
        """Return `Scaffold` subclasses by name, for `--mode`."""

    @hookspec
    def si2ca_strategies(self) -> Mapping[str, type[Strategy]] | None:
        """Return `Strategy` subclasses by name, for `--strategy`."""

    @hookspec
    def si2ca_judges(self) -> Mapping[str, type[Judge]] | None:
        """Return `Judge` subclasses by name, for `--judge`."""

    @hookspec
    def si2ca_trainers(self) -> Mapping[str, type[Trainer]] | None:
        """Return `Trainer` subclasses by name, for `--trainer`."""

    @hookspec
    def si2ca_models(self) -> Mapping[str, type[Model]] | None:
        """Return `Model` subclasses by name, for `--model` and the other model options."""
