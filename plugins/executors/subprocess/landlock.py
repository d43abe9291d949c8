"""Isolation on Landlock and seccomp, for systems that forbid user namespaces.

seccomp passes every call that takes a path, an address or a PID to a supervisor, which emulates the
namespaces. Landlock confines the supervisor, and the few such calls that the kernel must run in the
sandbox itself. A sandbox's processes, from the outside in:

    supervisor ── workspace ── shell server ── command
               └─ verifier ─── zygote ──────── job
"""

from __future__ import annotations

import _socket
import errno
import os
import resource
from contextlib import closing, suppress
from functools import partial
from typing import Any, Callable

from si2ca._plugins.executors.subprocess import landlock_rules, supervisor, syscall_policy
from si2ca._plugins.executors.subprocess.call_rewriting import check_tracing
from si2ca._plugins.executors.subprocess.isolation import ErrorReporter, ForkSource, Isolation
from si2ca._plugins.executors.subprocess.landlock_rules import Ruleset
from si2ca._plugins.executors.subprocess.mounts import (
    NOBODY_ID,
    SCRATCH_DIRECTORY,
    MountPlan,
    get_sensitive_paths,
)
from si2ca._plugins.executors.subprocess.root_directory import (
    TEMPORARY_DIRECTORIES,
    create_root_directory,
)
from si2ca._plugins.executors.subprocess.supervised_signals import TesterInterrupter, report_signals
from si2ca._plugins.executors.subprocess.virtual_paths import SandboxLayout
from si2ca.core.verifier import processes, syscalls

# RLIMIT_NPROC counts all of a user's threads, so it must leave room for those started later.
_PROCESS_LIMIT_MARGIN = 4096


class LandlockIsolation(Isolation):
    """Confines each sandbox to a temporary directory, under a supervisor process of its own."""

    def __init__(self, max_abi: int | None) -> None:
        super().__init__()
        self._max_abi = max_abi
        self._mount_plan = MountPlan()
        self.visible_roots = self._mount_plan.roots
        self._hidden_paths: set[str] = set()
        self._keep_dac_override = False

    def set_up_launcher(self) -> None:
        try:
            kernel_abi = landlock_rules.get_abi()
        except OSError as error:
            raise OSError(error.errno, "the kernel does not provide Landlock") from None
        self._abi = min(kernel_abi, self._max_abi or kernel_abi)
        if self._abi < landlock_rules.MIN_ABI:
            message = f"ABI {self._abi} is below {landlock_rules.MIN_ABI}, which needs Linux 6.7"
            raise OSError(errno.ENOSYS, message)
        self.description = f"Landlock ABI {self._abi} and seccomp"
        os.umask(0o022)
        self._switch_from_root()
        self._check_enforcement()

    def hide_paths(self, paths: list[str]) -> None:
        self._hidden_paths.update(paths)

    def get_visible_scratch(self) -> str:
        return SCRATCH_DIRECTORY

    def list_writable_directories(self) -> list[str]:
        return [SCRATCH_DIRECTORY]  # The supervisor modifies it after any change below it.

    def confine_verifier(self, is_tester: bool) -> None:
        if is_tester:
            report_signals(os.dup(self._wakeup_fd))
        self._enter_scope(supervisor.TESTER if is_tester else supervisor.ZYGOTE)

    def annotate_detail(self, detail: str) -> str:
        if os.strerror(errno.ESOCKTNOSUPPORT) in detail:
            return f"{detail}\nLandlock isolation does not support this socket; namespaces do"
        return detail

    def confine_shell_server(self, hidden_paths: list[str]) -> None:
        self._hidden_paths = {*hidden_paths, *get_sensitive_paths()}
        self._enter_scope(supervisor.SHELL_SERVER)

    def _run_in_directory(
        self,
        directory: str,
        limits: dict[str, Any],
        source: ForkSource | None,
        target: Callable[[], None],
        report_errors: ErrorReporter,
    ) -> None:
        layout = self._create_layout(directory, source)
        # It may hold other sandboxes' files.
        self._temporary_directory = os.path.dirname(directory)
        # A process can trace only those in its own Landlock domain, or in a nested one.
        with closing(Ruleset()) as ruleset:
            ruleset.allow_supervision(self.visible_roots, directory)
            ruleset.restrict_thread()
        supervisor_socket, self._registration_socket = _socket.socketpair()
        interrupter = TesterInterrupter()
        self._wakeup_fd = interrupter.write_fd

        def run_sandbox() -> None:
            supervisor_socket.close()
            os.close(interrupter.read_fd)
            with open("/proc/loadavg", "rb") as file:
                thread_count = int(file.read().split()[3].partition(b"/")[2])
            max_threads = thread_count + limits["processes"] + _PROCESS_LIMIT_MARGIN
            syscalls.set_resource_limit(resource.RLIMIT_NPROC, max_threads)
            os.environ["TMPDIR"] = "/tmp"
            target()

        os.setsid()
        sandbox_pid = processes.fork_child(partial(report_errors, run_sandbox))
        self._registration_socket.close()
        supervisor.Supervisor(layout, directory, limits["disk_mb"], interrupter).serve_calls(
            supervisor_socket, sandbox_pid
        )

    def _create_layout(self, directory: str, source: ForkSource | None) -> SandboxLayout:
        self.scratch_directory, root_directory = f"{directory}/scratch", f"{directory}/root"
        os.mkdir(self.scratch_directory)
        if source:
            source.copy_files(self.scratch_directory)
        for name in TEMPORARY_DIRECTORIES:
            os.makedirs(f"{self.scratch_directory}/{name}", exist_ok=True)
        create_root_directory(root_directory, self._mount_plan, os.uname().nodename)
        return SandboxLayout(self.scratch_directory, root_directory, self.visible_roots)

    def _enter_scope(self, role: bytes) -> None:
        masked_paths = [
            masked_path
            for path in (*self._hidden_paths, self._temporary_directory)
            for masked_path in self._mount_plan.get_paths_to_mask(path)
        ]
        # The tester kills jobs, which are in another domain.
        with closing(Ruleset.create_for_sandbox(self._abi, role != supervisor.TESTER)) as ruleset:
            ruleset.allow_executing(self.visible_roots, masked_paths)
            ruleset.allow_opening(self.scratch_directory)
            ruleset.restrict_thread()
        os.close(self._wakeup_fd)
        syscalls.drop_privileges(
            allow_memfd=role == supervisor.TESTER, keep_dac_override=self._keep_dac_override
        )
        supervisor.register_scope(self._registration_socket, role, masked_paths)

    def _switch_from_root(self) -> None:
        """Become nobody if that is possible, because RLIMIT_NPROC does not apply to root."""
        if os.geteuid() == 0:
            is_readable = self._mount_plan.is_world_accessible()
            with suppress(PermissionError):
                syscalls.keep_capabilities_on_setuid()
                os.setgroups([])
                with suppress(OSError):  # A user namespace may not map nobody.
                    os.setresgid(NOBODY_ID, NOBODY_ID, NOBODY_ID)
                    os.setresuid(NOBODY_ID, NOBODY_ID, NOBODY_ID)
                    self._keep_dac_override = not is_readable
        syscalls.drop_capabilities(self._keep_dac_override)
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)

    def _check_enforcement(self) -> None:
        """Raise `OSError` unless a child can be confined, and then supervised."""
        parent_socket, child_socket = _socket.socketpair()

        def confine_child() -> None:
            parent_socket.close()
            try:
                Ruleset.create_for_sandbox(self._abi, scope_signals=True).restrict_thread()
                reason = "ok"
                with suppress(PermissionError):
                    os.listdir("/")
                    reason = "the rules are not enforced"
                syscall_policy.install_filter(has_loopback=False)
            except OSError as error:
                reason = f"cannot install the filters ({error.strerror})"
            child_socket.send(reason.encode())
            child_socket.recv(1)

        pid = processes.fork_child(confine_child)
        child_socket.close()
        try:
            reason = parent_socket.recv(1024).decode() or "a confined process crashed"
            if reason != "ok":
                raise OSError(errno.EPERM, reason)
            try:
                os.close(os.open(f"/proc/{pid}/mem", os.O_RDWR))
                check_tracing(pid)
            except OSError as error:
                reason = "a process cannot trace its child; see kernel.yama.ptrace_scope"
                raise OSError(error.errno, reason) from None
        finally:
            parent_socket.close()
            os.waitpid(pid, 0)
