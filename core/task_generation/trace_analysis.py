"""Runs a repository's tests under the tracer, and finds the first call that a bug affects."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import takewhile

from pydantic import ValidationError

from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.results import SuiteResult
from si2ca.core.tasks.repository.suite import Suite
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import FrozenModel

_TRACER_DIRECTORY = ".git/si2ca-tracer"
_EXPORTS = (
    f'export PYTHONPATH="$PYTHONPATH:$PWD/{_TRACER_DIRECTORY}" PYTEST_ADDOPTS="-p si2ca_tracer" '
    f'SI2CA_TRACER_FILE="$PWD/{_TRACER_DIRECTORY}/trace.json" SI2CA_TRACER_LINES=%s; '
)
_MAX_EARLIER_CALLS = 10
_OPAQUE_VALUE = re.compile(r"[(= ]<\w+>")


class TracedCall(FrozenModel):
    """A call into the library under test, and its outcome."""

    call: str
    outcome: str
    is_standalone: bool
    """Whether the callee is a module-level function, which rarely depends on earlier calls."""

    @property
    def raises(self) -> bool:
        return self.outcome.startswith("raises")


class SuiteTrace(FrozenModel):
    """The data that the tracer recorded during one run of a test suite."""

    lines: dict[str, list[tuple[str, int]]] = {}
    """For each test file, the (path, line number) pairs of the library code that it executes."""
    calls: dict[str, list[TracedCall]] = {}
    """The calls that each test makes, by test id."""
    unportable: frozenset[str] = frozenset()
    """The tests whose ids depend on the version of pytest."""

    def keep_reproducible_calls(self, other: "SuiteTrace") -> "SuiteTrace":
        """Return this trace with each test's calls truncated where they differ from `other`."""
        calls = {}
        for test, test_calls in self.calls.items():
            pairs = zip(test_calls, other.calls.get(test, ()), strict=False)
            calls[test] = [call for call, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        return self.replace(calls=calls)


async def trace_suite(
    repository: Repository, suite: Suite, executor: Executor, with_lines: bool = False
) -> tuple[SuiteResult, SuiteTrace]:
    """Run and trace the tests in a new workspace. The trace is empty if pytest did not finish."""
    async with closing(await repository.open_workspace(executor)) as workspace:
        plugin_source = files(__package__).joinpath("pytest_tracer.py").read_bytes()
        await workspace.write(f"{_TRACER_DIRECTORY}/si2ca_tracer.py", plugin_source)
        result = await suite.run_tests(
            workspace, repository.exports + _EXPORTS % ("1" if with_lines else "")
        )
        with suppress(FileNotFoundError, ValidationError):
            return result, SuiteTrace.model_validate_json(
                await workspace.read(f"{_TRACER_DIRECTORY}/trace.json")
            )
        return result, SuiteTrace()


def generate_issues(
    package: str, tests: list[str], baseline_trace: SuiteTrace, bug_trace: SuiteTrace
) -> Iterator[str]:
    """Yield an issue text for each of `tests` in which the bug changes the outcome of a call."""
    for test in tests:
        expected_calls = baseline_trace.calls.get(test, [])
        pairs = enumerate(zip(expected_calls, bug_trace.calls.get(test, []), strict=False))
        for index, (expected, actual) in pairs:
            if expected == actual:
                continue
            earlier_calls = (
                [] if expected.is_standalone else [call.call for call in expected_calls[:index]]
            )
            # A wrong return value is uninformative if the arguments cannot be displayed.
            is_uninformative = (
                expected.is_standalone and _OPAQUE_VALUE.search(expected.call) and not actual.raises
            )
            if (
                expected.call == actual.call
                and len(earlier_calls) <= _MAX_EARLIER_CALLS
                and not is_uninformative
            ):
                yield render_prompt(
                    __package__,
                    "issue",
                    package=package,
                    before=earlier_calls and format_code_block("\n".join(earlier_calls)),
                    call=format_code_block(expected.call),
                    outcomes=format_code_block(
                        f"actual:   {actual.outcome}\nexpected: {expected.outcome}", "text"
                    ),
                )
            break
