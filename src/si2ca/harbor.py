"""si2ca's Docker executor as an environment of Harbor, which must be installed beside si2ca.

    harbor run --path TASKS --env si2ca.harbor:DockerEnvironment

`--ek network=true` and `--ek build_network=true` mean the same as in `--tasks harbor:DIRECTORY`.
"""

import io
import posixpath
import shlex
import tarfile
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.tasks.harbor.config import EnvironmentTable, TaskConfig
from si2ca._plugins.tasks.harbor.containers import open_container
from si2ca._plugins.tasks.harbor.definition import HostAccess, TaskDefinition, TaskDirectory
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.files.archives import ArchiveMember, read_archive, read_directory, write_archive
from si2ca.core.interfaces.container import Container

_UNLIMITED_SECONDS = 365 * 86400


class DockerEnvironment(BaseEnvironment):  # type: ignore[misc]
    """Runs a Harbor trial in one si2ca container, without Docker Compose.

    Args:
        *args: See Harbor's `BaseEnvironment`.
        network: Whether image builds, and tasks whose `network_mode` is public, have a network.
        build_network: Whether image builds have a network.
        **kwargs: See Harbor's `BaseEnvironment`.

    Raises:
        BadInput: The task has a compose file, or neither a Dockerfile nor an image.
    """

    def __init__(
        self, *args: Any, network: bool = False, build_network: bool = False, **kwargs: Any
    ) -> None:
        self._host_access = HostAccess(network=network, build_network=network or build_network)
        self._executor = DockerExecutor()
        self._container: Container | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "si2ca"

    @property
    def capabilities(self) -> Any:
        return EnvironmentCapabilities(disable_internet=True)

    def _validate_definition(self) -> None:
        directory = self.environment_dir
        if (directory / "docker-compose.yaml").exists():
            raise BadInput(f"{directory}: si2ca does not support docker-compose.yaml")
        if not (self.task_env_config.docker_image or (directory / "Dockerfile").exists()):
            raise BadInput(f"{directory}: needs a Dockerfile or [environment] docker_image")

    async def start(self, force_build: bool) -> None:
        files = TaskDirectory.from_path(self.environment_dir)
        config = self.task_env_config
        table = EnvironmentTable(
            docker_image=None if force_build and files.has_dockerfile else config.docker_image,
            build_timeout_sec=config.build_timeout_sec,
            workdir=config.workdir,
            cpus=self._effective_cpus,
            memory_mb=self._effective_memory_mb,
            storage_mb=self._effective_storage_mb,
            network_mode=self.network_policy.network_mode.value,
            env=self._startup_env(),
        )
        definition = TaskDefinition(
            config=TaskConfig(environment=table), environment=files, host_access=self._host_access
        )
        self._container, _ = await open_container(
            self._executor, definition.make_container_spec("agent"), None
        )
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        self._container = None
        await self._executor.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        user = self._resolve_user(user)
        result = await self._get_container().run_as_user(
            None if user is None else str(user),
            f"cd -- {shlex.quote(cwd)} || exit; {command}" if cwd else command,
            timeout=timeout_sec or _UNLIMITED_SECONDS,
            variables=self._merge_env(env),
        )
        if result.timed_out:
            raise InfrastructureError(f"the command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        path = Path(source_path)
        directory, name = posixpath.split(self._get_absolute_path(target_path))
        member = ArchiveMember.from_content(name, path.read_bytes(), path.stat().st_mode & 0o777)
        await self._get_container().upload_archive(write_archive([member], directory))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        members = read_directory(Path(source_dir))
        archive = write_archive(members, self._get_absolute_path(target_dir))
        await self._get_container().upload_archive(archive)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        archive = await self._get_container().download_archive(self._get_absolute_path(source_path))
        header, content = next(read_archive(archive))
        if not header.isreg():
            raise BadInput(f"{source_path}: not a regular file")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(content)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        path = posixpath.join(self._get_absolute_path(source_dir), ".")
        content = await self._get_container().download_archive(path)
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.extractall(target_dir, filter=_filter_unsafe_member)

    def _get_absolute_path(self, path: str) -> str:
        return posixpath.join(self._get_container().path, path)

    def _get_container(self) -> Container:
        if self._container is None:
            raise InfrastructureError("the environment is not running")
        return self._container


def _filter_unsafe_member(header: tarfile.TarInfo, directory: str) -> tarfile.TarInfo | None:
    """Skip a member that would be written, or would link, outside `directory`."""
    try:
        return tarfile.data_filter(header, directory)
    except tarfile.FilterError:
        return None
