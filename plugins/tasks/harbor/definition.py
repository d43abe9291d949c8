"""A task's settings and files, and the containers that they describe."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from si2ca._plugins.tasks.harbor.config import EnvironmentTable, NetworkMode, TaskConfig
from si2ca._plugins.tasks.harbor.variables import expand_variables
from si2ca.core.errors import BadInput
from si2ca.core.files.archives import ArchiveMember, read_archive, read_directory, write_archive
from si2ca.core.interfaces.container import ContainerSpec, ImageBuild
from si2ca.core.tasks.repository.checkout import REPOSITORY_LIMITS
from si2ca.core.values import FrozenModel

MAX_DIRECTORY_BYTES = 4 << 30


class HostAccess(FrozenModel):
    """What the user allows a task to use."""

    network: bool = False
    build_network: bool = False
    variables: tuple[str, ...] = ()
    """The names of host variables. Their values are never stored."""


class TaskDirectory(FrozenModel):
    """`environment/`, `tests/` or `solution/`. Only its content is hashed, so it may be moved."""

    content_hash: str = ""
    """Empty if the directory is missing or has no entry."""
    has_dockerfile: bool = False
    path: Path = Field(Path(), exclude=True)
    archive: bytes | None = Field(None, exclude=True, repr=False)
    """The content, for a machine on which `path` does not exist."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        if not path.is_dir():
            return cls()
        if sum(item.lstat().st_size for item in path.rglob("*")) > MAX_DIRECTORY_BYTES:
            raise BadInput(f"{path}: exceeds {MAX_DIRECTORY_BYTES >> 30} GB; put data in an image")
        return cls(
            content_hash=_hash_members(_read_normalized_directory(path)),
            has_dockerfile=(path / "Dockerfile").is_file(),
            path=path,
        )

    def read_members(self) -> list[ArchiveMember]:
        """Return the content. Raises `BadInput` if it has changed since it was hashed."""
        if self.archive is not None:
            return list(read_archive(self.archive))
        if not self.content_hash:
            return []
        try:
            members = list(_read_normalized_directory(self.path))
        except OSError as error:
            raise BadInput(f"{error.filename}: {error.strerror}") from None
        if _hash_members(members) != self.content_hash:
            raise BadInput(f"{self.path} changed during the run; repeat the command")
        return members

    def to_portable(self) -> Self:
        return self.replace(archive=_create_archive(self)) if self.content_hash else self


class TaskDefinition(FrozenModel):
    """Everything that determines the agent's container."""

    config: TaskConfig
    environment: TaskDirectory
    host_access: HostAccess

    def has_network(self, mode: NetworkMode) -> bool:
        return self.host_access.network and mode == "public"

    def make_container_spec(
        self, role: Literal["agent", "verifier"], tests: TaskDirectory | None = None
    ) -> ContainerSpec:
        """Describe a container. With `tests`, it has the verifier's own image."""
        config, is_agent = self.config, role == "agent"
        table = config.environment if is_agent else config.verifier_environment
        if tests is None:
            image = config.environment.docker_image or self._make_build(self.environment, table)
        else:
            own_table = config.verifier.environment
            image = (own_table and own_table.docker_image) or self._make_build(tests, table)
        limits = {"memory_mb": table.memory_mb, "disk_mb": table.storage_mb}
        return ContainerSpec(
            image=image,
            workdir=table.workdir,
            user=config.agent.user if is_agent else config.verifier.user,
            variables=expand_variables(table.env, self.host_access.variables),
            default_limits=REPOSITORY_LIMITS | {key: mb for key, mb in limits.items() if mb},
            cpus=table.cpus,
            has_network=self.has_network(
                config.agent_network_mode if is_agent else config.verifier_network_mode
            ),
        )

    def _make_build(self, context: TaskDirectory, table: EnvironmentTable) -> ImageBuild:
        return ImageBuild(
            context_hash=context.content_hash,
            load_context=partial(_create_archive, context),
            timeout=table.build_timeout_sec,
            has_network=self.host_access.build_network,
        )


def _create_archive(directory: TaskDirectory) -> bytes:
    return write_archive(directory.read_members())


def _read_normalized_directory(path: Path) -> Iterator[ArchiveMember]:
    """Yield the members, with scripts that were saved on Windows made executable on Linux."""
    for header, content in read_directory(path):
        if header.name.endswith(".sh"):
            content = content.removeprefix("\ufeff".encode())
            if content.partition(b"\n")[0].endswith(b"\r"):
                content = content.replace(b"\r\n", b"\n")
        # Git records only the executable bit, so other bits reflect the user's umask.
        header.mode = 0o755 if header.mode & 0o100 else 0o644
        yield ArchiveMember(header, content)


def _hash_members(members: Iterable[ArchiveMember]) -> str:
    digest, is_empty = hashlib.blake2b(digest_size=16), True
    for header, content in members:
        metadata = (header.name, header.type, header.mode, header.linkname, len(content))
        digest.update(ascii(metadata).encode())
        digest.update(content)
        is_empty = False
    return "" if is_empty else digest.hexdigest()
