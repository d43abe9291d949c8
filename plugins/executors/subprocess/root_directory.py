"""Creates the directories, links and files that surround the visible host paths in a sandbox."""

from __future__ import annotations

import os
from contextlib import suppress

from si2ca._plugins.executors.subprocess.mounts import SCRATCH_DIRECTORY, MountPlan, is_inside

EMPTY_FILE = "/etc/empty"
TEMPORARY_DIRECTORIES = {"tmp": "/tmp", "shm": "/dev/shm"}
"""The subdirectories of the scratch directory that code also sees at another path."""
_SYMLINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/var/tmp": "/tmp",
}


def create_root_directory(root: str, plan: MountPlan, hostname: str) -> None:
    """Fill the empty directory `root`. Each of `plan.roots` gets an empty file or directory."""
    uid, gid = os.getuid(), os.getgid()
    files = {
        "/etc/passwd": f"sandbox:x:{uid}:{gid}::{SCRATCH_DIRECTORY}/home:/bin/bash\n",
        "/etc/group": f"sandbox:x:{gid}:\n",
        "/etc/hosts": f"127.0.0.1 localhost {hostname}\n::1 localhost\n",
        EMPTY_FILE: "",
        **dict.fromkeys(plan.file_roots, ""),
    }
    symlinks = {
        path: target
        for path, target in {**plan.symlinks, **_SYMLINKS}.items()
        if not any(is_inside(path, visible_root) for visible_root in plan.roots)
    }
    directories = {"/proc", "/dev/pts", SCRATCH_DIRECTORY, *TEMPORARY_DIRECTORIES.values()}
    directories.update(set(plan.roots) - set(files), map(os.path.dirname, (*files, *symlinks)))
    for directory in sorted(directories - {"/"}):
        os.makedirs(root + directory, exist_ok=True)
    for path, text in files.items():
        with open(root + path, "wb", buffering=0) as file:
            file.write(text.encode())
    for path, target in symlinks.items():
        with suppress(FileExistsError):
            os.symlink(target, root + path)
