"""A long-lived container whose init process is a verifier worker."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from si2ca._plugins.executors.docker.attach_stream import AttachStream
from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import Limits
from si2ca.core.verifier.bootstrap import (
    BOOTSTRAP_SOURCE,
    EAGER_BINDING_ENVIRONMENT,
    build_container_program,
)
from si2ca.core.verifier.connection import read_frame

if TYPE_CHECKING:
    from si2ca._plugins.executors.docker.client import DockerClient
    from si2ca._plugins.executors.docker.images import ImageInfo

_EXEC_PYTHON_SCRIPT = f"""\
export {" ".join(map("=".join, EAGER_BINDING_ENVIRONMENT.items()))}
python=$(command -v python3 || command -v python) && exec "$python" -c "$0"
echo "neither python3 nor python is on PATH" >&2
"""
_START_TIMEOUT_SECONDS = 120
_MAX_STDERR_BYTES = 2000


class VerifierChannel:
    """The byte stream to one verifier worker."""

    _stdin: asyncio.Transport

    def __init__(self, client: "DockerClient", container_id: str) -> None:
        self._client = client
        self._container_id = container_id
        self._stdout = asyncio.StreamReader()
        """Receives the output until `set_receiver` is called."""
        self._on_stdout: Callable[[bytes], None] = self._stdout.feed_data
        self._on_eof: Callable[[], None] = self._stdout.feed_eof
        self._stderr_tail = b""

    @classmethod
    async def open(cls, client: "DockerClient", image_name: str, limits: Limits) -> Self:
        """Start a verifier in the image `image_name` and wait until it is ready."""
        async with client.images.use_image(image_name) as image:
            return await cls._start_container(client, image, limits)

    @classmethod
    async def _start_container(
        cls, client: "DockerClient", image: "ImageInfo", limits: Limits
    ) -> Self:
        scratch_mb = 4 * limits.file_size_mb
        tmpfs_options = f"exec,mode=1777,size={scratch_mb}m"
        # The verifier checks only /tmp and /dev/shm for files left by a job, so no other path may
        # be writable. It also enforces `limits` itself; the container's limits are a fallback.
        container = await client.start_container(
            image,
            ["/bin/sh", "-c", _EXEC_PYTHON_SCRIPT, BOOTSTRAP_SOURCE],
            user="0",
            workdir="/",
            memory_mb=2 * (limits.memory_mb + scratch_mb) + 256,
            processes=limits.processes + 16,
            # Used to assign separate uids to the tests and the solution, then dropped before any
            # untrusted code runs.
            cap_add=["SETUID", "SETGID"],
            read_only=True,
            tmpfs=dict.fromkeys(["/dev/mqueue", *image.volumes], "ro")
            | dict.fromkeys(["/tmp", "/dev/shm"], tmpfs_options),
        )
        self = cls(client, container.id)
        self._stdin = await AttachStream(self._on_output, lambda: self._on_eof()).attach_socket(
            container.attached_socket
        )
        self._stdin.write(build_container_program(limits))
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await read_frame(self._stdout)
        except (EOFError, TimeoutError) as error:
            await self.close()
            reason = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
            raise InfrastructureError(
                f"the verifier cannot start in the image {image.name}: {reason or 'no response'}"
            ) from error
        except BaseException:
            self._stdin.abort()
            raise
        return self

    def set_receiver(self, on_data: Callable[[bytes], None], on_eof: Callable[[], None]) -> None:
        self._on_stdout, self._on_eof = on_data, on_eof
        if self._stdout.at_eof():
            asyncio.get_running_loop().call_soon(on_eof)

    def send(self, data: bytes) -> None:
        self._stdin.write(data)

    async def close(self) -> None:
        self._stdin.abort()
        await self._client.remove_container(self._container_id)

    def _on_output(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self._on_stdout(data)
        else:
            self._stderr_tail = (self._stderr_tail + data)[-_MAX_STDERR_BYTES:]
