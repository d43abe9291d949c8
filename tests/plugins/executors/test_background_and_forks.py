"""Background processes and forks, on each built-in executor."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from si2ca import InfrastructureError, Sandbox

# Answers each line on the FIFO `request`, and logs to the pipes of the command that started it.
START_SERVER = """mkfifo request response
while read -r line <request; do
    echo log && echo log >&2 && echo "got $line" >response || exit
done &
echo $! >server; echo started"""
CALL_SERVER = "echo ping >request; read -r line <response; echo $line"
CREATE_TREE = """mkdir -p tree/empty locked; for n in $(seq {count}); do echo $n >tree/$n; done
echo text >file; ln file hard; ln -s file relative; ln -s $PWD/file absolute; mkfifo pipe
truncate -s 3M sparse; echo end >>sparse; echo secret >locked/file; chmod 751 tree/1
touch -d 2001-02-03 tree/2; echo home >~/file; echo temporary >${{TMPDIR:-/tmp}}/file"""
DESCRIBE_TREE = """find . -type f -printf '%p %m %s %n %Ts\\n' -o -printf '%p %y\\n' | sort
cat tree/* absolute relative sparse locked/file ~/file ${TMPDIR:-/tmp}/file 2>/dev/null | cksum"""


@pytest.fixture(scope="module", params=["namespaces", "landlock", "docker"])
def root_sandbox(request):
    options = {"isolation": request.param}
    if request.param == "docker":
        options = {"executor": "docker", "image": request.getfixturevalue("docker_image")}
    with Sandbox(processes=32, **options) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(root_sandbox):
    with root_sandbox.fork() as sandbox:
        yield sandbox


def test_background_process_survives_later_commands_and_timeouts(sandbox):
    assert sandbox.run(START_SERVER, keep_background=True).stdout == "started\n"
    for keep_background in (True, False):
        hanging = "sleep 600 & echo $! >child; echo early; sleep 600"
        result = sandbox.run(hanging, timeout=1, keep_background=keep_background)
        assert (result.timed_out, result.stdout) == (True, "early\n")
        assert sandbox.run("kill -0 $(cat child)").exit_code != 0
        result = sandbox.run(CALL_SERVER, keep_background=keep_background)
        assert (result.exit_code, result.stdout, result.stderr) == (0, "got ping\n", "")
    sandbox.run("sleep 600 & echo $! >child")
    assert sandbox.run("kill -0 $(cat child)").exit_code != 0
    assert sandbox.run("kill $(cat server)").exit_code == 0


def test_background_output_reaches_no_later_command_or_file(sandbox):
    noisy_loop = "while :; do echo a; echo b >&2; sleep 0.001; done & exit 7"
    assert sandbox.run(noisy_loop, keep_background=True).exit_code == 7
    for index in range(6):
        sandbox.write("file", b"%d" % index)
        assert sandbox.read("file") == b"%d" % index
        result = sandbox.run("printf out; printf err >&2", keep_background=index % 2 == 0)
        assert (result.stdout, result.stderr) == ("out", "err")


def test_workspace_survives_background_processes_that_reach_the_process_limit(sandbox):
    script = "import os, time\nfor _ in range(40): os.fork() or time.sleep(600)"
    sandbox.run(f"python3 -c '{script}'; sleep 600 &", keep_background=True, timeout=3)
    assert sandbox.run("echo a | cat | cat").stdout == "a\n"


@pytest.mark.parametrize("file_count", [3, 250])
def test_fork_has_the_same_files_and_later_changes_are_separate(sandbox, file_count):
    sandbox.run(CREATE_TREE.format(count=file_count))
    expected = sandbox.run(DESCRIBE_TREE).stdout
    assert "./tree/1 751" in expected
    with sandbox.fork() as child:
        assert child.run(DESCRIBE_TREE).stdout == sandbox.run(DESCRIBE_TREE).stdout == expected
        child.run("echo child >absolute; rm tree/1 ~/file; rm -r locked; mkdir locked")
        assert sandbox.run(DESCRIBE_TREE).stdout == expected
        changed = child.run(DESCRIBE_TREE).stdout
        sandbox.run("rm -r tree; echo parent >>file")
        with child.fork() as grandchild:
            assert grandchild.run(DESCRIBE_TREE).stdout == changed != expected
            assert grandchild.run("ls locked; cat file").stdout == "child\n"


def test_directories_of_a_large_forked_tree_can_be_renamed():
    with Sandbox(isolation="namespaces") as parent:
        parent.run(CREATE_TREE.format(count=250))
        parent.run("mv locked tree; chmod 555 tree/locked; git init -q; git add tree/1 tree/locked")
        expected = parent.run(f"cd tree; {DESCRIBE_TREE}").stdout
        with parent.fork() as child:
            for sandbox in (child, parent):
                assert sandbox.run("git mv tree moved").stderr == ""
                assert sandbox.run(f"cd moved; {DESCRIBE_TREE}").stdout == expected
                assert sandbox.run("ls -A | grep -e tree -e si2ca").stdout == ""
            with child.fork() as grandchild:
                assert grandchild.run(f"cd moved; {DESCRIBE_TREE}").stdout == expected


def test_fork_has_the_files_that_their_owner_cannot_read(sandbox):
    sandbox.run("mkdir locked; echo text >locked/file; chmod 0 locked/file locked")
    with sandbox.fork() as child:
        command = "stat -c %a locked; chmod -R 700 locked; cat locked/file"
        assert child.run(command).stdout == "0\ntext\n"


def test_fork_has_no_background_process_and_the_parent_keeps_its_own(sandbox):
    sandbox.run(CREATE_TREE.format(count=250))
    sandbox.run(START_SERVER, keep_background=True)
    with ThreadPoolExecutor(2) as thread_pool:
        children = list(thread_pool.map(lambda _: sandbox.fork(), range(2)))
    assert sandbox.run(CALL_SERVER).stdout == "got ping\n"
    for child in children:
        with child:
            assert child.run(f"cat tree/250; {CALL_SERVER}", timeout=0.5).timed_out


def test_fork_outlives_its_parent():
    with Sandbox() as parent:
        parent.run(CREATE_TREE.format(count=250))
        child = parent.fork()
    with pytest.raises(InfrastructureError, match="closed"):
        parent.fork()
    with child:
        assert child.read("tree/250") == b"250\n"
        assert child.verify("x = 1", "assert x").passed
