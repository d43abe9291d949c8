"""Docker-specific grading behavior that the executor conformance suite does not cover."""

import pytest

from si2ca import Sandbox
from si2ca._plugins.executors.docker.pytest_image import make_pytest_build
from si2ca.core.errors import InfrastructureError

DOUBLE_SOLUTION = "def double(n): return 2 * n"
WRITE_PROBE_SOLUTION = """
import os

def find_writable_directories():
    written = []
    mount_points = [line.split()[1] for line in open("/proc/mounts")]
    for directory in mount_points + ["/var/tmp", "/run/lock"]:
        try:
            open(os.path.join(directory, "note"), "x").close()
            written.append(directory)
        except OSError:
            pass
    return sorted(set(written))
"""


@pytest.fixture(scope="module")
def image(docker_image, derive_image):
    lines = "USER 1234", 'ENTRYPOINT ["/bin/false"]', "VOLUME /var/tmp", "WORKDIR /root"
    return derive_image(docker_image, *lines)


@pytest.fixture(scope="module")
def sandbox(image):
    with Sandbox("docker", image=image, workers=1) as sandbox:
        yield sandbox


def list_container_ids(docker_client, image):
    return [
        container["Id"] for container in docker_client.api.containers(filters={"ancestor": image})
    ]


def test_one_container_is_reused_across_jobs(sandbox, docker_client, image):
    assert (
        sandbox.verify(DOUBLE_SOLUTION, ["assert double(2) == 4", "assert double(2) == 5"]).fraction
        == 0.5
    )
    container_ids = list_container_ids(docker_client, image)
    assert sandbox.verify("print(input()[::-1])", [("ab", "ba")]).passed
    assert list_container_ids(docker_client, image) == container_ids


def test_a_solution_can_write_only_to_directories_that_are_reset_between_jobs(sandbox):
    for _ in range(2):
        grade = sandbox.verify(
            WRITE_PROBE_SOLUTION, ["assert find_writable_directories() == ['/dev/shm', '/tmp']"]
        )
        assert grade.passed, grade


def test_a_solution_inherits_no_capabilities_from_the_verifier(sandbox):
    code = "def status(): return open('/proc/self/status').read()"
    tests = [f"assert 'Cap{kind}:\\t{0:016}' in status()" for kind in ("Prm", "Eff", "Amb")]
    assert sandbox.verify(code, [*tests, "assert 'NoNewPrivs:\\t1' in status()"]).passed


def test_a_verifier_killed_while_idle_is_restarted(sandbox, docker_client, image):
    sandbox.verify(DOUBLE_SOLUTION, ["assert double(1) == 2"])
    docker_client.api.kill(*list_container_ids(docker_client, image))
    assert sandbox.verify(DOUBLE_SOLUTION, ["assert double(1) == 2"]).passed


def test_an_image_without_python_is_an_error_and_not_a_failed_grade(shell_image):
    sandbox = Sandbox("docker", image=shell_image)
    with sandbox, pytest.raises(InfrastructureError, match=f"{shell_image}: neither python3 nor"):
        sandbox.verify(DOUBLE_SOLUTION, ["assert double(1) == 2"])


def test_tests_that_need_pytest_are_graded_in_an_image_without_it(
    docker_image, derive_image, docker_client
):
    image = derive_image(docker_image, "USER 1234", script="rm -r /usr/lib/python3/dist-packages")
    tests = "def test_double(tmp_path):\n    assert double(2) == 4"
    with Sandbox("docker", image=image, workers=1) as sandbox:
        grades = sandbox.verify_many([(DOUBLE_SOLUTION, tests), ("double = abs", tests)])
        assert [(grade.runner, grade.verdict) for grade in grades] == [
            ("pytest", "passed"),
            ("pytest", "wrong_answer"),
        ]
    built_image = docker_client.images.get(f"si2ca-built:{make_pytest_build(image).context_hash}")
    built_image.remove(force=True)
