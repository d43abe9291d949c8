"""The container interface, for tasks whose solution is the state of a whole container."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.executor import CommandResult, Workspace

ROOT_USER = "0"


class ImageBuildError(InfrastructureError):
    """A Dockerfile failed to build, or exceeded its timeout."""


@dataclass(frozen=True)
class ImageBuild:
    """An image that is built from a Dockerfile."""

    context_hash: str
    """The content hash of the build context. An executor builds each hash once."""
    load_context: Callable[[], bytes]
    """Returns the build context as a tar archive with `Dockerfile` at its root."""
    timeout: float = 600
    has_network: bool = False
    """Whether `RUN` instructions have a network."""


@dataclass(frozen=True)
class ContainerSpec:
    """The settings of a container for `Executor.open_container`."""

    image: str | ImageBuild
    workdir: str | None = None
    """The directory in which commands run, created if missing. Default: the image's."""
    user: str | None = None
    """The user of the `Workspace` methods. Default: the image's."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Environment variables of every command."""
    default_limits: Mapping[str, int] = field(default_factory=dict)
    """See `Executor.open_with_defaults`."""
    cpus: float | None = None
    has_network: bool = False


@dataclass(frozen=True)
class ChangedPaths:
    """The absolute paths at which a container differs from its image, apart from deletions."""

    added: frozenset[str]
    modified: frozenset[str]
    """Includes the directories above each change."""


class Container(Workspace):
    """A workspace in which root can install packages, own files and switch users.

    The image's entry point runs in the background, with an idle command as its argument.
    """

    @abstractmethod
    async def run_as_user(
        self,
        user: str | None,
        command: str,
        *,
        timeout: float,
        variables: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Run a command like `run_keeping_background`, as another user.

        Args:
            user: A name, a uid or `user:group`. None is the image's user.
            command: The shell command. Its working directory is `path`.
            timeout: Seconds after which the command is killed.
            variables: Additional environment variables.

        Returns:
            The result. A nonzero exit code or a timeout is reported here, not raised.
        """

    @abstractmethod
    async def list_changed_paths(self) -> ChangedPaths:
        """Compare the files with the image's, without using any program of the container.

        Returns:
            The paths that are new, and those whose size, time, mode or owner differs.
        """

    @abstractmethod
    async def upload_archive(self, archive: bytes) -> None:
        """Extract a tar archive in `/`, without using any program of the container.

        Args:
            archive: The archive. Missing parent directories of its members are created.
        """

    @abstractmethod
    async def download_archive(self, path: str) -> bytes:
        """Archive a file or a directory, without using any program of the container.

        Args:
            path: An absolute path. If it is a symbolic link, only the link is archived.

        Returns:
            A tar archive whose top-level member has the last component of `path` as its name.

        Raises:
            FileNotFoundError: `path` does not exist.
            OSError: The archive exceeds the executor's limit on the size of a file.
        """
