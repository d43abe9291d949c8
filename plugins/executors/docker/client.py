"""Asynchronous Docker API client: starts, inspects and removes containers."""

import asyncio
import io
import os
import posixpath
import socket
import subprocess
import sys
import tarfile
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

import docker
from docker.errors import APIError, DockerException, NotFound

from si2ca._plugins.executors.docker import reaper
from si2ca._plugins.executors.docker.images import ImageInfo, ImageStore, is_root_user
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.container import ChangedPaths, ContainerSpec
from si2ca.core.interfaces.executor import Workspace
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.verifier.bootstrap import BASE_ENVIRONMENT

T = TypeVar("T")

OWNER_LABEL = "si2ca.owner"
_MAX_CONCURRENT_CALLS = 16
_CALL_TIMEOUT_SECONDS = 300
_CPU_PERIOD_MICROSECONDS = 100_000
_EXEC_POLL_INTERVAL_SECONDS = 0.05
_MAX_DIFF_ATTEMPTS = 3
_MODIFIED, _ADDED = 0, 1
# What package managers and services need, out of the capabilities that Docker grants by default.
_ADMINISTRATION_CAPABILITIES = [
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"),
    *("NET_BIND_SERVICE", "SYS_CHROOT", "AUDIT_WRITE"),
]


class AttachedContainer(NamedTuple):
    """A running container. Closing `attached_socket` stops and removes it."""

    id: str
    attached_socket: socket.socket


class DockerClient:
    """One executor's connection to the Docker engine. Blocking SDK calls run in a thread pool."""

    def __init__(self, image_cache_gb: float) -> None:
        """Connect to the engine and start the reaper process. This call blocks."""
        try:
            client = docker.from_env(
                timeout=_CALL_TIMEOUT_SECONDS, max_pool_size=_MAX_CONCURRENT_CALLS
            )
        except (DockerException, OSError) as error:
            address = os.environ.get("DOCKER_HOST") or "the default socket"
            raise _make_docker_error(
                f"cannot connect to Docker at {address}; start the engine or set DOCKER_HOST", error
            ) from error
        self._api: Any = client.api  # the SDK's stubs leave much of it untyped
        if not self._api.base_url.startswith(("http://", "http+docker://localhost")):
            client.close()
            raise InfrastructureError(
                "the Docker executor cannot attach over TLS or ssh://; forward the engine's "
                "socket with `ssh -L` and set DOCKER_HOST to the local socket"
            )
        self._owner_id = uuid.uuid4().hex
        self._label = f"{OWNER_LABEL}={self._owner_id}"
        self.images = ImageStore(self._api, self._call_in_thread, self._label, image_cache_gb)
        self.workspaces: set[Workspace] = set()
        self._thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "si2ca-docker")
        self._pending_starts: set[asyncio.Future[AttachedContainer]] = set()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(os.getpid()), self._label],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    async def start_container(
        self,
        image: ImageInfo,
        program: Sequence[str],
        *,
        workdir: str | None,
        memory_mb: int,
        processes: int,
        user: str | None = None,
        network_files: bool = True,
        spec: ContainerSpec | None = None,
        **host_config: Any,
    ) -> AttachedContainer:
        """Run `program` in an isolated container. `host_config` extends the SDK's `HostConfig`.

        With `network_files=False` the container starts in half the time, but /etc/hosts is empty.
        `spec` adds its user, variables, CPU limit and network, and lets root administer the system.
        """
        variables = {
            name: value
            for name, value in BASE_ENVIRONMENT.items()
            if name not in image.variable_names
        }
        if spec:
            user, variables = spec.user, variables | dict(spec.variables)
            host_config["cap_add"] = _ADMINISTRATION_CAPABILITIES
            if spec.cpus:
                host_config["cpu_period"] = _CPU_PERIOD_MICROSECONDS
                host_config["cpu_quota"] = max(int(spec.cpus * _CPU_PERIOD_MICROSECONDS), 1000)
        # With this option, `docker exec` as root has no capabilities if the first process has none.
        if not spec or is_root_user(user or image.user):
            host_config["security_opt"] = ["no-new-privileges"]
        if spec and spec.has_network:
            network_files = True
        else:
            # Without `dns`, the engine copies the host's name servers and search domains.
            host_config |= {"network_mode": "none", "dns": ["127.0.0.1"], "dns_search": ["."]}
        config = self._api.create_container_config(
            image.name,
            command=None,
            entrypoint=list(program),
            user=user,
            working_dir=workdir,
            environment=variables,
            hostname="sandbox",
            stdin_open=True,
            healthcheck={"test": ["NONE"]},
            labels={OWNER_LABEL: self._owner_id},
            network_disabled=not network_files,
            host_config=self._api.create_host_config(
                auto_remove=True,
                init=False,
                cap_drop=["ALL"],
                mem_limit=memory_mb << 20,
                memswap_limit=memory_mb << 20,
                pids_limit=processes,
                log_config=docker.types.LogConfig(type="none"),
                **host_config,
            ),
        )
        start_future = self._call_in_thread(
            f"cannot start a container from the image {image.name}", self._create_and_attach, config
        )
        self._pending_starts.add(start_future)
        start_future.add_done_callback(self._pending_starts.discard)
        try:
            return await asyncio.shield(start_future)
        except asyncio.CancelledError:
            start_future.add_done_callback(_close_unused_container)
            raise

    async def remove_container(self, container_id: str) -> None:
        """Kill a container and wait until it is removed."""
        await self._call_in_thread(
            "cannot remove a Docker container", self._remove_container, container_id
        )

    async def create_directory(self, container_id: str, path: str, uid: int, gid: int) -> None:
        """Create a directory through the Docker API, for when the container's programs cannot."""
        entry = tarfile.TarInfo(path.lstrip("/"))
        entry.type, entry.mode, entry.uid, entry.gid = tarfile.DIRTYPE, 0o755, uid, gid
        archive = entry.tobuf() + bytes(2 * tarfile.BLOCKSIZE)
        await self._call_in_thread(
            f"cannot create the directory {path}", self._api.put_archive, container_id, "/", archive
        )

    async def copy_directory(self, source_id: str, target_id: str, path: str) -> None:
        """Copy the directory `path` from one container to another."""

        def copy_archive() -> None:
            chunks, _ = self._api.get_archive(source_id, path)
            self._api.put_archive(target_id, posixpath.dirname(path.rstrip("/")), chunks)

        await self._call_in_thread(f"cannot copy the volume {path}", copy_archive)

    async def upload_archive(self, container_id: str, archive: bytes) -> None:
        """Extract a tar archive in a container's root directory."""
        await self._call_in_thread(
            "cannot copy files to a container", self._api.put_archive, container_id, "/", archive
        )

    async def download_archive(self, container_id: str, path: str, max_bytes: int) -> bytes | None:
        """Return `path` as a tar archive, truncated after `max_bytes`, or None if it is missing."""

        def read_chunks() -> bytes | None:
            archive = bytearray()
            with suppress(NotFound):
                for chunk in self._api.get_archive(container_id, path)[0]:
                    archive += chunk
                    if len(archive) > max_bytes:
                        break
                return bytes(archive)
            return None

        return await self._call_in_thread(f"cannot read {path}", read_chunks)

    async def list_changed_paths(self, container_id: str) -> ChangedPaths:
        """Return the engine's list of the paths that a container added or modified."""

        def fetch_changes() -> Any:
            for _ in range(_MAX_DIFF_ATTEMPTS - 1):
                with suppress(APIError):  # A file may disappear during the engine's traversal.
                    return self._api.diff(container_id)
            return self._api.diff(container_id)

        changes = await self._call_in_thread("cannot list changed files", fetch_changes) or ()
        return ChangedPaths(
            added=frozenset(item["Path"] for item in changes if item["Kind"] == _ADDED),
            modified=frozenset(item["Path"] for item in changes if item["Kind"] == _MODIFIED),
        )

    async def start_exec(
        self, container_id: str, program: Sequence[str], **options: Any
    ) -> tuple[str, socket.socket]:
        """Start `program` in a running container. Return its exec id and its attached socket."""

        def create_and_start() -> tuple[str, socket.socket]:
            exec_id = self._api.exec_create(container_id, list(program), **options)["Id"]
            socket_io = self._api.exec_start(exec_id, socket=True)
            with socket_io._response:
                return exec_id, socket.socket(fileno=os.dup(socket_io.fileno()))

        return await self._call_in_thread("cannot run a command in a container", create_and_start)

    async def wait_for_exec(self, exec_id: str) -> int:
        """Return the exit code of a program from `start_exec`, once it has exited."""
        while True:
            state = await self._call_in_thread(
                "cannot inspect a command", self._api.exec_inspect, exec_id
            )
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await asyncio.sleep(_EXEC_POLL_INTERVAL_SECONDS)

    async def get_container_size(self, container_id: str) -> int:
        """Return the total size in bytes of the files that a container created or modified."""

        def inspect_size() -> int:
            containers = self._api.containers(all=True, size=True, filters={"id": container_id})
            return sum(container.get("SizeRw") or 0 for container in containers)

        return await self._call_in_thread("cannot measure a container's files", inspect_size)

    async def read_file(self, container_id: str, path: str, max_bytes: int) -> bytes | None:
        """Read a regular file through the Docker API. Return None if it exceeds `max_bytes`."""
        return await self._call_in_thread(
            f"cannot read {path}", self._read_file, container_id, path, max_bytes
        )

    async def close(self) -> None:
        """Remove the containers and snapshots that this client created, and disconnect."""
        try:
            await asyncio.gather(*self._pending_starts, return_exceptions=True)
            await gather_or_cancel([workspace.close() for workspace in self.workspaces])
            container_ids = await self._call_in_thread(
                "cannot list containers", self._list_containers
            )
            await gather_or_cancel(map(self.remove_container, container_ids))
            await self.images.close()
        except InfrastructureError:
            pass  # If the engine has exited, the containers' stdin is closed and they stop.
        finally:
            self._reaper.kill()
            self._reaper.communicate()
            self._thread_pool.shutdown(wait=False)
            self._api.close()

    def _call_in_thread(
        self, error_message: str, function: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        def call_function() -> T:
            try:
                return function(*args)
            except (DockerException, OSError) as error:
                raise _make_docker_error(error_message, error) from error

        try:
            return asyncio.get_running_loop().run_in_executor(self._thread_pool, call_function)
        except RuntimeError:
            # The pool rejects calls after `close` and during interpreter shutdown.
            future: asyncio.Future[T] = asyncio.Future()
            future.set_result(call_function())
            return future

    def _create_and_attach(self, config: Any) -> AttachedContainer:
        # `create_container` would copy the host's proxy URLs and passwords into the container.
        container_id = self._api.create_container_from_config(config)["Id"]
        try:
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            socket_io = self._api.attach_socket(container_id, streams)
            with socket_io._response:
                self._api.start(container_id)
                return AttachedContainer(
                    container_id, socket.socket(fileno=os.dup(socket_io.fileno()))
                )
        except BaseException:
            self._remove_container(container_id)
            raise

    def _remove_container(self, container_id: str) -> None:
        with suppress(NotFound):
            try:
                self._api.remove_container(container_id, v=True, force=True)
            except APIError as error:
                if error.status_code != 409:  # the engine is already removing it
                    raise
                self._api.wait(container_id, timeout=_CALL_TIMEOUT_SECONDS, condition="removed")

    def _list_containers(self) -> list[str]:
        containers = self._api.containers(all=True, quiet=True, filters={"label": self._label})
        return [container["Id"] for container in containers]

    def _read_file(self, container_id: str, path: str, max_bytes: int) -> bytes | None:
        chunks, metadata = self._api.get_archive(container_id, path)
        if metadata and metadata["linkTarget"]:
            return self._read_file(container_id, metadata["linkTarget"], max_bytes)
        if metadata and metadata["size"] > max_bytes:
            return None
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            return cast(io.BytesIO, archive.extractfile(archive.getmembers()[0])).read()


def _close_unused_container(start_future: asyncio.Future[AttachedContainer]) -> None:
    if not start_future.cancelled() and not start_future.exception():
        start_future.result().attached_socket.close()


def _make_docker_error(message: str, error: BaseException) -> InfrastructureError:
    """Build a one-line error from the root cause, which the SDK wraps in HTTP library errors."""
    while not isinstance(error, APIError) and (inner := error.__cause__ or error.__context__):
        if error.__suppress_context__ and not error.__cause__:
            break
        error = inner
    reason = getattr(error, "explanation", None) or getattr(error, "strerror", None) or error
    return InfrastructureError(redact_secrets(f"{message} ({' '.join(str(reason).split())})"))
