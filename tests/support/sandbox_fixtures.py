"""Sandboxes that are shared by the whole test session."""

import pytest

from si2ca import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox(cpu_seconds=5) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def strict_sandbox():
    """A sandbox with one worker and low limits, so that tests exceed them quickly."""
    options = {"cpu_seconds": 0.15, "wall_seconds": 0.3, "memory_mb": 64, "processes": 16}
    with Sandbox(**options, file_size_mb=2, output_mb=1, disk_mb=8, workers=1) as sandbox:
        yield sandbox
