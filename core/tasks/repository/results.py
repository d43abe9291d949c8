"""The results of one run of a test suite, and their lookup by the test ids that a task lists."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

from si2ca.core.grading import TestResult, Verdict
from si2ca.core.values import FrozenModel
from si2ca.core.verifier.guard_records import GuardReport

_VERDICTS: dict[str, Verdict] = {"passed": "passed", "failed": "wrong_answer"}
_SKIPPED_RESULT = TestResult(verdict="wrong_answer", detail="the test was skipped")
_MEMORY_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}\b")


class SuiteResult(FrozenModel):
    """The results of one run of a test suite."""

    results: dict[str, TestResult]
    """The result of each test that finished, by test id."""
    skipped: frozenset[str] = frozenset()
    aliases: dict[str, str] = {}
    """The docstring summary of each unittest test that has one, because datasets list either."""
    unverified: frozenset[str] = frozenset()
    """The tests whose results have no signature, so the submission could have forged them."""
    nonexistent: frozenset[str] = frozenset()
    """The listed ids that are not tests, because their files do not exist."""
    findings: frozenset[str] = frozenset()
    """The guard's descriptions of interference with the tests."""
    started: bool = False
    """Whether the guard observed the start of a test runner. `finished` is for its end."""
    finished: bool = False
    timed_out: bool = False
    script_exit_code: int | None = None
    """The exit status of `Suite.script`, if that was run."""
    seconds: float = 0
    """The duration, excluding the time spent waiting for a CPU core."""
    output: str = ""

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[Sequence[str]]) -> Self:
        """Build from (id, outcome) or (id, outcome, detail) records.

        If a test has several records, a failure overrides a skip, which overrides a pass.
        """
        results: dict[str, TestResult] = {}
        skipped = set()
        for test, outcome, *detail in outcomes:
            if outcome == "skipped":
                skipped.add(test)
            elif test not in results or results[test].verdict == "passed":
                results[test] = TestResult(
                    verdict=_VERDICTS.get(outcome, "runtime_error"),
                    detail=_MEMORY_ADDRESS.sub("0x...", "".join(detail)),
                )
        skipped -= {test for test, result in results.items() if result.verdict != "passed"}
        results = {test: result for test, result in results.items() if test not in skipped}
        return cls(results=results, skipped=frozenset(skipped))

    @classmethod
    def from_report(cls, report: GuardReport, log_outcomes: Iterable[Sequence[str]]) -> Self:
        """Build from the guard's records, and from the log for the tests that have no record."""
        signed_tests = {test for test, _, _ in report.outcomes}
        recorded_tests = signed_tests.union(
            report.aliases.values(), (test for test, _, _ in report.unsigned_outcomes)
        )
        unverified_outcomes = [
            *report.unsigned_outcomes,
            *(outcome for outcome in log_outcomes if outcome[0] not in recorded_tests),
        ]
        return cls.from_outcomes([*report.outcomes, *unverified_outcomes]).replace(
            aliases=report.aliases,
            unverified={outcome[0] for outcome in unverified_outcomes} - signed_tests,
            findings=report.findings,
            started=report.started,
            finished=report.finished,
        )

    @property
    def passed_tests(self) -> set[str]:
        """The ids of the tests that passed."""
        return {test for test, result in self.results.items() if result.verdict == "passed"}

    @property
    def aborted(self) -> bool:
        """Whether the test runner exited or crashed before it finished."""
        return self.started and not self.finished and not self.timed_out

    def get_result(self, test: str) -> TestResult:
        """Return the result of a test that finished or was skipped. A skip is a failure."""
        return _SKIPPED_RESULT if test in self.skipped else self.results[test]

    def find_matches(self, tests: Sequence[str]) -> list[list[str]]:
        """Return the ids of the results that each of `tests`, as a dataset lists it, refers to."""
        ids = dict.fromkeys([*self.results, *sorted(self.skipped)])
        ids_by_variant = defaultdict(list)
        for test in ids:
            variants = _get_test_id_variants(test)
            if test in self.aliases:
                variants.add(_normalize_test_id(self.aliases[test]))
            for variant in variants:
                ids_by_variant[variant].append(test)
        return [
            [test]
            if test in ids and "::" in test and test.count("[") == test.count("]")
            else ids_by_variant[_normalize_test_id(test)]
            for test in tests
        ]

    def infer_from_exit_code(self, tests: Sequence[str]) -> Self:
        """If a grading script succeeded, count those of `tests` that have no result as passed."""
        if self.script_exit_code != 0:
            return self
        pairs = zip(tests, self.find_matches(tests), strict=True)
        inferred = {test: TestResult(verdict="passed") for test, matches in pairs if not matches}
        return self.replace(
            results=self.results | inferred, unverified={*self.unverified, *inferred}
        )


def get_test_file(test: str) -> str:
    """Return the file path of a pytest node id."""
    return test.partition("::")[0]


def _normalize_test_id(test: str) -> str:
    return " ".join(test.replace("::()", "").split())


def _get_test_id_variants(test: str) -> set[str]:
    """Return the forms in which the log parsers of the public SWE datasets record this test id."""
    test = _normalize_test_id(test)
    if "::" not in test:
        # Since Python 3.11, unittest repeats the method name after the class name.
        short_form = re.sub(r"^(\w+) \((.*)\.\1\)$", r"\1 (\2)", test)
        return {short_form, re.sub(r"^(\w+) \(([\w.]+)\)$", r"\1 (\2.\1)", short_form)}
    truncated = test.partition(" ")[0]
    return {
        test,
        truncated,
        test.partition(" - ")[0],
        truncated[: truncated.rfind("]") + 1] or truncated,
        re.sub(r"^(?>(.*?\[)/).*(/[^/]*\])$", r"\1\2", truncated),
        truncated.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"),
    }
