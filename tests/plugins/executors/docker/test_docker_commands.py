"""Commands and file transfers in a container, with each supported shell as /bin/sh."""

import os
import random
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from si2ca import Sandbox

SHELL_PATHS = {"bash": "/bin/bash", "ash": "/bin/busybox"}
CHECK_CHILD_EXITED = "read pid <child && [ ! -e /proc/$pid ]"


@pytest.fixture(scope="module", params=["dash", "bash", "ash", "only sh"])
def sandbox(request, docker_image, shell_image, derive_image):
    image = {"dash": docker_image, "only sh": shell_image}.get(request.param) or derive_image(
        docker_image, "ENV LANG=C.UTF-8", script=f"ln -sf {SHELL_PATHS[request.param]} /bin/sh"
    )
    with Sandbox("docker", image=image, processes=24) as sandbox:
        yield sandbox


def test_exit_code_stdout_and_stderr_are_returned_separately(sandbox):
    result = sandbox.run("printf out; printf 'err\\377' >&2; exit 255")
    assert (result.exit_code, result.stdout, result.stderr) == (255, "out", "err\ufffd")
    assert not result.timed_out


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("'\"\\$`();&|<>#!%\n\r\t a\x01\x10\x11\x7f\x81é€")))
def test_the_driver_does_not_interpret_command_text(sandbox, text):
    assert sandbox.run(f"printf %s {shlex.quote(text)}").stdout == text


@pytest.mark.parametrize("command", ["echo 'open", "echo $(", "}; exit 1 #", "-x", "a\0b"])
def test_a_malformed_command_does_not_affect_the_next(sandbox, command):
    assert sandbox.run(command).exit_code != 0
    assert sandbox.run("echo next").stdout == "next\n"


def test_a_command_may_exceed_the_argument_length_limit(sandbox):
    assert sandbox.run(f"text={'é' * 70_000}; echo $# $text").stdout == f"0 {'é' * 70_000}\n"


def test_a_command_has_empty_stdin_and_inherits_no_shell_state(sandbox):
    sandbox.run("cd /; export KEPT=1; exec >&- 2>&-")
    assert sandbox.run("read line; echo $? $KEPT $PWD").stdout == "1 /sandbox\n"


def test_a_command_cannot_read_or_forge_the_output_delimiter(sandbox):
    assert "_si2ca" not in sandbox.run("set; export -p").stdout
    forged_delimiter = f"{'0' * 32}{1:08x}000"
    result = sandbox.run(f"echo {forged_delimiter}; echo {forged_delimiter} >&2; echo more; exit 4")
    assert (result.exit_code, result.stdout) == (4, f"{forged_delimiter}\nmore\n")


def test_a_command_ignores_no_signal(sandbox):
    status = sandbox.run('while read -r line; do echo "$line"; done </proc/self/status').stdout
    ignored = int(status.split("SigIgn:")[1].split()[0], 16)
    assert sandbox.run("/bin/sh -c 'kill -INT $$; echo alive'").stdout == ""
    assert ignored & ~0b100 == 0  # bash ignores QUIT for itself


def test_a_timeout_kills_the_process_tree_and_returns_partial_output(sandbox):
    busy_loop = "while :; do :; done"
    command = f"echo so far; (trap '' TERM HUP; {busy_loop}) & echo $! >child; {busy_loop}"
    result = sandbox.run(command, timeout=0.3)
    assert (result.timed_out, result.stdout) == (True, "so far\n")
    assert sandbox.run(CHECK_CHILD_EXITED).exit_code == 0


def test_a_background_process_neither_blocks_nor_leaks_output_to_the_next_command(sandbox):
    for _ in range(10):
        result = sandbox.run("while :; do echo a; echo b >&2; done & echo $! >child; exit 7")
        assert (result.exit_code, result.timed_out) == (7, False)
        result = sandbox.run("echo quiet")
        assert (result.stdout, result.stderr) == ("quiet\n", "")
    assert sandbox.run(CHECK_CHILD_EXITED).exit_code == 0


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 -1",
        "kill 0",
        "kill -STOP -1",
        "n=0; while [ $((n += 1)) -le 64 ]; do kill -$n 1; done",
        "bomb() { bomb | bomb & }; bomb; while :; do :; done",
    ],
)
def test_the_workspace_survives_a_destructive_command(sandbox, command):
    sandbox.write("kept", b"yes\n")
    sandbox.run(command, timeout=0.1)
    assert sandbox.run("read answer <kept; echo $answer").stdout == "yes\n"


def test_a_command_that_kills_its_parent_ends_without_a_timeout(sandbox):
    result = sandbox.run("echo before; kill -9 $PPID")
    assert (result.exit_code, result.stdout, result.timed_out) == (137, "before\n", False)


def test_a_kept_background_process_survives_and_leaks_no_output(sandbox):
    with sandbox.fork() as child:
        start = "while :; do echo a; echo b >&2; done & echo $! >child; exit 7"
        assert child.run(start, keep_background=True).exit_code == 7
        for keep_background in (True, False):
            result = child.run("printf out; printf err >&2", keep_background=keep_background)
            assert (result.exit_code, result.stdout, result.stderr) == (0, "out", "err")
        assert child.run("while :; do :; done", timeout=0.2, keep_background=True).timed_out
        assert child.run("read pid <child; kill $pid").exit_code == 0
        child.run("kill -9 -1", keep_background=True)
        assert child.run("echo next", keep_background=True).stdout == "next\n"


def test_binary_files_round_trip(sandbox):
    special_bytes = bytes(range(256)) + b"\x001 \\c \\0 %s ' \x10\x11 \xc3\x01 \xe2\\"
    large = random.Random(0).randbytes(270_000)
    for name, data in [
        ("new/deep/-it's $a\n file", special_bytes),
        ("large", large),
        ("large", b""),
    ]:
        sandbox.write(name, data)
        assert sandbox.read(name) == data


def test_reading_a_missing_or_special_file_raises_the_matching_os_error(sandbox):
    with pytest.raises(FileNotFoundError):
        sandbox.read("absent")
    with pytest.raises(IsADirectoryError):
        sandbox.read("/sandbox")
    with pytest.raises(OSError, match=os.strerror(22)):
        sandbox.read("/dev/zero")
