"""A reward function for TRL's GRPOTrainer: the fraction of tests that a completion passes."""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from si2ca.core.async_sandbox import AsyncSandbox
from si2ca.core.concurrency import run_concurrently
from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.events import emit_event
from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.interfaces.task import Task
from si2ca.core.loop_thread import EventLoopThread
from si2ca.core.tasks.code_task import CodeTask, get_pending_limit
from si2ca.core.tasks.repository.task import RepositoryTask
from si2ca.core.tasks.solutions import extract_submission
from si2ca.core.tasks.test_formats import parse_tests
from si2ca.core.text.code_blocks import (
    PYTHON_LANGUAGE_TAGS,
    extract_code,
    find_code_blocks,
    format_code_block,
)
from si2ca.core.text.reasoning import get_trailing_opening_tag, split_reasoning
from si2ca.core.tool_environment import ShellToolEnvironment, ToolEpisode

Completion = str | Sequence[Mapping[str, Any]]

_TEST_COLUMNS = ("tests", "test_list", "tests_io")
_EXTRA_TEST_COLUMNS = ("test", "challenge_test_list")
_CODE_ARGUMENTS = ("code", "solution")
_MAX_RUNNING_JOBS = 64
_MAX_FAILED_BATCHES = 3


def compute_reward(
    task: Task, grade: Grade, bonus: float = 0.0, partial_credit: bool | None = None
) -> float | None:
    """Convert a grade to a reward.

    Args:
        task: The task that was graded.
        grade: The grade of its hidden tests.
        bonus: Added to the reward, unless the submission tampered with the tests.
        partial_credit: Whether to reward the fraction of tests passed, or only passing all. The
            default is the fraction, except in a repository, where most tests pass before any edit.

    Returns:
        The reward, or None if the task has no tests.
    """
    if grade.verdict == "no_tests":
        return None
    if grade.verdict == "tampered":
        return 0.0
    if partial_credit is None:
        partial_credit = not isinstance(task, RepositoryTask)
    return (grade.fraction if partial_credit else grade.passed) + bonus


class ExecutionReward:
    """A reward function that grades a batch of completions concurrently.

    Args:
        executor: An executor spec or instance, as for `Sandbox`.
        tasks: The tasks that the dataset's `task_id` column refers to. By default, the tests come
            from the columns `tests`, `test_list` and `tests_io`, plus MBPP's `test` and
            `challenge_test_list`.
        format_bonus: Added to the reward if the completion contains a fenced Python block.
        **options: The executor's options, as for `Sandbox`.

    Raises:
        BadInput: `executor` is unknown, or an option is invalid.
    """

    __name__ = "execution_reward"

    def __init__(
        self,
        executor: str | Executor = "subprocess",
        *,
        tasks: Iterable[Task] | None = None,
        format_bonus: float = 0.0,
        **options: Any,
    ) -> None:
        self.format_bonus = format_bonus
        self._tasks = None if tasks is None else {task.id: task for task in tasks}
        self._executor = AsyncSandbox(executor, **options).executor
        self._failed_batch_allowance = 0
        self._loop_thread: EventLoopThread | None = None
        self._finalizer: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        stopped = {"_executor": self._executor.clone(), "_loop_thread": None, "_finalizer": None}
        return vars(self) | stopped

    def __call__(
        self,
        prompts: object = None,
        completions: Sequence[Completion] = (),
        **columns: Any,
    ) -> list[float | None]:
        """Compute the reward of each completion.

        Args:
            prompts: One per completion, or None. If one is a string that ends with `<think>`, its
                completion starts inside the reasoning, which is never graded.
            completions: Strings, or conversations. In a multi-turn episode, the last solution is
                graded: a Python block, a tool call's `code` or `solution` argument, or the
                `content` that it writes to a `.py` file.
            **columns: The dataset's columns, each with one value per completion. If `environments`
                come from a `ShellEnvironmentFactory`, their workspaces are graded instead.

        Returns:
            For each completion, the fraction of tests passed plus any `format_bonus`. The reward
            is None, which TRL ignores, if the executor fails or the task is flagged or has no
            tests.

        Raises:
            BadInput: The dataset has no valid test column, or a `task_id` is not in `tasks`.
            InfrastructureError: The executor cannot start, or has failed for three whole batches.
        """
        environments = columns.get("environments") or [None] * len(completions)
        jobs: list[Callable[[], Awaitable[float | None]]] = []
        tasks: list[Task] = []
        for index, (completion, environment) in enumerate(
            zip(completions, environments, strict=True)
        ):
            if isinstance(environment, ShellToolEnvironment) and environment.episode:
                jobs.append(partial(_compute_workspace_reward, environment.episode))
            else:
                task = self._get_task(index, columns)
                if not isinstance(task, CodeTask) and not isinstance(completion, str):
                    # The Python blocks of earlier turns are not a patch.
                    completion = _list_replies(completion)[-1:]
                reply = _get_reply_text(completion, prompts, index)
                jobs.append(partial(self._compute_reward, task, reply))
                tasks.append(task)
        rewards: list[float | None] = [None] * len(jobs)
        errors: list[InfrastructureError] = []

        async def grade_completion(index: int) -> None:
            try:
                rewards[index] = await jobs[index]()
            except InfrastructureError as error:
                errors.append(error)

        pending_limit = _MAX_RUNNING_JOBS
        if len(tasks) == len(jobs):
            pending_limit = get_pending_limit(self._executor, tasks, _MAX_RUNNING_JOBS)
        self._get_loop_thread().run_coroutine(
            run_concurrently(range(len(jobs)), grade_completion, min(pending_limit, len(jobs)))
        )
        self._check_executor(errors, has_reward=any(reward is not None for reward in rewards))
        if errors:
            message = f"{len(errors)} of {len(jobs)} completions got no reward: {errors[0]}"
            emit_event("reward_error", message=message)
        if log_metric := columns.get("log_metric"):
            log_metric("execution_reward/errors", len(errors) / max(len(jobs), 1))
        return rewards

    def close(self) -> None:
        """Terminate the executor's processes. A later call restarts them."""
        if self._finalizer:
            self._finalizer()
            self._loop_thread = self._finalizer = None
            self._executor = self._executor.clone()

    def _check_executor(self, errors: list[InfrastructureError], *, has_reward: bool) -> None:
        """Raise if a batch had only errors because the executor does not work at all."""
        if errors and not has_reward:
            try:
                probe = self._executor.verify("x = 1", Tests.of("assert x"))
                self._get_loop_thread().run_coroutine(probe)
            except InfrastructureError:
                self._failed_batch_allowance -= 1
                if self._failed_batch_allowance <= 0:
                    raise InfrastructureError(f"the executor cannot start: {errors[0]}") from None
                return
        if errors or has_reward:
            self._failed_batch_allowance = _MAX_FAILED_BATCHES

    def _get_loop_thread(self) -> EventLoopThread:
        """Start the event loop on first use, and again in a forked process."""
        if self._loop_thread and self._loop_thread.owner_pid != os.getpid():
            self.close()
        if self._loop_thread is None:
            self._loop_thread = EventLoopThread(AsyncSandbox(self._executor))
            self._finalizer = weakref.finalize(self, self._loop_thread.close)
        return self._loop_thread

    def _get_task(self, index: int, columns: Mapping[str, Any]) -> Task:
        if self._tasks is not None:
            task_id = str(columns["task_id"][index]) if "task_id" in columns else None
            if task_id is None or task_id not in self._tasks:
                raise BadInput(
                    f"the dataset's column task_id must hold ids from `tasks`, got {task_id}"
                )
            return self._tasks[task_id]
        test_values = [columns[name][index] for name in _TEST_COLUMNS if name in columns]
        if not test_values:
            raise BadInput(
                f"the dataset has none of the columns {', '.join(_TEST_COLUMNS)}; "
                "for another schema, pass `tasks`"
            )
        test_values += [columns[name][index] for name in _EXTRA_TEST_COLUMNS if name in columns]
        tests = Tests()
        for part in map(parse_tests, filter(None, test_values)):
            new_code = tuple(code for code in part.code if code not in tests.code)
            tests = (tests or part).replace(code=tests.code + new_code, io=tests.io + part.io)
        if setup := "test_setup_code" in columns and columns["test_setup_code"][index]:
            tests = tests.replace(setup=setup)
        if preamble := "preamble" in columns and columns["preamble"][index]:
            tests = tests.replace(preamble=preamble)
        return CodeTask(id=str(index), instruction="", tests=tests)

    async def _compute_reward(self, task: Task, reply: str) -> float | None:
        if task.flag:
            return None
        grade = await task.grade_submission(extract_submission(task, reply), self._executor)
        earns_bonus = self.format_bonus and extract_code(split_reasoning(reply).answer) is not None
        bonus = self.format_bonus if earns_bonus else 0.0
        return compute_reward(task, grade, bonus, partial_credit=True)


async def _compute_workspace_reward(episode: ToolEpisode) -> float | None:
    return compute_reward(episode.task, await episode.grade_workspace())


def _get_reply_text(completion: Completion, prompts: object, index: int) -> str:
    """Return a completion's text, preceded by the reasoning tag that ends its prompt, if any."""
    text = _get_completion_text(completion)
    prompt = prompts[index] if isinstance(prompts, Sequence) and index < len(prompts) else None
    if isinstance(prompt, str) and (opening_tag := get_trailing_opening_tag(prompt)):
        return opening_tag + text
    return text


def _get_completion_text(completion: Completion) -> str:
    """Return a single reply's text, or all code blocks of a multi-turn episode, in order."""
    if isinstance(completion, str):
        return completion
    replies = _list_replies(completion)
    is_episode = len(replies) > 1 or any(reply.get("tool_calls") for reply in replies)
    if is_episode and (blocks := [code for reply in replies for code in _list_code_blocks(reply)]):
        return "\n\n".join(map(format_code_block, blocks))
    return _get_message_text(replies[-1]) if replies else ""


def _list_replies(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [message for message in messages if message.get("role", "assistant") == "assistant"]


def _get_message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _list_code_blocks(reply: Mapping[str, Any]) -> list[str]:
    """Return the Python code in a reply's text and in the arguments of its tool calls."""
    answer = split_reasoning(_get_message_text(reply)).answer
    blocks = find_code_blocks(answer, PYTHON_LANGUAGE_TAGS)
    for call in reply.get("tool_calls") or ():
        arguments = call.get("function", call).get("arguments")
        if isinstance(arguments, str):
            arguments = ToolCall(id="", name="", arguments=arguments).parse_arguments()
        if not isinstance(arguments, Mapping):
            continue
        texts = {name: value for name, value in arguments.items() if isinstance(value, str)}
        writes_python_file = any(text.endswith(".py") for text in texts.values())
        names = (*_CODE_ARGUMENTS, "content") if writes_python_file else _CODE_ARGUMENTS
        blocks += [texts[name] for name in names if name in texts]
    return blocks
