"""The subprocess executor and its options."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from si2ca._plugins.executors.pooled import PooledExecutor
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.grading import CommandResult, Grade, Tests
from si2ca.core.interfaces.executor import Workspace

if TYPE_CHECKING:
    from si2ca._plugins.executors.subprocess.client import LauncherClient
    from si2ca.core.verifier.blocking_pool import BlockingVerifierPool


class SubprocessExecutor(PooledExecutor):
    """Runs code on this machine, isolated from your files, processes and network."""

    operational: ClassVar[frozenset[str]] = frozenset({"workers", "isolation", "max_landlock_abi"})

    python: str | None = Field(
        None, description="Python interpreter for the code, 3.8 or later (default: si2ca's)."
    )
    disk_mb: int = Field(2048, ge=1, description="Size limit in MB of a workspace's files.")
    isolate: bool = Field(
        True,
        description="If false, code runs with your privileges and can read and modify your files.",
    )
    isolation: Literal["auto", "namespaces", "landlock"] = Field(
        "auto",
        description="The isolation mechanism. auto uses Landlock where user namespaces are "
        "forbidden, as in default containers.",
    )
    max_landlock_abi: int | None = Field(
        None, ge=1, description="Use no Landlock feature above this ABI, as on an older kernel."
    )

    @field_validator("python")
    @classmethod
    def _find_python(cls, python: str | None) -> str | None:
        if python is None:
            return None
        executable = shutil.which(os.path.expanduser(python))
        if executable is None:
            raise ValueError(f"{python} is not an executable file or a command on PATH")
        return os.path.abspath(executable)

    @model_validator(mode="after")
    def _reject_conflicting_isolation(self) -> SubprocessExecutor:
        if not self.isolate and self.isolation != "auto":
            raise ValueError(f"isolate=false conflicts with isolation={self.isolation}")
        return self

    async def open(self, *, image: str | None = None, workdir: str | None = None) -> Workspace:
        return await self.open_with_defaults({}, image=image, workdir=workdir)

    async def open_with_defaults(
        self, defaults: Mapping[str, int], *, image: str | None = None, workdir: str | None = None
    ) -> Workspace:
        from si2ca._plugins.executors.subprocess.workspace import SubprocessWorkspace

        if image is not None:
            raise BadInput(f"the image {image} requires the docker executor (--executor docker)")
        return await SubprocessWorkspace.open(
            self._launcher, self._apply_defaults(defaults)._get_sandbox_limits()
        )

    async def verify(self, code: str, tests: Tests) -> Grade:
        pool = self._get_ready_pool() or await self._get_verifier_pool()
        return await pool.verify(code, tests)

    def verify_from_thread(self, code: str, tests: Tests) -> Grade | None:
        pool = self._get_ready_pool()
        return pool.verify_from_thread(code, tests) if pool else None

    async def run_program(
        self, code: str, stdin: str = "", *, timeout: float = 60, memory_mb: int | None = None
    ) -> CommandResult:
        pool = await self._get_verifier_pool()
        return await pool.run_program(code, stdin, timeout=timeout, memory_mb=memory_mb)

    def _get_ready_pool(self) -> BlockingVerifierPool | None:
        """Return the current pool, unless it takes the event loop to prepare. Thread-safe."""
        if "_verifier_pools" in vars(self) and self._launcher.get_ready_channel():
            return self._verifier_pools.get(self._launcher.rules_version)
        return None

    async def _get_verifier_pool(self) -> BlockingVerifierPool:
        await self._launcher.get_control_channel()
        # Landlock rules cannot be changed, so workers are replaced after a path is hidden.
        version = self._launcher.rules_version
        if version not in self._verifier_pools:
            self._verifier_pools[version] = self._create_verifier_pool()
        return self._verifier_pools[version]

    async def describe_isolation(self) -> str:
        await self._launcher.get_control_channel()
        return self._launcher.description

    def hide(self, path: Path) -> None:
        super().hide(path)
        if "_launcher" in vars(self):
            self._launcher.hide_path(path)

    async def close(self) -> None:
        if "_launcher" in vars(self):
            while self._verifier_pools:
                await self._verifier_pools.popitem()[1].close()
            await self._launcher.close()

    def _get_sandbox_limits(self) -> dict[str, float]:
        return {**self.as_dict(), "disk_mb": self.disk_mb}

    @cached_property
    def _launcher(self) -> LauncherClient:
        if sys.platform != "linux":
            raise InfrastructureError(
                "the subprocess executor requires Linux: use --executor docker"
            )
        from si2ca._plugins.executors.subprocess.client import LauncherClient

        isolations = ("namespaces", "landlock") if self.isolation == "auto" else (self.isolation,)
        launcher = LauncherClient(
            self.python,
            self._get_sandbox_limits(),
            isolations if self.isolate else ("none",),
            self.max_landlock_abi,
        )
        for path in self.hidden_paths:
            launcher.hide_path(path)
        return launcher

    @cached_property
    def _verifier_pools(self) -> dict[int, BlockingVerifierPool]:
        return {}

    def _create_verifier_pool(self) -> BlockingVerifierPool:
        from si2ca._plugins.executors.subprocess.channel_kinds import VERIFIER
        from si2ca._plugins.executors.subprocess.verifier_channel import VerifierChannel
        from si2ca.core.verifier.blocking_pool import BlockingVerifierPool

        async def start_verifier() -> VerifierChannel:
            control = await self._launcher.get_control_channel()
            channel, _ = await control.open_channel(VERIFIER)
            return VerifierChannel(channel)

        return BlockingVerifierPool(start_verifier, self, self.max_concurrent_jobs)
