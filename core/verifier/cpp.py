"""Compiles a C++ program in the sandbox, to a Python script that executes the binary.

The verifier then grades that script like any other program, under the same limits.
"""

from __future__ import annotations

import re
from typing import Protocol

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import CommandResult, Grade, Tests
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python
from si2ca.core.verifier.verdicts import truncate_detail

CPP_LANGUAGE_TAGS = frozenset({"", "cpp", "c++", "cc", "cxx"})
COMPILE_COMMAND = "g++ -O2 -std=gnu++17 -DONLINE_JUDGE -pipe -pthread -s -o main main.cpp"
COMMAND_NOT_FOUND_EXIT_CODE = 127
STACK_MB = 256

_COMPILE_TIMEOUT_SECONDS = 60
_MAIN_DEFINITION = re.compile(r"\b(?:int|signed|auto|void|int32_t)\s+main\s*\(|^main *\(", re.M)
_CPP_MARKER = re.compile(r"^[ \t]*#[ \t]*include\b|\b(?:int|signed)\s+main\s*\(", re.M)
_SOURCE_DIAGNOSTIC = re.compile(r"^main\.cpp:\d+:\d+: (?:fatal )?error: .*", re.M)
_PROBE_SOURCE = "#include <bits/stdc++.h>\nint main() { std::cout << 1; }"

# The compiler's temporary files go to the working directory, which is writable on every executor.
_COMPILER_SCRIPT = f"""\
import binascii, os, sys, zlib
with open("main.cpp", "wb") as file:
    file.write(sys.stdin.buffer.read())
exit_code = os.system("TMPDIR=. LC_ALL=C {COMPILE_COMMAND} -fmax-errors=20 >&2")
if exit_code:
    sys.exit(exit_code >> 8 or 1)
with open("main", "rb") as file:
    sys.stdout.write(binascii.b2a_base64(zlib.compress(file.read(), 1), newline=False).decode())
"""
_LAUNCHER_TEMPLATE = """\
import _signal, binascii, os, resource, zlib
with open(os.open("main", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
    file.write(zlib.decompress(binascii.a2b_base64({binary!r})))
fd = os.open("main", os.O_RDONLY)
os.unlink("main")
hard_limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
soft_limit = {stack_bytes} if hard_limit < 0 else min({stack_bytes}, hard_limit)
resource.setrlimit(resource.RLIMIT_STACK, (soft_limit, hard_limit))
_signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
os.execve(fd, ["main"], os.environ)
"""


class CompilerUnavailableError(InfrastructureError):
    """The executor cannot compile even a correct program."""


class ProgramRunner(Protocol):
    """The method `Executor.run_program`."""

    async def __call__(self, code: str, stdin: str = "", *, timeout: float) -> CommandResult: ...


def is_cpp_program(code: str) -> bool:
    """Return whether `code` defines a C++ `main` function and is not valid Python."""
    if "main" not in code or not (_MAIN_DEFINITION.search(code) and _CPP_MARKER.search(code)):
        return False
    try:
        parse_python(code)
    except PYTHON_PARSE_ERRORS:
        return True
    return False


async def compile_cpp(run_program: ProgramRunner, source: str, timeout: float) -> CommandResult:
    """Compile `source`. If the exit code is 0, `stdout` is a Python script that runs the binary.

    Raises:
        CompilerUnavailableError: g++ is missing, or fails on a correct program too.
    """
    result = await run_program(_COMPILER_SCRIPT, source, timeout=timeout)
    if result.exit_code == 0:
        script = _LAUNCHER_TEMPLATE.format(binary=result.stdout, stack_bytes=STACK_MB << 20)
        return result.replace(stdout=script)
    if not _SOURCE_DIAGNOSTIC.search(result.stderr):
        await check_compiler(run_program)
    return result.replace(stdout="")


async def check_compiler(run_program: ProgramRunner) -> None:
    """Raise `CompilerUnavailableError` unless a correct program compiles."""
    probe = await run_program(_COMPILER_SCRIPT, _PROBE_SOURCE, timeout=_COMPILE_TIMEOUT_SECONDS)
    if probe.exit_code == COMMAND_NOT_FOUND_EXIT_CODE:
        raise CompilerUnavailableError("C++ needs g++, which the executor does not have")
    if probe.exit_code:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.exit_code}"
        raise CompilerUnavailableError(f"g++ fails on a correct program in this executor: {reason}")


async def prepare_solution(run_program: ProgramRunner, code: str, tests: Tests) -> str | Grade:
    """Return the Python code to grade for `code`, or the grade of C++ that does not compile."""
    if tests.code or not tests.io or not is_cpp_program(code):
        return code
    result = await compile_cpp(run_program, code, _COMPILE_TIMEOUT_SECONDS)
    if result.exit_code == 0:
        return result.stdout
    if result.timed_out:
        detail = f"compilation took more than {_COMPILE_TIMEOUT_SECONDS} s"
        return Grade.from_failure("cpu_limit", len(tests.io), detail)
    diagnostic = _SOURCE_DIAGNOSTIC.search(result.stderr)
    detail = diagnostic[0] if diagnostic else result.stderr.strip().rpartition("\n")[2]
    return Grade.from_failure("syntax_error", len(tests.io), truncate_detail(detail))
