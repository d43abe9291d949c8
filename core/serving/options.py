"""The options of every server. This module does not import aiohttp, so `--help` stays fast."""

from pydantic import Field

from si2ca.core.runs.options import Options

TOKEN_VARIABLE = "SI2CA_SERVER_TOKEN"
"""The environment variable with the token that clients must send."""


class ServerOptions(Options):
    """Where a server listens, and how large a request may be."""

    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description=f"The address to listen on. Any but loopback needs ${TOKEN_VARIABLE}.",
    )
    port: int = Field(8080, ge=0, le=65535, description="The port; 0 selects a free one.")
    max_body_mb: int = Field(64, ge=1, description="Maximum size of a request body, in MiB.")
