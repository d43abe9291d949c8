"""The Docker executor and its options."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from si2ca._plugins.executors.pooled import PooledExecutor
from si2ca.core.grading import CommandResult, Grade, Tests
from si2ca.core.interfaces.container import Container, ContainerSpec, ImageBuildError
from si2ca.core.interfaces.executor import Workspace

if TYPE_CHECKING:
    from si2ca._plugins.executors.docker.client import DockerClient
    from si2ca.core.verifier.pool import VerifierPool

_MISSING_PYTEST_DETAIL = "the tests need pytest,"


@dataclass
class _ClientState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: "DockerClient | None" = None


class DockerExecutor(PooledExecutor):
    """Runs code in containers with no network and no capabilities."""

    main_option: ClassVar[str | None] = "image"
    operational: ClassVar[frozenset[str]] = frozenset({"workers", "image_cache_gb"})

    image: str = Field(
        "python:3.12-slim",
        min_length=1,
        description="Image for grading and for tasks that specify none. Pulled if missing.",
    )
    disk_mb: int = Field(
        2048, ge=1, description="Size limit in MB of the files that a workspace creates or changes."
    )
    image_cache_gb: float = Field(
        50,
        ge=0,
        description="Size limit in GB of the images that si2ca pulled or built and no container "
        "uses. The least recently used are removed.",
    )

    async def open(self, *, image: str | None = None, workdir: str | None = None) -> Workspace:
        return await self.open_with_defaults({}, image=image, workdir=workdir)

    async def open_with_defaults(
        self, defaults: Mapping[str, int], *, image: str | None = None, workdir: str | None = None
    ) -> Workspace:
        from si2ca._plugins.executors.docker.workspace import DockerWorkspace

        return await DockerWorkspace.open(
            await self._get_client(), image or self.image, workdir, self._apply_defaults(defaults)
        )

    async def open_container(self, spec: ContainerSpec) -> Container:
        from si2ca._plugins.executors.docker.container import DockerContainer

        limits = self._apply_defaults(spec.default_limits)
        return await DockerContainer.from_spec(await self._get_client(), spec, limits)

    async def verify(self, code: str, tests: Tests) -> Grade:
        return await self._add_pytest_if_needed(
            await self._verifier_pool.verify(code, tests), code, tests
        )

    async def run_program(
        self, code: str, stdin: str = "", *, timeout: float = 60, memory_mb: int | None = None
    ) -> CommandResult:
        return await self._verifier_pool.run_program(
            code, stdin, timeout=timeout, memory_mb=memory_mb
        )

    async def describe_isolation(self) -> str:
        return "Docker containers"

    async def close(self) -> None:
        async with self._client_state.lock:
            client, self._client_state.client = self._client_state.client, None
        if client:
            try:
                await self._verifier_pool.close()
                await self._pytest_pool.close()
            finally:
                await client.close()

    @cached_property
    def _client_state(self) -> _ClientState:
        return _ClientState()

    @cached_property
    def _verifier_pool(self) -> "VerifierPool":
        return self._create_pool(adds_pytest=False)

    @cached_property
    def _pytest_pool(self) -> "VerifierPool":
        return self._create_pool(adds_pytest=True)

    def _create_pool(self, adds_pytest: bool) -> "VerifierPool":
        from si2ca._plugins.executors.docker.pytest_image import make_pytest_build
        from si2ca._plugins.executors.docker.verifier import VerifierChannel
        from si2ca.core.verifier.pool import VerifierPool

        get_build = cache(partial(make_pytest_build, self.image))

        async def start_verifier() -> VerifierChannel:
            client, image = await self._get_client(), self.image
            if adds_pytest:
                image = await client.images.build_image(await asyncio.to_thread(get_build))
            return await VerifierChannel.open(client, image, self)

        return VerifierPool(start_verifier, self, self.max_concurrent_jobs)

    async def _add_pytest_if_needed(self, grade: Grade, code: str, tests: Tests) -> Grade:
        """Return `grade`, or if the image lacks pytest, the grade in an image that has it."""
        if grade.verdict == "no_tests" and grade.detail.startswith(_MISSING_PYTEST_DETAIL):
            with suppress(ImageBuildError):  # The image's Python is too old for si2ca's pytest.
                return await self._pytest_pool.verify(code, tests)
        return grade

    async def _get_client(self) -> "DockerClient":
        async with self._client_state.lock:
            if self._client_state.client is None:
                self._client_state.client = await asyncio.to_thread(
                    _create_client, self.image_cache_gb
                )
            return self._client_state.client


def _create_client(image_cache_gb: float) -> "DockerClient":
    from si2ca._plugins.executors.docker.client import DockerClient

    return DockerClient(image_cache_gb)
