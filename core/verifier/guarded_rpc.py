"""The tester's RPC endpoint. The solution can neither read nor compare an expected value."""

from __future__ import annotations

import sys
from typing import Any

from si2ca.core.verifier.job_runner import JobRunner, convert_exit_code
from si2ca.core.verifier.rpc import RpcEndpoint
from si2ca.core.verifier.verdicts import VerdictError

_TOLERANCE_NAMES = {"abs", "fabs", "round", "approx", "isclose", "allclose", "assertAlmostEqual"}
_INTROSPECTION_PREFIXES = ("__", "gi_", "cr_", "ag_", "tb_")


class GuardedRpcEndpoint(RpcEndpoint):
    """An endpoint that treats its peer as untrusted. `test_names` is `CompiledTests.names`."""

    is_guarded = True

    def __init__(self, fd: int, runner: JobRunner, test_names: set[str]) -> None:
        super().__init__(fd)
        self.forced_failure: VerdictError | None = None
        """Raised instead of sending a request, in a test that is known to terminate the job."""
        self._runner, self._test_names = runner, test_names

    def receive_definitions(self) -> Any:
        """Wait until the solution is loaded, and return (name, function or None) pairs."""
        return self.wait_for_response()

    def send_request(self, operation: str, target: Any, *arguments: Any) -> Any:
        failure = self.forced_failure or self._runner.failure
        if failure or self.closed:
            raise failure or VerdictError("runtime_error", "the solution has ended")
        if operation not in ("call", "special"):
            return super().send_request(operation, target, *arguments)
        try:
            if sys.stdout is not sys.__stdout__:
                return super().send_request(
                    "redirect_stdout", target, sys.stdout, operation, *arguments
                )
            return super().send_request(operation, target, *arguments)
        except StopIteration:
            # It would end a `map` over the test cases early, and `all([])` is true.
            is_next = operation == "special" and arguments[0] == "__next__"
            if is_next or "StopIteration" in self._test_names:
                raise
            raise RuntimeError("the solution raised StopIteration") from None

    def handle_request(self, operation: str, handle: int | None, arguments: Any) -> Any:
        target = self.codec.exported[handle or 0]
        if operation in ("get", "set", "delete"):
            name = arguments[0]
            if type(name) is not str or (
                name.startswith(_INTROSPECTION_PREFIXES) and name != "__name__"
            ):
                raise AttributeError("the tests do not show this attribute")
        # A library class such as `operator.attrgetter` would bypass the check above.
        is_mutation = operation in ("set", "delete")
        if isinstance(target, type) and (is_mutation or target.__module__ != "__main__"):
            raise AttributeError("the tests do not lend this class for that")
        return super().handle_request(operation, handle, arguments)

    def _send_message(self, operation: str, handle_or_line: int | None, value: Any) -> None:
        self._runner.run_serialization(super()._send_message, operation, handle_or_line, value)

    def _receive_message(self) -> Any:
        return self._runner.run_serialization(super()._receive_message)

    def may_send_operand(self, cls: type, method: str) -> bool:
        if method in ("__sub__", "__rsub__") and not _TOLERANCE_NAMES.isdisjoint(self._test_names):
            return False
        return cls.__name__ in self._test_names and cls.__name__[:1].isupper()

    def make_connection_error(self, error: BaseException) -> BaseException:
        runner = self._runner
        was_interruptible, runner.interruptible = runner.interruptible, False
        exit_code = runner.wait_for_exit(terminate=True)
        runner.interruptible = was_interruptible
        if isinstance(error, (OverflowError, MemoryError)):
            failure = VerdictError("output_limit", "returned too large a value")
        elif isinstance(error, (EOFError, ConnectionError)):
            failure = convert_exit_code(exit_code)
        else:
            failure = VerdictError("runtime_error", "returned a value that cannot be read")
        runner.failure = runner.failure or failure
        return runner.failure
