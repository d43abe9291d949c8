"""`shell` mode as an environment for the `environment_factory` of TRL's GRPOTrainer."""

import asyncio
import weakref
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from si2ca.core.async_sandbox import AsyncSandbox
from si2ca.core.environments.shell import make_shell_action
from si2ca.core.errors import BadInput
from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Environment, EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.loop_thread import EventLoopThread
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.tasks.task_list import TaskList

T = TypeVar("T")

_MAX_CONCURRENT_CALLS = 256
_SUBMITTED_MESSAGE = "The work is submitted and no more commands run. Reply without a tool call."


class ShellEnvironmentFactory:
    """Creates environments in which a model solves tasks with a `bash` tool.

    Pass it to `GRPOTrainer` as `environment_factory`, with `list_rows()` as the dataset and an
    `ExecutionReward` as the reward function. Each episode has its own workspace.

    Args:
        tasks: A task source spec, such as `"starter"`, or tasks. Flagged tasks are excluded.
        executor: An executor spec or instance, as for `Sandbox`.
        command_timeout: The timeout of one command, in seconds.
        **options: The executor's options, as for `Sandbox`.

    Raises:
        BadInput: The tasks cannot be loaded, `executor` is unknown, or an option is invalid.
    """

    def __init__(
        self,
        tasks: str | Iterable[Task],
        executor: str | Executor = "subprocess",
        *,
        command_timeout: float = 60,
        **options: Any,
    ) -> None:
        sandbox = AsyncSandbox(executor, **options)
        self.executor = sandbox.executor
        if isinstance(tasks, str):
            source = Registry().create_plugin(TaskSource, tasks)
            for path in source.files():
                self.executor.hide(path)
            tasks = TaskList(source)
        self._tasks = {task.id: task for task in tasks if not task.flag}
        self._config = EpisodeConfig(mode="shell", command_timeout=command_timeout)
        self._loop_thread = EventLoopThread(sandbox)
        self._thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "si2ca-tool")
        self._finalizer = weakref.finalize(self, self._loop_thread.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __call__(self) -> "ShellToolEnvironment":
        """Return a new environment, which TRL reuses for many episodes."""
        return ShellToolEnvironment(self)

    def list_rows(self) -> list[dict[str, Any]]:
        """Return one dataset row per task, with its `task_id` and the `prompt` of `shell` mode."""
        return [
            {
                "task_id": task.id,
                "prompt": [
                    {"role": message.role, "content": message.content}
                    for message in self._create_environment(task).get_initial_messages()
                ],
            }
            for task in self._tasks.values()
        ]

    def close(self) -> None:
        """Terminate all processes and delete the workspaces."""
        self._finalizer()
        self._thread_pool.shutdown()

    def _create_environment(self, task: Task) -> Environment:
        return task.create_environment(self._config, self.executor)

    def _start_episode(self, task_id: object, previous: "ToolEpisode | None") -> "ToolEpisode":
        if (task := self._tasks.get(str(task_id))) is None:
            raise BadInput(
                f"the dataset's column task_id must hold ids from `list_rows`, got {task_id}"
            )
        if previous:
            self._loop_thread.run_coroutine(previous.environment.close())
        return ToolEpisode(task, self._create_environment(task), self)

    async def _run_on_executor_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine` from another event loop, such as TRL's."""
        return await asyncio.get_running_loop().run_in_executor(
            self._thread_pool, partial(self._loop_thread.run_coroutine, coroutine)
        )


class ToolEpisode:
    """One episode of a `ShellToolEnvironment`."""

    def __init__(
        self, task: Task, environment: Environment, factory: ShellEnvironmentFactory
    ) -> None:
        self.task = task
        self.environment = environment
        self._factory = factory
        self._command_lock = asyncio.Lock()
        self._submitted = False
        self._error: Exception | None = None
        self._submission: str | None = None

    async def run_command(self, command: str) -> str:
        """Run a command after those already requested, and return the text for the model."""
        async with self._command_lock:
            if self._submitted:
                return _SUBMITTED_MESSAGE
            action = make_shell_action([command])
            try:
                observation = await self._factory._run_on_executor_loop(
                    self.environment.step(action)
                )
            except Exception as error:
                # TRL would show the exception to the model, and then grade the episode.
                self._error = self._error or error
                return "The sandbox failed. Reply without a tool call."
            self._submitted = observation.submitted
            return _SUBMITTED_MESSAGE if self._submitted else observation.outputs[0]

    async def grade_workspace(self) -> Grade:
        """Close the workspace and grade its content, or raise the error of a failed command."""
        return await self._factory._run_on_executor_loop(self._close_and_grade())

    async def _close_and_grade(self) -> Grade:
        try:
            if self._error:
                raise self._error
            if self._submission is None:
                self._submission = await self.environment.get_submission()
        finally:
            await self.environment.close()
        return await self.task.grade_submission(self._submission, self._factory.executor)


class ShellToolEnvironment:
    """An environment for TRL, which offers every public method except `reset` as a tool."""

    def __init__(self, factory: ShellEnvironmentFactory) -> None:
        self.episode: ToolEpisode | None = None
        self._factory = factory

    def reset(self, task_id: object = None, **_: Any) -> None:
        """Start an episode of the task `task_id`, in a new workspace."""
        self.episode = self._factory._start_episode(task_id, self.episode)

    async def bash(self, command: str) -> str:
        """Run a command in a new shell in the task's directory.

        Args:
            command: The command line.
        """
        if self.episode is None:
            raise BadInput("call reset(task_id=...) before bash")
        if not (isinstance(command, str) and command.strip()):
            raise BadInput("command must be a nonempty string")
        return await self.episode.run_command(command)
