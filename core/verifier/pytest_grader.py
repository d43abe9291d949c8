"""Grades a solution by running its tests under real pytest, in a job."""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress

from si2ca.core.verifier import checks
from si2ca.core.verifier.dependence import SolutionDependence
from si2ca.core.verifier.guard_records import GuardReport, decode_records
from si2ca.core.verifier.job_runner import JobRunner, SolutionCode, convert_exit_code
from si2ca.core.verifier.suite_compiler import CompiledTests, parse_snippets
from si2ca.core.verifier.verdicts import (
    SOLUTION_FILENAME,
    VerdictError,
    format_location,
    truncate_detail,
)

_MAX_RECORD_BYTES = 64 << 20
_MISSING_FIXTURE_PATTERN = re.compile(r"FixtureLookupError\W+(\w+)")
_MOCK_ID_PATTERN = re.compile(r" id='\d+'")


def grade_with_pytest(
    runner: JobRunner, code: SolutionCode | VerdictError, source: str, tests: CompiledTests
) -> list[VerdictError | None]:
    """Return one result for each test that pytest collects and the tests do not skip.

    A solution must not be able to make the tests look unusable. If the job collects no test, a
    second job collects them without the solution, and decides between failure and no grade.

    Args:
        runner: Starts the job and enforces the limits, which apply to each test.
        code: The compiled solution, or its syntax error.
        source: The solution's source.
        tests: The test code.
    """
    if isinstance(code, VerdictError):
        return _fail_all_tests(runner, tests, code)
    report, exit_failure = _run_job(runner, code, source, tests)
    if report.findings or report.unsigned_outcomes:
        finding = next(iter(report.findings), "a process that the solution forked reported results")
        tampering = VerdictError("tampered", truncate_detail(finding))
        return _fail_all_tests(runner, tests, tampering)
    results = _get_results_by_test(report, exit_failure, tests)
    lacks_fixture = any(_MISSING_FIXTURE_PATTERN.search(outcome[2]) for outcome in report.outcomes)
    if not results and report.collected and report.finished:
        return [VerdictError("no_tests", "the tests are all skipped")]
    if not results:
        return _fail_all_tests(runner, tests, _get_load_failure(report, source) or exit_failure)
    if lacks_fixture and isinstance(reason := _count_tests(runner, tests), VerdictError):
        return [reason]
    if _has_dependent_parameters(tests):
        merged: dict[str, VerdictError | None] = {}
        for test, result in results.items():
            merged[test.partition("[")[0]] = merged.get(test.partition("[")[0]) or result
        results = merged
    return list(results.values())


def _run_job(
    runner: JobRunner, code: SolutionCode, source: str | None, tests: CompiledTests
) -> tuple[GuardReport, VerdictError]:
    """Return the job's records, and the failure of any test that it did not finish."""
    key = os.urandom(16)
    request = {"solution_source": source, "test_sources": tests.sources, "key": key}
    fd = runner.start_job(code, request)
    records = bytearray()
    try:
        with suppress(ConnectionError):
            with runner.suspend_limits():  # pytest starts before any untrusted code runs.
                os.read(fd, 1)
            while len(records) < _MAX_RECORD_BYTES and (chunk := os.read(fd, 1 << 16)):
                records += chunk
                runner.reset_test_timers()
        exit_code = runner.wait_for_exit(terminate=True)
    finally:
        runner.release_job()
    report = decode_records(bytes(records), key)
    # A memory peak between two timer ticks is only detected after the job has exited.
    report.finished = report.finished and not runner.failure
    return report, runner.failure or convert_exit_code(exit_code)


def _get_results_by_test(
    report: GuardReport, exit_failure: VerdictError, tests: CompiledTests
) -> dict[str, VerdictError | None]:
    # `f = partial(pytest.skip)` leaves no frame of the solution in the traceback.
    may_skip = any("skip" in name.lower() or name == "parametrize" for name in tests.names)
    results: dict[str, VerdictError | None] = dict.fromkeys(report.collected, exit_failure)
    for test, outcome, detail in report.outcomes:
        if test not in results:
            continue
        if outcome == "skipped" and not detail and may_skip:
            del results[test]
        elif outcome == "skipped":
            results[test] = _make_failure(test, outcome, "the code under test skipped the test")
        else:
            results[test] = None if outcome == "passed" else _make_failure(test, outcome, detail)
    if not report.finished and not any(results.values()):
        return dict.fromkeys(results, exit_failure)
    return results


def _make_failure(test: str, outcome: str, detail: str) -> VerdictError:
    verdict = "wrong_answer" if outcome == "failed" else "runtime_error"
    if detail.startswith("AssertionError"):
        verdict = "wrong_answer"
    elif detail.startswith("MemoryError"):
        verdict = "memory_limit"
    summary = truncate_detail(_MOCK_ID_PATTERN.sub("", detail))
    name = test.partition("::")[2]
    return VerdictError(verdict, f"{truncate_detail(name)}\n{summary}" if name else summary)


def _get_load_failure(report: GuardReport, source: str) -> VerdictError | None:
    """Return the error from importing the solution or the tests, if there was one."""
    for test, outcome, detail in report.outcomes:
        if outcome != "skipped":
            failure = _make_failure(test, outcome, detail)
            if test == SOLUTION_FILENAME and outcome.isdecimal():
                failure.detail += format_location(source, int(outcome))
            return failure
    return VerdictError("runtime_error", "no test ran") if report.finished else None


def _fail_all_tests(
    runner: JobRunner, tests: CompiledTests, failure: VerdictError
) -> list[VerdictError | None]:
    test_count = _count_tests(runner, tests)
    return [test_count] if isinstance(test_count, VerdictError) else [failure] * test_count


def _count_tests(runner: JobRunner, tests: CompiledTests) -> int | VerdictError:
    """Count the tests without a solution (1 if that is impossible), or say why none can run."""
    report, exit_failure = _run_job(runner, (), None, tests)
    for _, outcome, detail in report.outcomes:
        if fixture := _MISSING_FIXTURE_PATTERN.search(detail):
            return VerdictError("no_tests", f"the tests need the undefined fixture {fixture[1]}")
        if outcome == "error" and not report.collected:
            detail = truncate_detail(f"pytest cannot collect the tests: {detail}")
            return VerdictError("no_tests", detail)
    if not report.started or _has_dependent_parameters(tests):
        return 1
    test_count = len(_get_results_by_test(report, exit_failure, tests))
    return test_count or VerdictError("no_tests", "the tests check nothing, or are all skipped")


def _has_dependent_parameters(tests: CompiledTests) -> bool:
    """Return whether the solution may decide how many instances a parametrized test has."""
    if tests.names.isdisjoint(("parametrize", "fixture")):
        return False
    statements = [node for tree in parse_snippets(tests.sources) for node in tree.body]
    # Decorators are evaluated at import time, so the bodies of the tests cannot affect them.
    module_code = [node for node in statements if not checks.is_test_definition(node)]
    decorators = [
        ast.Expr(decorator)
        for node in checks.iterate_statements(statements)
        for decorator in getattr(node, "decorator_list", ())
        if re.search("'(parametrize|params)'", ast.dump(decorator))
    ]
    dependence = SolutionDependence([*module_code, *decorators])
    return dependence.has_solution_names and any(map(dependence.is_dependent, decorators))
