"""SandboxFusion's `/run_code`: its request, its response, and how each language is run."""

import asyncio
import base64
import time
from collections import OrderedDict
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from si2ca.core.grading import CommandResult
from si2ca.core.interfaces.executor import PYTHON_COMMAND, Executor, Workspace
from si2ca.core.serving.access import HttpError
from si2ca.core.values import compute_hash
from si2ca.core.verifier import cpp
from si2ca.sandbox_server.supervised_command import run_supervised_command

_MAX_CACHED_BINARIES = 128
_MAX_FETCHED_BYTES = 256 << 20
_RESERVED_PREFIX = ".si2ca-"
_STDIN_FILE = f"{_RESERVED_PREFIX}stdin"
_FILES_AND_COMMANDS = {
    "python": ("si2ca_main.py", f"exec {PYTHON_COMMAND} si2ca_main.py"),
    "pytest": ("si2ca_main.py", f"exec {PYTHON_COMMAND} -m pytest si2ca_main.py"),
    "bash": ("si2ca_main.sh", "exec bash si2ca_main.sh"),
    "cpp": ("main.cpp", f"ulimit -S -s {cpp.STACK_MB << 10} 2>/dev/null; exec ./main"),
}


def _check_relative_path(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts or "\0" in path:
        raise ValueError(f"{path!r} is not a relative path inside the workspace")
    if parts[0].startswith(_RESERVED_PREFIX):
        raise ValueError(f"{path!r} starts with {_RESERVED_PREFIX}, which the server reserves")
    return path


def _decode_base64(content: object) -> object:
    if not isinstance(content, str):
        return content
    try:
        # Without `validate`, other characters are dropped, which silently changes the content.
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"not Base64: {error}") from None


_RelativePath = Annotated[str, AfterValidator(_check_relative_path)]


class RunCodeRequest(BaseModel):
    """A program, its input and its limits. Unknown fields are ignored, as in SandboxFusion."""

    code: str
    language: Literal["python", "cpp", "bash", "pytest"]
    stdin: str | None = None
    compile_timeout: float = Field(10, gt=0, le=3600)
    run_timeout: float = Field(10, gt=0, le=3600)
    memory_limit_mb: int | None = Field(
        -1, validation_alias=AliasChoices("memory_limit_MB", "memory_limit_mb")
    )
    files: dict[_RelativePath, Annotated[bytes | None, BeforeValidator(_decode_base64)]] = {}
    fetch_files: list[_RelativePath] = []

    @property
    def memory_mb(self) -> int | None:
        """The memory limit, or None for the executor's."""
        return max(self.memory_limit_mb or 0, 0) or None

    @property
    def source(self) -> str:
        """`code` as a source file. Unlike the other languages, bash rejects a BOM and CRLF."""
        if self.language != "bash":
            return self.code
        has_only_crlf = self.code.count("\n") == self.code.count("\r\n")
        source = self.code.removeprefix("\ufeff")
        return source.replace("\r\n", "\n") if has_only_crlf else source


def make_response(status: str, **fields: object) -> dict[str, Any]:
    """Return a response with every field of the protocol."""
    defaults: dict[str, Any] = {
        "message": "",
        "compile_result": None,
        "run_result": None,
        "files": {},
    }
    return {"status": status, **defaults, "executor_pod_name": None, **fields}


def make_error_response(message: str) -> dict[str, Any]:
    """Return the response for a failure of the sandbox, not of the program."""
    return make_response("SandboxError", message=message)


class CodeRunner:
    """Runs requests on an executor. verl sends one request per test, so binaries are cached."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._compilations: OrderedDict[str, asyncio.Task[dict[str, Any]]] = OrderedDict()

    async def run_request(self, request: RunCodeRequest) -> dict[str, Any]:
        """Return the response to `request`.

        Raises:
            HttpError: A file of the request cannot be written, or the fetched files are too large.
            InfrastructureError: The executor failed, or lacks the language's compiler.
        """
        if request.files or request.fetch_files or request.language in ("bash", "pytest"):
            workspace = await self._executor.open()
            try:
                return await self._run_in_workspace(request, workspace)
            finally:
                await workspace.close()
        script, compile_result = request.code, None
        if request.language == "cpp":
            compile_result = await self._get_compilation(request)
            if compile_result["return_code"] != 0:
                return _combine_results(compile_result, None)
            script, compile_result = compile_result["stdout"], compile_result | {"stdout": ""}
        run = self._executor.run_program(
            script,
            request.stdin or "",
            timeout=request.run_timeout,
            memory_mb=request.memory_mb,
        )
        return _combine_results(compile_result, await _measure_step(run))

    async def _get_compilation(self, request: RunCodeRequest) -> dict[str, Any]:
        key = compute_hash(request.code, request.compile_timeout)
        if key not in self._compilations:
            step = cpp.compile_cpp(
                self._executor.run_program, request.code, request.compile_timeout
            )
            self._compilations[key] = asyncio.create_task(_measure_step(step))
            if len(self._compilations) > _MAX_CACHED_BINARIES:
                self._compilations.popitem(last=False)
        self._compilations.move_to_end(key)
        try:
            return await asyncio.shield(self._compilations[key])
        except Exception:
            self._compilations.pop(key, None)
            raise

    async def _run_in_workspace(
        self, request: RunCodeRequest, workspace: Workspace
    ) -> dict[str, Any]:
        filename, command = _FILES_AND_COMMANDS[request.language]
        inputs = {filename: request.source.encode(), _STDIN_FILE: (request.stdin or "").encode()}
        for path, content in (request.files | inputs).items():
            try:
                if content is not None:
                    await workspace.write(path, content)
            except OSError as error:
                raise HttpError(400, f"files: cannot write {path!r}: {error.strerror}") from None
        compile_result = run_result = None
        if request.language == "cpp":
            step = run_supervised_command(workspace, cpp.COMPILE_COMMAND, request.compile_timeout)
            compile_result = await _measure_step(step)
        if compile_result and compile_result["return_code"] != 0:
            await cpp.check_compiler(self._executor.run_program)
        else:
            step = run_supervised_command(
                workspace, f"{command} <{_STDIN_FILE}", request.run_timeout, request.memory_mb
            )
            run_result = await _measure_step(step)
            if request.language == "pytest" and "No module named pytest" in run_result["stderr"]:
                return make_error_response("the executor does not have pytest")
        files = await _fetch_files(workspace, request.fetch_files)
        return _combine_results(compile_result, run_result) | {"files": files}


async def _fetch_files(workspace: Workspace, paths: list[str]) -> dict[str, str]:
    """Return each readable file in Base64. Reading is confined like the program's own reading."""
    files, total_bytes = {}, 0
    for path in dict.fromkeys(paths):
        with suppress(OSError):
            content = await workspace.read(path)
            if (total_bytes := total_bytes + len(content)) > _MAX_FETCHED_BYTES:
                raise HttpError(413, f"fetch_files: over {_MAX_FETCHED_BYTES >> 20} MiB in total")
            files[path] = base64.b64encode(content).decode()
    return files


async def _measure_step(step: Awaitable[CommandResult]) -> dict[str, Any]:
    start_time = time.monotonic()
    result = await step
    return {
        "status": "TimeLimitExceeded" if result.timed_out else "Finished",
        "execution_time": time.monotonic() - start_time,
        "return_code": None if result.timed_out else result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
    }


def _combine_results(
    compile_result: dict[str, Any] | None, run_result: dict[str, Any] | None
) -> dict[str, Any]:
    status = "Success" if run_result and run_result["return_code"] == 0 else "Failed"
    return make_response(status, compile_result=compile_result, run_result=run_result)
