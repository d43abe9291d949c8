"""A workspace backed by one Docker container."""

import asyncio
import errno
import os
import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from si2ca._plugins.executors.docker.disk_quota import DiskQuota
from si2ca._plugins.executors.docker.driver import ShellDriver, ShellJob
from si2ca._plugins.executors.docker.images import is_root_user
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.interfaces.container import ContainerSpec
from si2ca.core.interfaces.executor import CommandResult, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE

if TYPE_CHECKING:
    from si2ca._plugins.executors.docker.client import DockerClient
    from si2ca._plugins.executors.docker.executor import DockerExecutor
    from si2ca._plugins.executors.docker.images import ImageInfo

_DEFAULT_WORKDIR = "/sandbox"
_DRIVER_PROCESS_COUNT = 10
_WRITE_CHUNK_BYTES = 256 * 1024
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's limit on the length of one argument
_INTERNAL_JOB_TIMEOUT_SECONDS = 120
_COMMAND_NOT_FOUND = 127


class DockerWorkspace(Workspace):
    """Sends all commands and file transfers over one stream to a shell in the container."""

    supports_fork = True

    def __init__(
        self,
        client: "DockerClient",
        image: "ImageInfo",
        container_id: str,
        path: str,
        limits: "DockerExecutor",
        spec: ContainerSpec | None = None,
    ) -> None:
        self.path = path
        self._spec = spec
        self._output_limit = limits.output_mb << 20
        self._file_limit = limits.file_size_mb << 20
        self._client, self._image, self._limits = client, image, limits
        self._container_id = container_id
        self._driver = ShellDriver(max_threads=limits.processes + 1)
        self._quota = DiskQuota(
            limits.disk_mb, partial(client.get_container_size, container_id), self._driver
        )
        self._write_lock = asyncio.Lock()
        self._fork_lock = asyncio.Lock()
        self._snapshot: ImageInfo | None = None
        """The image that the last fork started from."""
        self._is_snapshot_current = False

    @classmethod
    async def open(
        cls, client: "DockerClient", image_name: str, workdir: str | None, limits: "DockerExecutor"
    ) -> Self:
        """Start a container from `image_name` that works in `workdir`, or an empty directory."""
        async with client.images.use_image(image_name) as image:
            self = await cls._start_container(client, image, workdir, limits)
        async with close_on_error(self):
            if workdir and not await self._test_path("-d", self.path):
                raise InfrastructureError(f"the image {image_name} has no directory {workdir}")
            if not workdir and not await self._test_path("-w", self.path):
                await self._create_directory(self.path)
            job = await self._run_internal_job("print_environment")
            self._set_environment(bytes(job.output[1].data))
        return self

    @classmethod
    async def _start_container(
        cls,
        client: "DockerClient",
        image: "ImageInfo",
        workdir: str | None,
        limits: "DockerExecutor",
        spec: ContainerSpec | None = None,
    ) -> Self:
        max_file_bytes = limits.file_size_mb << 20
        container = await client.start_container(
            image,
            ["/bin/sh"],
            # Docker would silently create a missing `workdir`, so it is checked afterward.
            workdir=None if workdir else _DEFAULT_WORKDIR,
            memory_mb=limits.memory_mb,
            processes=limits.processes + _DRIVER_PROCESS_COUNT,
            # As root, the driver can write /etc/hosts itself.
            network_files=not is_root_user((spec and spec.user) or image.user),
            spec=spec,
            ulimits=[
                {"Name": "fsize", "Soft": max_file_bytes, "Hard": max_file_bytes},
                {"Name": "core", "Soft": 0, "Hard": 0},
            ],
        )
        path = posixpath.join("/", workdir or _DEFAULT_WORKDIR)
        self = cls(client, image, container.id, path, limits, spec)
        await self._driver.attach_socket(container.attached_socket)
        client.images.retain_image(image)
        client.workspaces.add(self)
        return self

    async def run(self, command: str, *, timeout: float = 60) -> CommandResult:
        return await self._run_command("run", _split_command(command), timeout)

    async def run_keeping_background(self, command: str, *, timeout: float = 60) -> CommandResult:
        return await self._run_command("run", _split_command(command), timeout, True)

    async def run_internal_script(self, script: str, *, timeout: float) -> CommandResult:
        return await self._run_command("run_internal", [script.encode(errors="replace")], timeout)

    async def has_background_processes(self) -> bool:
        return (
            self._driver.allows_background
            and (await self._run_internal_job("has_background")).status == 0
        )

    async def fork(self) -> Workspace:
        """Commit the container, unless it is unchanged since the last fork, and start the image."""
        images = self._client.images
        async with self._fork_lock:
            if self.closed:
                raise InfrastructureError("the workspace is closed")
            if self._snapshot is None or not self._is_snapshot_current:
                # This job also waits for the current one, and fails if the container exited.
                has_background = await self._run_internal_job("has_background")
                self._is_snapshot_current = has_background.status != 0
                previous_snapshot = self._snapshot
                try:
                    await self._quota.measure_usage()
                    self._snapshot = await images.commit_container(self._container_id, self._image)
                except BaseException:
                    self._is_snapshot_current = False
                    raise
                if previous_snapshot:
                    await images.release_image(previous_snapshot)
            snapshot = self._snapshot
            images.retain_image(snapshot)
        try:
            child = await self._start_container(
                self._client, snapshot, self.path, self._limits, self._spec
            )
        finally:
            await images.release_image(snapshot)
        async with close_on_error(child):
            child._quota.inherit_usage(self._quota)
            child._set_environment(self._environment_script)
            for volume in snapshot.volumes:  # A commit omits them.
                await self._client.copy_directory(self._container_id, child._container_id, volume)
        return child

    @asynccontextmanager
    async def _track_changes(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._is_snapshot_current = False

    def _set_environment(self, script: bytes) -> None:
        self._environment_script = script
        self._driver.evaluate_script(script)

    async def _run_command(
        self, function: str, arguments: list[bytes], timeout: float, keep_background: bool = False
    ) -> CommandResult:
        if any(b"\0" in argument for argument in arguments):
            return CommandResult(exit_code=2, stdout="", stderr="the command holds a NUL byte\n")
        async with self._track_changes(), self._quota.monitor_job():
            job = await self._driver.run_job(
                function,
                os.fsencode(self.path),
                *arguments,
                timeout=timeout,
                output_limit=self._output_limit,
                keep_background=keep_background,
            )
        stdout, stderr = job.output.values()
        return CommandResult(
            exit_code=TIMEOUT_EXIT_CODE if job.timed_out else job.status,
            stdout=stdout.data.decode(errors="replace"),
            stderr=stderr.data.decode(errors="replace") + self._quota.get_warning(),
            timed_out=job.timed_out,
            truncated=stdout.truncated or stderr.truncated,
        )

    async def write(self, path: str, data: bytes) -> None:
        path = self._get_absolute_path(path)
        if len(data) > self._file_limit:
            raise self._make_size_error(path)
        await self._quota.reserve_bytes(len(data), path)
        chunks = (
            data[start : start + _WRITE_CHUNK_BYTES]
            .replace(b"\\", b"\\\\")
            .replace(b"\0", b"\\0000")
            for start in range(0, len(data), _WRITE_CHUNK_BYTES)
        )
        first_chunk = next(chunks, b"")
        async with self._track_changes(), self._write_lock:
            job = await self._run_internal_job("create", path, first_chunk)
            if job.status == _COMMAND_NOT_FOUND:
                await self._create_directory(posixpath.dirname(path))
                job = await self._run_internal_job("create", path, first_chunk)
            _check_file_job(job, path)
            for chunk in chunks:
                _check_file_job(await self._run_internal_job("append", path, chunk), path)

    async def read(self, path: str) -> bytes:
        path = self._get_absolute_path(path)
        job = await self._run_internal_job("read", path, str(self._file_limit + 1))
        if job.status == _COMMAND_NOT_FOUND:
            data = await self._client.read_file(self._container_id, path, self._file_limit)
        elif job.output[1].truncated:
            data = None
        else:
            _check_file_job(job, path)
            data = bytes(job.output[1].data)
        if data is None:
            raise self._make_size_error(path)
        return data

    async def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._client.workspaces.discard(self)
        self._driver.close()
        await self._quota.stop_monitor()
        await self._client.remove_container(self._container_id)
        for image in filter(None, (self._snapshot, self._image)):
            await self._client.images.release_image(image)

    def _get_absolute_path(self, path: str) -> str:
        if "\0" in path:
            raise BadInput(f"the path {path!r} contains a NUL byte")
        return posixpath.join(self.path, path)

    def _make_size_error(self, path: str) -> OSError:
        return OSError(errno.EFBIG, f"larger than file_size_mb={self._file_limit >> 20}", path)

    async def _run_internal_job(self, function: str, *arguments: str | bytes) -> ShellJob:
        return await self._driver.run_job(
            function,
            b"/",
            *map(os.fsencode, arguments),
            timeout=_INTERNAL_JOB_TIMEOUT_SECONDS,
            output_limit=self._file_limit,
        )

    async def _test_path(self, condition: str, path: str) -> bool:
        return (await self._run_internal_job("test", condition, path)).status == 0

    async def _create_directory(self, path: str) -> None:
        uid, gid = map(int, (await self._run_internal_job("print_ids")).output[1].data.split())
        await self._client.create_directory(self._container_id, path, uid, gid)


def _split_command(text: str) -> list[bytes]:
    """Return the arguments after `sh -c`, splitting a command that exceeds the length limit."""
    command = text.encode(errors="replace")
    if len(command) <= _MAX_ARGUMENT_BYTES:
        return [command]
    offsets = range(0, len(command), _MAX_ARGUMENT_BYTES)
    parameter_references = b"".join(b"${%d}" % (index + 1) for index in range(len(offsets)))
    return [b'eval "set --; %b"' % parameter_references, b"sh"] + [
        command[start : start + _MAX_ARGUMENT_BYTES] for start in offsets
    ]


def _check_file_job(job: ShellJob, path: str) -> None:
    """Raise an error if a file job failed. Its exit status is an errno value."""
    if job.status > _COMMAND_NOT_FOUND:
        raise InfrastructureError(f"the transfer of {path} was killed or timed out")
    if job.status:
        raise OSError(job.status, os.strerror(job.status), path)
