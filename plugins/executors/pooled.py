"""The base class of the built-in executors."""

from typing import ClassVar

from pydantic import Field

from si2ca.core.grading import Limits
from si2ca.core.interfaces.executor import Executor


class PooledExecutor(Executor, Limits):
    """An executor that grades solutions on a `VerifierPool`."""

    calls_per_job_slot: ClassVar[int] = 32

    workers: int | None = Field(
        None, ge=1, description="Maximum concurrent verifications (default: the CPU count)."
    )

    @property
    def max_concurrent_jobs(self) -> int:
        from si2ca.core.verifier.pool import get_cpu_count

        return self.workers or get_cpu_count()
