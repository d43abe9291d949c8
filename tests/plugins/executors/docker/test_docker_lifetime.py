"""Container life cycle: image pulls, engine failures, and cleanup after the owner is killed."""

import asyncio
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
import tarfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import pytest

from si2ca import Sandbox
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.lifecycle import closing

BUSY_LOOP = "while :; do :; done"
OWNER_SCRIPT = """
import asyncio, os, sys, time, docker
from si2ca._plugins.executors.docker import DockerExecutor

def report_ready_and_sleep(*_):
    print(flush=True)
    time.sleep(300)

async def main(image, phase):
    if phase == "before start":
        docker.APIClient.start = report_ready_and_sleep
    workspace = await DockerExecutor(image=image).open()
    if phase == "forked" and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    if phase == "in a command":
        command = asyncio.create_task(workspace.run("kill -STOP -1 $$", timeout=300))
        await asyncio.sleep(0.05)
    report_ready_and_sleep()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def image(shell_image, derive_image):
    """A unique image, so that filtering by it lists only this module's containers."""
    return derive_image(shell_image)


@pytest.fixture
def list_containers(docker_client, image):
    return partial(docker_client.api.containers, all=True, filters={"ancestor": image})


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def get_child_pids(pid):
    return {
        int(child)
        for listing in Path(f"/proc/{pid}/task").glob("*/children")
        for child in listing.read_text().split()
    }


@pytest.mark.parametrize("phase", ["in a command", "before start", "forked"])
def test_containers_are_removed_after_their_owner_is_killed(image, list_containers, phase):
    command = [sys.executable, "-c", OWNER_SCRIPT, image, phase]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline()
            (container,) = list_containers()
            assert "si2ca.owner" in container["Labels"]
            if phase == "in a command":  # Kill the reaper too, as `pkill -9 python` would.
                for child in get_child_pids(owner.pid):
                    os.kill(child, signal.SIGKILL)
        finally:
            owner.kill()
        assert wait_until(lambda: not list_containers())


def test_an_unclosed_sandbox_is_removed_silently_at_exit(image, list_containers):
    script = f"import si2ca; sandbox = si2ca.Sandbox('docker:{image}'); sandbox.run('true')"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr, list_containers()) == (0, "", [])


def test_closing_leaves_no_container_process_or_descriptor(image, list_containers):
    async def run_test():
        initial_resources = get_child_pids(os.getpid()), set(os.listdir("/proc/self/fd"))
        async with closing(DockerExecutor(image=image)) as executor:
            first, _ = await asyncio.gather(executor.open(), executor.open())
            await first.close()
            await first.close()
            assert len(list_containers()) == 1
            canceled_open = asyncio.create_task(executor.open())
            await asyncio.sleep(0.01)
            canceled_open.cancel()
        assert not list_containers()
        assert get_child_pids(os.getpid()) <= initial_resources[0]
        for _ in range(1000):
            if set(os.listdir("/proc/self/fd")) <= initial_resources[1]:
                return
            await asyncio.sleep(0.01)
        pytest.fail("a file descriptor was leaked")

    list_containers()  # Open the test client's connection before counting file descriptors.
    asyncio.run(run_test())


def test_a_killed_container_raises_an_infrastructure_error_immediately(
    docker_client, image, list_containers
):
    async def run_test():
        async with closing(DockerExecutor(image=image)) as executor:
            workspace = await executor.open()
            running = asyncio.create_task(workspace.run(BUSY_LOOP, timeout=3600))
            await asyncio.to_thread(docker_client.api.kill, list_containers()[0]["Id"])
            for call in (running, workspace.run("true"), workspace.read("a")):
                with pytest.raises(InfrastructureError, match="the container exited unexpectedly"):
                    await call
            await workspace.close()

    asyncio.run(run_test())


def test_a_canceled_command_is_killed_and_its_output_discarded(image):
    async def run_test():
        async with closing(DockerExecutor(image=image)) as executor:
            workspace = await executor.open()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(workspace.run("while :; do echo old; done"), 0.05)
            results = await asyncio.gather(*(workspace.run(f"echo {n}") for n in range(5)))
            assert [result.stdout for result in results] == [f"{n}\n" for n in range(5)]

    asyncio.run(run_test())


def test_a_missing_engine_raises_a_one_line_error(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(InfrastructureError) as caught, Sandbox("docker") as sandbox:
        sandbox.run("true")
    assert str(caught.value) == (
        f"cannot connect to Docker at unix://{tmp_path}/absent; start the engine "
        "or set DOCKER_HOST (No such file or directory)"
    )


class ImageRegistryHandler(SimpleHTTPRequestHandler):
    """A minimal image registry that serves files from a directory."""

    extensions_map = {"": "application/vnd.oci.image.manifest.v1+json"}

    def log_message(self, *_):
        pass


@pytest.fixture
def registry_address(docker_client, shell_image, tmp_path):
    """The address of a loopback registry that serves the image `shell`."""
    with tarfile.open(fileobj=BytesIO(b"".join(docker_client.api.get_image(shell_image)))) as saved:
        (index,) = json.load(saved.extractfile("manifest.json"))
        config, layer = (saved.extractfile(n).read() for n in (index["Config"], *index["Layers"]))
    # Give the image an id of its own.
    config = json.dumps(json.loads(config) | {"author": str(tmp_path)}).encode()

    def write_blob(directory, kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        (tmp_path / "v2/shell" / directory).mkdir(parents=True, exist_ok=True)
        (tmp_path / "v2/shell" / directory / digest).write_bytes(data)
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "config": write_blob("blobs", "config.v1+json", config),
        "layers": [write_blob("blobs", "layer.v1.tar+gzip", gzip.compress(layer, 1))],
    }
    digest = write_blob("manifests", "manifest.v1+json", json.dumps(manifest).encode())["digest"]
    (tmp_path / "v2/shell/manifests/latest").symlink_to(digest)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(ImageRegistryHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_absent_image_is_pulled(docker_client, registry_address):
    name = f"{registry_address}/shell"
    with Sandbox("docker", image=name) as sandbox:
        assert sandbox.run("echo pulled").stdout == "pulled\n"
    # A later executor recognizes the image as pulled, and removes it only once it is unused.
    assert docker_client.api.images(name)
    with Sandbox("docker", image=name, image_cache_gb=0) as sandbox:
        sandbox.run("true")
        with Sandbox("docker", image=name, image_cache_gb=0) as second_sandbox:
            second_sandbox.run("true")
        assert docker_client.api.images(name)
    assert not docker_client.api.images(name)


def test_an_image_that_was_not_pulled_is_never_removed(docker_client, image):
    with Sandbox("docker", image=image, image_cache_gb=0) as sandbox:
        sandbox.run("true")
    assert docker_client.images.get(image).tags == [image]


def test_snapshots_of_forks_are_shared_and_removed(docker_client, image, list_containers):
    with Sandbox("docker", image=image) as parent:
        parent.run("true")
        label = "si2ca.owner=" + list_containers()[0]["Labels"]["si2ca.owner"]
        list_snapshots = partial(docker_client.api.images, all=True, filters={"label": label})
        with parent.fork(), parent.fork():
            assert len(list_snapshots()) == 1
        parent.write("file", b"text")
        child = parent.fork()
        assert len(list_snapshots()) == 1
    with child:
        assert child.read("file") == b"text"
    assert not list_snapshots()


def test_writes_fail_past_the_disk_limit_until_files_are_deleted(docker_image):
    with Sandbox("docker", image=docker_image, disk_mb=4) as sandbox:
        fill = "for n in $(seq 999); do head -c 1M /dev/zero >big$n; sleep 0.05; done"
        result = sandbox.run(fill)
        assert result.exit_code == 137 and "disk_mb=4" in result.stderr
        assert sandbox.run("echo text >small").exit_code != 0
        with pytest.raises(OSError, match="disk_mb=4"):
            sandbox.write("small", b"text")
        sandbox.run("rm big*")
        assert sandbox.run("echo text >small").exit_code == 0


def test_a_failed_pull_raises_a_one_line_error(registry_address):
    image = f"{registry_address}/absent"
    with pytest.raises(InfrastructureError) as caught, Sandbox("docker", image=image) as sandbox:
        sandbox.run("true")
    assert str(caught.value).startswith(f"the Docker image {image} is not on the engine")
    assert "\n" not in str(caught.value)
