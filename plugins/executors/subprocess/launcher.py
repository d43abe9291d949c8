"""The fork server that starts a sandbox for each verifier and workspace.

It never reads solutions or tests, so the processes forked from it cannot inherit any.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any, Callable

from si2ca._plugins.executors.subprocess import channel_kinds, shell
from si2ca._plugins.executors.subprocess.isolation import ForkSource, Isolation
from si2ca._plugins.executors.subprocess.mounts import get_sensitive_paths
from si2ca.core.verifier import framing, processes, worker


def main(limits: dict[str, Any], isolation_name: str, max_landlock_abi: int | None) -> None:
    """Serve requests on stdin. At EOF, all sandbox processes exit and their files are removed."""
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for signal_number in (_signal.SIGINT, _signal.SIGCHLD, _signal.SIGPROF):
        _signal.signal(signal_number, _signal.SIG_DFL)
    control = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    isolation = _create_isolation(isolation_name, max_landlock_abi)
    report_errors = partial(_run_and_report_errors, control.fileno())
    serve_requests = partial(_LauncherServer(limits, isolation).serve_requests, control)
    report_errors(partial(isolation.run_launcher, control, partial(report_errors, serve_requests)))
    os._exit(0)


def _create_isolation(name: str, max_landlock_abi: int | None) -> Isolation:
    if name == "namespaces":
        from si2ca._plugins.executors.subprocess.namespaces import NamespaceIsolation

        return NamespaceIsolation()
    if name == "landlock":
        from si2ca._plugins.executors.subprocess.landlock import LandlockIsolation

        return LandlockIsolation(max_landlock_abi)
    return Isolation()


def _run_and_report_errors(fd: int, function: Callable[[], object]) -> None:
    try:
        function()
    except OSError as error:
        with suppress(OSError):
            framing.send_message(fd, {"error": error.strerror})


def _accept_channels(control: _socket.socket, handle_channel: Callable[..., object]) -> None:
    """Call `handle_channel(kind, *fds)` for each message received on `control`, until EOF."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    while True:
        try:
            kind, fds = framing.receive_descriptors(control)
        except ConnectionError:
            break
        if not kind:
            break
        _run_and_report_errors(fds[0], partial(handle_channel, kind, *fds))
        for fd in fds:
            os.close(fd)


def _make_child_main(
    control: _socket.socket, fd: int, target: Callable[[], object]
) -> Callable[[], None]:
    def run_child() -> None:
        control.close()
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        _run_and_report_errors(fd, target)

    return run_child


class _LauncherServer:
    def __init__(self, limits: dict[str, Any], isolation: Isolation) -> None:
        self._limits, self._isolation = limits, isolation

    def serve_requests(self, control: _socket.socket) -> None:
        self._isolation.set_up_launcher()
        self._isolation.hide_paths(get_sensitive_paths())
        roots, description = self._isolation.visible_roots, self._isolation.description
        framing.send_message(control.fileno(), {"visible": roots, "description": description})
        os.dup2(1, 2)

        def handle_channel(kind: bytes, fd: int, link_fd: int | None = None) -> None:
            if kind == channel_kinds.HIDE:
                self._isolation.hide_paths(framing.receive_message(fd))
                framing.send_message(fd, {})
            else:
                start_sandbox = partial(self._start_sandbox, kind, fd, link_fd)
                processes.fork_child(_make_child_main(control, fd, start_sandbox))

        _accept_channels(control, handle_channel)

    def _start_sandbox(self, kind: bytes, fd: int, link_fd: int | None) -> None:
        is_verifier = kind == channel_kinds.VERIFIER
        if not is_verifier:
            self._limits = framing.receive_message(fd)
        source = None if link_fd is None else ForkSource.receive(link_fd)

        def serve_sandbox() -> None:
            self._set_up_scratch(is_fork=source is not None)
            (self._serve_verifier if is_verifier else self._serve_workspace)(fd)

        self._isolation.run_sandbox(
            self._limits, source, serve_sandbox, partial(_run_and_report_errors, fd)
        )

    def _set_up_scratch(self, is_fork: bool) -> None:
        scratch_directory = self._isolation.scratch_directory
        bin_directory = os.path.dirname(sys.executable)
        visible_scratch = self._isolation.get_visible_scratch()
        os.environ.update(
            HOME=f"{visible_scratch}/home",
            PATH=f"{visible_scratch}/bin:{bin_directory}:/usr/local/bin:/usr/bin:/bin",
        )
        if is_fork:
            return
        for name in ("work", "home", "bin"):
            os.mkdir(f"{scratch_directory}/{name}")
        for name in ("python", "python3"):
            if os.path.realpath(f"{bin_directory}/{name}") != os.path.realpath(sys.executable):
                os.symlink(sys.executable, f"{scratch_directory}/bin/{name}")
        os.chdir(f"{scratch_directory}/work")

    def _serve_verifier(self, fd: int) -> None:
        isolation = self._isolation
        worker.serve_requests(
            (fd, fd),
            self._limits,
            isolation.list_writable_directories(),
            fork_zygote=isolation.fork_server,
            drop_privileges=isolation.confine_verifier,
            signals_isolated=isolation.has_pid_namespace,
            annotate_detail=isolation.annotate_detail,
        )

    def _serve_workspace(self, fd: int) -> None:
        """Own the workspace's files, and start a shell server for each concurrent command."""
        isolation = self._isolation
        isolation.set_up_workspace()
        control, directory = _socket.socket(fileno=fd), f"{isolation.get_visible_scratch()}/work"

        def serve_shell(channel_fd: int) -> None:
            isolation.confine_shell_server(framing.receive_message(channel_fd))
            shell.serve_requests(channel_fd, directory, self._limits, isolation)

        def handle_channel(kind: bytes, channel_fd: int) -> None:
            if kind == channel_kinds.SHELL:
                target = partial(serve_shell, channel_fd)
                isolation.fork_server(_make_child_main(control, channel_fd, target))
            else:
                isolation.export_files(kind == channel_kinds.EXPORT_IDLE).send(channel_fd)

        framing.send_message(fd, {"path": directory})
        _accept_channels(control, handle_channel)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        # Leave the socket open until exit: the client treats EOF as the end of cleanup.
        control.detach()
