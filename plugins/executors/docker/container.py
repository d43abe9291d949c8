"""A Docker workspace with a task's own image, user, variables and resources."""

import asyncio
import errno
import os
import posixpath
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from si2ca._plugins.executors.docker.attach_stream import AttachStream
from si2ca._plugins.executors.docker.driver import OutputBuffer
from si2ca._plugins.executors.docker.images import is_root_user
from si2ca._plugins.executors.docker.workspace import DockerWorkspace
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.container import ROOT_USER, ChangedPaths, Container, ContainerSpec
from si2ca.core.interfaces.executor import CommandResult
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE

if TYPE_CHECKING:
    from si2ca._plugins.executors.docker.client import DockerClient
    from si2ca._plugins.executors.docker.executor import DockerExecutor

_SETUP_TIMEOUT_SECONDS = 120
_ENTRYPOINT_WAIT_SECONDS = 10
# The script waits for a line, because the SDK's buffered reader would consume earlier output. The
# first line of stderr is the id of the command's process group.
_EXEC_SCRIPT = """read -r line; echo $$ >&2
exec "$(command -v bash || echo /bin/sh)" -c -- "$1" </dev/null"""
# The idle command signals when an entry point has started its services and executed it.
_ENTRYPOINT_SCRIPT = """trap 'exit 0' USR1
{{ {entrypoint} sh -c "kill -USR1 $$; exec sleep infinity"; kill -USR1 $$; }} >/dev/null 2>&1 &
sleep {seconds} >/dev/null 2>&1 & timer=$!
trap 'kill $timer; exit 0' USR1
wait $timer"""


class DockerContainer(DockerWorkspace, Container):
    """Runs the default user's commands through the driver, and those of others by `docker exec`."""

    @classmethod
    async def from_spec(
        cls, client: "DockerClient", spec: ContainerSpec, limits: "DockerExecutor"
    ) -> Self:
        """Build or pull the image of `spec`, and start a container."""
        images = client.images
        name = spec.image if isinstance(spec.image, str) else await images.build_image(spec.image)
        async with images.use_image(name) as image:
            path = posixpath.join(image.workdir, spec.workdir) if spec.workdir else image.workdir
            self = await cls._start_container(client, image, path, limits, spec)
        async with close_on_error(self):
            self._set_environment(b":")
            if not await self._test_path("-d", self.path):
                await self._create_directory(self.path)
            if image.entrypoint:
                script = _ENTRYPOINT_SCRIPT.format(
                    entrypoint=shlex.join(image.entrypoint), seconds=_ENTRYPOINT_WAIT_SECONDS
                )
                await self.run_as_user(None, script, timeout=_SETUP_TIMEOUT_SECONDS)
        return self

    async def run_as_user(
        self,
        user: str | None,
        command: str,
        *,
        timeout: float,
        variables: Mapping[str, str] | None = None,
    ) -> CommandResult:
        user = user or self._image.user or ROOT_USER
        driver_user = (self._spec and self._spec.user) or self._image.user
        assignments = [f"{name}={value}" for name, value in (variables or {}).items()]
        if user == driver_user or (is_root_user(user) and is_root_user(driver_user)):
            exports = f"export {shlex.join(assignments)}; " if assignments else ""
            return await self.run_keeping_background(exports + command, timeout=timeout)
        async with self._track_changes(), self._quota.monitor_job():
            result = await self._run_exec(user, command, timeout, assignments)
        # The driver now counts the command's background processes as its own.
        await self.run_keeping_background(":")
        return result

    async def list_changed_paths(self) -> ChangedPaths:
        return await self._client.list_changed_paths(self._container_id)

    async def upload_archive(self, archive: bytes) -> None:
        async with self._track_changes():
            await self._client.upload_archive(self._container_id, archive)

    async def download_archive(self, path: str) -> bytes:
        archive = await self._client.download_archive(self._container_id, path, self._file_limit)
        if archive is None:
            await self._test_path("-d", "/")  # Fails if the container is what does not exist.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if len(archive) > self._file_limit:
            raise self._make_size_error(path)
        return archive

    async def _run_exec(
        self, user: str, command: str, timeout: float, assignments: list[str]
    ) -> CommandResult:
        exec_id, attached_socket = await self._client.start_exec(
            self._container_id,
            ["/bin/sh", "-c", _EXEC_SCRIPT, "sh", command],
            user=user,
            workdir=self.path,
            environment=assignments,
            stdin=True,
        )
        output = {fd: OutputBuffer(self._output_limit) for fd in (1, 2)}
        eof = asyncio.Event()
        stream = AttachStream(lambda fd, data: output[fd].append_chunk(data), eof.set)
        transport = await stream.attach_socket(attached_socket)
        transport.write(b"\n")
        exit_code = None
        try:
            async with asyncio.timeout(timeout):
                await eof.wait()
                exit_code = await self._client.wait_for_exec(exec_id)
        except TimeoutError:
            pass
        finally:
            transport.abort()
        for buffer in output.values():
            buffer.truncate_to_limit()
        stdout = output[1].data.decode(errors="replace")
        group_id, _, stderr = output[2].data.decode(errors="replace").partition("\n")
        if not group_id.isdigit():
            reason = " ".join(f"{stdout} {group_id}".split()) or "no response"
            raise InfrastructureError(f"cannot run a command as the user {user}: {reason}")
        if exit_code is None:
            await self._run_exec(ROOT_USER, f"kill -9 -{group_id}", _SETUP_TIMEOUT_SECONDS, [])
        return CommandResult(
            exit_code=TIMEOUT_EXIT_CODE if exit_code is None else exit_code,
            stdout=stdout,
            stderr=stderr,
            timed_out=exit_code is None,
            truncated=any(buffer.truncated for buffer in output.values()),
        )
