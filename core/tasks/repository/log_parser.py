"""Parses test outcomes from the logs of pytest, unittest (including Django) and SymPy."""

import re
from collections.abc import Iterator
from typing import Literal

LogOutcome = Literal["passed", "failed", "error", "skipped"]

_OUTCOMES: dict[str, LogOutcome] = {
    **dict.fromkeys(("PASSED", "XFAIL", "XPASS", "ok", "OK", "expected failure"), "passed"),
    **dict.fromkeys(("FAILED", "FAIL", "F", "unexpected success"), "failed"),
    **dict.fromkeys(("ERROR", "E"), "error"),
    **dict.fromkeys(("SKIPPED", "skipped"), "skipped"),
}
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_STATUS = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_PYTEST_PROGRESS = re.compile(rf"(?P<test>[^\s:]+::.+?) (?P<status>{_STATUS})(?: .*)?")
_PYTEST_SUMMARY = re.compile(
    rf"(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(?P<status>{_STATUS}) (?P<test>[^\s:]+::.+?)(?: - .*)?"
)
_SYMPY = re.compile(r"(?P<test>test_\w+) (?!\()(?:.* )?(?P<status>ok|F|E)(?: +\[(?:OK|FAIL)\])?")
_UNITTEST_NAME = re.compile(r"\w+ \([\w.]+\)")
_UNITTEST_FAILURE = re.compile(rf"(FAIL|ERROR): ({_UNITTEST_NAME.pattern})")
_UNITTEST_STATUS = re.compile(r"(ok|OK|FAIL|ERROR|expected failure|unexpected success)$|(skipped) ")
_MAX_LINE_LENGTH = 10_000


def parse_log(log: str) -> Iterator[tuple[str, LogOutcome]]:
    """Yield each test id and outcome in `log`. A test may occur more than once."""
    lines = [line[:_MAX_LINE_LENGTH].strip() for line in _ANSI_COLOR.sub("", log).split("\n")]
    for line in lines:
        for pattern in (_PYTEST_SUMMARY, _PYTEST_PROGRESS, _SYMPY):
            if match := pattern.fullmatch(line):
                yield match["test"], _OUTCOMES[match["status"]]
                break
    yield from _parse_unittest_log(lines)


def _parse_unittest_log(lines: list[str]) -> Iterator[tuple[str, LogOutcome]]:
    """Yield outcomes by test name and by docstring summary, because datasets list either."""
    running: list[str] = []
    for previous_line, line, next_line in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        if failure := _UNITTEST_FAILURE.match(line):
            yield failure[2], _OUTCOMES[failure[1]]
            if next_line.strip("-"):
                yield next_line, _OUTCOMES[failure[1]]
            continue
        # A test with a failing subtest does not end its line, so the next test continues on it.
        *names, rest = f"{line} ".split(" ... ")
        if names and _UNITTEST_NAME.fullmatch(names[-1]):
            running = [names[-1], " ... ".join(names)]
        elif names and (
            name_match := _UNITTEST_NAME.fullmatch(previous_line.rpartition(" ... ")[2])
        ):
            running = [name_match[0], " ... ".join(names)]
        elif names and not running:
            running = [" ... ".join(names)]
        # The output of a test may appear between its name and its outcome.
        if running and (status := _UNITTEST_STATUS.match(rest.strip())):
            yield from ((name, _OUTCOMES[status[1] or status[2]]) for name in running)
            running = []
