"""Grades a solution by running test code against its functions and classes."""

from __future__ import annotations

import marshal
import reprlib
from contextlib import nullcontext
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, Callable, NoReturn

from si2ca.core.verifier.dependence import SOLUTION_MODULE
from si2ca.core.verifier.discovery import (
    disable_main_functions,
    expand_definition,
    find_test_definitions,
)
from si2ca.core.verifier.guarded_rpc import GuardedRpcEndpoint
from si2ca.core.verifier.job_runner import JobRunner, SolutionCode
from si2ca.core.verifier.literal_rpc import LiteralRpcEndpoint
from si2ca.core.verifier.literal_suite import LiteralSuite
from si2ca.core.verifier.name_resolution import (
    FallbackBuiltins,
    SolutionModule,
    get_real_builtin,
    is_builtin_or_module,
)
from si2ca.core.verifier.suite_compiler import (
    GROUP_BLOCK,
    OPAQUE_BLOCK,
    TEST_BLOCK,
    CompiledTests,
    iterate_names,
)
from si2ca.core.verifier.verdicts import (
    VerdictError,
    convert_exception,
    get_source_line,
    truncate_detail,
)

_MAX_TEST_COUNT = 200_000
_short_repr = reprlib.Repr()
_short_repr.maxlist = _short_repr.maxtuple = _short_repr.maxdeque = 20
_short_repr.maxset = _short_repr.maxdict = 20
_short_repr.maxstring = _short_repr.maxother = _short_repr.maxlong = 200
_short_repr.maxlevel = 4


def grade_functions(
    runner: JobRunner, code: SolutionCode | VerdictError, source: str, tests: CompiledTests
) -> tuple[list[VerdictError | None], bool]:
    """Run test code against a solution.

    If a test terminates the solution's process, all tests run again in a new process, and that
    test's calls are rejected. Later tests therefore see the state that earlier tests built.

    Args:
        runner: Starts the solution's process and enforces the limits.
        code: The compiled solution, or its syntax error.
        source: The solution's source, which details quote.
        tests: The compiled test code.

    Returns:
        The result of each test (None if it passed), and whether the solution had access to
        objects in the tester's process.
    """
    fatal_failures: dict[int, VerdictError] = {}
    exported_objects = False
    while True:
        runner.prefork_job()  # Outside the attempt, so its errors do not become verdicts.
        attempt = _GradingAttempt(runner, source, tests, fatal_failures)
        try:
            attempt.run_tests(code)
        except VerdictError as failure:  # The timer can also fire between tests.
            return [failure], True
        finally:
            runner.interruptible = False
            attempt.close()
        if attempt.endpoint and attempt.endpoint.codec.exported:
            exported_objects = True
        if not attempt.needs_restart:
            return attempt.get_results(), exported_objects


def _raise_error(error: BaseException, *args: Any, **kwargs: Any) -> NoReturn:
    raise error


class _GradingAttempt:
    """One pass over the tests, with one solution process. It is every block's context manager."""

    def __init__(
        self,
        runner: JobRunner,
        source: str,
        tests: CompiledTests,
        fatal_failures: dict[int, VerdictError],
    ) -> None:
        self.endpoint: GuardedRpcEndpoint | None = None
        self.needs_restart = False
        self._runner, self._source, self._tests = runner, source, tests
        self._fatal_failures = fatal_failures
        """The failures that terminated the solution in earlier attempts, by block number."""
        self._results: list[VerdictError | None] = []
        self._block_stack: list[tuple[int, tuple[int, int, int]]] = []
        self._block_count = 0
        self._atomic_depth = 0
        """The number of open blocks other than groups. Blocks in them have no separate result."""
        self._operands: list[Any] = []
        self._setup_failure: VerdictError | None = None
        """The failure of a statement that is not a test. The next test reports it."""
        self._error_location: tuple[BaseException | None, int, int] = (None, 0, 0)
        """The latest exception, with the source index and line number of its innermost block."""
        self._solution_referenced = False
        self._solution_names: dict[str, Any] = {}
        self._permanent_failure: VerdictError | None = None
        """The result of every remaining test. They still run, so that they are counted."""
        self._builtins = FallbackBuiltins(self._resolve_name)
        self._builtins.update(
            __import__=self._import_module,
            __block__=self._open_block,
            __argument__=self._evaluate_argument,
            __got__=self._record_actual,
            __expected__=self._record_expected,
        )
        self._globals: dict[str, Any] = {"__name__": "__main__", "__builtins__": self._builtins}

    def run_tests(self, code: SolutionCode | VerdictError) -> None:
        try:
            if isinstance(code, VerdictError):
                raise code
            self._load_solution(code)
            exec(self._tests.setup, self._globals)
            if self._tests.sources[0]:
                self._export_setup_names(code[-1])
        except BaseException as error:
            self._runner.check_output_limit()
            self._fail_remaining_tests(self._runner.failure or self._convert_exception(error))
        try:
            self._run_test_code()
        except BaseException as error:
            if not self.needs_restart:
                self._results.append(self._permanent_failure or self._convert_exception(error))

    def _run_test_code(self) -> None:
        suite = self._tests.literal_suite
        function = suite and self._solution_names.get(suite.names[0])
        if suite and type(function) is FunctionType:
            self._run_literal_suite(suite, function)
        else:
            self._run_snippets()
        if self._setup_failure:
            self._results[-1:] = [(self._results and self._results[-1]) or self._setup_failure]

    def _run_literal_suite(self, suite: LiteralSuite, function: Callable[..., Any]) -> None:
        """Do what the compiled snippets would, in the same blocks."""
        group = suite.check_location
        with self._open_block((GROUP_BLOCK, *group)) if group else nullcontext():
            for location, arguments, expected in suite.cases:
                with self._open_block((TEST_BLOCK, *location)):
                    actual = self._record_actual(function(*marshal.loads(arguments)))
                    if not actual == self._record_expected(expected):
                        raise AssertionError

    def _run_snippets(self) -> None:
        disable_main_functions(self._tests.names)
        definitions: dict[Any, None] = {}
        for snippet in self._tests.snippets:
            exec(snippet, self._globals)
            # After each snippet, because a later one may define a test with the same name.
            definitions.update(dict.fromkeys(find_test_definitions(self._tests, self._globals)))
        # As in pytest, an error while the module is imported fails all of its tests.
        import_failure = self._setup_failure
        for definition in definitions:
            for run_test in expand_definition(definition):
                self._setup_failure = import_failure
                with self._open_block((TEST_BLOCK, 0, 0)):
                    run_test()

    def close(self) -> None:
        if self.endpoint:
            self.endpoint.closed = True
        self._runner.release_job()
        self._globals.clear()

    def get_results(self) -> list[VerdictError | None]:
        if not self._results and not self._solution_referenced and not self._permanent_failure:
            return [VerdictError("no_tests", "the tests check nothing")]
        for result in self._results:
            if result and result.verdict == "no_tests":
                return [result]
        # A memory peak between two timer ticks is only detected after the job has exited.
        exit_failure = None if self._permanent_failure else self._runner.failure
        return [result or exit_failure for result in self._results or [self._permanent_failure]]

    def _load_solution(self, code: SolutionCode) -> None:
        suite, test_names = self._tests.literal_suite, self._tests.names
        # A name such as `sum` may refer to the built-in, which takes further requests to resolve.
        if suite and not is_builtin_or_module(suite.names[0]):
            fd = self._runner.start_job(code, (suite.names, len(suite.cases)))
            self.endpoint = LiteralRpcEndpoint(fd, self._runner, suite)
        else:
            names = [name for name in test_names if not name.startswith("__")]
            fd = self._runner.start_job(code, (names,))
            self.endpoint = GuardedRpcEndpoint(fd, self._runner, test_names)
        self._runner.interruptible = True
        for name, value in self.endpoint.receive_definitions():
            if type(name) is str and name in test_names and not name.startswith("__"):
                builtin = get_real_builtin(self._tests, name)
                if builtin is None:
                    self._builtins.pop(name, None)
                    self._solution_names[name] = value
                else:
                    self._builtins[name] = builtin

    def _import_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name != SOLUTION_MODULE:
            return __import__(name, *args, **kwargs)
        public_names = [name for name in self._solution_names if not name.startswith("_")]
        return SolutionModule(self._get_solution_attribute, public_names)

    def _get_solution_attribute(self, name: str) -> Any:
        """Look up a name that the tests import explicitly, even if it is also a built-in."""
        if self._permanent_failure or not self.endpoint:
            return self._reject_call
        for value in self.endpoint.send_request("name", None, name):
            return value
        raise KeyError(name)

    def _evaluate_argument(self, get_value: Callable[[], Any]) -> Any:
        """Evaluate an argument of a checking function. If that fails, so does each call of it."""
        try:
            return get_value()
        except (Exception, VerdictError) as error:
            return partial(_raise_error, self._convert_exception(error))

    def _resolve_name(self, name: str) -> Any:
        """Look up a name that neither the tests nor the built-ins define."""
        self._solution_referenced = True
        if self._solution_names.get(name) is not None:
            return self._solution_names[name]
        if self._permanent_failure or not self.endpoint:
            return self._reject_call
        for value in self.endpoint.send_request("name", None, name):
            builtin = None if name in self._solution_names else get_real_builtin(self._tests, name)
            return value if builtin is None else builtin
        if self._block_stack and self._block_stack[-1][1][0] == GROUP_BLOCK:
            # The tests of `check(f)` are counted even if the solution does not define `f`.
            error = NameError(f"name {name!r} is not defined")
            self._setup_failure = self._convert_exception(error, *self._block_stack[-1][1][1:])
            return partial(_raise_error, self._setup_failure)
        raise KeyError(name)

    def _reject_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._permanent_failure or AssertionError

    def _export_setup_names(self, code: CodeType) -> None:
        """Define the setup code's classes and modules in the solution, if it refers to them."""
        for name in sorted(self._globals.keys() & iterate_names(code)):
            value = self._globals[name]
            if self.endpoint and isinstance(value, (type, ModuleType)):
                definition = value if callable(value) else value.__name__
                self.endpoint.send_request("define", None, name, definition)

    def _fail_remaining_tests(self, failure: VerdictError) -> None:
        self._runner.interruptible = False
        self._permanent_failure = failure
        if self.endpoint:
            self.endpoint.forced_failure = failure
        self._runner.release_job()
        self._runner.reset_limits()
        self._runner.interruptible = True

    def _record_actual(self, value: Any) -> Any:
        self._operands = [value]
        return value

    def _record_expected(self, value: Any) -> Any:
        self._operands.append(value)
        return value

    def _open_block(self, block: tuple[int, int, int]) -> _GradingAttempt:
        """Start a block, given as (kind, index in `CompiledTests.sources`, line number)."""
        if len(self._results) >= _MAX_TEST_COUNT:
            detail = f"led to over {_MAX_TEST_COUNT} tests"
            self._runner.failure = VerdictError("output_limit", detail)
        if self._runner.failure:
            raise self._runner.failure
        if self.endpoint and self.endpoint.request_depth:
            # In a callback, an exception propagates to the solution and does not fail a test.
            block = (OPAQUE_BLOCK, *block[1:])
        elif not self._atomic_depth:
            self._block_count += 1
            self._runner.reset_test_timers()
            if self.endpoint and self._block_count in self._fatal_failures:
                self.endpoint.forced_failure = self._fatal_failures[self._block_count]
        self._operands = []
        self._block_stack.append((0 if self._atomic_depth else self._block_count, block))
        self._atomic_depth += block[0] != GROUP_BLOCK
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        """Record the block's result, and suppress its exception so that the next block runs."""
        block_number, (kind, source_index, line_number) = self._block_stack.pop()
        self._atomic_depth -= kind != GROUP_BLOCK
        if error is not None:
            if error is not self._error_location[0]:
                self._error_location = (error, source_index, line_number)
            _, source_index, line_number = self._error_location
        if self._atomic_depth or self.needs_restart or kind == OPAQUE_BLOCK:
            return False
        is_remote_error = self.endpoint and id(error) in self.endpoint.remote_error_lines
        is_local_exit = isinstance(error, SystemExit) and not is_remote_error and not error.code
        if kind != TEST_BLOCK and is_local_exit:
            error = None
        known_failure = self._permanent_failure or (self.endpoint and self.endpoint.forced_failure)
        failure = known_failure or (
            None if error is None else self._convert_exception(error, source_index, line_number)
        )
        self._runner.check_output_limit()
        job_failure = self._runner.failure
        if job_failure:
            if known_failure or len(self._results) >= _MAX_TEST_COUNT:
                return False
            if self._runner.consume_restart_budget(job_failure):
                self._fatal_failures[block_number], self.needs_restart = job_failure, True
                raise job_failure
            self._fail_remaining_tests(job_failure)
        was_fatal = block_number in self._fatal_failures
        if kind == TEST_BLOCK:
            self._results.append(self._setup_failure or job_failure or failure)
            self._setup_failure = None
        elif error is not None or job_failure or was_fatal:
            self._setup_failure = self._setup_failure or job_failure or failure
        if self.endpoint and was_fatal:
            self.endpoint.forced_failure = self._permanent_failure
        return True

    def _convert_exception(
        self, error: BaseException, source_index: int = 0, line_number: int = 0
    ) -> VerdictError:
        try:
            if type(error) is VerdictError:
                return error
            if self.endpoint and id(error) in self.endpoint.remote_error_lines:
                solution_line = self.endpoint.remote_error_lines[id(error)]
                failure = convert_exception(error, self._source, solution_line)
            else:
                failure = convert_exception(error, "", 0)
                if isinstance(error, AssertionError):
                    failure.verdict = "wrong_answer"
                    if len(self._operands) == 2:
                        actual, expected = (
                            truncate_detail(_short_repr.repr(value)) for value in self._operands
                        )
                        failure.detail = f"got {actual}, expected {expected}"
        except BaseException:
            failure = VerdictError("runtime_error", truncate_detail(type(error).__name__))
        if line_number:
            test_line = get_source_line(self._tests.sources[source_index], line_number)
            failure.detail = f"{test_line}\n{failure.detail}"
        return failure
