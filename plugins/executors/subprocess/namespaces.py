"""Creates Linux namespaces: a read-only root per executor, and a private set per sandbox."""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import struct
from functools import partial
from typing import Any, Callable

from si2ca._plugins.executors.subprocess import directory_renames, mount_calls
from si2ca._plugins.executors.subprocess.isolation import ErrorReporter, ForkSource, Isolation
from si2ca._plugins.executors.subprocess.layers import LayeredScratch
from si2ca._plugins.executors.subprocess.mount_calls import (
    MS_NODEV,
    MS_NOSUID,
    MS_PRIVATE,
    MS_RDONLY,
    MS_REC,
    MS_SHARED,
    bind_mount,
    mount_filesystem,
)
from si2ca._plugins.executors.subprocess.mounts import (
    NOBODY_ID,
    SCRATCH_DIRECTORY,
    MountPlan,
)
from si2ca._plugins.executors.subprocess.root_directory import EMPTY_FILE, create_root_directory
from si2ca.core.verifier import processes, syscalls

_SANDBOX_ID, _HOST_ID_OFFSET = 1000, 100000
_HOSTNAME = "sandbox"
_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWIPC = 0x20000, 0x4000000, 0x8000000
_CLONE_NEWPID, _CLONE_NEWNET = 0x20000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class NamespaceIsolation(Isolation):
    """Gives each sandbox its own namespaces, under a read-only root that all of them share."""

    description = "namespaces and seccomp"
    has_pid_namespace = True

    def __init__(self) -> None:
        super().__init__()
        self.mount_plan = MountPlan()
        self.visible_roots, self.scratch_directory = self.mount_plan.roots, SCRATCH_DIRECTORY
        self.bypass_file_permissions = False
        self._id_map = f"{_SANDBOX_ID} {_SANDBOX_ID} 1"

    def run_launcher(self, control: _socket.socket, serve_requests: Callable[[], None]) -> None:
        """Call `serve_requests` in the init process of new user, mount and PID namespaces."""
        release = os.uname().release
        if [int(number) for number in release.replace("-", ".").split(".")[:2]] < [5, 14]:
            raise OSError(errno.ENOSYS, f"Linux {release} is older than 5.14")
        has_unreadable_paths = self.mount_plan.has_unreadable_paths()
        if os.geteuid() == 0 and _is_nobody_mapped():
            # RLIMIT_NPROC does not apply to root, so code runs as nobody. Mapping the other uids
            # lets this process access an interpreter in their directories.
            os.setgroups([])
            id_map = f"{_SANDBOX_ID} {NOBODY_ID} 1\n{_HOST_ID_OFFSET} 0 {NOBODY_ID}"
            self._id_map += f"\n{_HOST_ID_OFFSET} {_HOST_ID_OFFSET} {NOBODY_ID}"
            self.bypass_file_permissions = has_unreadable_paths
            _enter_user_namespace(id_map, id_map)
        else:
            _enter_user_namespace(
                f"{_SANDBOX_ID} {os.geteuid()} 1", f"{_SANDBOX_ID} {os.getegid()} 1"
            )
        os.setresgid(_SANDBOX_ID, _SANDBOX_ID, _SANDBOX_ID)
        os.setresuid(_SANDBOX_ID, _SANDBOX_ID, _SANDBOX_ID)
        # Otherwise a sandbox could not write its own uid_map.
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)
        syscalls.call_libc("unshare", _CLONE_NEWNS | _CLONE_NEWPID)
        init_pid = processes.fork_child(serve_requests)
        control.close()
        os.waitpid(init_pid, 0)

    def set_up_launcher(self) -> None:
        """Mount the planned paths read-only on a tmpfs, and make that the root directory."""
        os.umask(0o022)
        mount_filesystem("", "/", MS_REC | MS_PRIVATE)
        sources = {path: os.open(path, os.O_PATH) for path in self.mount_plan.roots}
        mount_filesystem("tmpfs", "/tmp", MS_NOSUID, "mode=755")
        os.chdir("/tmp")
        create_root_directory(".", self.mount_plan, _HOSTNAME)
        for path, fd in sources.items():
            bind_mount(f"/proc/self/fd/{fd}", f".{path}")
            os.close(fd)
        mount_calls.make_read_only()
        mount_filesystem("proc", "proc", MS_NOSUID | MS_NODEV)
        mount_calls.pivot_root()
        # Shared propagation applies later `hide_paths` mounts to existing sandboxes too.
        mount_filesystem("", "/", MS_REC | MS_SHARED)

    def hide_paths(self, paths: list[str]) -> None:
        """Make `paths` unreadable by mounting an empty file or directory over each."""
        for path in paths:
            for masked_path in self.mount_plan.get_paths_to_mask(path):
                if os.path.isdir(masked_path):
                    mount_filesystem("tmpfs", masked_path, MS_RDONLY, "mode=0")
                else:
                    bind_mount(EMPTY_FILE, masked_path)

    def run_sandbox(
        self,
        limits: dict[str, Any],
        source: ForkSource | None,
        target: Callable[[], None],
        report_errors: ErrorReporter,
    ) -> None:
        """Create a sandbox's namespaces, and call `target` in their init process."""

        def run_init_process() -> None:
            _mount_proc()
            _socket.sethostname(_HOSTNAME)
            self._scratch = LayeredScratch(limits["disk_mb"])
            self._scratch.mount_files(source)
            os.environ["TMPDIR"] = "/tmp"
            try:
                target()
            finally:
                processes.kill_descendants(signals_isolated=True)

        _enter_user_namespace(self._id_map, self._id_map)
        syscalls.call_libc(
            "unshare", _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWNET | _CLONE_NEWIPC | _CLONE_NEWUTS
        )
        processes.fork_child(partial(report_errors, run_init_process))

    def export_files(self, is_idle: bool) -> ForkSource:
        return self._scratch.export_files(is_idle)

    def intercept_renames(self) -> int | None:
        return directory_renames.intercept_renames() if self._scratch.has_layers else None

    def confine_verifier(self, is_tester: bool) -> None:
        self._scratch.close_descriptors()
        syscalls.drop_privileges(
            allow_memfd=is_tester, keep_dac_override=self.bypass_file_permissions
        )

    def set_up_workspace(self) -> None:
        """Add pseudoterminals and a private loopback interface, which test suites expect."""
        mount_filesystem("devpts", "/dev/pts", MS_NOSUID, "newinstance,ptmxmode=666,max=16")
        socket = _socket.socket()
        fcntl.ioctl(socket.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        socket.close()

    def fork_server(self, target: Callable[[], object]) -> int:
        """Fork into a new PID namespace, from which outside processes cannot be seen or killed."""

        def run_child() -> None:
            os.close(parent_namespace_fd)
            syscalls.call_libc("unshare", _CLONE_NEWNS)
            _mount_proc()
            target()

        parent_namespace_fd = os.open("/proc/self/ns/pid", os.O_RDONLY)
        try:
            syscalls.call_libc("unshare", _CLONE_NEWPID)
            return processes.fork_child(run_child)
        finally:
            syscalls.call_libc("setns", parent_namespace_fd, _CLONE_NEWPID)
            os.close(parent_namespace_fd)


def _is_nobody_mapped() -> bool:
    with open("/proc/self/uid_map") as ranges:
        return any(int(r.split()[0]) == 0 and int(r.split()[2]) > NOBODY_ID for r in ranges)


def _enter_user_namespace(uid_map: str, gid_map: str) -> None:
    """Enter a new user namespace. A helper outside it writes the maps, as multiple ids require."""
    pid, (read_fd, write_fd) = os.readlink("/proc/self"), os.pipe()

    def write_maps() -> None:
        os.close(write_fd)
        if os.read(read_fd, 1):
            for name, text in (("setgroups", "deny"), ("uid_map", uid_map), ("gid_map", gid_map)):
                _write_text(f"/proc/{pid}/{name}", text)

    helper_pid = processes.fork_child(write_maps)
    try:
        syscalls.call_libc("unshare", syscalls.CLONE_NEWUSER)
        os.write(write_fd, b".")
    finally:
        os.close(write_fd)
        os.close(read_fd)
        status = os.waitpid(helper_pid, 0)[1]
    if status:
        raise OSError(errno.EPERM, "cannot write the user namespace's uid_map and gid_map")


def _mount_proc() -> None:
    mount_filesystem("proc", "/proc", MS_RDONLY | MS_NOSUID | MS_NODEV)


def _write_text(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
