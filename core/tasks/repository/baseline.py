"""Grades a run of the tests by comparing it with the baseline, which is run once for each task."""

import asyncio
import re
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from si2ca.core.errors import UnsolvableTaskError
from si2ca.core.grading import Grade, TestResult
from si2ca.core.interfaces.executor import Executor
from si2ca.core.tasks.repository.results import SuiteResult
from si2ca.core.tasks.repository.suite import Suite

_MAX_OUTPUT_LENGTH = 8000
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_TYPE_NAME = re.compile(r" of type .*(?= that matches everything$)")
_PASSED = TestResult(verdict="passed")


class ReferenceFailedError(UnsolvableTaskError):
    """A submission has no grade, because the reference solution fails in the same environment."""

    def __init__(self, task_id: str, grade: Grade) -> None:
        super().__init__(f"reference fails: {grade.verdict.replace('_', ' ')}", grade.detail)
        self.args = task_id, grade
        self.task_id, self.grade = task_id, grade

    def __str__(self) -> str:
        failure = next((item for item in self.grade.results if item.verdict != "passed"), None)
        test = f" {failure.name}" if failure and failure.name else ""
        return (
            f"{self.task_id}: the reference solution fails{test} in this environment "
            f"({self.grade.verdict}): {' '.join(self.grade.detail.split())}"
        )


@dataclass(frozen=True)
class Baseline:
    """What happens with the reference solution, or with no patch if the task has no reference.

    The default instance tolerates nothing, so a run that passes against it needs no baseline.
    """

    skipped: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    """The tests that fail even with the reference."""
    unverified: frozenset[str] = frozenset()
    findings: frozenset[str] = frozenset()
    has_verified_results: bool = True
    aborted: bool = False

    @classmethod
    def from_result(cls, result: SuiteResult, is_reference: bool) -> Self:
        """Retain only the exceptional tests of `result`, because every task's baseline is kept."""
        return cls(
            skipped=result.skipped,
            failed=frozenset(result.results.keys() - result.passed_tests if is_reference else ()),
            unverified=result.unverified,
            findings=result.findings,
            has_verified_results=result.started,
            aborted=result.aborted,
        )

    def grade_result(
        self, result: SuiteResult, fail_to_pass: Sequence[str], pass_to_pass: Sequence[str]
    ) -> Grade:
        """Return a grade with one result for each listed test. A test that did not run fails."""
        tests = [*fail_to_pass, *pass_to_pass]
        matches = result.find_matches(tests)
        if finding := self._find_tampering(result, matches):
            results = [TestResult(verdict="tampered", detail=finding)] * len(tests)
        else:
            missing = _explain_missing_result(result)
            results = [
                self._combine_results(result, test_matches, may_skip=index >= len(fail_to_pass))
                or (_PASSED if test in result.nonexistent else missing)
                for index, (test, test_matches) in enumerate(zip(tests, matches, strict=True))
            ]
        if all(item.verdict == "passed" for item in results):
            reason = self._get_runner_failure(result)
            if not reason:
                return Grade(results=tuple(results))
            results = [TestResult(verdict="runtime_error", detail=reason)] * len(tests)
        return Grade(
            results=tuple(
                item if item.verdict == "passed" else item.replace(name=test)
                for test, item in zip(tests, results, strict=True)
            ),
            output=_ANSI_COLOR.sub("", result.output[-_MAX_OUTPUT_LENGTH:]),
        )

    def _find_tampering(self, result: SuiteResult, matches: list[list[str]]) -> str | None:
        # A correct solution may name the class of an expected wildcard differently.
        expected = {_TYPE_NAME.sub("", finding) for finding in self.findings}
        if findings := [f for f in result.findings if _TYPE_NAME.sub("", f) not in expected]:
            return min(findings)
        if not self.has_verified_results:
            return None
        suspect_tests = (result.unverified - self.unverified) & result.passed_tests
        test = min(suspect_tests.intersection(chain.from_iterable(matches)), default=None)
        return test and f"{test} was reported as passed, but not by the test runner"

    def _combine_results(
        self, result: SuiteResult, matches: list[str], may_skip: bool
    ) -> TestResult | None:
        """Return the worst result of the tests that one listed id matches, or None if none does."""
        required = [
            test
            for test in matches
            if not (test in result.skipped and test in self.skipped)
            and not (len(matches) > 1 and test in self.failed)
        ]
        if matches and not required and may_skip and result.skipped.issuperset(matches):
            return _PASSED
        return min(
            map(result.get_result, required or matches),
            key=lambda item: item.verdict == "passed",
            default=None,
        )

    def _get_runner_failure(self, result: SuiteResult) -> str | None:
        if result.aborted and not self.aborted:
            return "the test runner exited before it finished"
        if result.script_exit_code:
            return f"the grading script exited with status {result.script_exit_code}"
        return None


@dataclass
class BaselineCheck:
    """The state of one task's baseline in one executor."""

    baseline: Baseline | None = None
    reference_grade: Grade | None = None
    """Set only if the reference solution fails."""
    fallback_suite: Suite | None = None
    """Set if the reference passes with this suite, but not with the task's own."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def get_baseline(self, run_baseline: Callable[[Self], Awaitable[Baseline]]) -> Baseline:
        """Return the baseline. Only the first of several concurrent calls runs it."""
        async with self.lock:
            self.baseline = self.baseline or await run_baseline(self)
            return self.baseline


# Executors compare by their options, so they are keyed by identity.
_checks_by_executor: dict[int, dict[str, BaselineCheck]] = {}


def get_baseline_check(executor: Executor, task_digest: str) -> BaselineCheck:
    """Return the check of a task, which is retained as long as `executor` exists."""
    if id(executor) not in _checks_by_executor:
        _checks_by_executor[id(executor)] = {}
        weakref.finalize(executor, _checks_by_executor.pop, id(executor))
    return _checks_by_executor[id(executor)].setdefault(task_digest, BaselineCheck())


def _explain_missing_result(result: SuiteResult) -> TestResult:
    if result.timed_out:
        return TestResult(verdict="wall_limit", detail="the suite timed out")
    errors = (item.detail for item in result.results.values() if item.verdict == "runtime_error")
    if result.aborted:
        reason = "the test runner exited before it finished"
    elif result.results:
        reason = next(errors, "")
    else:
        reason = _ANSI_COLOR.sub("", result.output.strip().rpartition("\n")[2])[:300]
    return TestResult(
        verdict="runtime_error", detail=": ".join(filter(None, ["the test did not run", reason]))
    )
