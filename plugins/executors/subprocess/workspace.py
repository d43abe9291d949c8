"""The client for one workspace of the launcher. It runs in the si2ca process."""

from __future__ import annotations

import asyncio
import os
import socket
from typing import Any

from si2ca._plugins.executors.subprocess import channel_kinds
from si2ca._plugins.executors.subprocess.client import (
    TIMEOUT_SECONDS,
    LauncherClient,
    ProcessChannel,
)
from si2ca._plugins.executors.subprocess.mounts import SCRATCH_DIRECTORY
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.executor import CommandResult, Workspace
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.verifier import framing
from si2ca.core.verifier.connection import read_frame

_MAX_CONCURRENT_FORKS = 4


class SubprocessWorkspace(Workspace):
    """The working directory of one sandbox. Concurrent commands run in separate shell servers."""

    supports_fork = True

    def __init__(
        self, launcher: LauncherClient, limits: dict[str, Any], control: ProcessChannel, path: str
    ) -> None:
        self.path = path
        if (scratch_directory := os.path.dirname(path)) != SCRATCH_DIRECTORY:
            self.path_aliases = {
                f"{scratch_directory}/{name}": f"{SCRATCH_DIRECTORY}/{name}"
                for name in ("work", "home", "tmp", "bin")
            }
        self._launcher, self._limits, self._control = launcher, limits, control
        self._idle_shells: list[ProcessChannel] = []
        self._background_shells: set[ProcessChannel] = set()
        """The shell servers that had background processes when they last replied."""
        self._active_request_count = 0
        self._rules_version = launcher.rules_version
        self._fork_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_FORKS)

    @classmethod
    async def open(
        cls, launcher: LauncherClient, limits: dict[str, Any], link: socket.socket | None = None
    ) -> SubprocessWorkspace:
        """Start a workspace: an empty one, or a fork of the one that exports to `link`."""
        control = await launcher.get_control_channel()
        channel, handshake = await control.open_channel(channel_kinds.WORKSPACE, limits, link)
        self = cls(launcher, limits, channel, handshake["path"])
        launcher.workspaces.add(self)
        return self

    async def run(self, command: str, *, timeout: float = 60) -> CommandResult:
        return await self._run_command(command, timeout, keep_background=False)

    async def run_keeping_background(self, command: str, *, timeout: float = 60) -> CommandResult:
        return await self._run_command(command, timeout, keep_background=True)

    async def run_internal_script(self, script: str, *, timeout: float) -> CommandResult:
        # Killing new processes would also kill a server that daemonizes during the script.
        return await self._run_command(script, timeout, bool(self._background_shells))

    async def has_background_processes(self) -> bool:
        if self._background_shells:
            await self._send_request("status", None)
        return bool(self._background_shells)

    async def write(self, path: str, data: bytes) -> None:
        await self._send_request("write", path, data)

    async def read(self, path: str) -> bytes:
        return (await self._send_request("read", path))[1]

    async def fork(self) -> Workspace:
        async with self._fork_semaphore:
            self._check_open()
            is_idle = not self._active_request_count and not self._background_shells
            if is_idle:  # An export may remount the files, which a shell server would not see.
                self._close_idle_shells()
            parent_link, child_link = socket.socketpair()
            with child_link:
                with parent_link:
                    kind = channel_kinds.EXPORT_IDLE if is_idle else channel_kinds.EXPORT
                    self._control.send_socket(kind, parent_link)
                child = await self.open(self._launcher, self._limits, child_link)
            async with close_on_error(child):
                self._check_open()  # Closing deletes files that the child may not have copied.
            return child

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._launcher.workspaces.discard(self)
            self._close_idle_shells()
            await self._control.close_and_wait()

    def _check_open(self) -> None:
        if self.closed:
            raise InfrastructureError("the workspace is closed")

    def _close_idle_shells(self) -> None:
        while self._idle_shells:
            self._background_shells.discard(self._idle_shells[-1])
            self._idle_shells.pop().abort()

    async def _run_command(
        self, command: str, timeout: float, keep_background: bool
    ) -> CommandResult:
        try:
            reply, stdout, stderr = await self._send_request(
                "run", [timeout, keep_background], command.encode(errors="replace"), timeout
            )
        except OSError as error:  # The command is too long, or the process limit is reached.
            return CommandResult(exit_code=126, stdout="", stderr=f"bash: {error.strerror}\n")
        return CommandResult(
            stdout=stdout.decode(errors="replace"), stderr=stderr.decode(errors="replace"), **reply
        )

    async def _send_request(
        self, operation: str, argument: object, data: bytes = b"", timeout: float = 0
    ) -> tuple[dict[str, Any], bytes, bytes]:
        self._check_open()
        header = framing.encode_json([operation, argument])
        await self._launcher.get_control_channel()
        if self._rules_version != self._launcher.rules_version:
            self._rules_version = self._launcher.rules_version
            self._close_idle_shells()
        rules_version, shell = self._rules_version, None
        self._active_request_count += 1
        try:
            shell = await self._acquire_shell()
            shell.write(framing.encode_frame(header) + framing.encode_frame(data))
            async with asyncio.timeout(timeout + TIMEOUT_SECONDS):
                reply = await shell.receive_message()
                stdout, stderr = await read_frame(shell), await read_frame(shell)
        except BaseException as error:
            if shell:
                self._release_shell(shell, has_background=False, is_reusable=False)
            if isinstance(error, (EOFError, OSError)):
                raise InfrastructureError(
                    "the workspace process exited or stopped responding"
                ) from error
            raise
        finally:
            self._active_request_count -= 1
        is_reusable = not self.closed and rules_version == self._rules_version
        self._release_shell(shell, reply.pop("background"), is_reusable)
        if "errno" in reply:
            raise OSError(reply["errno"], os.strerror(reply["errno"]), argument)
        return reply, stdout, stderr

    async def _acquire_shell(self) -> ProcessChannel:
        if self._idle_shells:
            # Only the shell server that started a background process can see and signal it.
            self._idle_shells.sort(key=self._background_shells.__contains__)
            return self._idle_shells.pop()
        hidden_paths = self._launcher.get_hidden_visible_paths()
        return (await self._control.open_channel(channel_kinds.SHELL, hidden_paths))[0]

    def _release_shell(
        self, shell: ProcessChannel, has_background: bool, is_reusable: bool
    ) -> None:
        self._background_shells.discard(shell)
        if is_reusable and (has_background or not self._idle_shells):
            self._idle_shells.append(shell)
            if has_background:
                self._background_shells.add(shell)
        else:
            shell.abort()
