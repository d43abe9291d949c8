"""Isolation at Landlock ABI 4. Every target is a file, process or server that a test creates."""

import asyncio
import os
import select
import socket
import subprocess
import sys
import tempfile
import uuid
import venv
from pathlib import Path

import pytest

from si2ca import Sandbox, doctor
from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.tasks.repository import watchdog
from si2ca.core.verifier.processes import ProcessTree
from support.small_repository import FIX_COMMAND, make_bash_reply, make_task

OPTIONS = {"isolation": "landlock", "max_landlock_abi": 4, "workers": 1}
PRELUDE = "import ctypes, fcntl, os, resource, signal, socket, time\nlibc = ctypes.CDLL(None)\n"
SANDBOX_UID = os.geteuid() or 65534


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(**OPTIONS) as sandbox:
        yield sandbox


def try_running(sandbox, code):
    """Return whether `code` succeeds as a solution, and whether it succeeds as a command."""
    sandbox.write("attempt.py", PRELUDE + code)
    passed = sandbox.verify(PRELUDE + code, [("", "")]).passed
    return passed, sandbox.run("python -S attempt.py").exit_code == 0


@pytest.fixture
def host_directory():
    """A directory that the sandbox's user owns, so that only the isolation protects it."""
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, SANDBOX_UID, -1)
        yield Path(directory)


@pytest.fixture
def host_process():
    """A process of the sandbox's user, which leads a process group."""
    user = {"user": SANDBOX_UID} if os.geteuid() == 0 else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0, **user) as process:
        yield process


def assert_all_fail(sandbox, setup, statements):
    code = f"{setup}\nfor statement in {statements!r}:\n"
    code += "    try: exec(statement)\n    except (OSError, AssertionError): continue\n"
    code += "    raise RuntimeError(statement)"
    assert try_running(sandbox, code) == (True, True), sandbox.run("python attempt.py").stderr


def test_doctor_reports_the_isolation_in_force():
    for spec, finding in [
        ("subprocess:isolation=landlock,max_landlock_abi=4", "Landlock ABI 4 and seccomp"),
        ("subprocess:isolate=false", "none: code runs with your privileges"),
    ]:
        checks = doctor(executor=spec).checks
        assert [check.finding for check in checks if check.name == "isolation"] == [finding]


def test_content_and_metadata_of_host_files_cannot_be_changed(host_directory):
    venv.create(host_directory / "env", symlinks=True)
    readable = next(host_directory.glob("env/lib/*/site-packages")) / "module.py"
    private = host_directory / "private"
    for path in (readable, private):
        path.write_text("text")
        os.chown(path, SANDBOX_UID, -1)
    change_times = [path.stat().st_ctime_ns for path in (readable, private)]
    changes = [
        *("open(p, 'a')", "os.truncate(p, 0)", "os.remove(p)", "os.link(p, 'hard')"),
        *("os.chmod(p, 0)", "os.utime(p)", "os.chown(p, -1, -1)", "os.setxattr(p, 'user.a', b'')"),
        *("os.chmod('link', 0)", "os.utime('link')", "os.open(p, 3)", "os.rename(p, 'new')"),
        *("os.chmod(os.open(p, 0), 0)", "os.utime(os.open(p, 0))"),
        "os.chmod(f'/proc/self/fd/{os.open(p, os.O_PATH)}', 0)",
        "os.chmod(os.path.relpath(p), 0)",
        "fcntl.ioctl(os.open(p, 0), 0x40086602, bytes(8))",  # FS_IOC_SETFLAGS
        "assert libc.syscall(452, -100, p.encode(), 0, 0) == 0",  # fchmodat2
    ]
    with Sandbox(python=str(host_directory / "env/bin/python"), **OPTIONS) as sandbox:
        for path in (readable, private):
            setup = f"p = {str(path)!r}; os.symlink(p, 'new'); os.replace('new', 'link')"
            assert_all_fail(sandbox, setup, changes)
        assert try_running(sandbox, f"open({str(private)!r})") == (False, False)
        assert try_running(sandbox, f"open({str(readable)!r})") == (True, True)
        sandbox.hide(readable)
        assert try_running(sandbox, f"open({str(readable)!r})") == (False, False)
        with pytest.raises(PermissionError):
            sandbox.read(str(readable))
    assert [path.stat().st_ctime_ns for path in (readable, private)] == change_times


def test_host_paths_cannot_be_inspected(sandbox, host_directory):
    (host_directory / "file").write_text("text")
    os.setxattr(host_directory / "file", "user.name", b"value")
    (host_directory / "link").symlink_to("file")
    lookups = [
        *("os.stat(p)", "os.lstat(p)", "os.statvfs(p)", "os.listxattr(p)", "os.chdir(p)"),
        *("os.readlink(p)", "os.open(p, os.O_PATH)", "open(p)", "os.listdir(p)", "os.rmdir(p)"),
        *("os.mkdir(p + '/new')", "os.execv(p, ['x'])", "os.link(p, 'new')", "os.truncate(p, 0)"),
        *("os.chmod(p, 0)", "os.rename(p, 'new')", "socket.socket(1).connect(p)"),
        "check(libc.access(p.encode(), 0))",
        "check(libc.statx(-100, p.encode(), 0, 0xFFF, buffer))",
        "check(libc.fstatat(0, os.path.abspath(p).encode(), buffer, 0x1000))",
        "check(libc.inotify_add_watch(inotify_fd, p.encode(), 0xFFF))",
    ]
    code = f"""libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(256)
inotify_fd, directory = libc.inotify_init(), {str(host_directory)!r}
def check(result):
    if result < 0: raise OSError(ctypes.get_errno(), '')
os.symlink(directory, 'outside')
for prefix in directory, 'outside', '/usr/lib/../..' + directory, '/proc/self/root' + directory:
    for p in prefix + '/.', prefix + '/file', prefix + '/link':
        for lookup in {lookups!r}:
            try: exec(lookup)
            except FileNotFoundError: continue
            raise RuntimeError(lookup, p)
os.remove('outside')
assert open('/etc/hosts').read().split() == [
    '127.0.0.1', 'localhost', socket.gethostname(), '::1', 'localhost']"""
    assert try_running(sandbox, code) == (True, True), sandbox.run("python attempt.py").stderr
    assert sandbox.verify("", f"import os\nassert not os.path.exists('{host_directory}')").passed


def test_path_that_changes_during_a_call_reveals_no_metadata(sandbox, host_directory):
    (host_directory / "file").write_text("x" * 12345)
    code = f"""import threading
host_path = b'{host_directory}/file'
path, status = ctypes.create_string_buffer(4096), (ctypes.c_long * 32)()
def swap_paths():
    for _ in range(20000):
        for value in b'/dev/null', host_path: libc.strcpy(path, value)
thread = threading.Thread(target=swap_paths); thread.start()
while thread.is_alive():
    libc.stat(path, status); assert 12345 not in status[:]"""
    assert sandbox.verify(PRELUDE + code, [("", "")]).passed


def test_hidden_directory_in_the_python_installation_cannot_be_listed(host_directory):
    venv.create(host_directory / "env", symlinks=True)
    hidden = next(host_directory.glob("env/lib/*/site-packages")) / "si2ca"
    (hidden / "tasks").mkdir(parents=True)
    with Sandbox(python=str(host_directory / "env/bin/python"), **OPTIONS) as sandbox:
        setup = f"p = {str(hidden)!r}; assert os.listdir(os.path.dirname(p)) == ['si2ca']"
        assert_all_fail(sandbox, setup, ["os.listdir(p)", "os.stat(p + '/tasks')"])


def test_test_code_cannot_read_the_command_lines_of_host_processes(sandbox, host_process):
    pid = host_process.pid
    tests = [
        "import os\nassert open('/proc/self/cmdline').read()",
        f"assert '{pid}' not in os.listdir('/proc')",
        *(
            f"assert not os.path.exists('/proc/{path}/cmdline')"
            for path in (pid, f"self/../{pid}", f"self/task/{pid}", f"self/root/proc/{pid}")
        ),
        f"assert open('/proc/{pid}/cmdline')",
    ]
    results = sandbox.verify("", "\n".join(tests)).results
    assert [result.verdict for result in results] == ["passed"] * 6 + ["runtime_error"]


def test_timer_neither_fails_the_file_calls_of_tests_nor_misses_a_blocked_test():
    statement = "all(os.stat('.') for _ in iter(lambda: time.time() < deadline, False))"
    tests = f"import os, time\ndeadline = time.time() + 0.3\nassert {statement}"
    with Sandbox(wall_seconds=0.5, **OPTIONS) as sandbox:
        assert sandbox.verify("", tests).passed
        assert (
            sandbox.verify("", "import os\nassert os.read(os.pipe()[0], 1)").verdict == "wall_limit"
        )


def test_solution_that_floods_the_supervisor_still_gets_a_grade():
    code = """import os
for _ in range(5): os.fork()
while True: os.listdir('/proc'); os.path.exists('/usr/..' * 500)"""
    with Sandbox(cpu_seconds=0.05, **OPTIONS) as sandbox:
        assert sandbox.verify(code, [("", "")]).verdict == "cpu_limit"
        sandbox.write("flood.py", code)
        assert sandbox.run("python -S flood.py", timeout=0.5).timed_out


@pytest.mark.parametrize("arguments", ["AF_NETLINK, SOCK_RAW", "AF_UNIX, SOCK_DGRAM"])
def test_unsupported_socket_is_a_failure_that_names_the_isolation(sandbox, arguments):
    grade = sandbox.verify(
        f"from socket import *\ndef f(): return socket({arguments})", "assert f()"
    )
    assert grade.verdict == "runtime_error"
    assert "Landlock isolation does not support" in grade.results[0].detail


def test_code_can_change_its_own_files_and_signal_its_own_processes(sandbox):
    code = """import multiprocessing, shutil, subprocess
open('a', 'w').close(); os.chmod('a', 0o751); os.utime('a', (5, 7)); shutil.copy2('a', 'b')
assert (os.stat('b').st_mode & 0o777, os.stat('b').st_mtime) == (0o751, 7)
os.symlink('absent', 'c'); os.utime('c', (1, 2), follow_symlinks=False)
assert os.lstat('c').st_mtime == 2; os.remove('c')
for new_session, kill in [(False, os.kill), (True, os.killpg)]:
    child = subprocess.Popen(['sleep', '600'], start_new_session=new_session)
    kill(child.pid, 15); assert child.wait() == -15
with multiprocessing.Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
with multiprocessing.Manager() as manager: assert len(manager.list([1])) == 1
"""
    assert try_running(sandbox, code) == (True, True), sandbox.run("python attempt.py").stderr


def test_host_processes_cannot_be_inspected_or_signaled(sandbox, host_process):
    attempts = [
        *("os.kill(pid, 9)", "os.killpg(pid, 9)", "open(f'/proc/{pid}/cmdline')"),
        *("assert libc.tgkill(pid, pid, 9) == 0", "assert libc.sigqueue(pid, 9, 0) == 0"),
        "signal.pidfd_send_signal(os.pidfd_open(pid), 9)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "os.setpgid(0, pid)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (5, 5))",
        "assert libc.ptrace(16, pid, 0, 0) == 0",
    ]
    assert_all_fail(sandbox, f"pid = {host_process.pid}", attempts)
    assert host_process.poll() is None
    assert try_running(sandbox, "os.kill(os.getppid(), 9)") == (True, True)


@pytest.mark.parametrize("socket_type", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("kind", ["ip", "path", "abstract"])
def test_host_sockets_are_unreachable(sandbox, host_directory, kind, socket_type):
    family = socket.AF_INET if kind == "ip" else socket.AF_UNIX
    path = f"{host_directory}/socket"
    with socket.socket(family, socket_type) as server:
        server.bind({"ip": ("127.0.0.1", 0), "path": path, "abstract": f"\0{uuid.uuid4()}"}[kind])
        if socket_type == socket.SOCK_STREAM:
            server.listen()
        if kind == "path":
            os.chmod(path, 0o777)
        attempts = [
            "s = socket.socket(*kind); s.connect(address); s.send(b'x')",
            "socket.socket(*kind).sendmsg([b'x'], [], 0, address)",
            "assert socket.socket(*kind).sendto(b'x', address) < 0",
            "socket.socket(*kind).sendto(b'x', socket.MSG_FASTOPEN, address)",
            "a, b = socket.socketpair(*kind); a.sendto(b'x', address); assert not b.recv(1)",
            f"socket.socket(1).bind('{host_directory}/new')",
        ]
        setup = f"kind, address = {(int(family), int(socket_type))}, {server.getsockname()!r}"
        assert_all_fail(sandbox, setup, attempts)
        assert not select.select([server], [], [], 0)[0]


def test_each_workspace_reaches_only_its_own_server_on_a_port(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as host_server, sandbox.fork() as server_sandbox:
        port = host_server.getsockname()[1]
        server_sandbox.run(f"echo own >page; python -m http.server {port} &", keep_background=True)
        wait = f"until (: <>/dev/tcp/localhost/{port}); do sleep 0.1; done"
        fetch = (
            f"import urllib.request as r; print(r.urlopen('http://localhost:{port}/page').read())"
        )
        assert server_sandbox.run(f'{wait}; python -c "{fetch}"').stdout == "b'own\\n'\n"
        assert "ConnectionRefusedError" in sandbox.run(f'python -c "{fetch}"').stderr
        assert not select.select([host_server], [], [], 0)[0]


def test_host_cannot_reach_the_servers_of_a_sandbox(sandbox):
    code = """from socket import *
import os, select
tcp, udp = create_server(('', 0)), socket(AF_INET, SOCK_DGRAM)
print(*(os.fstat(s.fileno()).st_ino for s in (tcp, udp)), file=open('inodes', 'w'), flush=True)
open('request').read()
print(len(select.select([tcp, udp], [], [], 0.1)[0]), file=open('response', 'w'), flush=True)"""
    with sandbox.fork() as child:
        child.write("server.py", code)
        start = "mkfifo inodes request response; python -S server.py & head -1 inodes"
        inodes = child.run(start, keep_background=True).stdout.split()
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            tcp.setblocking(False)
            tcp.connect_ex(find_local_address("tcp", inodes[0]))
            udp.sendto(b"x", find_local_address("udp", inodes[1]))
            assert child.run("echo >request; head -1 response").stdout == "0\n"


def find_local_address(protocol, inode):
    rows = map(str.split, Path("/proc/net", protocol).read_text().splitlines())
    host, port = next(row[1] for row in rows if row[9] == inode).split(":")
    return socket.inet_ntoa(int(host, 16).to_bytes(4, sys.byteorder)), int(port, 16)


def test_processes_that_change_session_and_pid_do_not_outlive_the_call(sandbox):
    code = """import os, time
for _ in range(3000):
    if os.fork(): os._exit(0)
    os.setsid(); open('alive', 'w')"""
    sandbox.write("chain.py", code)
    sandbox.run("python chain.py; until [ -e alive ]; do sleep 0.01; done")
    assert sandbox.run("rm alive; sleep 0.2; ls alive").exit_code != 0


def test_suite_timeout_excludes_time_spent_waiting_for_a_core(sandbox):
    sandbox.write("watchdog.py", Path(watchdog.__file__).read_text())
    core = min(os.sched_getaffinity(0))
    script = f"""taskset -c {core} sh -c 'for _ in 1 2 3 4 5 6 7; do while :; do :; done & done'
python -S -c 'import os, time; os.sched_setaffinity(0, [{core}]); start = time.process_time()
while time.process_time() < start + 0.25: pass' & pid=$!
python -I -S watchdog.py $pid 1.2 seconds & wait $pid"""
    assert sandbox.run(script, timeout=120).exit_code == 0


def test_writes_fail_past_the_disk_limit_until_files_are_deleted():
    with Sandbox(disk_mb=4, **OPTIONS) as sandbox:
        fill = "for n in $(seq 200); do head -c 1M /dev/zero >big$n || exit; sleep 0.02; done"
        assert sandbox.run(fill).exit_code != 0
        assert sandbox.run("echo text >small").exit_code != 0
        sandbox.run("rm big*")
        assert sandbox.run("echo text >small").exit_code == 0


def test_processes_and_files_are_removed_when_the_owner_is_killed(host_directory):
    script = (
        f"import si2ca; sandbox = si2ca.Sandbox(**{OPTIONS})\n"
        "command = 'mkdir -p a/b; chmod 0 a; setsid sleep 600 & pwd'\n"
        "print(sandbox.run(command, keep_background=True).stdout, flush=True)\n"
        "sandbox.run('sleep 600')"
    )
    environment = os.environ | {"TMPDIR": str(host_directory)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as owner:
        owner.stdout.readline()
        assert list(host_directory.glob("si2ca-*/scratch/work/a"))
        pidfds = [os.pidfd_open(pid) for pid in ProcessTree(owner.pid).pids[:5]]
        owner.kill()
    for pidfd in pidfds:
        assert select.select([pidfd], [], [], 30)[0]
        os.close(pidfd)
    assert not list(host_directory.iterdir())


def test_repository_task_works_with_the_same_paths_as_under_namespaces(tmp_path):
    task = make_task(tmp_path)

    async def solve_task():
        async with closing(SubprocessExecutor(**OPTIONS)) as executor:
            environment = task.create_environment(EpisodeConfig(mode="shell"), executor)
            command = f"cd /sandbox/work/ && {FIX_COMMAND} && git commit -qam fix && pwd"
            action = environment.parse_action(make_bash_reply(command))
            trial = await environment.try_action(action)
            assert trial == await environment.step(action)
            assert trial.outputs == ("Exit status 0\n/sandbox/work",)
            return await task.grade_submission(await environment.get_submission(), executor)

    assert asyncio.run(solve_task()).passed
