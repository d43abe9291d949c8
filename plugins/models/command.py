"""The `command` model: a non-interactive program used as a language model."""

import asyncio
import hashlib
import os
import re
import shlex
import shutil
import signal
import tempfile
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from pydantic import Field

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.interfaces.fingerprint import Fingerprint, fingerprint_weights
from si2ca.core.interfaces.model import Message, Model, Reply, Request
from si2ca.core.interfaces.plugin import to_absolute_path
from si2ca.core.interfaces.usage import Usage
from si2ca.core.text.templates import render_prompt

_MAX_ATTEMPTS = 3
_MAX_REPLY_BYTES = 16 << 20
_BYTES_PER_TOKEN = 4
_MAX_HASHED_BYTES = 64 << 20
_INPUT_FILE_PATTERN = re.compile(
    r"\.(py|sh|[cm]?js|ts|rb|pl|jar|toml|ya?ml|json|md|jinja|gguf|safetensors)$", re.IGNORECASE
)
_OUTPUT_FLAG_PATTERN = re.compile(r"-o$|--[\w-]*(log|out)")


class CommandModel(Model):
    """A program that reads the prompt on standard input and prints its reply."""

    main_option = "command"
    operational = frozenset({"timeout"})

    command: str = Field(
        description="Command line. The argument {prompt} is replaced by the prompt."
    )
    timeout: float = Field(600, gt=0, description="Timeout in seconds for one reply.")

    @cached_property
    def _argv(self) -> list[str]:
        # The path must be absolute: the program runs in an empty directory, so that a coding agent
        # cannot find the tests.
        program, *arguments = self._get_absolute_argv()
        if (executable := shutil.which(program)) is None:
            raise BadInput(f"command: no such program: {program}")
        return [os.path.abspath(executable), *arguments]

    def _get_absolute_argv(self) -> list[str]:
        try:
            program, *arguments = shlex.split(self.command)
        except ValueError as error:
            raise BadInput(f"command: cannot parse {self.command!r}: {error}") from None
        absolute_arguments = (
            str(to_absolute_path(argument)) if os.path.isfile(argument) else argument
            for argument in arguments
        )
        return [
            str(to_absolute_path(program)) if os.sep in program else program,
            *absolute_arguments,
        ]

    def get_absolute_path_options(self) -> dict[str, object]:
        return {"command": shlex.join(self._get_absolute_argv())}

    @property
    def requires_request_per_sample(self) -> bool:
        return True

    async def fetch_fingerprint(self) -> Fingerprint:
        return await asyncio.to_thread(self._hash_program_files)

    def _hash_program_files(self) -> Fingerprint:
        """Hash the program, and the arguments that are scripts, configuration files or weights.

        Other arguments are omitted, because the program may write to them.
        """
        executable = self._argv[0]
        inputs = [
            argument
            for flag, argument in pairwise(self._argv)
            if not _OUTPUT_FLAG_PATTERN.match(flag)
        ]
        files = list(filter(os.path.isfile, inputs))
        # A binary's first file is the program, and an upgrade of its interpreter is not a change.
        program = files.pop(0) if files and _read_head(executable, 2) != b"#!" else executable
        hashes: Fingerprint = {}
        for file in (program, *filter(_INPUT_FILE_PATTERN.search, files)):
            name, digest = Path(file).name, hashlib.sha256(_read_head(file, _MAX_HASHED_BYTES))
            hashes[f"{name} ({len(hashes)})" if name in hashes else name] = (
                f"sha256:{digest.hexdigest()[:16]} ({os.path.getsize(file)} bytes)"
            )
        return hashes | fingerprint_weights(filter(os.path.exists, inputs))

    async def generate(self, request: Request, draws: range) -> list[Reply]:
        prompt = render_prompt(
            "si2ca._plugins.models", "conversation", messages=request.messages
        ).strip()
        for remaining_attempts in reversed(range(_MAX_ATTEMPTS)):
            try:
                text = await self._run_command(prompt)
                break
            except InfrastructureError:
                if not remaining_attempts:
                    raise
                await asyncio.sleep(0.5 * (_MAX_ATTEMPTS - remaining_attempts))
        usage = Usage(prompt=_estimate_tokens(prompt), generated=_estimate_tokens(text))
        message = Message(role="assistant", content=text)
        return [Reply(message=message, usage=usage, shares_prompt=False)]

    async def _run_command(self, prompt: str) -> str:
        argv = [
            prompt.replace("\0", "") if argument == "{prompt}" else argument
            for argument in self._argv
        ]
        program_name = Path(argv[0]).name
        with (
            tempfile.TemporaryDirectory(prefix="si2ca-") as directory,
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            os.pwrite(stdin.fileno(), b"" if "{prompt}" in self._argv else prompt.encode(), 0)
            try:
                process = await asyncio.create_subprocess_exec(
                    *argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=directory,
                    start_new_session=True,  # uvloop rejects `process_group`.
                )
            except OSError as error:
                raise InfrastructureError(
                    f"{program_name} failed to start: {error.strerror}"
                ) from None
            try:
                await asyncio.wait_for(process.wait(), self.timeout)
            except TimeoutError:
                raise InfrastructureError(
                    f"{program_name} timed out: no reply within timeout={self.timeout:g} seconds"
                ) from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            reply, stderr_text = (
                os.pread(file.fileno(), _MAX_REPLY_BYTES, 0).decode(errors="replace").strip()
                for file in (stdout, stderr)
            )
        if process.returncode or not reply:
            reason = (
                f"exited with status {process.returncode}"
                if process.returncode
                else "printed nothing"
            )
            raise InfrastructureError(f"{program_name} {reason}: {stderr_text[-500:]}")
        return reply


def _read_head(path: str, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of a file, or none if it is only executable."""
    with suppress(PermissionError), open(path, "rb") as file:
        return file.read(byte_count)
    return b""


def _estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // _BYTES_PER_TOKEN)
