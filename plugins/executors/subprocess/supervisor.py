"""The trusted parent of a Landlock sandbox, which handles the calls that seccomp passes to it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import resource
import select
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from si2ca._plugins.executors.subprocess import supervised_signals, syscall_policy
from si2ca._plugins.executors.subprocess.call_queue import CallQueue
from si2ca._plugins.executors.subprocess.call_rewriting import CallRewriter
from si2ca._plugins.executors.subprocess.caller_memory import MemoryFiles
from si2ca._plugins.executors.subprocess.disk_monitor import DiskMonitor
from si2ca._plugins.executors.subprocess.root_directory import EMPTY_FILE
from si2ca._plugins.executors.subprocess.supervised_call import (
    CallHandler,
    SupervisedCall,
    enable_direct_switching,
    make_error,
)
from si2ca._plugins.executors.subprocess.supervised_devices import InotifyInstances, PseudoTerminals
from si2ca._plugins.executors.subprocess.supervised_files import FileSupervisor
from si2ca._plugins.executors.subprocess.supervised_metadata import MetadataSupervisor
from si2ca._plugins.executors.subprocess.supervised_programs import ProgramSupervisor
from si2ca._plugins.executors.subprocess.supervised_sockets import SocketSupervisor
from si2ca._plugins.executors.subprocess.virtual_paths import PathResolver, SandboxLayout
from si2ca._plugins.executors.subprocess.virtual_proc import VirtualProc
from si2ca.core.verifier import framing, processes, syscalls

TESTER, ZYGOTE, SHELL_SERVER = b"t", b"z", b"s"
_SYS_PIDFD_OPEN = 434
_DISK_POLL_INTERVAL_SECONDS, _DRAIN_INTERVAL_SECONDS = 0.1, 0.001
_INTERRUPT_DELAY_SECONDS, _SAMPLE_INTERVAL_SECONDS = 0.002, 0.001


class _Scope(NamedTuple):
    """The processes under one seccomp filter. They can see the descendants of `root_pid`."""

    role: bytes
    root_pid: int
    proc: VirtualProc
    handlers: dict[str, CallHandler]


def register_scope(
    registration_socket: _socket.socket, role: bytes, masked_paths: list[str]
) -> None:
    """Put this process and its descendants under the supervisor, and close the socket to it."""
    os.setsid()  # No descendant can then share a process group with an outside process.
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)  # The supervisor reads paths from memory.
    listener_fd = syscall_policy.install_filter(has_loopback=role == SHELL_SERVER)
    read_fd, write_fd = os.pipe()
    framing.send_descriptors(registration_socket, role, [listener_fd, read_fd])
    framing.send_message(write_fd, [os.getpid(), masked_paths])
    for fd in (listener_fd, read_fd, write_fd, registration_socket.detach()):
        os.close(fd)


class Supervisor:
    """Serves the scopes of one sandbox. Its process must be a subreaper.

    Args:
        layout: The sandbox's directories.
        private_directory: For the supervisor's own files.
        disk_mb: The size limit of the scratch directory.
        interrupter: Receives the tester's signals.
    """

    def __init__(
        self,
        layout: SandboxLayout,
        private_directory: str,
        disk_mb: int,
        interrupter: supervised_signals.TesterInterrupter,
    ) -> None:
        self._layout, self._private_directory = layout, private_directory
        self._interrupter = interrupter
        self._supervised_calls = syscall_policy.get_supervised_calls()
        self._rewriter, self._terminals = CallRewriter(), PseudoTerminals()
        self._inotify = InotifyInstances(f"{private_directory}/inotify")
        self._sockets = SocketSupervisor(self._record_change)
        self._disk = DiskMonitor(layout.scratch_directory, disk_mb, self._list_untrusted_pids)
        self._scopes: dict[int, _Scope] = {}
        """The scope of each listener descriptor."""
        self._poll = select.poll()
        self._is_verifier = False
        self._queue, self._memory_files = CallQueue(), MemoryFiles()
        self._busy_timer = _BusyTimer()

    def serve_calls(self, registration_socket: _socket.socket, sandbox_pid: int) -> None:
        """Serve calls until the child `sandbox_pid` exits, and then kill all descendants."""
        os.umask(0)
        exit_fd = syscalls.call_libc("syscall", _SYS_PIDFD_OPEN, sandbox_pid, 0)
        interrupter, next_disk_check, next_drain = self._interrupter, 0.0, 0.0
        for fd in (exit_fd, interrupter.read_fd, registration_socket.fileno()):
            self._poll.register(fd, select.POLLIN)
        try:
            while True:
                was_pending = interrupter.is_pending
                timeout = _INTERRUPT_DELAY_SECONDS if was_pending else _DISK_POLL_INTERVAL_SECONDS
                timeout = self._queue.get_wait_seconds(timeout)
                # Each thread has at most one call, so this loop ends.
                while ready := self._poll.poll(timeout * 1000):
                    for fd, events in ready:
                        if fd in self._scopes:
                            self._receive_call(fd, events)
                        elif fd == interrupter.read_fd:
                            interrupter.read_signals()
                        elif fd == exit_fd:
                            return
                        else:
                            self._accept_scope(registration_socket)
                    # Receiving all waiting calls lets trusted ones overtake, but costs a `poll`.
                    if time.monotonic() < next_drain:
                        break
                    timeout = 0
                else:
                    next_drain = time.monotonic() + _DRAIN_INTERVAL_SECONDS
                self._queue.serve_next()
                if was_pending and interrupter.is_pending:
                    interrupter.interrupt_if_blocked()
                if time.monotonic() >= next_disk_check:
                    self._enforce_disk_limit()
                    _reap_children()
                    next_disk_check = time.monotonic() + _DISK_POLL_INTERVAL_SECONDS
        finally:
            with suppress(ChildProcessError):
                while True:
                    supervised_signals.signal_descendants(os.getpid(), _signal.SIGKILL)
                    os.wait()
                    _reap_children()

    def _accept_scope(self, registration_socket: _socket.socket) -> None:
        role, fds = framing.receive_descriptors(registration_socket)
        if not role:
            self._poll.unregister(registration_socket.fileno())
            return
        listener_fd, message_fd = fds
        try:
            self._scopes[listener_fd] = self._create_scope(
                role, *framing.receive_message(message_fd)
            )
        except EOFError:  # The process was killed.
            os.close(listener_fd)
            return
        finally:
            os.close(message_fd)
        self._is_verifier = role != SHELL_SERVER
        enable_direct_switching(listener_fd)
        self._poll.register(listener_fd, select.POLLIN)

    def _create_scope(self, role: bytes, root_pid: int, masked_paths: list[str]) -> _Scope:
        proc_directory = f"{self._private_directory}/proc-{root_pid}"
        proc = VirtualProc(root_pid, proc_directory, self._layout.root_directory + EMPTY_FILE)
        resolver = PathResolver(self._layout, masked_paths, proc, self._terminals)
        change_group = partial(self._change_process_group, root_pid)
        handlers: dict[str, CallHandler] = {
            **FileSupervisor(resolver, self._rewriter, self._record_change).handlers,
            **MetadataSupervisor(resolver, self._inotify, self._record_change).handlers,
            **ProgramSupervisor(resolver, self._rewriter).handlers,
            **self._sockets.get_handlers(resolver, has_loopback=role == SHELL_SERVER),
            **supervised_signals.get_signal_handlers(root_pid),
            "rt_sigaction": partial(self._install_signal_handler, role, root_pid),
            "setpgid": change_group,
            "setsid": lambda _: None,
        }
        return _Scope(role, root_pid, proc, handlers)

    def _receive_call(self, listener_fd: int, events: int) -> None:
        scope = self._scopes[listener_fd]
        if not events & select.POLLIN:
            if events & select.POLLHUP:  # All processes of the scope have exited.
                self._poll.unregister(listener_fd)
                del self._scopes[listener_fd]
                os.close(listener_fd)
                scope.proc.remove_directory()
            return
        try:
            call = SupervisedCall(listener_fd, self._memory_files)
        except OSError:
            return
        is_trusted = scope.role == TESTER or call.thread_id == scope.root_pid
        self._queue.add_call(partial(self._serve_call, call, scope), is_trusted)

    def _serve_call(self, call: SupervisedCall, scope: _Scope) -> None:
        name, convert_arguments = self._supervised_calls[call.number]
        if convert_arguments:
            call.arguments = convert_arguments(*call.arguments)
        if call.thread_id == self._interrupter.tester_pid:
            self._interrupter.is_pending = False
        if nanoseconds := self._busy_timer.sample_delay():
            for each_scope in self._scopes.values():
                each_scope.proc.add_queue_delay(call.thread_id, nanoseconds)
        call.respond(scope.handlers[name])
        if name in ("execve", "execveat"):
            self._memory_files.close()

    def _install_signal_handler(self, role: bytes, root_pid: int, call: SupervisedCall) -> None:
        if call.get_int(0) == _signal.SIGALRM:
            if role != TESTER or int(call.read_status(b"PPid")) != root_pid:
                return
            self._interrupter.tester_pid = call.thread_id
        supervised_signals.add_restart_flag(call)

    def _change_process_group(self, root_pid: int, call: SupervisedCall) -> None:
        if call.get_int(1) == root_pid:
            raise make_error(errno.EPERM)
        if self._disk.is_full:  # Each command starts with `setpgid`.
            self._enforce_disk_limit()

    def _record_change(self) -> None:
        """Change the mode of a verifier's scratch directory. The tester checks only that."""
        if self._is_verifier:
            os.chmod(self._layout.scratch_directory, 0o711)

    def _list_untrusted_pids(self) -> list[int]:
        roots = [scope.root_pid for scope in self._scopes.values() if scope.role != TESTER]
        return [pid for root_pid in roots for pid in processes.ProcessTree(root_pid).pids]

    def _enforce_disk_limit(self) -> None:
        """Make writes fail while the directory is full, and kill what fills it in other ways."""
        previous_bytes = self._disk.used_bytes
        self._disk.update_usage()
        if self._disk.is_full:
            is_growing = self._disk.used_bytes > previous_bytes > 2 * self._disk.max_bytes
            for pid in self._list_untrusted_pids():
                with suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))
                    if is_growing:
                        os.kill(pid, _signal.SIGKILL)


class _BusyTimer:
    """Measures how long this thread runs or waits for a core, which delays the sandbox."""

    def __init__(self) -> None:
        self._fd, self._total_nanoseconds, self._next_sample_time = -1, 0, 0.0
        with suppress(FileNotFoundError):  # The kernel may lack CONFIG_SCHED_INFO.
            self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def sample_delay(self) -> int:
        """Return the busy nanoseconds since the last sample, or 0 if that is too recent."""
        previous_nanoseconds, now = self._total_nanoseconds, time.monotonic()
        if self._fd >= 0 and now >= self._next_sample_time:
            self._next_sample_time = now + _SAMPLE_INTERVAL_SECONDS
            run_time, queue_time, _ = os.pread(self._fd, 128, 0).split()
            self._total_nanoseconds = int(run_time) + int(queue_time)
        return self._total_nanoseconds - previous_nanoseconds


def _reap_children() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
