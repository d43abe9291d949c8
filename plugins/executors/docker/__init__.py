"""The executor that runs code in Docker containers."""

from si2ca._plugins.executors.docker.executor import DockerExecutor

__all__ = ["DockerExecutor"]
