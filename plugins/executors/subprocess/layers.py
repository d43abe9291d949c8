"""A sandbox's scratch directory: a tmpfs, over read-only layers that it shares with its forks.

A fork copies the tmpfs. If that is large, it is first frozen: it becomes a new read-only layer, and
the parent continues on an overlayfs with an empty tmpfs. A fork therefore takes constant time.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache

from si2ca._plugins.executors.subprocess import mount_calls
from si2ca._plugins.executors.subprocess.isolation import ForkSource
from si2ca._plugins.executors.subprocess.mounts import SCRATCH_DIRECTORY
from si2ca._plugins.executors.subprocess.root_directory import TEMPORARY_DIRECTORIES

_UPPER_DIRECTORY = f"{SCRATCH_DIRECTORY}/upper"
# A smaller tmpfs is copied in a few milliseconds.
_MIN_FROZEN_INODES, _MIN_FROZEN_BYTES = 200, 8 << 20
_MAX_LAYERS = 8


class LayeredScratch:
    """Mounts the scratch directory, /tmp and /dev/shm, which hold `disk_mb` MB in total."""

    def __init__(self, disk_mb: int) -> None:
        self._max_bytes = disk_mb << 20
        self._layer_bytes, self.has_layers = 0, False
        self._directory_fds: list[int] = []
        """The writable directory and then each layer, which the final mount covers."""

    def mount_files(self, source: ForkSource | None) -> None:
        """Mount an empty scratch directory, or one with the files of `source`."""
        self._mount_tmpfs(source.layer_bytes if source else 0)
        if source:
            source.copy_files(_UPPER_DIRECTORY, copied_path=_UPPER_DIRECTORY)
        self._mount_layers(source.layer_fds if source else [])

    def export_files(self, is_idle: bool) -> ForkSource:
        """Return the files for a fork. They can be frozen only if no process is using them."""
        usage = os.fstatvfs(self._directory_fds[0])
        used_bytes = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        if (
            is_idle
            and (
                usage.f_files - usage.f_ffree > _MIN_FROZEN_INODES or used_bytes > _MIN_FROZEN_BYTES
            )
            and len(self._directory_fds) <= _MAX_LAYERS
            # Deleting a file from a layer frees no space, so half of the limit stays writable.
            and self._layer_bytes + used_bytes <= self._max_bytes // 2
            and _supports_overlay()
        ):
            self._freeze_files(used_bytes)
        directory_fd, *layer_fds = map(mount_calls.clone_read_only, self._directory_fds)
        return ForkSource(SCRATCH_DIRECTORY, directory_fd, layer_fds, self._layer_bytes)

    def close_descriptors(self) -> None:
        """Close the descriptors that bypass the overlay."""
        while self._directory_fds:
            os.close(self._directory_fds.pop())

    def _freeze_files(self, used_bytes: int) -> None:
        layer_fds = list(map(mount_calls.clone_read_only, self._directory_fds))
        self.close_descriptors()
        os.chdir("/")
        for path in (*TEMPORARY_DIRECTORIES.values(), SCRATCH_DIRECTORY, SCRATCH_DIRECTORY):
            mount_calls.detach_mount(path)
        self._mount_tmpfs(self._layer_bytes + used_bytes)
        self._mount_layers(layer_fds)

    def _mount_tmpfs(self, layer_bytes: int) -> None:
        self._layer_bytes = layer_bytes
        _mount_upper_tmpfs(self._max_bytes - layer_bytes)

    def _mount_layers(self, layer_fds: list[int]) -> None:
        layer_paths = [f"{SCRATCH_DIRECTORY}/{index}" for index in range(len(layer_fds))]
        for fd, path in zip(layer_fds, layer_paths):
            os.mkdir(path)
            mount_calls.attach_mount(fd, path)
            os.close(fd)
        self._directory_fds = [os.open(p, os.O_PATH) for p in (_UPPER_DIRECTORY, *layer_paths)]
        self.has_layers = bool(layer_paths)
        if layer_paths:
            _mount_overlay(layer_paths)
        else:
            mount_calls.bind_mount(_UPPER_DIRECTORY, SCRATCH_DIRECTORY)
        for name, target in TEMPORARY_DIRECTORIES.items():
            _mount_temporary_directory(f"{SCRATCH_DIRECTORY}/{name}", target)


def _mount_upper_tmpfs(size_bytes: int) -> None:
    options = f"mode=755,size={size_bytes},nr_inodes={size_bytes >> 12}"
    mount_calls.mount_filesystem("tmpfs", SCRATCH_DIRECTORY, mount_calls.SCRATCH_FLAGS, options)
    os.mkdir(_UPPER_DIRECTORY)


def _mount_overlay(layer_paths: list[str]) -> None:
    os.mkdir(f"{SCRATCH_DIRECTORY}/overlay")
    options = (
        f"lowerdir={':'.join(layer_paths)},upperdir={_UPPER_DIRECTORY},"
        f"workdir={SCRATCH_DIRECTORY}/overlay,userxattr,index=off"
    )
    mount_calls.mount_filesystem("overlay", SCRATCH_DIRECTORY, mount_calls.SCRATCH_FLAGS, options)


def _mount_temporary_directory(directory: str, target: str) -> None:
    if os.path.islink(directory) or os.path.isfile(directory):  # A command replaced it.
        os.unlink(directory)
    os.makedirs(directory, exist_ok=True)
    for entry in os.scandir(target):  # Keep an interpreter under `target` visible.
        if entry.is_symlink():
            with suppress(FileExistsError):
                os.symlink(os.readlink(entry.path), f"{directory}/{entry.name}")
        else:
            mount_calls.bind_mount(entry.path, f"{directory}/{entry.name}")
    mount_calls.bind_mount(directory, target)


@lru_cache(maxsize=None)
def _supports_overlay() -> bool:
    """Return whether overlayfs works on a tmpfs, which has user attributes since Linux 6.6."""
    _mount_upper_tmpfs(1 << 20)
    try:
        os.setxattr(_UPPER_DIRECTORY, "user.probe", b"")
        os.mkdir(f"{SCRATCH_DIRECTORY}/0")
        _mount_overlay([f"{SCRATCH_DIRECTORY}/0"])
    except OSError:
        return False
    else:
        mount_calls.detach_mount(SCRATCH_DIRECTORY)
        return True
    finally:
        mount_calls.detach_mount(SCRATCH_DIRECTORY)
