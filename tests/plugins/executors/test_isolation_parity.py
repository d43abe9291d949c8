"""Programs behave under Landlock, whose supervisor emulates their calls, as under namespaces."""

import random

import pytest

from si2ca import Sandbox

PROGRAMS = {
    "temporary directories": """
for directory in '/tmp', '/var/tmp', '/dev/shm':
    os.makedirs(f'{directory}/a/b'); os.chdir(f'{directory}/a')
    open('b/file', 'w').write('text'); assert open(f'{directory}/a/b/file').read() == 'text'
    assert os.getcwd() == os.path.realpath(directory) + '/a'
    os.rename('b', f'{directory}/a/c'); assert os.listdir() == ['c']
    os.remove('c/file'); os.rmdir('c'); os.rmdir(f'{directory}/a')""",
    "programs in /tmp": """
os.symlink('/bin/sh', '/tmp/sh'); os.mkfifo('/tmp/fifo')
open('/tmp/script', 'w').write('#!/tmp/sh -e\\necho $0 $1 >/tmp/fifo')
os.chmod('/tmp/script', 0o700)
os.posix_spawn('/tmp/script', ['name', 'argument'], {})
assert open('/tmp/fifo').read() == '/tmp/script argument\\n'""",
    "long paths and new address spaces": """import _thread
path = '/tmp/' + 'a' * 250; os.mkdir(path); open(path + '/file', 'w').write('text')
actions = [(os.POSIX_SPAWN_OPEN, 0, path + '/file', os.O_RDONLY, 0)]
pid = os.posix_spawnp('grep', ['grep', '-q', 'text'], {}, file_actions=actions)
assert os.waitpid(pid, 0)[1] == 0
_thread.start_new_thread(os.execv, ('/bin/rm', ['rm', '-r', path]))
while True: os.path.exists(path)""",
    "/proc and /etc": """import grp, pwd
assert pwd.getpwuid(os.getuid()).pw_dir == os.environ['HOME'] and grp.getgrgid(os.getgid())
assert open('/proc/self/stat').read().split()[0] == str(os.getpid()) in os.listdir('/proc')
assert 'VmRSS' in open('/proc/self/status').read()
assert os.readlink('/proc/self/cwd') == '/sandbox/work'
read_fd, write_fd = os.pipe(); open(f'/dev/fd/{write_fd}', 'w').write('x')
assert os.read(read_fd, 1) == b'x' and open('/dev/stdin').read() == ''""",
    "extended attributes": """
open('attributes', 'w'); os.setxattr('attributes', 'user.a', b'1')
assert os.getxattr(os.open('attributes', 0), 'user.a') == b'1'
os.removexattr('attributes', 'user.a'); assert 'user.a' not in os.listxattr('attributes')""",
    "Unix sockets": """from socket import *
for _ in range(2): socket(AF_UNIX).bind('\\0name')
for address in '/tmp/socket', '\\0name':
    server = socket(AF_UNIX); server.bind(address); server.listen()
    client = socket(AF_UNIX); client.connect(server.getsockname()); server.accept()[0].send(b'x')
    assert client.recv(1) == b'x' and os.fsdecode(client.getpeername()) == address
left, right = socketpair(AF_UNIX, SOCK_DGRAM); left.send(b'a'); left.send(b'b')
assert right.recv(9) == b'a'""",
    "pidfd": """import signal
pid = os.posix_spawnp('sleep', ['sleep', '600'], {})
signal.pidfd_send_signal(os.pidfd_open(pid), 15); assert os.waitpid(pid, 0)[1] == 15""",
    "inotify": """import ctypes
libc = ctypes.CDLL(None); fds = [libc.inotify_init(), libc.inotify_init1(0)]
for fd, path in zip(fds, (b'/tmp', b'.')): assert libc.inotify_add_watch(fd, path, 0x100) > 0
os.mkdir('second'); os.mkdir('/tmp/first')
assert b'first' in os.read(fds[0], 99) and b'second' in os.read(fds[1], 99)""",
}
# Under namespaces, graded code has no terminals and no loopback interface.
COMMAND_PROGRAMS = {
    "terminal": """import pty
pid, fd = pty.fork()
if not pid: os.execvp('sh', ['sh', '-c', 'stty -echo; tty'])
assert os.read(fd, 99).startswith(b'/dev/pts/')""",
    "UDP and TCP": """from socket import *
for family, host in (AF_INET, '127.0.0.1'), (AF_INET6, '::1'):
    server, client = socket(family, SOCK_DGRAM), socket(family, SOCK_DGRAM)
    server.bind((host, 0)); assert server.getsockname()[0] == host
    client.connect(server.getsockname()); client.send(b'ping')
    data, address = server.recvfrom(9); server.sendto(data.upper(), address)
    assert client.recv(9) == b'PING'
    server = create_server((host, 0), family=family)
    assert create_connection(server.getsockname()[:2]).getpeername() == server.getsockname()
assert getaddrinfo(None, 80, flags=AI_PASSIVE) and gethostbyname(gethostname())""",
}
OPERATIONS = [
    *("os.mkdir({})", "os.rmdir({})", "os.remove({})", "os.chdir({})", "os.chmod({}, 0o750)"),
    *("open({}, 'a').write('x')", "open({}, 'x').close()", "open({}).read()", "os.readlink({})"),
    *("os.symlink({}, {})", "os.symlink({}, {})", "os.rename({}, {})", "os.link({}, {})"),
    *("os.stat({}).st_mode", "os.lstat({}).st_mode", "sorted(os.listdir({}))", "os.getcwd()"),
    *("os.access({}, os.W_OK)", "os.truncate({}, 1)", "os.mkdir({})"),
]
REPLAY_PROGRAM = """import os
os.makedirs('/tmp/1/2/3'); os.chdir('/tmp/1/2/3')
for statement in open('/sandbox/work/statements'):
    try: print(statement[:-1], eval(statement))
    except OSError: print(statement[:-1], 'fails')
    if not os.stat('/proc/self/cwd').st_nlink or len(os.getcwd()) < 10: os.chdir('/tmp/1/2/3')
"""


@pytest.fixture(scope="module")
def sandboxes():
    with (
        Sandbox(isolation="namespaces", workers=1) as reference,
        Sandbox(isolation="landlock", max_landlock_abi=4, workers=1) as emulation,
    ):
        yield reference, emulation


@pytest.mark.parametrize("name", [*PROGRAMS, *COMMAND_PROGRAMS])
def test_program_works_under_both_isolations(sandboxes, name):
    code = "import os\n" + (PROGRAMS | COMMAND_PROGRAMS)[name]
    for sandbox in sandboxes:
        sandbox.write("program.py", code)
        result = sandbox.run("python -S program.py")
        assert (result.exit_code, result.stderr) == (0, "")
        if name in PROGRAMS:
            grade = sandbox.verify(code, [("", "")])
            assert grade.passed, grade


def test_random_file_operations_have_the_same_results(sandboxes):
    generator = random.Random(0)

    def make_path():
        prefix = generator.choice(["", "", "", "./", "/tmp/1/2/3/", "/tmp/1/2/3/a/../"])
        names = generator.choices("abc", k=generator.choice([1, 1, 2, 3]))
        return repr(prefix + "/".join(names) + generator.choice([""] * 8 + ["/", "/."]))

    templates = generator.choices(OPERATIONS, k=1000)
    outputs = []
    statements = "".join(f"{t.format(make_path(), make_path())}\n" for t in templates)
    for sandbox in sandboxes:
        sandbox.write("statements", statements)
        sandbox.write("replay.py", REPLAY_PROGRAM)
        outputs.append(sandbox.run("python -S replay.py").stdout.splitlines())
    assert len(outputs[0]) == len(templates)
    assert outputs[1] == outputs[0]
