"""Tasks in Harbor's format: a container, an instruction and a test script."""

from si2ca._plugins.tasks.harbor.source import Harbor

__all__ = ["Harbor"]
