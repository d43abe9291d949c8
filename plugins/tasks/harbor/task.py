"""A task whose solution is the final state of a container."""

import asyncio
import re
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Self
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from si2ca._plugins.tasks.harbor.containers import open_agent_container, run_uploaded_script
from si2ca._plugins.tasks.harbor.definition import TaskDefinition, TaskDirectory
from si2ca._plugins.tasks.harbor.dependency_check import find_changed_dependencies
from si2ca._plugins.tasks.harbor.variables import expand_variables
from si2ca._plugins.tasks.harbor.verifier import Verifier
from si2ca._plugins.tasks.harbor.workspace import CommandLog, ContainerWorkspace
from si2ca.core.environments.shell import ShellEnvironment
from si2ca.core.errors import BadInput, InfrastructureError, TaskDefectError, UnsolvableTaskError
from si2ca.core.files.archives import ArchiveMember
from si2ca.core.grading import Grade
from si2ca.core.interfaces.container import Container
from si2ca.core.interfaces.environment import Environment, EpisodeConfig, Mode
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.interfaces.task import Task
from si2ca.core.rollout.cached_environment import ReplayMismatchError
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash

_DEFAULT_SOLUTION_TIMEOUT_SECONDS = 3600
_MAX_RETAINED_GRADES = 4096
_DETAIL_CHARS = 300
_NETWORK_ERROR = re.compile(
    r"Temporary failure (?:resolving|in name resolution)|(?:Could not|unable to) resolve host"
    r"|Network is unreachable|Name or service not known|dns error|EAI_AGAIN|bad address '",
    re.IGNORECASE,
)


class StateNotReproducedError(ReplayMismatchError, InfrastructureError):
    """Replaying a submission's commands gave other files, so the episode must run again."""


@dataclass
class _ExecutorState:
    """The results of one executor."""

    final_state_grades: OrderedDict[str, Grade] = field(default_factory=OrderedDict)
    """The grades of recent episodes, by the hash of their task and submission."""
    reference_defects: dict[str, tuple[str, str] | None] = field(default_factory=dict)
    reference_anomalies: dict[str, frozenset[str]] = field(default_factory=dict)
    reference_locks: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )


_states: WeakKeyDictionary[object, _ExecutorState] = WeakKeyDictionary()


def _get_executor_state(executor: Executor) -> _ExecutorState:
    # Executors compare by their options, but each has its own `templates`.
    return _states.setdefault(executor.templates, _ExecutorState())


class HarborTask(Task):
    """An instruction, a container, and a script that writes a reward.

    An episode's submission is a `CommandLog` in JSON. Its tests run before its container is closed,
    so the commands are replayed only to grade a stored episode. Any other submission is a shell
    script that replaces `solution/solve.sh`.
    """

    default_mode: ClassVar[Mode] = "shell"
    grading_fields: ClassVar[frozenset[str]] = frozenset({"tests", "solution"})

    definition: TaskDefinition
    tests: TaskDirectory = TaskDirectory()
    solution: TaskDirectory = TaskDirectory()
    unsupported_keys: tuple[str, ...] = ()

    @property
    def verifier(self) -> Verifier:
        return Verifier(self.definition, self.tests)

    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        self._check_support(executor)
        if config.mode in ("answer", "repair"):
            raise BadInput(
                f"{self.id} is a Harbor task, which does not support --mode {config.mode}; "
                "use --mode shell, the default"
            )
        definition = self.definition
        prompt = render_prompt(
            __package__,
            "task",
            instruction=self.instruction,
            is_separate=definition.config.verifier.is_separate,
            has_network=definition.has_network(definition.config.agent_network_mode),
        )
        return ShellEnvironment(prompt, config, partial(self._open_workspace, executor))

    async def grade_submission(self, submission: str, executor: Executor) -> Grade:
        self._check_support(executor)
        state = _get_executor_state(executor)
        grade = state.final_state_grades.get(compute_hash(self.digest, submission))
        if grade is None and submission == self.reference:
            grade = await self._grade_reference(executor)
            state.reference_defects[self.digest] = None
            return grade
        if grade is None:
            grade = await self._reproduce_and_grade(submission, executor)
        if not grade.passed:
            await self._check_reference(executor)
        return grade

    async def check_reference(self, executor: Executor) -> None:
        self._check_support(executor)
        if self.reference:
            await self._check_reference(executor)

    def to_portable(self) -> Self:
        environment = self.definition.environment.to_portable()
        return self.replace(
            definition=self.definition.replace(environment=environment),
            tests=self.tests.to_portable(),
            solution=self.solution.to_portable(),
        )

    def _check_support(self, executor: Executor) -> None:
        if self.unsupported_keys:
            keys = ", ".join(self.unsupported_keys)
            raise BadInput(f"{self.id} cannot run, because si2ca does not support {keys}")
        if not executor.supports_containers:
            raise BadInput(f"{self.id} is a Harbor task, which needs --executor docker")

    async def _open_workspace(self, executor: Executor) -> ContainerWorkspace:
        container, image_has_tests = await open_agent_container(self.definition, executor)

        async def grade_final_state(submission: str) -> None:
            grades = _get_executor_state(executor).final_state_grades
            grades[compute_hash(self.digest, submission)] = await self._grade_container(
                container, image_has_tests, executor
            )
            if len(grades) > _MAX_RETAINED_GRADES:
                grades.popitem(last=False)

        time_limit = self.definition.config.agent.timeout_sec
        return ContainerWorkspace(container, time_limit, grade_final_state)

    async def _grade_container(
        self, container: Container, image_has_tests: bool, executor: Executor
    ) -> Grade:
        if path := await self._find_tampered_dependency(container, executor):
            return Grade.from_failure("tampered", detail=f"the tests depend on the changed {path}")
        return await self._run_verifier(container, image_has_tests, executor)

    async def _run_verifier(
        self, container: Container, image_has_tests: bool, executor: Executor
    ) -> Grade:
        try:
            result = await self.verifier.grade_container(container, image_has_tests, executor)
        except TaskDefectError:
            await self._check_reference(executor)  # Its error has the more specific cause.
            raise
        if result.anomalies and result.grade.fraction > 0:
            await self._check_reference(executor)
            expected = _get_executor_state(executor).reference_anomalies.get(self.digest, ())
            if anomalies := result.anomalies.difference(expected):
                return Grade.from_failure("tampered", detail=min(anomalies))
        return result.grade

    async def _find_tampered_dependency(
        self, container: Container, executor: Executor
    ) -> str | None:
        """Return a changed file that runs the tests, unless the task requires such a change."""
        if self.definition.config.verifier.is_separate:
            return None

        async def open_initial_container() -> Container:
            return (await open_agent_container(self.definition, executor))[0]

        tests = await asyncio.to_thread(self.tests.read_members)
        findings = await find_changed_dependencies(container, tests, open_initial_container)
        if not findings:
            return None
        async with closing(await open_initial_container()) as solved:
            await self._run_reference(solved)
            required = await find_changed_dependencies(solved, tests, open_initial_container)
        paths = (path for component, path in findings.items() if component not in required)
        return next(
            (path for path in paths if self.reference or path not in self.instruction), None
        )

    async def _reproduce_and_grade(self, submission: str, executor: Executor) -> Grade:
        container, image_has_tests = await open_agent_container(self.definition, executor)
        async with closing(container):
            try:
                command_log = CommandLog.model_validate_json(submission)
            except ValidationError:
                if not submission.strip():
                    return await self._run_verifier(container, image_has_tests, executor)
                script = ArchiveMember.from_content("solve.sh", submission.encode())
                await self._run_solution(container, [script], {})
            else:
                await self._replay_commands(container, command_log)
            return await self._grade_container(container, image_has_tests, executor)

    async def _replay_commands(self, container: Container, command_log: CommandLog) -> None:
        workspace = ContainerWorkspace(container, time_limit=None)
        await workspace.take_snapshot()
        for command, timeout in command_log.commands:
            await workspace.run_command(command, timeout)
        if (await workspace.take_snapshot()).all_files_hash != command_log.state:
            raise StateNotReproducedError(
                f"{self.id}: replaying the episode's commands gave different files"
            )

    async def _run_solution(
        self, container: Container, files: list[ArchiveMember], variables: dict[str, str]
    ) -> str:
        """Run solve.sh from `files` as the agent's user, and return its output."""
        agent = self.definition.config.agent
        timeout = agent.timeout_sec or _DEFAULT_SOLUTION_TIMEOUT_SECONDS
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | variables
        result = await run_uploaded_script(
            container, files, "/solution/solve.sh", agent.user, timeout, variables
        )
        return result.stdout

    async def _run_reference(self, container: Container) -> str:
        """Run the task's solve.sh, if it has one, and return its output."""
        if not self.reference:
            return ""
        definition = self.definition
        variables = expand_variables(
            definition.config.solution.env, definition.host_access.variables
        )
        return await self._run_solution(container, self.solution.read_members(), variables)

    async def _grade_reference(self, executor: Executor) -> Grade:
        """Grade solve.sh, or the initial state of a task without one.

        Raises:
            TaskDefectError: solve.sh earns no reward, or the tests fail for lack of a network.
        """
        container, image_has_tests = await open_agent_container(self.definition, executor)
        async with closing(container):
            output = await self._run_reference(container)
            try:
                grade, anomalies = await self.verifier.grade_container(
                    container, image_has_tests, executor
                )
            except TaskDefectError as error:
                self._check_network_errors(f"{output}\n{error.output}")
                if self.reference:
                    raise
                # The tests may write a reward only for a solution that gets far enough.
                return Grade.from_failure("no_submission")
        _get_executor_state(executor).reference_anomalies[self.digest] = anomalies
        if grade.fraction == 0:
            self._check_network_errors(f"{output}\n{grade.output}")
        if grade.fraction == 0 and self.reference:
            raise TaskDefectError(
                f"reference fails: {grade.verdict.replace('_', ' ')}",
                f"{grade.detail}: {' '.join(grade.output[-_DETAIL_CHARS:].split())}",
            )
        return grade

    def _check_network_errors(self, output: str) -> None:
        line = next(filter(_NETWORK_ERROR.search, output.splitlines()), None)
        if line and not self.definition.host_access.network:
            line = redact_secrets(line)[:_DETAIL_CHARS].strip()
            raise TaskDefectError("needs a network", f"{line}; add network=true to --tasks")

    async def _check_reference(self, executor: Executor) -> None:
        """Raise `UnsolvableTaskError` if `_grade_reference`, run once per executor, raises."""
        state = _get_executor_state(executor)
        async with state.reference_locks[self.digest]:
            if self.digest not in state.reference_defects:
                try:
                    await self._grade_reference(executor)
                except TaskDefectError as error:
                    state.reference_defects[self.digest] = error.flag, error.detail
                else:
                    state.reference_defects[self.digest] = None
        if defect := state.reference_defects[self.digest]:
            raise UnsolvableTaskError(*defect)
