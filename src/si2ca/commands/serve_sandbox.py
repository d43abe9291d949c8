"""`si2ca serve sandbox`: run and grade code for verl, slime or any HTTP client."""

from typing import Unpack

from si2ca.commands.keyword_types import ServeSandboxKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.runs.options import Result
from si2ca.core.verifier.pool import get_cpu_count
from si2ca.sandbox_server.options import SandboxServerOptions


class SandboxServerResult(Result):
    """The request counts when the server stopped."""

    completed: int
    rejected: int
    """The requests that got 504 because the queue was full."""


def serve_sandbox(**options: Unpack[ServeSandboxKeywords]) -> SandboxServerResult:
    """Serve `/run_code`, `/v1/ping`, `/verify` and `/reward`, until SIGINT or SIGTERM.

    Args:
        **options: The fields of `SandboxServerOptions`, and `config`, a TOML file of them.

    Returns:
        The numbers of completed and rejected requests.

    Raises:
        BadInput: An option is invalid, or the address cannot be bound or needs a token.
        InfrastructureError: The executor cannot start.
    """
    return run_sync(_run_server(SandboxServerOptions.load(**options)))


async def _run_server(options: SandboxServerOptions) -> SandboxServerResult:
    # Imported here because they load aiohttp, which `--help` does not need.
    from si2ca.core.serving.access import read_token
    from si2ca.core.serving.http_server import serve_until_stopped
    from si2ca.sandbox_server.request_queue import RequestQueue
    from si2ca.sandbox_server.routes import SandboxRoutes

    read_token(options.host)  # Fails before the executor starts.
    async with (
        PluginInstances(options.plugin) as plugins,
        plugins.open_executor(options.executor, workers=options.workers) as executor,
    ):
        await executor.run_program("")  # Fails before the first request.
        worker_count = getattr(executor, "workers", None) or options.workers or get_cpu_count()
        queue = RequestQueue(worker_count, options.max_pending)
        await serve_until_stopped(SandboxRoutes(executor, queue).list_routes(), options)
    return SandboxServerResult(completed=queue.completed_count, rejected=queue.rejected_count)
