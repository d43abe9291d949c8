"""The task and task source interfaces."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field

from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Environment, EpisodeConfig, Mode
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.values import FrozenModel


class Task(FrozenModel):
    """A problem that is graded by running tests.

    Most task sources yield `CodeTask`. Subclass `Task` for a new environment or grading method.
    All fields are hashed, so editing a task invalidates its stored episodes or their grades.
    """

    default_mode: ClassVar[Mode] = "repair"
    """The mode that is used without `--mode`."""
    grading_fields: ClassVar[frozenset[str]] = frozenset()
    """The fields that affect only the grade. If they change, stored episodes are regraded."""

    id: str = Field(min_length=1)
    """Unique within the task source."""
    instruction: str
    """The problem statement. It is the only field of this class that the policy sees."""
    reference: str | None = None
    """A correct submission, which only a judge may see."""
    source: str = ""
    """The dataset that the task comes from."""
    flag: str | None = None
    """Why the task's tests are unreliable. Flagged tasks are counted and excluded by default."""

    @abstractmethod
    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        """Create the environment for one episode.

        Args:
            config: The mode and the limits of the episode.
            executor: Runs the policy's code.

        Returns:
            A new environment, which the caller closes.

        Raises:
            BadInput: The task does not support `config.mode`.
        """

    @abstractmethod
    async def grade_submission(self, submission: str, executor: Executor) -> Grade:
        """Run the hidden tests on a submission, in a new workspace.

        Args:
            submission: The code or patch from `Environment.get_submission`.
            executor: Runs the tests.

        Returns:
            The grade. A submission that crashes or times out gets a failing grade.

        Raises:
            InfrastructureError: The executor failed, so there is no grade.
        """

    async def check_reference(self, executor: Executor) -> None:
        """Check, before each episode, that the reference passes. The default checks nothing.

        Override this if `grade_submission` rejects failures when the reference fails, and cache
        the result. Otherwise only the task's passes would count toward a resolve rate.

        Args:
            executor: Runs the tests.

        Raises:
            InfrastructureError: The reference fails, or the executor failed.
        """

    def to_portable(self) -> Self:
        """Return an equivalent task that needs no local files, to send to a cluster node."""
        return self


class TaskSource(Plugin):
    """Loads tasks. Register subclasses with the `si2ca_task_sources` hook."""

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Load the tasks. A run calls this several times, so a generator keeps memory use low.

        Returns:
            The same tasks in the same order on every call, each with a unique `id`.

        Raises:
            BadInput: The data is missing or malformed.
        """

    def files(self) -> Iterable[Path]:
        """List the paths that executors must hide from the code that they run.

        Returns:
            The files and directories that contain hidden tests or reference solutions.
        """
        return ()
