"""Tasks whose solution is a patch to a repository."""

import re
from functools import cached_property, partial
from typing import ClassVar, Self

from si2ca.core.environments.shell import ShellEnvironment
from si2ca.core.errors import BadInput
from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Environment, EpisodeConfig, Mode
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.repository.baseline import (
    Baseline,
    BaselineCheck,
    ReferenceFailedError,
    get_baseline_check,
)
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.file_lookup import get_pytest_files, locate_test_files
from si2ca.core.tasks.repository.patches import get_changed_paths
from si2ca.core.tasks.repository.protected_paths import ProtectedPaths, is_test_path
from si2ca.core.tasks.repository.results import SuiteResult
from si2ca.core.tasks.repository.submission import (
    PatchRejectedError,
    apply_changes,
    filter_protected_changes,
    list_changes,
    list_top_level_paths,
)
from si2ca.core.tasks.repository.suite import Suite
from si2ca.core.tasks.repository.workspace import RepositoryWorkspace
from si2ca.core.text.templates import render_prompt

_PATCH_COMMAND = re.compile(r"\bgit apply\b|\bpatch +-")


class RepositoryTask(Task):
    """An issue, a repository, and the tests that a patch must pass."""

    default_mode: ClassVar[Mode] = "shell"
    grading_fields: ClassVar[frozenset[str]] = frozenset({"suite", "pass_to_pass"})

    repository: Repository
    suite: Suite = Suite()
    """If `suite.files` is empty, the files of `fail_to_pass` and `pass_to_pass` are run."""
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...] = ()
    test_patch: str = ""
    """Adds the hidden tests. If empty, a task with a bug patch hides its `fail_to_pass` files."""

    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        if config.mode != "shell":
            raise BadInput(
                f"{self.id} is a repository task, which does not support --mode {config.mode}; "
                "use --mode shell, the default"
            )
        return ShellEnvironment(
            render_prompt(
                "si2ca.core.environments", "repository_task", instruction=self.instruction
            ),
            config,
            partial(RepositoryWorkspace.open, self.repository, executor, self.hidden_paths),
        )

    async def grade_submission(self, submission: str, executor: Executor) -> Grade:
        check = get_baseline_check(executor, self.digest)
        suite = check.fallback_suite or self.suite
        result = await self._run_tests(submission, executor, suite)
        grade = self._grade_result(result, Baseline())
        if grade.passed:
            return grade
        is_baseline = submission == (self.reference or "")
        baseline = await self._get_baseline(executor, result if is_baseline else None)
        if check.fallback_suite is not None and check.fallback_suite is not suite:
            result = await self._run_tests(submission, executor, check.fallback_suite)
        return self._grade_result(result, baseline)

    async def check_reference(self, executor: Executor) -> None:
        if self.reference is not None:
            await self._get_baseline(executor, None)

    def to_portable(self) -> Self:
        return self.replace(
            repository=self.repository.replace(archive=self.repository.get_archive())
        )

    def _grade_result(self, result: SuiteResult | PatchRejectedError, baseline: Baseline) -> Grade:
        if isinstance(result, PatchRejectedError):
            return Grade.from_failure("patch_failed", len(self._tests), str(result))
        return baseline.grade_result(result, self.fail_to_pass, self.pass_to_pass)

    async def _get_baseline(
        self, executor: Executor, result: SuiteResult | PatchRejectedError | None
    ) -> Baseline:
        """Return the cached baseline. Raises `ReferenceFailedError` if the reference fails."""
        check = get_baseline_check(executor, self.digest)
        baseline = await check.get_baseline(partial(self._run_baseline, executor, result))
        if check.reference_grade is not None:
            raise ReferenceFailedError(self.id, check.reference_grade)
        return baseline

    async def _run_baseline(
        self,
        executor: Executor,
        result: SuiteResult | PatchRejectedError | None,
        check: BaselineCheck,
    ) -> Baseline:
        """Run the reference, unless `result` is its run, and store in `check` whether it fails."""
        for fallback_suite in (None, *self.suite.list_fallbacks()):
            if result is None or fallback_suite is not None:
                suite = fallback_suite or self.suite
                result = await self._run_tests(self.reference or "", executor, suite)
            baseline = Baseline()
            if isinstance(result, SuiteResult):
                baseline = Baseline.from_result(result, is_reference=self.reference is not None)
            grade = self._grade_result(result, baseline)
            if grade.passed or self.reference is None:
                check.fallback_suite = fallback_suite
                return baseline
        check.reference_grade = grade
        return baseline

    async def _run_tests(
        self, submission: str, executor: Executor, suite: Suite
    ) -> SuiteResult | PatchRejectedError:
        workspace = await self.repository.fork_workspace(
            executor, self.hidden_paths, restore_hidden=True
        )
        async with closing(workspace):
            try:
                test_changes = await list_changes(workspace, self.test_patch)
            except PatchRejectedError as error:
                reason = f"the test patch of {self.id} does not apply: {error}"
                raise self.repository.make_error(reason) from None
            try:
                changes = await list_changes(workspace, submission, self.hidden_paths)
            except PatchRejectedError as error:
                return error.with_traceback(None)
            reference_paths = get_changed_paths(self.reference or "")
            test_patch_paths = {change.path for change in test_changes}
            test_files = await locate_test_files(
                workspace, self.fail_to_pass, self.pass_to_pass, test_patch_paths | reference_paths
            )
            graded_paths = {*test_files.pytest_files, *test_files.modules, *test_patch_paths}
            protected_paths = ProtectedPaths(
                graded_paths=graded_paths,
                reference_paths=reference_paths,
                command=f"{suite.command}\n{suite.script}",
                top_level_paths=await list_top_level_paths(workspace),
            )
            changes = await filter_protected_changes(workspace, changes, protected_paths)
            # A script that applies the hidden tests itself would fail if they were already there.
            if not _PATCH_COMMAND.search(suite.script):
                changes += test_changes
            await apply_changes(workspace, changes)
            suite = suite if suite.files else suite.replace(files=test_files.pytest_files)
            result = await suite.run_tests(
                workspace,
                self.repository.exports,
                test_files=list(filter(protected_paths.is_protected, graded_paths)),
                is_strict=self.reference is not None,
                reference_paths=reference_paths,
            )
        return result.infer_from_exit_code(self._tests).replace(
            nonexistent=test_files.nonexistent_tests
        )

    @property
    def _tests(self) -> tuple[str, ...]:
        return self.fail_to_pass + self.pass_to_pass

    @cached_property
    def hidden_paths(self) -> tuple[str, ...]:
        """The test files that are hidden from the agent because they reveal the injected bug."""
        if self.test_patch or not self.repository.bug_patch:
            return ()
        bug_paths = get_changed_paths(self.repository.bug_patch)
        return tuple(
            path
            for path in get_pytest_files(self.fail_to_pass)
            if is_test_path(path) and path not in bug_paths
        )
