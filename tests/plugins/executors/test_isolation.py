"""Isolation of sandboxed code. Every target is a file, process or server that a test creates."""

import asyncio
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
import venv
from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput, InfrastructureError, Sandbox, Tests
from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca.core.verifier.processes import ProcessTree


def try_running(sandbox, code):
    """Return whether `code` succeeds as a solution, and whether it succeeds as a command."""
    sandbox.write("attempt.py", code)
    return sandbox.verify(code, [("", "")]).passed, sandbox.run("python attempt.py").exit_code == 0


@pytest.fixture
def virtual_environment(tmp_path):
    """A virtual environment's interpreter, and its site-packages."""
    venv.create(tmp_path / "env", symlinks=True)
    return str(tmp_path / "env/bin/python"), next((tmp_path / "env").glob("lib/*/site-packages"))


def test_code_can_use_installed_packages(sandbox):
    assert try_running(sandbox, "import pydantic, sqlite3, ssl") == (True, True)
    sandbox.write("test_it.py", "def test_it(tmp_path): assert tmp_path.is_dir()")
    result = sandbox.run("git init -q && PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q test_it.py")
    assert "1 passed" in result.stdout


def test_home_directory_and_si2ca_package_are_unreadable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "key").write_text("private")
    dataset = next((Path(si2ca._plugins.__file__).parent / "tasks").rglob("*.jsonl"))
    with Sandbox() as sandbox:
        for path in (tmp_path / "key", dataset, dataset.resolve()):
            assert try_running(sandbox, f"open({str(path)!r})") == (False, False)


def test_installed_dataset_and_hidden_paths_in_site_packages_are_unreadable(virtual_environment):
    python, site_packages = virtual_environment
    for name in ("si2ca/dataset.jsonl", "tasks.jsonl", "public.txt"):
        (site_packages / name).parent.mkdir(exist_ok=True)
        (site_packages / name).write_text("text")

    def try_reading(name):
        return try_running(sandbox, f"assert open({str(site_packages / name)!r}).read()")

    with Sandbox(python=python, workers=1) as sandbox:
        assert try_reading("si2ca/dataset.jsonl") == (False, False)
        assert try_reading("tasks.jsonl") == (True, True)
        for path in (
            site_packages / "tasks.jsonl",
            site_packages / "run",
            site_packages.parents[3],
        ):
            sandbox.hide(path)
        (site_packages / "run").mkdir()
        (site_packages / "run/episodes").write_text("text")
        assert try_reading("tasks.jsonl") == try_reading("run/episodes") == (False, False)
        assert try_reading("public.txt") == (True, True)


def test_visible_files_are_read_only(virtual_environment):
    python, site_packages = virtual_environment
    file = site_packages / "module.py"
    file.write_text("")
    file.chmod(0o666)
    before = file.stat()
    with Sandbox(python=python) as sandbox:
        for change in ("open(p, 'a')", "os.chmod(p, 0)", "os.utime(p)", "os.remove(p)"):
            assert try_running(sandbox, f"import os; p = {str(file)!r}; {change}") == (False, False)
    assert file.stat().st_ctime_ns == before.st_ctime_ns


def test_virtual_environment_with_owner_only_permissions_works(virtual_environment):
    python, site_packages = virtual_environment
    (site_packages / "module.py").write_text("")
    for path in (site_packages / "module.py", site_packages, *site_packages.parents[:3]):
        path.chmod(0o700)
    with Sandbox(python=python) as sandbox:
        assert try_running(sandbox, "import module") == (True, True)


@pytest.mark.parametrize("kind", ["udp", "unix", "abstract"])
def test_host_sockets_are_unreachable(sandbox, kind):
    with tempfile.TemporaryDirectory() as directory:
        family = socket.AF_INET if kind == "udp" else socket.AF_UNIX
        addresses = {
            "udp": ("127.0.0.1", 0),
            "unix": f"{directory}/s",
            "abstract": f"\0{uuid.uuid4()}",
        }
        with socket.socket(family, socket.SOCK_DGRAM) as server:
            server.bind(addresses[kind])
            address = server.getsockname()
            try_running(
                sandbox, f"import socket; socket.socket({family:d}, 2).sendto(b'x', {address!r})"
            )
            assert not select.select([server], [], [], 0)[0]


def test_workspace_has_a_private_loopback_interface(sandbox):
    code = "from socket import *\ns = create_server(('127.0.0.1', 0))\n"
    code += "create_connection(s.getsockname())"
    assert try_running(sandbox, code) == (False, True)


def test_host_processes_cannot_be_inspected_or_signaled(sandbox):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert try_running(sandbox, f"import os; os.kill({process.pid}, 9)") == (False, False)
        assert try_running(sandbox, f"open('/proc/{process.pid}/cmdline')") == (False, False)
        assert process.poll() is None


@pytest.mark.parametrize(
    "attempt",
    [
        "open('/proc/1/mem', 'rb')",
        "os.readlink('/proc/1/fd/3')",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (5, 5))",
        "os.setpriority(os.PRIO_PROCESS, 1, 19)",
        "os.sched_setaffinity(1, os.sched_getaffinity(0))",
        "assert libc.unshare(0x10000000) == 0",
        "assert libc.shmget(0, 4096, 0o1600) >= 0",
        "os.memfd_create('uncounted')",
    ],
)
def test_sandbox_processes_and_persistent_kernel_state_are_inaccessible(sandbox, attempt):
    prelude = "import ctypes, os, resource; libc = ctypes.CDLL(None)\n"
    assert try_running(sandbox, prelude + attempt) == (False, False)


def test_signaling_the_parent_process_has_no_effect(strict_sandbox):
    code = "import os\nfor signal in (2, 15, 19, 9): os.kill(os.getppid(), signal)"
    assert strict_sandbox.verify(code, [("", "")] * 2).passed


@pytest.mark.parametrize(
    ("create_state", "detect_state"),
    [
        ("open('/dev/shm/x', 'w')", "os.listdir('/dev/shm')"),
        ("open(os.path.expanduser('~/x'), 'w')", "os.listdir(os.path.expanduser('~'))"),
        ("os.setxattr('.', 'user.x', b'')", "os.listxattr('.')"),
        ("os.chmod('.', 0)", "not os.access('.', os.W_OK)"),
        (
            "os.fork() or (os.setsid(), time.sleep(600))",
            "sum(map(str.isdigit, os.listdir('/proc'))) > 2",
        ),
    ],
)
def test_job_state_does_not_persist_to_the_next_job(strict_sandbox, create_state, detect_state):
    strict_sandbox.verify(f"import os, time\n{create_state}", [("", "")])
    assert strict_sandbox.verify(f"import os\nassert not ({detect_state})", [("", "")]).passed


def test_reads_and_writes_reject_fifos_and_symlinks_out_of_the_workspace(sandbox, tmp_path):
    (tmp_path / "private").write_text("private")
    sandbox.run(f"ln -s {tmp_path}/private out; ln -s /proc/self/maps maps; mkfifo pipe")
    for name in ("out", "maps", "pipe"):
        with pytest.raises(OSError):
            sandbox.read(name)
        with pytest.raises(OSError):
            sandbox.write(name, b"changed")
    assert (tmp_path / "private").read_text() == "private"


def test_all_processes_exit_when_the_owner_is_killed():
    script = (
        "import threading, si2ca; sandbox = si2ca.Sandbox(); sandbox.verify('', 'assert 1')\n"
        "job = 'import time; time.sleep(600)', 'assert 1'\n"
        "threading.Thread(target=sandbox.verify, args=job).start()\n"
        "print(sandbox.run('echo ready').stdout, flush=True); sandbox.run('sleep 600')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        launcher_pidfd = os.pidfd_open(ProcessTree(owner.pid).pids[0])
        owner.kill()
    # The launcher waits for PID 1 of the namespace, which exits after all other processes.
    assert select.select([launcher_pidfd], [], [], 30)[0]
    os.close(launcher_pidfd)


def test_without_namespaces_landlock_is_used_or_isolate_false_is_required(tmp_path):
    """The interpreter starts under the verifier's seccomp filter, which blocks user namespaces."""
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "from si2ca.core.verifier.syscalls import drop_privileges\n"
        "drop_privileges(allow_memfd=True)\n"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    python.chmod(0o755)
    with Sandbox(python=str(python)) as sandbox:
        assert try_running(sandbox, "open('file', 'w')") == (True, True)
        assert try_running(sandbox, f"open({str(python)!r})") == (False, False)
    for options, reason in [
        ({"isolation": "namespaces"}, r"\(namespaces: [^;]*\): use the docker"),
        ({"max_landlock_abi": 3}, "namespaces: .*; landlock: ABI 3 is below 4.*docker"),
    ]:
        with (
            Sandbox(python=str(python), **options) as sandbox,
            pytest.raises(InfrastructureError, match=reason),
        ):
            sandbox.verify("", "assert True")
    with Sandbox(python=str(python), isolate=False) as sandbox:
        assert sandbox.verify("x = 1", "assert x").passed
        directory = sandbox.run("sleep 600 & pwd").stdout.strip()
        assert os.path.isdir(directory)
    assert not os.path.exists(directory)


@pytest.mark.skipif(
    os.geteuid() or not (shutil.which("setpriv") and os.path.exists("/usr/bin/python3")),
    reason="needs root, setpriv and a system Python; without root, every test covers this case",
)
def test_isolation_works_for_an_unprivileged_user():
    with tempfile.TemporaryDirectory() as directory:
        python, secret = Path(directory, "python"), Path(directory, "secret")
        user = "--reuid 54321 --regid 54321 --clear-groups"
        python.write_text(f'#!/bin/sh\nexec setpriv {user} /usr/bin/python3 "$@"')
        python.chmod(0o755)
        secret.write_text("private")
        for path in (directory, secret):
            os.chown(path, 54321, 54321)
        with Sandbox(python=str(python), processes=8) as sandbox:
            assert try_running(sandbox, "import json; open('file', 'w')") == (True, True)
            assert try_running(sandbox, f"open({str(secret)!r})") == (False, False)
            forks = "import os, time\nfor _ in range(30): os.fork() or time.sleep(600)"
            assert try_running(sandbox, forks) == (False, False)


def test_many_workspaces_can_be_open_and_an_image_requires_docker():
    async def use_workspaces():
        executor = SubprocessExecutor()
        try:
            with pytest.raises(BadInput, match="docker executor"):
                await executor.open(image="python:3.12")
            workspaces = await asyncio.gather(*(executor.open() for _ in range(30)))
            await asyncio.gather(
                *(workspace.write("n", b"%d" % n) for n, workspace in enumerate(workspaces))
            )
            return await asyncio.gather(*(workspace.read("n") for workspace in workspaces))
        finally:
            await executor.close()

    assert asyncio.run(use_workspaces()) == [b"%d" % n for n in range(30)]


def test_workspace_raises_and_grading_recovers_after_processes_are_killed():
    before = set(ProcessTree(os.getpid()).pids)
    with Sandbox() as sandbox:
        sandbox.run("true")
        sandbox.verify("", Tests.of("assert True"))
        new_pids = [pid for pid in ProcessTree(os.getpid()).pids if pid not in before]
        launcher_pidfd = os.pidfd_open(new_pids[0])
        os.kill(new_pids[1], 9)
        select.select([launcher_pidfd], [], [], 30)
        os.close(launcher_pidfd)
        with pytest.raises(InfrastructureError):
            sandbox.run("true")
        assert sandbox.verify("x = 1", "assert x").passed
