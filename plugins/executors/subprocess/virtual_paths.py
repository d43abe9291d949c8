"""Resolves paths as if the sandbox had the root directory that a mount namespace gives it.

A virtual path is what sandboxed code sees, and a host path is where the file is. The kernel never
follows a symbolic link on behalf of the sandbox, because it would do so in the host's tree.

A resolved path stays valid until it is used: the sandbox cannot create, remove or rename a file
except through the supervisor, which handles one such call at a time.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from si2ca._plugins.executors.subprocess.mounts import SCRATCH_DIRECTORY
from si2ca._plugins.executors.subprocess.root_directory import TEMPORARY_DIRECTORIES
from si2ca._plugins.executors.subprocess.supervised_call import AT_FDCWD, SupervisedCall, make_error
from si2ca._plugins.executors.subprocess.supervised_devices import PseudoTerminals
from si2ca._plugins.executors.subprocess.syscall_policy import call_unchecked
from si2ca._plugins.executors.subprocess.virtual_proc import VirtualProc

_SYS_OPENAT2, _OPEN_HOW_BYTES, _RESOLVE_NO_SYMLINKS = ctypes.c_long(437), ctypes.c_long(24), 4
_OPEN_HOW = {
    follow: struct.pack("3Q", os.O_PATH | (0 if follow else os.O_NOFOLLOW), 0, _RESOLVE_NO_SYMLINKS)
    for follow in (False, True)
}
_MAX_SYMLINKS, _MAX_COMPONENTS = 40, 1024
_DELETED_SUFFIX = " (deleted)"


class SandboxLayout(NamedTuple):
    """The host directories of one sandbox."""

    scratch_directory: str
    root_directory: str
    """Read-only for the sandbox. It provides every path that is not visible or writable."""
    visible_roots: list[str]


class ResolvedPath(NamedTuple):
    """A file of the sandbox. If the file is to be created, its directory."""

    host_path: str
    is_writable: bool
    is_descriptor: bool = False
    """Whether `host_path` is the link in /proc to a descriptor of the supervisor."""


class PathResolver:
    """Resolves the paths of the processes that share `masked_paths` and `proc`."""

    def __init__(
        self,
        layout: SandboxLayout,
        masked_paths: list[str],
        proc: VirtualProc,
        terminals: PseudoTerminals,
    ) -> None:
        self.proc, self.terminals = proc, terminals
        scratch_directory, self._root_directory = layout.scratch_directory, layout.root_directory
        self._scratch_prefix = f"{scratch_directory}/"
        self._visible_prefixes = tuple(f"{path}/" for path in layout.visible_roots)
        self._masked_prefixes = tuple(f"{path}/" for path in masked_paths)
        self._mounts = {
            **{path: f"{scratch_directory}/{name}" for name, path in TEMPORARY_DIRECTORIES.items()},
            SCRATCH_DIRECTORY: scratch_directory,
        }
        # These lead to an interpreter that the host has under /tmp, for example.
        self._ancestor_prefixes = tuple(
            f"{path}/{name}/"
            for path in self._mounts
            for name in os.listdir(self._root_directory + path)
        )
        # Each relative path needs the virtual path of its directory.
        self._get_virtual_path = lru_cache(maxsize=64)(self._compute_virtual_path)

    def resolve_path(
        self, call: SupervisedCall, directory_fd: int, path: str, follow_symlinks: bool = True
    ) -> ResolvedPath:
        """Resolve a path of the caller. The last component may be missing."""
        if not path:
            raise make_error(errno.ENOENT)
        if path[0] != "/":
            path = f"{self.get_directory(call, directory_fd)}/{path}"
        suffix = "/" if path.endswith(("/", "/.")) else ""
        follow_symlinks = follow_symlinks or bool(suffix)
        if suffix or "//" in path or "/./" in path:
            path = "/" + "/".join(_split_path(path))
        prefix, host_path = f"{path}/", None
        if "/../" not in prefix and not prefix.startswith("/proc/"):
            host_path = self._get_host_path(call, path)
        if host_path is None or _has_symlink(host_path, follow_symlinks):
            resolved = self._walk_components(call, _split_path(path), follow_symlinks)
            return resolved._replace(host_path=resolved.host_path + suffix) if suffix else resolved
        return ResolvedPath(host_path + suffix, self._is_writable(host_path))

    def resolve_entry(self, call: SupervisedCall, directory_fd: int, path: str) -> ResolvedPath:
        """Resolve a path for a call that creates, removes or renames its last component."""
        entry = path.rstrip("/")
        if path and entry.rpartition("/")[2] in ("", ".", ".."):  # The kernel rejects these.
            directory = self.resolve_path(call, directory_fd, path)
            return directory._replace(host_path=f"{directory.host_path}/.")
        host_path = self.resolve_path(call, directory_fd, entry, False).host_path
        is_writable = self._is_writable(host_path) and host_path not in self._mounts.values()
        return ResolvedPath(host_path + path[len(entry) :] * is_writable, is_writable)

    def resolve_descriptor(self, call: SupervisedCall, fd: int) -> ResolvedPath:
        """Resolve an open file of the caller, or its working directory."""
        if fd == AT_FDCWD:
            return self.resolve_path(call, fd, ".")
        try:
            return self._pin_descriptor(call, call.get_descriptor_path(fd))
        except FileNotFoundError:
            raise make_error(errno.EBADF) from None

    def get_directory(self, call: SupervisedCall, fd: int) -> str:
        """Return the virtual path of a directory descriptor of the caller, or of `AT_FDCWD`."""
        try:
            host_path = os.readlink(call.get_descriptor_path(fd))
        except FileNotFoundError:
            raise make_error(errno.EBADF) from None
        if host_path[0] != "/":
            raise make_error(errno.ENOTDIR)
        if host_path.endswith(_DELETED_SUFFIX) and not os.path.isdir(host_path):
            raise make_error(errno.ENOENT)
        return self._get_virtual_path(host_path)

    def read_link(self, call: SupervisedCall, host_path: str) -> str:
        """Return the target of a symbolic link, as the caller must see it."""
        if not host_path.startswith("/proc/"):
            return os.readlink(host_path)
        target = self.proc.get_self_target(call, host_path) or os.readlink(host_path)
        is_path = target[0] == "/" and not target.startswith("/memfd:")
        return self._get_virtual_path(target) if is_path else target

    def _walk_components(
        self, call: SupervisedCall, components: list[str], follow_symlinks: bool
    ) -> ResolvedPath:
        remaining, path, link_count = components[::-1], "", 0
        for step in count():
            if not remaining:
                break
            if step > _MAX_COMPONENTS:  # No call may occupy the supervisor for long.
                raise make_error(errno.ENAMETOOLONG)
            name = remaining.pop()
            if name in (".", ".."):
                os.lstat(self._get_host_path(call, path or "/") + "/")  # It must be a directory.
                path = path if name == "." else path.rpartition("/")[0]
                continue
            path += f"/{name}"
            if path == "/proc" or not (remaining or follow_symlinks):
                continue
            host_path = self._get_host_path(call, path)
            try:
                target = self.read_link(call, host_path)
            except OSError as error:
                if error.errno == errno.EINVAL or (error.errno == errno.ENOENT and not remaining):
                    continue
                raise
            is_descriptor = host_path.startswith("/proc/") and "/fd/" in host_path
            if is_descriptor and not remaining and (target[0] != "/" or _is_unlinked(host_path)):
                return self._pin_descriptor(call, host_path)
            link_count += 1
            if link_count > _MAX_SYMLINKS:
                raise make_error(errno.ELOOP)
            path = "" if target[0] == "/" else path.rpartition("/")[0]
            remaining += ["."] * target.endswith("/")
            remaining += filter(None, target.split("/")[::-1])
        host_path = self._get_host_path(call, path or "/")
        return ResolvedPath(host_path, self._is_writable(host_path))

    def _pin_descriptor(self, call: SupervisedCall, descriptor_path: str) -> ResolvedPath:
        """Refer to the file by a descriptor that another thread of the caller cannot replace."""
        host_path = f"/proc/self/fd/{call.open_temporarily(descriptor_path, os.O_PATH)}"
        target = os.readlink(host_path)
        is_writable = self._is_writable(target) or target.startswith(("pipe:", "/memfd:"))
        return ResolvedPath(host_path, is_writable, True)

    def _is_writable(self, host_path: str) -> bool:
        return host_path.startswith(self._scratch_prefix)

    def _get_host_path(self, call: SupervisedCall, path: str) -> str:
        """Map a normalized virtual path, of which only the last component may be a link."""
        prefix = f"{path}/"
        if prefix.startswith(self._visible_prefixes):
            if prefix.startswith(self._masked_prefixes):
                raise make_error(errno.EACCES)
            return path
        if not prefix.startswith(self._ancestor_prefixes):
            for mount_point, directory in self._mounts.items():
                if path.startswith(mount_point) and prefix[len(mount_point)] == "/":
                    return directory + path[len(mount_point) :]
        if prefix.startswith("/proc/"):
            return self.proc.get_host_path(call, path)
        return self.terminals.get_host_path(path) or self._root_directory + path.rstrip("/")

    def _compute_virtual_path(self, host_path: str) -> str:
        prefix = f"{host_path}/"
        mounts = (*self._mounts.items(), ("/proc", self.proc.directory), ("", self._root_directory))
        for mount_point, directory in mounts:
            if prefix.startswith(f"{directory}/"):
                return mount_point + host_path[len(directory) :] or "/"
        if host_path == "/" or prefix.startswith((*self._visible_prefixes, "/proc/", "/dev/pt")):
            return host_path
        raise make_error(errno.ENOENT)


def encode_path(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def _split_path(path: str) -> list[str]:
    return [name for name in path.split("/") if name and name != "."]


def _has_symlink(host_path: str, follow_symlinks: bool) -> bool:
    """Return whether the kernel might follow a symbolic link to resolve `host_path`."""
    how = _OPEN_HOW[follow_symlinks]
    fd = call_unchecked(_SYS_OPENAT2, AT_FDCWD, encode_path(host_path), how, _OPEN_HOW_BYTES)
    if fd < 0:
        return ctypes.get_errno() != errno.ENOENT
    os.close(fd)
    return False


def _is_unlinked(descriptor_path: str) -> bool:
    return os.stat(descriptor_path).st_nlink == 0
