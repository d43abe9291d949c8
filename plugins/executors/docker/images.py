"""Pulls and commits Docker images, and removes those that are no longer needed.

A pulled or built image gets a second tag in the repository `si2ca-pulled`, so that later runs can
tell it from the user's own images, which are never removed. Each use renews the tag's time.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from docker.errors import APIError, DockerException, ImageNotFound

from si2ca._plugins.executors.docker.image_builder import build_image
from si2ca.core.interfaces.container import ImageBuild, ImageBuildError
from si2ca.core.values import compute_hash

PULLED_REPOSITORY = "si2ca-pulled"
_MAX_CONCURRENT_BUILDS = 4


class ImageInfo(NamedTuple):
    """Metadata of an image that is present on the engine."""

    name: str
    user: str
    variable_names: set[str]
    volumes: list[str]
    is_snapshot: bool = False
    """Whether the image was committed for a fork, and is removed after its last use."""
    workdir: str = "/"
    entrypoint: tuple[str, ...] = ()


def is_root_user(user: str) -> bool:
    """Return whether `user`, in the syntax of a Dockerfile's `USER`, is root."""
    return user.partition(":")[0] in ("", "0", "root")


class ImageStore:
    """The images of one client.

    Args:
        api: The SDK's low-level client.
        call_in_thread: Calls a blocking function. Its first argument is the error message.
        owner_label: The `key=value` label of the client's containers, which snapshots inherit.
        max_cache_gb: The size limit of the pulled images that are not in use.
    """

    def __init__(
        self,
        api: Any,
        call_in_thread: Callable[..., asyncio.Future[Any]],
        owner_label: str,
        max_cache_gb: float,
    ) -> None:
        self._api, self._call_in_thread = api, call_in_thread
        self._owner_label, self._max_cache_bytes = owner_label, max_cache_gb * 1e9
        self._pending_pulls: dict[str, asyncio.Future[ImageInfo]] = {}
        self._builds: dict[str, asyncio.Future[str]] = {}
        self._build_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_BUILDS)
        self._pending_commits: set[asyncio.Future[Any]] = set()
        self._reference_counts: Counter[str] = Counter()
        self._has_snapshots = self._uses_pulled_images = False

    @asynccontextmanager
    async def use_image(self, name: str) -> AsyncIterator[ImageInfo]:
        """Inspect the image `name`, pulling it if missing, and keep it until the block exits."""
        self._reference_counts[name] += 1
        try:
            if name not in self._pending_pulls:  # Concurrent callers share one pull.
                error_message = f"the Docker image {name} is not on the engine and cannot be pulled"
                future = self._call_in_thread(error_message, self._inspect_or_pull_image, name)
                self._pending_pulls[name] = future
                future.add_done_callback(lambda _: self._pending_pulls.pop(name))
            yield await asyncio.shield(self._pending_pulls[name])
        finally:
            self._reference_counts -= Counter([name])

    async def build_image(self, build: ImageBuild) -> str:
        """Return the name of the image for `build`. Concurrent and later calls share one build."""
        future = self._builds.get(build.context_hash)
        is_stale = future is None or (future.done() and not await self._is_build_reusable(future))
        if is_stale and self._builds.get(build.context_hash) is future:
            self._builds[build.context_hash] = asyncio.create_task(self._run_build(build))
        return await asyncio.shield(self._builds[build.context_hash])

    async def _is_build_reusable(self, future: asyncio.Future[str]) -> bool:
        """Return whether a build's image still exists, or its Dockerfile made it fail."""
        if future.cancelled() or future.exception():
            return not future.cancelled() and isinstance(future.exception(), ImageBuildError)
        name = future.result()
        return bool(await self._call_in_thread("cannot list images", self._api.images, name))

    async def _run_build(self, build: ImageBuild) -> str:
        def build_and_mark() -> str:
            self._evict_images()
            name = build_image(self._api, build)
            metadata = self._api.inspect_image(name)
            # A Dockerfile with only FROM yields its base image, which may belong to the user.
            if metadata["RepoTags"] == [name]:
                self._renew_marker_tag(metadata)
            return name

        async with self._build_semaphore:
            return str(await self._call_in_thread("cannot build an image", build_and_mark))

    async def commit_container(self, container_id: str, base_image: ImageInfo) -> ImageInfo:
        """Return a snapshot of a container's files. The caller must call `release_image`."""
        self._has_snapshots = True
        future = self._call_in_thread("cannot commit a container", self._api.commit, container_id)
        self._pending_commits.add(future)
        future.add_done_callback(self._pending_commits.discard)
        snapshot = base_image._replace(name=(await asyncio.shield(future))["Id"], is_snapshot=True)
        self.retain_image(snapshot)
        return snapshot

    def retain_image(self, image: ImageInfo) -> None:
        """Keep `image` until the matching `release_image`."""
        self._reference_counts[image.name] += 1

    async def release_image(self, image: ImageInfo) -> None:
        """Drop a reference to `image`, and remove a snapshot that has none left."""
        self._reference_counts -= Counter([image.name])
        if image.is_snapshot and image.name not in self._reference_counts:
            await self._call_in_thread("cannot remove an image", self._remove_snapshot, image.name)

    async def close(self) -> None:
        """Remove the remaining snapshots, and the pulled images that exceed the size limit."""
        await asyncio.gather(*self._pending_commits, return_exceptions=True)
        self._reference_counts.clear()
        if self._has_snapshots:
            filters = {"label": self._owner_label}
            await self._call_in_thread("cannot remove images", self._api.prune_images, filters)
        if self._uses_pulled_images:
            await self._call_in_thread("cannot remove images", self._evict_images)

    def _remove_snapshot(self, image_id: str) -> None:
        # The removal of a snapshot that has children fails, and `close` repeats it.
        with suppress(APIError):
            self._api.remove_image(image_id, noprune=True)

    def _inspect_or_pull_image(self, name: str) -> ImageInfo:
        try:
            metadata = self._api.inspect_image(name)
            is_pulled = any(map(_is_marker_tag, metadata.get("RepoTags") or ()))
            was_missing = False
        except ImageNotFound:
            for progress in self._api.pull(name, stream=True, decode=True):
                if "error" in progress:
                    raise DockerException(progress["error"]) from None
            metadata = self._api.inspect_image(name)
            # The user may have had the same image under another name.
            is_pulled = was_missing = len(metadata.get("RepoTags") or ()) <= 1
        if is_pulled:
            self._uses_pulled_images = True
            self._renew_marker_tag(metadata)
        if was_missing:
            self._evict_images()
        config = metadata.get("Config") or {}
        variable_names = {entry.partition("=")[0] for entry in config.get("Env") or ()}
        return ImageInfo(
            name,
            config.get("User") or "",
            variable_names,
            list(config.get("Volumes") or ()),
            workdir=config.get("WorkingDir") or "/",
            entrypoint=tuple(config.get("Entrypoint") or ()),
        )

    def _renew_marker_tag(self, metadata: dict[str, Any]) -> None:
        marker = next(filter(_is_marker_tag, metadata.get("RepoTags") or ()), None)
        tag = marker.partition(":")[2] if marker else _hash_user_tags(metadata)
        self._api.tag(metadata["Id"], PULLED_REPOSITORY, tag, force=True)

    def _evict_images(self) -> None:
        """Remove the least recently used pulled images until the unused ones fit the limit."""
        used_ids = {container["ImageID"] for container in self._api.containers(all=True)}
        for name in list(self._reference_counts):
            with suppress(ImageNotFound):
                used_ids.add(self._api.inspect_image(name)["Id"])
        unused_images = []
        for image_id in set(self._api.images(PULLED_REPOSITORY, quiet=True)) - used_ids:
            with suppress(ImageNotFound):
                metadata = self._api.inspect_image(image_id)
                # An image that the user has tagged since the pull belongs to the user.
                if f"{PULLED_REPOSITORY}:{_hash_user_tags(metadata)}" in metadata["RepoTags"]:
                    unused_images.append(metadata)
        unused_images.sort(key=lambda metadata: metadata["Metadata"]["LastTagTime"])
        total_bytes = sum(metadata["Size"] for metadata in unused_images)
        for metadata in unused_images:
            if total_bytes <= self._max_cache_bytes:
                break
            with suppress(APIError):  # Another process has just started to use it.
                self._api.remove_image(metadata["Id"], force=True)
                total_bytes -= metadata["Size"]


def _is_marker_tag(tag: str) -> bool:
    return tag.startswith(f"{PULLED_REPOSITORY}:")


def _hash_user_tags(metadata: dict[str, Any]) -> str:
    tags = (tag for tag in metadata.get("RepoTags") or () if not _is_marker_tag(tag))
    return compute_hash(metadata["Id"], *sorted(tags))
