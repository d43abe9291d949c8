"""Tasks whose solution is one Python file: a function, or a program that reads standard input."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import field_validator

from si2ca.core.environments.repair import RepairEnvironment
from si2ca.core.environments.solution_workspace import create_solution_environment
from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.environment import Environment, EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.test_formats import parse_tests


class CodeTask(Task):
    """A task that is solved by a Python function, or by a program that reads standard input.

    `tests` and `examples` accept a `Tests` instance, any value that `Tests.of` accepts, or a dict
    with `inputs` and `outputs`.
    """

    grading_fields: ClassVar[frozenset[str]] = frozenset({"tests"})

    tests: Tests
    """The hidden tests, which determine the reward."""
    examples: Tests = Tests()
    """The public tests, which the instruction shows and `repair` mode runs."""

    @field_validator("tests", "examples", mode="before")
    @classmethod
    def _coerce_tests(cls, tests: Any) -> Any:
        if isinstance(tests, dict) and "inputs" in tests:
            return parse_tests(tests)
        return Tests.of(tests) if isinstance(tests, str | list | tuple) else tests

    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        reads_stdin = bool(self.tests.io)
        if config.mode == "shell":
            return create_solution_environment(self.instruction, reads_stdin, config, executor)
        return RepairEnvironment(self.instruction, self.examples, self.tests, config, executor)

    async def grade_submission(self, submission: str, executor: Executor) -> Grade:
        return await executor.verify(submission, self.tests)


def get_pending_limit(executor: Executor, tasks: Iterable[Task], max_running: int) -> int:
    """Return how many gradings of `tasks` to keep pending, if at most `max_running` may run.

    The result is larger if they only call `executor.verify`, which then batches the waiting ones.
    """
    only_verifies = all(type(task).grade_submission is CodeTask.grade_submission for task in tasks)
    if only_verifies and executor.max_concurrent_jobs <= max_running:
        return max(max_running, executor.max_concurrent_jobs * executor.calls_per_job_slot)
    return max_running
