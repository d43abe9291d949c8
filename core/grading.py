"""Tests, resource limits, and the results of grading a solution."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import Field, ValidationError

from si2ca.core.errors import BadInput
from si2ca.core.values import FrozenModel

Verdict = Literal[
    "passed",
    "wrong_answer",
    "syntax_error",
    "runtime_error",
    "cpu_limit",
    "wall_limit",
    "memory_limit",
    "process_limit",
    "file_size_limit",
    "output_limit",
    "no_submission",
    "patch_failed",
    "no_tests",
    "tampered",
]


class Limits(FrozenModel):
    """Resource limits for untrusted code. An executor subclasses this to have them as options."""

    cpu_seconds: float = Field(10, gt=0, le=86400, description="Maximum CPU time per test.")
    wall_seconds: float = Field(
        20,
        gt=0,
        le=86400,
        description="Maximum elapsed time per test, excluding time spent waiting for a CPU core.",
    )
    patience_seconds: float = Field(
        30,
        gt=0,
        le=86400,
        description="Total timeout per solution. After this much time in tests that exceed a "
        "limit, the remaining tests fail without running.",
    )
    memory_mb: int = Field(2048, ge=32, description="Maximum total resident memory.")
    processes: int = Field(128, ge=2, description="Maximum concurrent processes and threads.")
    file_size_mb: int = Field(256, ge=1, description="Maximum size of one file.")
    output_mb: int = Field(16, ge=1, description="Maximum output of one program or command.")

    def as_dict(self) -> dict[str, float]:
        """Return only the limits, without the other options of an executor subclass."""
        return {name: getattr(self, name) for name in Limits.model_fields}


class CommandResult(FrozenModel):
    """The exit code and the output of a command."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False
    """Whether the command was killed at its timeout."""
    truncated: bool = False
    """Whether output beyond the executor's limit was dropped."""


class Tests(FrozenModel):
    """Python test code, or pairs of standard input and expected output."""

    __test__: ClassVar[bool] = False

    code: tuple[str, ...] = ()
    """Python snippets that run in order in one namespace, with access to the solution's names."""
    setup: str = ""
    """Code that runs after the solution is imported and before `code`."""
    io: tuple[tuple[str, str], ...] = ()
    """(stdin, expected stdout) pairs. The solution runs as a program once for each."""
    tolerance: float | None = None
    """Absolute or relative error allowed in decimal output; integers are always exact."""
    ignore_case: bool = False
    """Whether output is compared case-insensitively."""
    checker: str | None = None
    """A Python program that is run as `checker INPUT OUTPUT EXPECTED`, and exits 0 to accept."""
    preamble: str = ""
    """Code that runs first in the solution's namespace, such as the imports that a prompt shows."""

    @classmethod
    def of(cls, tests: "AnyTests") -> "Tests":
        """Convert any supported test format to `Tests`.

        Args:
            tests: Test code, a list of test snippets, a list of (stdin, stdout) pairs, or `Tests`.

        Returns:
            The equivalent `Tests`, or `tests` itself if it already is one.

        Raises:
            BadInput: `tests` has none of these formats.
        """
        # This saves two checks of abstract classes, which are slow.
        is_list = isinstance(tests, list)
        if not is_list and isinstance(tests, Tests):
            return tests
        try:
            items = [tests] if isinstance(tests, str) else list(tests)
            field = "code" if not items or isinstance(items[0], str) else "io"
            if is_list or not isinstance(tests, Mapping):
                return cls.model_validate({field: items})
        except (TypeError, ValidationError):
            pass
        raise BadInput(
            "tests must be code, a list of code snippets, or (stdin, stdout) pairs; "
            f"got {reprlib.repr(tests)}"
        )

    def __bool__(self) -> bool:
        return bool(self.code or self.io)


AnyTests = Tests | str | Sequence[str] | Sequence[Sequence[str]] | Mapping[str, object]


class TestResult(FrozenModel):
    """The result of one test."""

    __test__: ClassVar[bool] = False

    verdict: Verdict
    detail: str = ""
    """A short, deterministic description of the failure. It may quote the test."""
    name: str = ""
    """The id of a repository test that did not pass."""


class Grade(FrozenModel):
    """The grade of a submission: one result per test."""

    results: tuple[TestResult, ...]
    runner: Literal["two_process", "pytest"] | None = None
    """How the verifier ran the tests: apart from the solution, or with it under real pytest. The
    tests determine this. It is None for a grade that does not come from the verifier."""
    output: str = ""
    """The end of the test runner's output, if a repository's tests did not pass."""
    rewards: dict[str, float] = {}
    """The numbers that a task's own test script reported, by name."""

    @classmethod
    def from_rewards(cls, rewards: Mapping[str, float], output: str = "") -> "Grade":
        """Build the grade of a test script that reports rewards instead of test results.

        Args:
            rewards: At least one number. The one named `reward` counts, or else their mean.
            output: The end of the script's output, which is retained if the grade does not pass.

        Returns:
            A grade with one result, which passes if the reward is at least 1.
        """
        if (reward := _combine_rewards(rewards)) >= 1:
            return cls(results=(TestResult(verdict="passed"),), rewards=dict(rewards))
        grade = cls.from_failure("wrong_answer", detail=f"reward {reward:g}")
        return grade.replace(rewards=dict(rewards), output=output)

    @classmethod
    def from_failure(cls, verdict: Verdict, test_count: int = 1, detail: str = "") -> "Grade":
        """Build the grade of a submission that fails every test in the same way.

        Args:
            verdict: The verdict of every test.
            test_count: The number of tests. The grade has at least one result.
            detail: The detail of every test.

        Returns:
            A grade with identical results.
        """
        return cls(results=(TestResult(verdict=verdict, detail=detail),) * max(test_count, 1))

    def __bool__(self) -> bool:
        """Return `passed`, so that `if sandbox.verify(...)` is false for a wrong solution."""
        return self.passed

    @property
    def tests_total(self) -> int:
        return len(self.results)

    @property
    def tests_passed(self) -> int:
        return [result.verdict for result in self.results].count("passed")

    @property
    def passed(self) -> bool:
        """Whether there is at least one test, and all tests passed."""
        return 0 < self.tests_passed == self.tests_total

    @property
    def fraction(self) -> float:
        """The fraction of tests that passed, or 0 if there are none.

        With `rewards`, it is the reward, clipped to the range from 0 to 1.
        """
        if self.rewards:
            return min(max(_combine_rewards(self.rewards), 0.0), 1.0)
        return self.tests_passed / max(self.tests_total, 1)

    @property
    def verdict(self) -> Verdict:
        """The first failure's verdict; otherwise `passed`, or `no_tests` without results."""
        failures = (r.verdict for r in self.results if r.verdict != "passed")
        return next(failures, "passed" if self.results else "no_tests")

    @property
    def detail(self) -> str:
        """The first failure's detail, or an empty string."""
        return next((r.detail for r in self.results if r.verdict != "passed"), "")


def _combine_rewards(rewards: Mapping[str, float]) -> float:
    return rewards.get("reward", sum(rewards.values()) / len(rewards))
