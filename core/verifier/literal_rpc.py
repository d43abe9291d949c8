"""The tester's end of the protocol for a `LiteralSuite`, which touches less of the job's memory.

The tester sends marshaled arguments, and the job returns the `repr` of each result. At the first
exception, or result that is not a small literal, the job sends an empty frame, and both sides
continue with the general protocol of `rpc`. The job alone decides that, and it learns nothing about
the expected values.
"""

from __future__ import annotations

import ast
import marshal
from typing import Any

from si2ca.core.verifier import framing
from si2ca.core.verifier.guarded_rpc import GuardedRpcEndpoint
from si2ca.core.verifier.job_runner import JobRunner
from si2ca.core.verifier.literal_suite import LiteralSuite, evaluate_literal

_MAX_REPR_BYTES = 1 << 15
_FUNCTION_HANDLE = 1
# Later versions preserve the identity of strings, which the general protocol does not.
_MARSHAL_VERSION = 2


class LiteralRpcEndpoint(GuardedRpcEndpoint):
    """The peer of `SolutionEndpoint._serve_literal_calls`."""

    def __init__(self, fd: int, runner: JobRunner, suite: LiteralSuite) -> None:
        super().__init__(fd, runner, set(suite.names))
        self._suite = suite
        self._uses_literals = True

    def receive_definitions(self) -> Any:
        definitions = super().receive_definitions()
        if not self._uses_literals:
            return definitions
        name = self._suite.names[0]
        return [(name, self.codec.decode_object(["function", _FUNCTION_HANDLE, name, None]))]

    def _send_message(self, operation: str, handle_or_line: int | None, value: Any) -> None:
        if self._uses_literals:
            self._send_frame(marshal.dumps(value, _MARSHAL_VERSION))
        else:
            super()._send_message(operation, handle_or_line, value)

    def _receive_message(self) -> Any:
        if self._uses_literals:
            try:
                text = framing.receive_frame(self._fd, _MAX_REPR_BYTES)
                if text:
                    return "return", None, self._parse_result(text)
            except Exception as error:
                self.closed = True
                raise self.make_connection_error(error) from None
            self._uses_literals = False
        return super()._receive_message()

    def _parse_result(self, text: bytes) -> Any:
        if text == b"None":
            return None
        if text in self._suite.expected_by_repr:
            return self._suite.expected_by_repr[text]
        return evaluate_literal(ast.parse(text.decode(), mode="eval").body)
