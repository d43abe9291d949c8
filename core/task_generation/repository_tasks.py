"""Generates repository tasks by injecting bugs that the repository's tests detect."""

import difflib
import random
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.executor import Executor
from si2ca.core.task_generation.mutations import Mutation, list_mutations
from si2ca.core.task_generation.trace_analysis import SuiteTrace, generate_issues, trace_suite
from si2ca.core.tasks.repository.baseline import ReferenceFailedError
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.patches import reverse_patch
from si2ca.core.tasks.repository.protected_paths import is_test_path
from si2ca.core.tasks.repository.results import SuiteResult, get_test_file
from si2ca.core.tasks.repository.suite import Suite, run_suite
from si2ca.core.tasks.repository.task import RepositoryTask
from si2ca.core.values import compute_hash

_MAX_FAILING_FRACTION = 0.5
# Timeouts are multiples of the unmodified suite's duration. The grading timeout is the larger one,
# to allow for a slower host.
_SCREENING_TIMEOUT_FACTOR = 3
_SCREENING_BASE_SECONDS = 5
_GRADING_TIMEOUT_FACTOR = 10
_MIN_GRADING_MINUTES = 2


class CandidateBug(NamedTuple):
    """A mutation of one file, from which a task may be built."""

    path: str
    source: bytes
    mutation: Mutation
    test_files: tuple[str, ...]
    """The test files that execute the changed lines."""

    @property
    def function(self) -> str:
        return f"{self.path}::{self.mutation.function}"

    @property
    def patch(self) -> str:
        return _make_patch(self.path, self.source, self.mutation.apply_to(self.source))


@dataclass(frozen=True)
class RepositoryBaseline:
    """An unmodified repository, with the results and the trace of its tests."""

    directory: Path
    suite: Suite
    passing_tests: frozenset[str]
    traced_tests: frozenset[str]
    """The passing tests that also pass while they are traced."""
    trace: SuiteTrace
    duration_seconds: float
    """The duration of the traced tests, excluding the time spent waiting for a CPU core."""

    @classmethod
    async def from_directory(cls, directory: Path, suite: Suite, executor: Executor) -> Self:
        """Run the tests twice untraced and twice traced, and retain the reproducible results.

        Raises:
            BadInput: If the tests time out, none passes, or they run no code of `directory`.
        """
        repository = Repository(path=directory)
        first_result = await run_suite(repository, suite, executor)
        if first_result.timed_out or not _get_passing_tests(first_result):
            output_tail = first_result.output[-400:]
            reason = "timed out" if first_result.timed_out else f"did not pass: {output_tail}"
            raise BadInput(
                f"{directory}: the tests of `{suite.command}` {' '.join(reason.split())}"
            )
        passing = _get_passing_tests(first_result) & _get_passing_tests(
            await run_suite(repository, suite, executor)
        )
        result, trace = await trace_suite(repository, suite, executor, with_lines=True)
        if not any(trace.lines.values()):
            raise BadInput(
                f"{directory}: the tests execute no code of this directory in the pytest process"
            )
        second_result, second_trace = await trace_suite(repository, suite, executor)
        seconds = second_result.seconds
        passing -= trace.unportable
        traced = passing & result.passed_tests & second_result.passed_tests
        return cls(
            directory, suite, passing, traced, trace.keep_reproducible_calls(second_trace), seconds
        )

    def list_bugs(self, seed: int) -> list[CandidateBug]:
        """Return the mutations of the lines that tests cover, in round-robin order by function."""
        coverage: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for test_file in {get_test_file(test) for test in self.traced_tests}:
            for path, line in self.trace.lines.get(test_file, ()):
                coverage[path][line].add(test_file)
        bugs_by_function: dict[str, list[CandidateBug]] = defaultdict(list)
        for path in sorted(coverage):
            file = self.directory / path
            source = file.read_bytes() if file.is_file() else b""
            for mutation in list_mutations(source):
                if tests := {test for line in mutation.lines for test in coverage[path][line]}:
                    bug = CandidateBug(path, source, mutation, tuple(sorted(tests)))
                    bugs_by_function[bug.function].append(bug)
        rng = random.Random(seed)
        groups = [rng.sample(bugs, len(bugs)) for bugs in bugs_by_function.values()]
        rng.shuffle(groups)
        return [bug for batch in zip_longest(*groups) for bug in batch if bug]

    async def build_task(self, bug: CandidateBug, executor: Executor) -> RepositoryTask | str:
        """Return the validated task for `bug`, or the reason why the bug is rejected."""
        repository = Repository(path=self.directory, bug_patch=bug.patch)
        timeout = _SCREENING_BASE_SECONDS + _SCREENING_TIMEOUT_FACTOR * self.duration_seconds
        screening_suite = self.suite.replace(files=bug.test_files, timeout=timeout)
        result, trace = await trace_suite(repository, screening_suite, executor)
        if result.timed_out:
            return "tests time out"
        executed_tests = (
            test for test in self.traced_tests if get_test_file(test) in bug.test_files
        )
        failing_tests = sorted(test for test in executed_tests if test not in result.passed_tests)
        if not failing_tests:
            return "no test catches it"
        if len(failing_tests) > _MAX_FAILING_FRACTION * len(self.passing_tests):
            return "most tests fail"
        issue = min(
            generate_issues(self._package_name, failing_tests, self.trace, trace),
            key=len,
            default=None,
        )
        if issue is None:
            return "no symptom to report"
        minutes = max(
            _MIN_GRADING_MINUTES, ceil(_GRADING_TIMEOUT_FACTOR * self.duration_seconds / 60)
        )
        suite = self.suite.replace(timeout=60 * minutes)
        passed = (await run_suite(repository, suite, executor)).passed_tests
        if self.traced_tests - passed != set(failing_tests):
            return "results vary"
        task = RepositoryTask(
            id=f"{self.directory.name}.{compute_hash(repository.bug_patch)[:8]}",
            instruction=issue,
            reference=reverse_patch(repository.bug_patch),
            source=self._package_name,
            repository=repository,
            suite=suite,
            fail_to_pass=tuple(sorted(self.passing_tests - passed)),
            pass_to_pass=tuple(sorted(self.passing_tests & passed)),
        )
        try:
            grade = await task.grade_submission(task.reference or "", executor)
        except ReferenceFailedError:
            return "reference fails"
        return task if grade.passed else "reference fails"

    @property
    def _package_name(self) -> str:
        return re.sub(r"-\d.*", "", self.directory.name)


def make_repository_task_row(task: RepositoryTask, file: Path) -> dict[str, Any]:
    """Return `task` as a row that the `swe` source can load from `file`."""
    directory, base_directory = task.repository.path or Path(), file.expanduser().resolve().parent
    return {
        "instance_id": task.id,
        "source_dataset": task.source,
        "repo_path": str(
            directory.relative_to(base_directory)
            if directory.is_relative_to(base_directory)
            else directory
        ),
        "problem_statement": task.instruction,
        "bug_patch": task.repository.bug_patch,
        "test_cmd": task.suite.command,
        "test_timeout": task.suite.timeout,
        "FAIL_TO_PASS": task.fail_to_pass,
        "PASS_TO_PASS": task.pass_to_pass,
    }


def _get_passing_tests(result: SuiteResult) -> frozenset[str]:
    """Return the passing tests, except doctests, whose files cannot be hidden from the agent."""
    return frozenset(
        test
        for test in result.passed_tests
        if get_test_file(test).endswith(".py") and is_test_path(get_test_file(test))
    )


def _make_patch(path: str, before: bytes, after: bytes) -> str:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text.decode()) for text in (before, after))
    lines = difflib.unified_diff(old, new, f"a/{path}", f"b/{path}")
    terminated_lines = (
        line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
    return f"diff --git a/{path} b/{path}\n{''.join(terminated_lines)}"
