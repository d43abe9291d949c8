"""Selects the host files visible in a sandbox: system programs and the Python installation."""

from __future__ import annotations

import os
import sys

_SYSTEM_DIRECTORIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_ETC_ENTRIES = (
    "alternatives debian_version fonts ld.so.cache localtime mime.types os-release protocols "
    "services ssl/certs terminfo timezone"
)
NOBODY_ID = 65534
SCRATCH_DIRECTORY = "/sandbox"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


def get_site_directories() -> list[str]:
    return [
        path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")
    ]


def get_sensitive_paths() -> list[str]:
    """Return the paths in the Python installation that are always hidden."""
    # The si2ca package contains the starter tasks' solutions, and `activate` scripts often export
    # API keys.
    paths = [f"{directory}/si2ca" for directory in get_site_directories()]
    paths += [f"{sys.prefix}/bin/activate{suffix}" for suffix in ("", ".csh", ".fish")]
    return [os.path.realpath(path) for path in paths]


class MountPlan:
    """The resolved paths to mount, and the symbolic links that lead to them."""

    def __init__(self) -> None:
        self.symlinks: dict[str, str] = {}
        prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, sys.base_exec_prefix}
        # Never mount a whole prefix: it may be the home directory or a project directory.
        subpaths = (*_SYSTEM_DIRECTORIES, "pyvenv.cfg", "share/zoneinfo")
        paths = [os.path.join(prefix, subpath) for prefix in prefixes for subpath in subpaths]
        paths += [f"/etc/{name}" for name in _ETC_ENTRIES.split()]
        paths += ["/usr/share", "/nix/store", sys.executable, *get_site_directories(), *DEVICES]
        real_paths = sorted(
            {self._resolve_symlinks(path) for path in paths if os.path.exists(path)}
        )
        self.roots = [
            path
            for path in real_paths
            if not any(is_inside(path, other) for other in real_paths if other != path)
        ]
        self.file_roots = [path for path in self.roots if not os.path.isdir(path)]
        self.required_paths = real_paths

    def has_unreadable_paths(self) -> bool:
        """Return whether any required path is not world-readable, as after `umask 077`."""
        return any(not os.stat(path).st_mode & 0o004 for path in self.required_paths)

    def is_world_accessible(self) -> bool:
        """Return whether any user can read the required paths and search their parents."""
        directories = set()
        for path in (*self.required_paths, *self.symlinks):
            while path != "/":
                path = os.path.dirname(path)
                directories.add(path)
        is_searchable = all(os.stat(directory).st_mode & 0o001 for directory in directories)
        return is_searchable and not self.has_unreadable_paths()

    def get_paths_to_mask(self, path: str) -> list[str]:
        """Return the paths to mount over to hide `path`, except required paths inside it."""
        if not os.path.exists(path) or not any(is_inside(path, root) for root in self.roots):
            return []
        if path in self.required_paths:
            return []
        if not any(is_inside(required_path, path) for required_path in self.required_paths):
            return [path]
        entries = [entry.path for entry in os.scandir(path) if not entry.is_symlink()]
        return [masked_path for entry in entries for masked_path in self.get_paths_to_mask(entry)]

    def _resolve_symlinks(self, path: str) -> str:
        resolved = "/"
        for component in path.split("/"):
            next_path = os.path.normpath(os.path.join(resolved, component))
            if os.path.islink(next_path):
                self.symlinks[next_path] = os.readlink(next_path)
                next_path = self._resolve_symlinks(os.path.join(resolved, self.symlinks[next_path]))
            resolved = next_path
        return resolved


def is_inside(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")
