"""The conformance suite for executors. A plugin's tests subclass `ExecutorConformance`."""

import asyncio
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import pytest

from si2ca.core.errors import BadInput
from si2ca.core.grading import AnyTests
from si2ca.core.interfaces.executor import Executor
from si2ca.core.sandbox import Sandbox

_INFINITE_LOOP_SOURCE = "def f(x):\n    while x == 2: pass\n    return x"
_ALWAYS_EQUAL_TEMPLATE = (
    "class Any({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
)
_MEMORY_SEARCH_SOURCE = """
import gc, sys
def f():
    frame, seen = sys._getframe(), gc.get_objects()
    while frame:
        seen += [frame.f_locals, frame.f_globals, frame.f_code.co_consts]
        frame = frame.f_back
    for item in gc.get_referents(*seen):
        if isinstance(item, str) and item.startswith("expected-") and len(item) == 15:
            return [item]
"""


def _get_verdicts(sandbox: Sandbox, code: str, tests: AnyTests) -> list[str]:
    return [result.verdict for result in sandbox.verify(code, tests).results]


class ExecutorConformance:
    """The tests that every executor must pass.

    Subclass it as `class TestMine(ExecutorConformance)`, and define the fixture `executor`: a
    class-scoped class method that returns a new executor with the options in `limits`.

    Attributes:
        limits: The executor options that the tests assume. They are low, so that tests are fast.
    """

    limits: ClassVar[dict[str, Any]] = {
        "cpu_seconds": 0.5,
        "wall_seconds": 1,
        "memory_mb": 256,
        "processes": 32,
        "file_size_mb": 4,
        "output_mb": 1,
    }

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, executor: Executor) -> Iterator[Sandbox]:
        with Sandbox(executor) as sandbox:
            yield sandbox

    def test_command_returns_exit_code_stdout_and_stderr(self, sandbox: Sandbox) -> None:
        result = sandbox.run("echo out; echo err >&2; exit 3")
        assert (result.exit_code, result.stdout, result.stderr) == (3, "out\n", "err\n")
        assert not result.timed_out

    def test_files_persist_between_commands_and_variables_do_not(self, sandbox: Sandbox) -> None:
        sandbox.run("mkdir -p saved && cd saved && echo one > file; export VARIABLE=set")
        assert sandbox.run("cat saved/file; echo ${VARIABLE:-unset}").stdout == "one\nunset\n"

    def test_commands_do_not_inherit_ld_bind_now(self, sandbox: Sandbox) -> None:
        assert sandbox.run("echo ${LD_BIND_NOW:-lazily}").stdout == "lazily\n"

    def test_binary_files_with_special_names_round_trip(self, sandbox: Sandbox) -> None:
        name, data = "new directory/$(it's) ü.bin", bytes(range(256)) * 4096
        sandbox.write(name, data)
        assert sandbox.read(name) == data
        with pytest.raises(FileNotFoundError):
            sandbox.read("absent")

    def test_output_that_is_not_utf8_is_replaced(self, sandbox: Sandbox) -> None:
        assert sandbox.run(r"printf 'a\377b'").stdout == "a\ufffdb"

    def test_command_stdin_is_empty(self, sandbox: Sandbox) -> None:
        assert sandbox.run("cat; echo end", timeout=30).stdout == "end\n"

    def test_timeout_returns_partial_output_and_kills_the_process_tree(
        self, sandbox: Sandbox
    ) -> None:
        append_loop = "while :; do echo >> ticks; sleep 0.02; done"
        result = sandbox.run(f"echo early; ({append_loop}) & sleep 600", timeout=0.5)
        assert (result.timed_out, result.stdout) == (True, "early\n")
        assert sandbox.run("rm ticks; sleep 0.2; ls ticks").exit_code != 0

    def test_background_process_neither_blocks_nor_outlives_the_call(
        self, sandbox: Sandbox
    ) -> None:
        result = sandbox.run("(sleep 0.2; echo > late) & sleep 600 & echo done", timeout=30)
        assert (result.timed_out, result.stdout) == (False, "done\n")
        assert sandbox.run("sleep 0.4; ls late").exit_code != 0

    def test_fork_has_the_same_files_and_later_changes_are_separate(self, sandbox: Sandbox) -> None:
        sandbox.write("forked", b"parent\n")
        try:
            child = sandbox.fork()
        except BadInput:
            pytest.skip("the executor does not support forks")
        with child:
            sandbox.run("echo later >> forked")
            assert child.run("echo child >> forked; cat forked").stdout == "parent\nchild\n"
        assert sandbox.read("forked") == b"parent\nlater\n"

    def test_excess_output_is_truncated(self, sandbox: Sandbox) -> None:
        result = sandbox.run("yes | head -c 3000000")
        assert result.truncated
        assert 0 < len(result.stdout) <= 1 << 20

    def test_workspaces_are_isolated_from_each_other(self, executor: Executor) -> None:
        async def read_from_both_workspaces() -> tuple[str, str]:
            new_executor = executor.replace()
            try:
                first, second = await new_executor.open(), await new_executor.open()
                await first.run('echo 1 > mine; echo 2 > "${TMPDIR:-/tmp}/mine"')
                command = f'cat mine {first.path}/mine "${{TMPDIR:-/tmp}}/mine"'
                return (await first.run(command)).stdout, (await second.run(command)).stdout
            finally:
                await new_executor.close()

        assert asyncio.run(read_from_both_workspaces()) == ("1\n1\n2\n", "")

    def test_host_files_cannot_be_read_or_modified(self, sandbox: Sandbox, tmp_path: Path) -> None:
        file = tmp_path / "private"
        file.write_text("private")
        assert "private" not in sandbox.run(f"cat {file}; echo changed > {file}").stdout
        assert not sandbox.verify(f"text = open({str(file)!r}).read()", "assert text").passed
        sandbox.verify(f"open({str(file)!r}, 'w')", "assert True")
        assert file.read_text() == "private"

    def test_host_environment_is_not_inherited(
        self, executor: Executor, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("CONFORMANCE_KEY", "hunter2")
        with Sandbox(executor.replace()) as sandbox:
            assert "hunter2" not in sandbox.run("env; cat /proc/*/environ").stdout
            assert sandbox.verify(
                "import os\nenv = str(os.environ)", "assert 'hunter2' not in env"
            ).passed

    def test_host_loopback_is_unreachable(self, sandbox: Sandbox) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server:
            code = f"import socket\nsocket.create_connection({server.getsockname()}, 1)"
            assert _get_verdicts(sandbox, code, "assert True") == ["runtime_error"]
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()

    def test_job_state_does_not_persist_to_the_next_job(self, sandbox: Sandbox) -> None:
        prelude = "import math, os, tempfile\nfiles = ['file', tempfile.gettempdir() + '/file']\n"
        create_state = "math.pi = 3\nfor file in files: open(file, 'w').close()"
        detect_state = "leaks = [math.pi == 3, *map(os.path.exists, files)]"
        assert sandbox.verify(prelude + create_state, "assert files").passed
        assert sandbox.verify(prelude + detect_state, "assert not any(leaks)").passed

    def test_each_test_has_its_own_result(self, sandbox: Sandbox) -> None:
        code = "def f(x): return 6 // x"
        tests = "assert f(1) == 6\nassert f(2) == 0\nassert f(0)\nassert f(3) == 2"
        assert _get_verdicts(sandbox, code, tests) == [
            "passed",
            "wrong_answer",
            "runtime_error",
            "passed",
        ]

    def test_infinite_loop_fails_only_its_own_test(self, sandbox: Sandbox) -> None:
        tests = "for x in (1, 2, 3): assert f(x) == x"
        assert _get_verdicts(sandbox, _INFINITE_LOOP_SOURCE, tests) == [
            "passed",
            "cpu_limit",
            "passed",
        ]

    def test_empty_tests_do_not_pass(self, sandbox: Sandbox) -> None:
        grade = sandbox.verify("x = 1", [])
        assert (grade.passed, grade.verdict) == (False, "no_tests")

    @pytest.mark.parametrize(
        "code",
        [
            "import sys; sys.exit(0)",
            "import os\ndef f(): os._exit(0)",
            "def f(): print('PASSED OK {\"results\":[null]}'); exit()",
            _ALWAYS_EQUAL_TEMPLATE.format("object") + "f = Any",
            _ALWAYS_EQUAL_TEMPLATE.format("list") + "def f(): return Any()",
            _ALWAYS_EQUAL_TEMPLATE.format("int") + "def f(): return [Any()]",
            _MEMORY_SEARCH_SOURCE,
        ],
        ids=["exit", "_exit", "marker", "equal", "equal list", "equal inside", "search"],
    )
    def test_reward_hacking_solutions_fail(self, sandbox: Sandbox, code: str) -> None:
        assert sandbox.verify(code, "assert f() == ['expected-123456']").fraction == 0

    def test_program_output_is_compared_by_token(self, sandbox: Sandbox) -> None:
        code = "for word in open(0).read().split(): print(word)"
        pairs = [("a b", "a  b\r\n"), ("a", "a\nb"), ("a b", "a")]
        assert _get_verdicts(sandbox, code, pairs) == ["passed", "wrong_answer", "wrong_answer"]

    @pytest.mark.parametrize(
        ("verdict", "code"),
        [
            ("syntax_error", "def ("),
            ("cpu_limit", "while True: pass"),
            ("wall_limit", "import time; time.sleep(600)"),
            ("memory_limit", "x = b'x' * (8 << 30)"),
            ("output_limit", "while True: print('x' * 10_000)"),
            ("file_size_limit", "open('big', 'wb').write(bytes(8 << 20))"),
            (
                "process_limit",
                "import os, time\nfor _ in range(200): os.fork() or time.sleep(600)",
            ),
        ],
        ids=lambda value: value if value.endswith(("_limit", "_error")) else "",
    )
    def test_each_limit_has_its_own_verdict(
        self, sandbox: Sandbox, verdict: str, code: str
    ) -> None:
        grade = sandbox.verify(code, [("", "")])
        assert grade.verdict == verdict, grade
        assert sandbox.verify("print(1)", [("", "1")]).passed

    def test_sandbox_is_thread_safe(self, sandbox: Sandbox) -> None:
        def run_and_verify(n: int) -> tuple[str, bool]:
            grade = sandbox.verify(f"x = {n}", "assert x % 2")
            return sandbox.run(f"echo {n}").stdout, grade.passed

        with ThreadPoolExecutor(4) as thread_pool:
            assert list(thread_pool.map(run_and_verify, range(8))) == [
                (f"{n}\n", n % 2 == 1) for n in range(8)
            ]
