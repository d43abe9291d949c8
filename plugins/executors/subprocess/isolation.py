"""The interface between the launcher and an isolation mechanism."""

from __future__ import annotations

import errno
import os
from _socket import socket
from typing import Any, Callable, NamedTuple

from si2ca._plugins.executors.subprocess import file_trees
from si2ca.core.verifier import framing, processes, syscalls

ErrorReporter = Callable[[Callable[[], object]], None]
"""Calls a function, and sends the `OSError` that it raises to the client."""


class ForkSource(NamedTuple):
    """The files of the workspace that a new one is forked from."""

    path: str
    """The parent's scratch directory."""
    directory_fd: int
    """The directory to copy."""
    layer_fds: list[int]
    """Read-only overlayfs layers below that directory, from top to bottom."""
    layer_bytes: int
    """The total size of the layers."""

    def send(self, link_fd: int) -> None:
        """Send this value over a Unix socket, and close its descriptors."""
        link, fds = socket(fileno=os.dup(link_fd)), [self.directory_fd, *self.layer_fds]
        try:
            framing.send_descriptors(link, b"f", fds)
            framing.send_message(link_fd, [self.path, self.layer_bytes])
        finally:
            link.close()
            for fd in fds:
                os.close(fd)

    @classmethod
    def receive(cls, link_fd: int) -> ForkSource:
        """Receive a value from `send`, and close the socket."""
        link = socket(fileno=link_fd)
        try:
            _, fds = framing.receive_descriptors(link)
            if not fds:
                raise OSError(errno.ESRCH, "the parent workspace did not provide its files")
            path, layer_bytes = framing.receive_message(link_fd)
            return cls(path, fds[0], fds[1:], layer_bytes)
        finally:
            link.close()

    def copy_files(self, target_path: str, copied_path: str | None = None) -> None:
        """Copy the directory to `target_path`. `copied_path` overrides `path` in symlinks."""
        try:
            file_trees.TreeCopier(copied_path or self.path, target_path).copy_tree(
                self.directory_fd
            )
        finally:
            os.close(self.directory_fd)


class Isolation:
    """Runs sandboxes in temporary directories with the user's privileges. Subclasses confine them.

    Attributes:
        description: The mechanism in force, for users.
        has_pid_namespace: Whether `fork_server` creates a PID namespace, so that `kill(-1)` and
            RLIMIT_NPROC apply to the sandbox only.
        visible_roots: The host paths that sandboxes can read, if they cannot read all.
        scratch_directory: The current sandbox's writable directory, before it is confined.
    """

    description = "none"
    has_pid_namespace = False

    def __init__(self) -> None:
        self.visible_roots: list[str] = []
        self.scratch_directory = ""

    def run_launcher(self, control: socket, serve_requests: Callable[[], None]) -> None:
        """Call `serve_requests`, and return after all sandboxes have exited."""
        serve_requests()
        try:
            os.wait()  # With SIGCHLD ignored, this blocks until every child has exited.
        except ChildProcessError:
            return

    def set_up_launcher(self) -> None:
        """Prepare the process that serves requests. Raises `OSError` if isolation is impossible."""

    def hide_paths(self, paths: list[str]) -> None:
        """Make `paths` unreadable. Called in the launcher."""

    def run_sandbox(
        self,
        limits: dict[str, Any],
        source: ForkSource | None,
        target: Callable[[], None],
        report_errors: ErrorReporter,
    ) -> None:
        """Create `scratch_directory`, empty or from `source`, and call `target` in the sandbox."""
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
        directory = _create_temporary_directory()
        try:
            self._run_in_directory(directory, limits, source, target, report_errors)
        finally:
            processes.kill_descendants(signals_isolated=False)
            file_trees.remove_tree(directory)

    def get_visible_scratch(self) -> str:
        """Return the path at which confined processes see `scratch_directory`."""
        return self.scratch_directory

    def list_writable_directories(self) -> list[str]:
        """Return the directories of which at least one changes when a job leaves a file."""
        return [self.scratch_directory, *(e.path for e in os.scandir(self.scratch_directory))]

    def set_up_workspace(self) -> None:
        """Add what commands need and the verifier does not."""

    def fork_server(self, target: Callable[[], object]) -> int:
        """Fork a zygote or a shell server, which starts untrusted code, and return its PID."""
        return processes.fork_child(target)

    def confine_verifier(self, is_tester: bool) -> None:
        """Drop the privileges of the tester's parent process, or of the zygote."""
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)

    def annotate_detail(self, detail: str) -> str:
        """Return a failed test's detail, with the reason if this isolation caused its error."""
        return detail

    def confine_shell_server(self, hidden_paths: list[str]) -> None:
        """Drop the privileges of a shell server. `hidden_paths` is the launcher's current list."""
        self.confine_verifier(False)

    def intercept_renames(self) -> int | None:
        """Return a listener for `directory_renames.serve_rename`, if a shell server needs one."""
        return None

    def export_files(self, is_idle: bool) -> ForkSource:
        """Return the workspace's files for a fork. If `is_idle`, no process is using them."""
        return ForkSource(self.scratch_directory, os.open(self.scratch_directory, os.O_PATH), [], 0)

    def _run_in_directory(
        self,
        directory: str,
        limits: dict[str, Any],
        source: ForkSource | None,
        target: Callable[[], None],
        report_errors: ErrorReporter,
    ) -> None:
        """Do the work of `run_sandbox` in an empty directory, which is removed afterward."""
        self.scratch_directory = directory
        if source:
            source.copy_files(directory)
        else:
            os.mkdir(f"{directory}/tmp")
        os.environ["TMPDIR"] = f"{directory}/tmp"
        target()


def _create_temporary_directory() -> str:
    # `tempfile` imports `random`, whose at-fork hook would slow every job.
    name = f"si2ca-{os.urandom(5).hex()}"
    parent = os.environ.get("TMPDIR", "/tmp")
    path = os.path.join(os.path.realpath(parent if os.access(parent, os.W_OK) else "/tmp"), name)
    try:
        os.mkdir(path, 0o700)
    except OSError as error:
        raise OSError(error.errno, f"cannot create {path}: {error.strerror}; set TMPDIR") from None
    return path
