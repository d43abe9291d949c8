"""The options of `si2ca serve sandbox`."""

from pydantic import Field

from si2ca.core.serving.options import ServerOptions


class SandboxServerOptions(ServerOptions):
    """The executor, and how many requests it runs and queues."""

    executor: str = Field("subprocess", description="The executor that runs untrusted code.")
    workers: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Number of requests that run concurrently (default: one per CPU core).",
    )
    max_pending: int = Field(
        4096,
        ge=1,
        description="Maximum queued and running requests. Others get 504, which verl retries.",
    )
