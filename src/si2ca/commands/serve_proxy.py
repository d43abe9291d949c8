"""`si2ca serve proxy`: give an external agent self-judgement, and record its episodes."""

from pathlib import Path
from typing import Unpack

from si2ca.commands.keyword_types import ServeProxyKeywords
from si2ca.core.blocking import run_sync
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.summary import Summary
from si2ca.core.runs.options import Result
from si2ca.proxy.options import ProxyOptions


class ProxyResult(Summary, Result):
    """The statistics of the run directory when the proxy stopped."""

    spent: dict[str, Usage]
    """The actual cost of the run, by purpose."""
    out: Path


def serve_proxy(**options: Unpack[ServeProxyKeywords]) -> ProxyResult:
    """Serve OpenAI's Chat Completions and Anthropic's Messages, until SIGINT or SIGTERM.

    For each request, the strategy decides how many candidates to sample, and the agent receives
    the one that the judge selects.

    Args:
        **options: The fields of `ProxyOptions`, and `config`, a TOML file such as `best.toml`.

    Returns:
        The episode counts, the cost and the run directory.

    Raises:
        BadInput: An option is invalid or conflicts with the run directory, or the address cannot
            be bound or needs a token.
    """
    return run_sync(_run_proxy(ProxyOptions.load(**options)))


async def _run_proxy(options: ProxyOptions) -> ProxyResult:
    # Imported here because they load aiohttp, which `--help` does not need.
    from si2ca.core.serving.access import read_token
    from si2ca.core.serving.http_server import serve_until_stopped
    from si2ca.proxy.routes import ProxyRoutes, format_error
    from si2ca.proxy.service import open_proxy_service

    read_token(options.host)  # Fails before the run directory is created.
    async with open_proxy_service(options) as service:
        await serve_until_stopped(ProxyRoutes(service).list_routes(), options, format_error)
        return ProxyResult.from_outcomes(
            service.store.outcomes(), spent=service.ledger.spent, out=service.store.directory
        )
