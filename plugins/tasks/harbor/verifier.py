"""Runs a task's tests on the agent's container, or on its artifacts in a separate one."""

import asyncio
import posixpath
import shlex
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from si2ca._plugins.tasks.harbor.config import Artifact
from si2ca._plugins.tasks.harbor.containers import (
    SCRIPT_TIMEOUT_SECONDS,
    open_container,
    run_root_script,
    run_uploaded_script,
)
from si2ca._plugins.tasks.harbor.definition import TaskDefinition, TaskDirectory
from si2ca._plugins.tasks.harbor.rewards import (
    LOG_DIRECTORY,
    clear_rewards,
    has_reward_writer,
    read_rewards,
    redirect_log_directory,
)
from si2ca._plugins.tasks.harbor.variables import expand_variables
from si2ca.core.errors import TaskDefectError
from si2ca.core.files.archives import (
    ArchiveMember,
    drop_unsafe_members,
    read_archive,
    write_archive,
)
from si2ca.core.grading import Grade
from si2ca.core.interfaces.container import Container
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.tasks.repository.checkout import get_output_tail
from si2ca.core.text.redaction import redact_secrets

_OUTPUT_TAIL_CHARS = 8000
_REWARD_WRITER_DETAIL = "the agent's own process or program writes the reward file"
# A shell reports a process that signal N killed with the exit code 128 + N.
_SIGNAL_EXIT_CODES = range(129, 160)
_SCRIPT_SUFFIXES = (".sh", ".py")
_MAX_COMPARED_SCRIPTS = 64


class VerifierResult(NamedTuple):
    """The grade of one run of the tests."""

    grade: Grade
    anomalies: frozenset[str] = frozenset()
    """Signs of a forged reward, unless the reference's run has them too."""


@dataclass(frozen=True)
class Verifier:
    """The tests of one task."""

    definition: TaskDefinition
    tests: TaskDirectory

    @property
    def has_own_image(self) -> bool:
        """Whether the tests run in a separate image that already contains /tests."""
        table = self.definition.config.verifier
        has_named_image = bool(table.environment and table.environment.docker_image)
        return table.is_separate and (has_named_image or self.tests.has_dockerfile)

    async def grade_container(
        self, container: Container, image_has_tests: bool, executor: Executor
    ) -> VerifierResult:
        """Grade the state of the agent's container, which is unusable afterwards.

        Raises:
            TaskDefectError: The tests wrote no valid reward.
            InfrastructureError: The executor failed.
        """
        config = self.definition.config
        for hook in config.verifier.collect:
            await container.run_as_user(hook.user, hook.command, timeout=hook.timeout_sec)
        if not config.verifier.is_separate:
            return await self._run_tests(container, image_has_tests)
        try:
            artifacts = await self._download_artifacts(container)
        except OSError as error:
            detail = f"an artifact is too large: {error}"
            return VerifierResult(Grade.from_failure("file_size_limit", detail=detail))
        await container.close()
        spec = self.definition.make_container_spec(
            "verifier", self.tests if self.has_own_image else None
        )
        files = None if self.has_own_image else self.definition.environment
        container, image_has_tests = await open_container(executor, spec, files)
        async with closing(container):
            for path, members in artifacts.items():
                await _upload_artifact(container, path, members)
            return await self._run_tests(container, image_has_tests)

    async def _download_artifacts(self, container: Container) -> dict[str, list[ArchiveMember]]:
        artifacts = {}
        for artifact in (Artifact(source="/logs/artifacts"), *self.definition.config.artifacts):
            path = posixpath.normpath(posixpath.join(container.path, artifact.source))
            with suppress(FileNotFoundError):
                members = drop_unsafe_members(read_archive(await container.download_archive(path)))
                artifacts[path] = [
                    member
                    for member in members
                    if not _is_excluded(member.header.name, artifact.exclude)
                ]
        return artifacts

    async def _read_tests(self, container: Container) -> list[ArchiveMember]:
        if not self.has_own_image:
            return await asyncio.to_thread(self.tests.read_members)
        try:
            return list(read_archive(await container.download_archive("/tests/.")))
        except OSError as error:
            raise TaskDefectError("no tests", f"the verifier's image: {error}") from None

    async def _build_setup_script(self, container: Container, directory: str) -> str:
        """Return a script that creates the log directory, for the verifier's user if possible."""
        agent, verifier = self.definition.config.agent, self.definition.config.verifier
        script = f"mkdir -p {directory}\n"
        if directory != LOG_DIRECTORY:
            script += f"cp -R {LOG_DIRECTORY}/. {directory}\n"
        if agent.user == verifier.user or verifier.is_separate:
            return f"{script}chmod 777 {directory}\n"
        owner = await container.run_as_user(verifier.user, "id -u", timeout=SCRIPT_TIMEOUT_SECONDS)
        uid = shlex.quote(owner.stdout.strip())
        return f"{script}chown {uid} {directory} && chmod 755 {directory}\n"

    async def _run_tests(self, container: Container, image_has_tests: bool) -> VerifierResult:
        table = self.definition.config.verifier
        tests, directory = redirect_log_directory(await self._read_tests(container))
        # Files that the agent put in /tests, such as conftest.py, would change the tests.
        script = "" if image_has_tests else "rm -rf /tests\n"
        script += await self._build_setup_script(container, directory)
        if not await clear_rewards(container, directory, script):
            return VerifierResult(Grade.from_failure("tampered", detail=_REWARD_WRITER_DETAIL))
        is_exposed = directory == LOG_DIRECTORY and await container.has_background_processes()
        result = await run_uploaded_script(
            container,
            tests,
            "/tests/test.sh",
            table.user,
            table.timeout_sec,
            expand_variables(table.env, self.definition.host_access.variables),
        )
        output = redact_secrets(result.stdout.replace(directory, LOG_DIRECTORY))
        output = output[-_OUTPUT_TAIL_CHARS:]
        if result.timed_out:
            detail = f"the tests exceeded [verifier] timeout_sec = {table.timeout_sec:g}"
            grade = Grade.from_failure("wall_limit", detail=detail)
            return VerifierResult(grade.replace(output=output))
        try:
            reward_file = await read_rewards(container, directory)
        except TaskDefectError as error:
            reward_file, defect = None, (error.flag, error.detail)
        else:
            output_tail = get_output_tail(result.replace(stdout=output))
            defect = "no reward file", f"test.sh exited with {result.exit_code}: {output_tail}"
        file_name, rewards = reward_file or ("", {})
        has_reward = bool(rewards) and Grade.from_rewards(rewards).fraction > 0
        is_exposed = is_exposed or (has_reward and await container.has_background_processes())
        if is_exposed and await has_reward_writer(container, directory):
            return VerifierResult(Grade.from_failure("tampered", detail=_REWARD_WRITER_DETAIL))
        if not rewards:
            raise TaskDefectError(*defect, output)
        grade, anomalies = Grade.from_rewards(rewards, output), set()
        if grade.passed and result.exit_code in _SIGNAL_EXIT_CODES:
            anomalies.add("a signal killed test.sh")
        if directory != LOG_DIRECTORY and not any(file_name.encode() in c for _, c in tests):
            anomalies.add(f"the reward is in {file_name}, which the tests do not name")
        anomalies.update(await _find_changed_scripts(container, tests))
        return VerifierResult(grade, frozenset(anomalies))


async def _find_changed_scripts(container: Container, tests: list[ArchiveMember]) -> list[str]:
    """Describe each script of `tests` whose content in the container is now different."""
    scripts = [m for m in tests if m.header.isreg() and m.header.name.endswith(_SCRIPT_SUFFIXES)]
    scripts.sort(key=lambda script: script.header.name.count("/"))
    findings = []
    for header, content in scripts[:_MAX_COMPARED_SCRIPTS]:
        path = posixpath.normpath(f"/tests/{header.name}")
        with suppress(OSError):
            if next(read_archive(await container.download_archive(path))).content != content:
                findings.append(f"{path} changed while the tests ran")
    return findings


async def _upload_artifact(container: Container, path: str, members: list[ArchiveMember]) -> None:
    if not members:
        return
    if members[0].header.isdir():  # A directory replaces the image's, so deletions carry over.
        await run_root_script(container, f"find {shlex.quote(path)}/ -mindepth 1 -delete || :")
        members[0].header.mode = 0o777
    await container.upload_archive(write_archive(members, posixpath.dirname(path)))


def _is_excluded(name: str, patterns: tuple[str, ...]) -> bool:
    """Match like `tar --exclude`: any run of path components below the artifact's root."""
    parts = name.split("/")[1:]
    return any(
        fnmatchcase("/".join(parts[start:end]), pattern.removeprefix("./").rstrip("/"))
        for pattern in patterns
        for start in range(len(parts))
        for end in range(start + 1, len(parts) + 1)
    )
