"""Runs a repository's tests under the guard, and collects a result for each."""

import re
import secrets
import shlex
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from pydantic import Field

from si2ca.core.interfaces.executor import Executor, Workspace
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.guard_files import (
    GUARD_DIRECTORY,
    KEY_FILE,
    PYTEST_OPTIONS,
    RESULTS_FILE,
    build_guard_files,
)
from si2ca.core.tasks.repository.log_parser import parse_log
from si2ca.core.tasks.repository.results import SuiteResult, get_test_file
from si2ca.core.values import FrozenModel
from si2ca.core.verifier.guard_records import decode_records

DEFAULT_COMMAND = "python -m pytest"

_PYTEST_COMMAND = re.compile(r"(?<![\w.=-])(?:pytest|py\.test)(?![\w./-])")
_SECONDS_FILE = f"{GUARD_DIRECTORY}/seconds"
# The executor's timeout counts waiting for a core, so it only backs up the watchdog.
_BACKSTOP_FACTOR, _BACKSTOP_BASE_SECONDS = 10, 60


class Suite(FrozenModel):
    """The command, files and timeout with which a repository's tests are run."""

    command: str = Field(default=DEFAULT_COMMAND, min_length=1)
    script: str = ""
    """A grading script that is run unchanged instead of `command`, and must also exit with 0."""
    files: tuple[str, ...] = ()
    """Appended to `command` if it ends in a pytest call that selects none of these files."""
    timeout: float = Field(default=1800, gt=0)
    """Seconds for the whole suite, excluding the time spent waiting for a CPU core."""
    is_instrumented: bool = True
    """Whether the guard rewrites the test files. Tests that inspect their own bytecode break."""

    @property
    def is_pytest(self) -> bool:
        """Whether `command` calls pytest."""
        return bool(_PYTEST_COMMAND.search(self.command))

    def list_fallbacks(self) -> list[Self]:
        """Return the suites to try, in order, if the reference solution fails with this one."""
        return [
            self.replace(script=script, is_instrumented=is_instrumented)
            for is_instrumented in dict.fromkeys([self.is_instrumented, False])
            for script in dict.fromkeys([self.script, ""])
        ][1:]

    async def run_tests(
        self,
        workspace: Workspace,
        exports: str,
        test_files: Collection[str] = (),
        is_strict: bool = False,
        reference_paths: Collection[str] = (),
    ) -> SuiteResult:
        """Run the tests in a workspace created by `Repository.open_workspace`.

        Args:
            workspace: Contains the code and the tests.
            exports: Shell commands that set environment variables.
            test_files: The guard trusts and instruments these files and their test directories.
            is_strict: See `Guard`.
            reference_paths: The files that the reference solution changes.
        """
        uses_plugin = self.is_pytest and not self.script
        guard_files = build_guard_files(
            test_files,
            is_strict=is_strict,
            is_pytest=uses_plugin,
            is_instrumented=self.is_instrumented,
            reference_paths=reference_paths,
        )
        for path, content in guard_files.items():
            await workspace.write(f"{GUARD_DIRECTORY}/{path}", content)
        key = secrets.token_bytes(16)
        await workspace.write(KEY_FILE, key)
        result = await workspace.run(
            f"exec 2>&1; {exports}\n{self.build_shell_script(uses_plugin)}",
            timeout=_BACKSTOP_FACTOR * self.timeout + _BACKSTOP_BASE_SECONDS,
        )
        records, seconds = b"", 0.0
        with suppress(OSError):
            records = await workspace.read(RESULTS_FILE)
        with suppress(OSError, ValueError):
            seconds = float(await workspace.read(_SECONDS_FILE))
        output = result.stdout + result.stderr
        return SuiteResult.from_report(
            decode_records(records, key), () if uses_plugin else parse_log(output)
        ).replace(
            timed_out=result.timed_out or seconds >= self.timeout,
            script_exit_code=result.exit_code if self.script else None,
            seconds=seconds,
            output=output,
        )

    def build_shell_script(self, uses_plugin: bool) -> str:
        """Return the script that runs the tests under the guard in `GUARD_DIRECTORY`."""
        # If the command sets PYTHONPATH itself, the guard's directory must remain on it.
        command = re.sub(
            r"\bPYTHONPATH=", 'PYTHONPATH="$si2ca":', (self.script or self.command).strip()
        )
        if uses_plugin:
            arguments = _PYTEST_COMMAND.split(command)[-1]
            has_shell_syntax = re.search(r"[|;&<>#)\n]", _remove_quoted_strings(arguments))
            if not has_shell_syntax and not self._selects_test_files(arguments):
                command += f" {shlex.join(self.files)}"
            command = f'export PYTEST_ADDOPTS="{PYTEST_OPTIONS} $PYTEST_ADDOPTS"\n{command}'
        return (
            f'si2ca="$PWD/{GUARD_DIRECTORY}"\n'
            # The subshell detaches the watchdog, so that a `wait` in the command ignores it.
            '("$(command -v python3 || command -v python)" -I -S "$si2ca/watchdog.py" '
            f'$$ {self.timeout!r} "$PWD/{_SECONDS_FILE}" >/dev/null 2>&1 &)\n'
            'export PYTHONPATH="$si2ca${PYTHONPATH:+:$PYTHONPATH}"\n'
            f"{command}"
        )

    def _selects_test_files(self, arguments: str) -> bool:
        words = (get_test_file(word.strip("'\"")) for word in arguments.split())
        paths = tuple(word.removeprefix("./").rstrip("/") + "/" for word in words)
        return any(f"{file}/".startswith(paths) for file in self.files)


async def run_suite(repository: Repository, suite: Suite, executor: Executor) -> SuiteResult:
    """Run the tests on the initial state of `repository`, in a new workspace."""
    async with closing(await repository.open_workspace(executor)) as workspace:
        return await suite.run_tests(workspace, repository.exports, suite.files)


def _remove_quoted_strings(arguments: str) -> str:
    return re.sub(r"""'[^']*'|"[^"]*\"""", "", arguments)
