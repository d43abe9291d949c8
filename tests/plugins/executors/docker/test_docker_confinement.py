"""Container isolation, resource limits, and the settings inherited from the image."""

import asyncio
import json
import socket

import pytest

from si2ca import Sandbox
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.lifecycle import closing


@pytest.fixture(scope="module")
def sandbox(docker_image):
    with Sandbox(f"docker:image={docker_image},memory_mb=64,output_mb=1,file_size_mb=2") as sandbox:
        yield sandbox


def test_code_has_no_capabilities_and_cannot_gain_any(sandbox):
    status = dict(
        line.split(":\t") for line in sandbox.run("cat /proc/self/status").stdout.splitlines()
    )
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert status["NoNewPrivs"] == "1"


def test_code_has_only_a_private_loopback_interface(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        assert "refused" in sandbox.run(f"echo >/dev/tcp/localhost/{port}").stderr
    assert len(sandbox.run("cat /proc/net/route").stdout.splitlines()) <= 1


def test_host_variables_and_proxy_passwords_are_not_inherited(docker_image, tmp_path, monkeypatch):
    proxies = {"default": {"httpProxy": "http://user:hunter2@127.0.0.1:1"}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    with Sandbox("docker", image=docker_image) as sandbox:
        variables = sandbox.run("env").stdout
    assert "PATH=" in variables
    assert "hunter2" not in variables


def test_running_out_of_memory_kills_only_the_command(sandbox):
    assert sandbox.run("python -c 'b\"x\" * (200 << 20)'").exit_code == 137
    assert sandbox.run("echo alive").stdout == "alive\n"


def test_truncated_output_retains_its_start_and_end(sandbox):
    result = sandbox.run("echo first; head -c 4M /dev/zero; echo last")
    assert result.truncated
    assert len(result.stdout) == 1 << 20
    assert result.stdout.startswith("first\n")
    assert result.stdout.endswith("last\n")


def test_non_blocking_stdout_does_not_persist_to_the_next_command(sandbox):
    sandbox.run("python -c 'import os; os.set_blocking(1, False)'")
    assert sandbox.run("python -c 'import os; print(os.get_blocking(1))'").stdout == "True\n"


def test_write_preserves_the_file_mode_and_follows_symlinks(sandbox):
    sandbox.run("touch tool; chmod +x tool; ln -s tool link")
    sandbox.write("link", b"#!/bin/sh\necho ran\n")
    assert sandbox.run("./tool").stdout == "ran\n"


def test_a_file_over_the_size_limit_is_rejected(sandbox):
    assert sandbox.run("head -c 3M /dev/zero >large").exit_code != 0
    with pytest.raises(OSError, match="larger than file_size_mb=2"):
        sandbox.write("large", bytes(3 << 20))
    with pytest.raises(OSError, match="larger than file_size_mb=2"):
        sandbox.read("/usr/bin/python3")


def test_the_image_user_and_variables_apply_but_its_entrypoint_does_not(docker_image, derive_image):
    image = derive_image(
        docker_image,
        "USER 1234:99",
        'ENTRYPOINT ["/bin/false"]',
        "ENV PATH=/opt/env/bin:/usr/bin LANG=C",
    )
    with Sandbox("docker", image=image) as sandbox:
        sandbox.write("new/file", b"")
        result = sandbox.run("touch new/more && stat -c %u:%g . new/file; echo $LANG $PATH")
        assert result.stdout == "1234:99\n1234:99\nC /opt/env/bin:/usr/bin\n"
        assert sandbox.run("getent hosts localhost >/dev/stderr").exit_code == 0
        assert sandbox.run("grep '^[a-z]' /etc/resolv.conf").stdout.startswith(
            "nameserver 127.0.0.1\n"
        )
        with pytest.raises(PermissionError):
            sandbox.write("/etc/passwd", b"")


def test_a_workspace_uses_the_task_image_workdir_and_bashrc(docker_image, derive_image):
    script = """
        mkdir -p /testbed /opt/env/bin; touch /testbed/setup.py; ln -s /bin/echo /opt/env/bin/python
        echo 'echo welcome; export PATH=/opt/env/bin:$PATH' >~/.bashrc
    """
    image = derive_image(docker_image, script=script)

    async def run_test():
        async with closing(DockerExecutor(image="unused")) as executor:
            workspace = await executor.open(image=image, workdir="/testbed")
            assert workspace.path == "/testbed"
            assert (await workspace.run("python *")).stdout == "setup.py\n"
            with pytest.raises(InfrastructureError, match="has no directory /absent"):
                await executor.open(image=image, workdir="/absent")

    asyncio.run(run_test())
