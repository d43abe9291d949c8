"""Runs a script without tests, and returns its output."""

from __future__ import annotations

import signal
from typing import Any

from si2ca.core.verifier.job_runner import JobRunner, SolutionCode
from si2ca.core.verifier.processes import TIMEOUT_EXIT_CODE
from si2ca.core.verifier.verdicts import VerdictError


def run_script(
    runner: JobRunner, code: SolutionCode | VerdictError, request: dict[str, Any]
) -> dict[str, Any]:
    """Run `code`, which is compiled from `request`, and return the fields of a `CommandResult`."""
    if isinstance(code, VerdictError):
        return {"exit_code": 1, "stdout": "", "stderr": f"{code.detail}\n"}
    timeout, max_memory_mb = request["timeout"], runner.limits["memory_mb"]
    memory_mb = min(request["memory_mb"] or max_memory_mb, max_memory_mb)
    with runner.override_limits(cpu_seconds=timeout, wall_seconds=timeout, memory_mb=memory_mb):
        runner.start_job(code, request["code"], request["stdin"].encode("utf-8", "replace"))
        exit_code = runner.wait_for_exit()
        failure = runner.failure
    stdout, stderr = (runner.read_output(fd).decode("utf-8", "replace") for fd in (1, 2))
    if "import statistics" in request["code"]:
        runner.preload_script_modules()
    result = {"exit_code": exit_code if exit_code >= 0 else 128 - exit_code, "stdout": stdout}
    if failure is None:
        return {**result, "stderr": stderr}
    timed_out = failure.verdict in ("cpu_limit", "wall_limit")
    return {
        **result,
        "exit_code": TIMEOUT_EXIT_CODE if timed_out else 128 + signal.SIGKILL,
        "stderr": stderr if timed_out else f"{stderr}\nKilled: {failure.detail}\n",
        "timed_out": timed_out,
        "truncated": failure.verdict == "output_limit",
    }
