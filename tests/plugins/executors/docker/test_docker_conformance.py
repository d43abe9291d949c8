import pytest

from si2ca._plugins.executors.docker import DockerExecutor
from si2ca.core.conformance import ExecutorConformance


class TestDocker(ExecutorConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls, docker_image):
        return DockerExecutor(image=docker_image, **cls.limits)
