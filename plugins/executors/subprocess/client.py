"""The client for the launcher process. It runs in the si2ca process."""

from __future__ import annotations

import asyncio
import os
import site
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from si2ca._plugins.executors.subprocess import channel_kinds
from si2ca._plugins.executors.subprocess.mounts import is_inside
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.executor import Workspace
from si2ca.core.verifier import bootstrap, framing
from si2ca.core.verifier.connection import read_frame

TIMEOUT_SECONDS = 120


class ProcessChannel:
    """A socket connection to one process. The process exits when the connection closes."""

    def __init__(
        self,
        parent_socket: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ):
        self.socket, self._reader, self._writer = parent_socket, reader, writer
        self.transport = cast(asyncio.Transport, writer.transport)
        self.write, self.readexactly = writer.write, reader.readexactly
        self._open_semaphore = asyncio.Semaphore(8)

    @classmethod
    async def from_socket(cls, parent_socket: socket.socket) -> ProcessChannel:
        return cls(parent_socket, *await asyncio.open_unix_connection(sock=parent_socket))

    async def receive_message(self) -> dict[str, Any]:
        message: dict[str, Any] = framing.decode_json(await read_frame(self))
        return message

    def send_socket(self, kind: bytes, passed_socket: socket.socket) -> None:
        """Pass a socket to the process, without waiting for a reply."""
        try:
            framing.send_descriptors(self.socket, kind, [passed_socket.fileno()])
        except OSError as error:
            raise InfrastructureError("the sandbox's process has exited") from error

    async def open_channel(
        self, kind: bytes, request: object = None, link: socket.socket | None = None
    ) -> tuple[ProcessChannel, dict[str, Any]]:
        """Pass a new socket and `link` to the process. Return the channel and its handshake."""
        async with self._open_semaphore:
            channel = None
            try:
                parent_socket, child_socket = socket.socketpair()
                with child_socket:
                    channel = await ProcessChannel.from_socket(parent_socket)
                    fds = [child_socket.fileno(), *([link.fileno()] if link else [])]
                    framing.send_descriptors(self.socket, kind, fds)
                if request is not None:
                    channel.write(framing.encode_frame(framing.encode_json(request)))
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    handshake = await channel.receive_message()
                if "error" in handshake:
                    raise OSError(handshake["error"])
                return channel, handshake
            except BaseException as error:
                if channel:
                    channel.abort()
                if isinstance(error, (EOFError, OSError)):
                    reason = (
                        "its parent process has exited" if isinstance(error, EOFError) else error
                    )
                    raise InfrastructureError(
                        f"the sandbox could not start a process: {reason}"
                    ) from error
                raise

    @property
    def is_closed(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def abort(self) -> None:
        # Unlike `close`, `shutdown` takes effect even if a forked process holds the socket open.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.transport.abort()

    async def close_and_wait(self) -> None:
        """Send EOF and wait until the process has finished its cleanup."""
        try:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._reader.read()
        finally:
            self.abort()


class LauncherClient:
    """Starts the launcher process on first use, and restarts it if it has exited."""

    def __init__(
        self,
        python: str | None,
        limits: dict[str, Any],
        isolations: tuple[str, ...],
        max_landlock_abi: int | None,
    ) -> None:
        self.isolations = isolations
        """The isolation mechanisms to try in order. After a start, only the one in force."""
        self.description = ""
        """The isolation in force, once the launcher has started."""
        self.workspaces: set[Workspace] = set()
        self.rules_version = 0
        """Incremented when a path is hidden that running sandboxes can still read."""
        self._python, self._limits, self._max_landlock_abi = python, limits, max_landlock_abi
        self._lock = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: ProcessChannel | None = None
        self._visible_roots: list[str] = []
        self._hidden_paths: set[str] = set()
        self._masked_inodes: dict[str, int | None] = {}
        """For each hidden path under a visible root, the inode that was last masked."""
        default_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        configured_caches = filter(
            None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"))
        )
        for path in (
            Path("~"),
            Path(__file__).parents[3],
            default_cache,
            *map(Path, configured_caches),
        ):
            self.hide_path(path)

    def hide_path(self, path: Path) -> None:
        real_path = os.path.realpath(os.path.expanduser(path))
        self._hidden_paths.add(real_path)
        if any(is_inside(real_path, root) for root in self._visible_roots):
            self._masked_inodes.setdefault(real_path, None)

    def get_hidden_visible_paths(self) -> list[str]:
        """Return the hidden paths that lie under a visible root."""
        return list(self._masked_inodes)

    def get_ready_channel(self) -> ProcessChannel | None:
        """Return the launcher's channel if it runs and all paths are masked. Thread-safe."""
        control = self._control
        if control is None or control.is_closed or self._lock.locked():
            return None
        return None if self._masked_inodes and self._find_stale_inodes() else control

    async def get_control_channel(self) -> ProcessChannel:
        """Return the launcher's channel, after starting it and masking hidden paths if needed."""
        if control := self.get_ready_channel():
            return control
        async with self._lock:
            if self._control is None or self._control.is_closed:
                await self._stop_process()
                self._control = await self._start_first_available()
                self._masked_inodes = {}
                for path in list(self._hidden_paths):
                    self.hide_path(Path(path))
            if inodes := self._find_stale_inodes():
                channel, _ = await self._control.open_channel(channel_kinds.HIDE, list(inodes))
                channel.abort()
                self._masked_inodes.update(inodes)
                self.rules_version += self.isolations == ("landlock",)
            return self._control

    async def close(self) -> None:
        while self.workspaces:
            await self.workspaces.pop().close()
        async with self._lock:
            await self._stop_process()

    def _find_stale_inodes(self) -> dict[str, int | None]:
        """Return the inode of each hidden path that was created or replaced since it was masked."""
        masked = list(self._masked_inodes.items())
        return {path: inode for path, old in masked if (inode := _get_inode(path)) != old}

    async def _start_first_available(self) -> ProcessChannel:
        reasons = []
        for isolation in self.isolations:
            control, handshake = await self._start_process(isolation)
            if "error" not in handshake:
                self.isolations, self._visible_roots = (isolation,), handshake["visible"]
                self.description = handshake["description"]
                return control
            await self._stop_process()
            reasons.append(f"{isolation}: {handshake['error']}")
        raise InfrastructureError(
            f"this system cannot isolate code ({'; '.join(reasons)}): use the docker executor, "
            "or subprocess:isolate=false to run code with your privileges"
        )

    async def _start_process(self, isolation: str) -> tuple[ProcessChannel, dict[str, Any]]:
        environment = bootstrap.BASE_ENVIRONMENT | bootstrap.EAGER_BINDING_ENVIRONMENT
        if self._python is None and site.ENABLE_USER_SITE:
            environment["PYTHONUSERBASE"] = site.getuserbase()
        else:
            environment["PYTHONNOUSERSITE"] = "1"
        if "TMPDIR" in os.environ:
            environment["TMPDIR"] = os.path.abspath(os.environ["TMPDIR"])
        python = self._python or sys.executable
        try:
            parent_socket, child_socket = socket.socketpair()
            with child_socket, open(os.devnull, "r+b") as devnull:
                control = await ProcessChannel.from_socket(parent_socket)
                self._control = control
                self._process = subprocess.Popen(
                    [python, "-c", bootstrap.BOOTSTRAP_SOURCE],
                    stdin=child_socket.fileno(),
                    stdout=devnull,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env=environment,
                    start_new_session=True,
                )
            packages = {__package__: Path(__file__).parent}
            entry_point = f"{__package__}.launcher.main"
            arguments = self._limits, isolation, self._max_landlock_abi
            control.write(
                bootstrap.build_program(
                    entry_point, *arguments, packages=packages, use_bytecode=not self._python
                )
            )
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return control, await control.receive_message()
        except BaseException as error:
            last_stderr_line = await self._stop_process()
            if isinstance(error, (EOFError, OSError)):
                raise InfrastructureError(
                    f"{python} could not start: {last_stderr_line or error}"
                ) from error
            raise

    async def _stop_process(self) -> str:
        """Stop the launcher and return the last line of its stderr."""
        control, process, self._control, self._process = self._control, self._process, None, None
        if control:
            await control.close_and_wait()
        if process is None:
            return ""
        # The launcher has closed its socket, so it is about to exit.
        try:
            return (
                process.communicate(timeout=5)[1]
                .decode(errors="replace")
                .strip()
                .rpartition("\n")[2]
            )
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            return ""


def _get_inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
