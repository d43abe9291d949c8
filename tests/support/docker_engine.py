"""Fixtures for tests that need the engine and the images of `.ci/docker-engine`."""

import os
import uuid

import pytest


def _skip_or_fail(reason):
    reason += ': run `eval "$(.ci/docker-engine start)"` as root'
    if os.environ.get("SI2CA_REQUIRE_DOCKER") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def docker_client():
    """Yield a Docker SDK client for DOCKER_HOST. The machine's default engine is never used."""
    if not os.environ.get("DOCKER_HOST"):
        _skip_or_fail("DOCKER_HOST is not set")
    import docker

    try:
        client = docker.from_env()
    except docker.errors.DockerException:
        _skip_or_fail("cannot connect to Docker at DOCKER_HOST")
    yield client
    client.close()


def _require_image(client, name):
    if not client.api.images(name):
        _skip_or_fail(f"the Docker engine lacks the image {name}")
    return name


@pytest.fixture(scope="session")
def docker_image(docker_client):
    """The name of an image with bash, python, pytest and git."""
    return _require_image(docker_client, "si2ca-test:python")


@pytest.fixture(scope="session")
def shell_image(docker_client):
    """The name of an image whose only program is a POSIX /bin/sh."""
    return _require_image(docker_client, "si2ca-test:shell")


@pytest.fixture(scope="session")
def derive_image(docker_client):
    """Yield a function that builds an image from `base`, Dockerfile lines and a shell script."""
    image_names = []

    def build_image(base, *dockerfile_lines, script=None):
        container = docker_client.containers.create(
            base, ["/bin/sh", "-ec", script or ":"], network_mode="none"
        )
        try:
            if script:
                container.start()
                assert container.wait()["StatusCode"] == 0, container.logs()
            image_names.append(f"si2ca-test:{uuid.uuid4().hex}")
            container.commit(*image_names[-1].split(":"), changes=list(dockerfile_lines))
        finally:
            container.remove(force=True)
        return image_names[-1]

    yield build_image
    for name in image_names:
        docker_client.images.remove(name, force=True)
