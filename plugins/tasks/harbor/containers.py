"""Starts a container with Harbor's directories, and waits until it is healthy."""

import asyncio
import posixpath
from collections.abc import Mapping, Sequence
from time import monotonic

from si2ca._plugins.tasks.harbor.config import Healthcheck
from si2ca._plugins.tasks.harbor.definition import TaskDefinition, TaskDirectory
from si2ca.core.errors import InfrastructureError, TaskDefectError, UnsolvableTaskError
from si2ca.core.files.archives import ArchiveMember, write_archive
from si2ca.core.interfaces.container import ROOT_USER, Container, ContainerSpec, ImageBuildError
from si2ca.core.interfaces.executor import CommandResult, Executor
from si2ca.core.interfaces.lifecycle import close_on_error
from si2ca.core.tasks.repository.checkout import get_output_tail

SCRIPT_TIMEOUT_SECONDS = 120
START_TIME_FILE = "/logs/.start-time"
IMAGE_HAS_TESTS_MARKER = "image-has-tests"
_SETUP_SCRIPT = f"""set -e
mkdir -p /logs/agent /logs/verifier /logs/artifacts
chmod 777 /logs/agent /logs/verifier /logs/artifacts
: >{START_TIME_FILE}
[ ! -e /tests ] || echo {IMAGE_HAS_TESTS_MARKER}"""


async def open_container(
    executor: Executor, spec: ContainerSpec, files: TaskDirectory | None
) -> tuple[Container, bool]:
    """Start a container, and copy `files` to its working directory unless they have a Dockerfile.

    Returns:
        The container, which the caller closes, and whether its image contains /tests.
    """
    try:
        container = await executor.open_container(spec)
    except ImageBuildError as error:
        can_download = isinstance(spec.image, str) or spec.image.has_network
        hint = "" if can_download else "; if it downloads files, add build_network=true to --tasks"
        raise UnsolvableTaskError("the image does not build", f"{error}{hint}") from None
    async with close_on_error(container):
        if files and files.content_hash and not files.has_dockerfile:
            members = await asyncio.to_thread(files.read_members)
            await container.upload_archive(write_archive(members, container.path))
        output = await run_root_script(container, _SETUP_SCRIPT)
    return container, IMAGE_HAS_TESTS_MARKER in output


async def open_agent_container(
    definition: TaskDefinition, executor: Executor
) -> tuple[Container, bool]:
    """Like `open_container`, for the agent's container."""
    spec = definition.make_container_spec("agent")
    container, image_has_tests = await open_container(executor, spec, definition.environment)
    if healthcheck := definition.config.environment.healthcheck:
        async with close_on_error(container):
            await _wait_until_healthy(container, healthcheck)
    return container, image_has_tests


async def run_uploaded_script(
    container: Container,
    files: Sequence[ArchiveMember],
    path: str,
    user: str | None,
    timeout: float,
    variables: Mapping[str, str],
) -> CommandResult:
    """Copy `files` to the directory of the script `path`, and run it with stderr in stdout."""
    directory, name = posixpath.split(path)
    for header, _ in files:
        if posixpath.normpath(header.name) == name:
            header.mode = 0o755
    await container.upload_archive(write_archive(files, directory))
    return await container.run_as_user(user, f"{path} 2>&1", timeout=timeout, variables=variables)


async def run_root_script(container: Container, script: str) -> str:
    """Run a script as root and return its output. Raises `InfrastructureError` if it fails."""
    result = await container.run_as_user(ROOT_USER, script, timeout=SCRIPT_TIMEOUT_SECONDS)
    if result.exit_code:
        raise InfrastructureError(f"preparing the container failed: {get_output_tail(result)}")
    return result.stdout


async def _wait_until_healthy(container: Container, healthcheck: Healthcheck) -> None:
    start_period_end, failure_count = monotonic() + healthcheck.start_period_sec, 0
    while True:
        is_starting = monotonic() < start_period_end
        result = await container.run_as_user(
            None, healthcheck.command, timeout=healthcheck.timeout_sec
        )
        if result.exit_code == 0:
            return
        failure_count += not is_starting
        if failure_count >= healthcheck.retries:
            raise TaskDefectError("the healthcheck fails", get_output_tail(result))
        await asyncio.sleep(
            healthcheck.start_interval_sec if is_starting else healthcheck.interval_sec
        )
