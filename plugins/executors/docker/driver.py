"""Client for `driver.sh`: sends jobs and splits the output at each job's delimiter."""

import asyncio
import secrets
import socket
from importlib.resources import files

from si2ca._plugins.executors.docker.attach_stream import AttachStream
from si2ca.core.errors import InfrastructureError

_POLL_INTERVAL_SECONDS = 0.25
_STOP_TIMEOUT_SECONDS = 30
# A delimiter is the secret, followed by the job id (8 hex digits) and the status (3 hex digits).
_SECRET_SIZE = 32
_DELIMITER_SIZE = _SECRET_SIZE + 11
_BACKGROUND_PROCESSES_FLAG = 0x100


class OutputBuffer:
    """Retains the beginning and the end of a stream, `limit` bytes in total."""

    def __init__(self, limit: int) -> None:
        self.data = bytearray()
        self.truncated = False
        self._limit = limit

    def append_chunk(self, data: bytes) -> None:
        self.data += data
        if len(self.data) > 2 * self._limit:
            self.truncate_to_limit()

    def truncate_to_limit(self) -> None:
        if (excess := len(self.data) - self._limit) > 0:
            del self.data[self._limit // 2 : self._limit // 2 + excess]
            self.truncated = True


class ShellJob:
    """One call of a shell function in `driver.sh`. `output` and `statuses` are keyed by fd."""

    def __init__(self, job_id: int, timeout: float, output_limit: int) -> None:
        loop = asyncio.get_running_loop()
        self.job_id = job_id
        self.output_limit = output_limit
        self.deadline = loop.time() + timeout
        self.timed_out = False
        self.output = {1: OutputBuffer(output_limit), 2: OutputBuffer(output_limit)}
        self.statuses: dict[int, int] = {}
        self.completion: asyncio.Future[None] = loop.create_future()

    @property
    def status(self) -> int:
        return self.statuses[1] & ~_BACKGROUND_PROCESSES_FLAG


class ShellDriver:
    """Runs one job at a time in a container whose first process is `/bin/sh`."""

    _stdin: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(self, max_threads: int) -> None:
        self.allows_background = False
        """Whether any job has been allowed to keep its background processes."""
        self._max_threads = max_threads
        self._secret = secrets.token_hex(_SECRET_SIZE // 2).encode()
        self._pending_bytes = {1: b"", 2: b""}
        self._job_lock = asyncio.Lock()
        self._job_count = 0
        self._job: ShellJob | None = None
        self._close_reason = "the container exited unexpectedly"

    async def attach_socket(self, attached_socket: socket.socket) -> None:
        """Attach to the container's shell and send it the function definitions in `driver.sh`."""
        self._stdin = await AttachStream(self._on_output, self._on_eof).attach_socket(
            attached_socket
        )
        script = files(__package__).joinpath("driver.sh").read_bytes()
        self._stdin.write(b"_si2ca_secret=%b\n%b" % (self._secret, script))

    def evaluate_script(self, script: bytes) -> None:
        """Evaluate a trusted script in the driver shell, so that later jobs inherit its effects."""
        self._stdin.write(b"command eval %b </dev/null\n" % _quote_argument(script))

    async def run_job(
        self,
        function: str,
        directory: bytes,
        *arguments: bytes,
        timeout: float,
        output_limit: int,
        keep_background: bool = False,
    ) -> ShellJob:
        """Run `_si2ca_FUNCTION` in `directory` to completion. `arguments` must not contain NUL."""
        quoted_arguments = b" ".join(
            map(_quote_argument, (directory, f"_si2ca_{function}".encode(), *arguments))
        )
        async with self._job_lock:
            if self._stdin.is_closing():
                raise InfrastructureError(self._close_reason)
            self._job_count += 1
            job = self._job = ShellJob(self._job_count, timeout, output_limit)
            if keep_background and not self.allows_background:
                self.allows_background = True
                self._stdin.write(b"_si2ca_max_threads=%d\n" % self._max_threads)
            runner = b"_si2ca_relay_job" if keep_background else b"_si2ca_run_job"
            self._stdin.write(b"_si2ca_start %b %d %b\n" % (runner, job.job_id, quoted_arguments))
            self._schedule_poll(job)
            try:
                await job.completion
            except asyncio.CancelledError:
                self._send_control_command(b"stop", job)
                raise
            finally:
                self._timer.cancel()
                self._job = None
            if keep_background:
                self._send_control_command(b"detach", job)
            elif job.statuses[1] & _BACKGROUND_PROCESSES_FLAG or (
                self.allows_background and function == "run"
            ):
                # Kill and reap the job's background processes, and write a delimiter after their
                # remaining output.
                self._send_control_command(b"stop", job)
        return job

    def kill_all_processes(self) -> None:
        """Kill the current job, which ends with status 137, and all background processes."""
        if not self._stdin.is_closing():
            self._stdin.write(b"_si2ca_kill_all\n")

    def close(self, reason: str = "the workspace is closed") -> None:
        """Close the shell's stdin, which stops the container. Later jobs fail with `reason`."""
        self._close_reason = reason
        self._stdin.abort()

    def _send_control_command(self, command: bytes, job: ShellJob) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(b"_si2ca_%b %d\n" % (command, job.job_id))

    def _schedule_poll(self, job: ShellJob) -> None:
        loop = asyncio.get_running_loop()
        remaining_seconds = _POLL_INTERVAL_SECONDS if job.timed_out else job.deadline - loop.time()
        self._timer = loop.call_later(
            min(remaining_seconds, _POLL_INTERVAL_SECONDS), self._poll_job, job
        )

    def _poll_job(self, job: ShellJob) -> None:
        if job.completion.done():
            return
        now = asyncio.get_running_loop().time()
        if now >= job.deadline:
            if job.timed_out:
                self.close("the container stopped responding")
                return
            job.timed_out, job.deadline = True, now + _STOP_TIMEOUT_SECONDS
        self._send_control_command(b"stop" if job.timed_out else b"poll", job)
        self._schedule_poll(job)

    def _on_output(self, fd: int, data: bytes) -> None:
        data = self._pending_bytes[fd] + data
        while 0 <= (start := data.find(self._secret)) <= len(data) - _DELIMITER_SIZE:
            self._on_text(fd, data[:start])
            digits = data[start + _SECRET_SIZE : start + _DELIMITER_SIZE]
            self._on_delimiter(fd, *divmod(int(digits, 16), 0x1000))
            data = data[start + _DELIMITER_SIZE :]
        # The last bytes may be the beginning of a delimiter.
        self._on_text(fd, data[:-_DELIMITER_SIZE])
        self._pending_bytes[fd] = data[-_DELIMITER_SIZE:]

    def _on_text(self, fd: int, text: bytes) -> None:
        if text and self._job and fd not in self._job.statuses:
            self._job.output[fd].append_chunk(text)

    def _on_delimiter(self, fd: int, job_id: int, status: int) -> None:
        job = self._job
        if job is None or job.completion.done() or fd in job.statuses:
            return
        if job_id != job.job_id:  # The buffered output belongs to an earlier job.
            job.output[fd] = OutputBuffer(job.output_limit)
            return
        job.output[fd].truncate_to_limit()
        job.statuses[fd] = status
        if len(job.statuses) == 2:
            job.completion.set_result(None)

    def _on_eof(self) -> None:
        if self._job and not self._job.completion.done():
            self._job.completion.set_exception(InfrastructureError(self._close_reason))


def _quote_argument(argument: bytes) -> bytes:
    return b"'" + argument.replace(b"'", b"'\\''") + b"'"
