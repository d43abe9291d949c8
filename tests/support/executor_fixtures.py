"""Fixtures that run a coroutine on the subprocess executor, the Docker executor, or both."""

import asyncio

import pytest

from si2ca._plugins.executors.docker.executor import DockerExecutor
from si2ca._plugins.executors.subprocess import SubprocessExecutor


def _provide_runner(executor):
    with asyncio.Runner() as runner:
        yield lambda make_coroutine: runner.run(make_coroutine(executor))
        runner.run(executor.close())


@pytest.fixture(scope="module")
def run_in_subprocess():
    """`run_in_subprocess(lambda executor: coroutine)` runs it on the subprocess executor."""
    yield from _provide_runner(SubprocessExecutor())


@pytest.fixture(scope="module")
def run_in_docker(docker_image):
    """Like `run_in_subprocess`, with the Docker executor."""
    yield from _provide_runner(DockerExecutor(image=docker_image))


@pytest.fixture(params=["run_in_subprocess", "run_in_docker"])
def run_in_each_executor(request):
    return request.getfixturevalue(request.param)
