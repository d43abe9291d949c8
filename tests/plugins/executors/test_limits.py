import os
import subprocess
import sys

import pytest

from si2ca import Sandbox

STATEMENTS_BY_VERDICT = {
    "cpu_limit": "import signal; signal.signal(signal.SIGPROF, signal.SIG_IGN); 9 ** 9 ** 9",
    "wall_limit": "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    "memory_limit": "import time; x = b'x' * (100 << 20); time.sleep(9)",
    "output_limit": "import sys; sys.stderr.write('x' * 1_500_000); sys.stderr.flush()",
    "file_size_limit": "for n in range(99): open(str(n), 'wb').write(bytes(1 << 20))",
    "process_limit": "import threading as t; [t.Timer(9, id).start() for _ in range(99)]",
}


@pytest.mark.parametrize(
    ("verdict", "statement"), STATEMENTS_BY_VERDICT.items(), ids=STATEMENTS_BY_VERDICT
)
def test_limit_fails_only_the_test_that_exceeds_it(strict_sandbox, verdict, statement):
    code = f"def f(exceed_limit):\n    if exceed_limit:\n        {statement}\n    return True"
    grade = strict_sandbox.verify(code, "assert f(0)\nassert f(1)\nassert f(0)")
    assert [result.verdict for result in grade.results] == ["passed", verdict, "passed"]


def test_unbounded_output_during_import_exceeds_the_output_limit(strict_sandbox):
    assert (
        strict_sandbox.verify("while True: print('x' * 99_999)", "assert 1").verdict
        == "output_limit"
    )


def test_cpu_time_counts_child_processes(strict_sandbox):
    code = "import os\nif not os.fork():\n    while True: pass\nos.wait()"
    assert strict_sandbox.verify(code, [("", "")]).verdict == "cpu_limit"


def test_memory_counts_all_processes_and_shared_pages_once():
    forks = "for _ in range(3):\n    if not os.fork(): {}; time.sleep(0.15); os._exit(0)\n"
    code = f"import os, time\nshared = b'x' * (25 << 20)\n{forks}for _ in range(3): os.wait()"
    with Sandbox(memory_mb=80) as sandbox:
        assert sandbox.verify(code.format("pass"), [("", "")]).passed
        copying_code = code.format("private = shared + b'x'; time.sleep(9)")
        assert sandbox.verify(copying_code, [("", "")]).verdict == "memory_limit"


def test_fork_fails_above_the_process_limit(strict_sandbox):
    result = strict_sandbox.run(
        "python -c 'import os, time\nfor n in range(99):\n print(n, flush=True)\n"
        " os.fork() or time.sleep(60)'"
    )
    assert "BlockingIOError" in result.stderr
    assert len(result.stdout.split()) <= 20


def test_command_that_exceeds_the_memory_limit_is_killed(strict_sandbox):
    result = strict_sandbox.run("python -c 'import time; x = b\"x\" * (100 << 20); time.sleep(60)'")
    assert (result.exit_code, result.timed_out) == (137, False)


def test_return_value_that_hangs_the_test_fails_the_solution(strict_sandbox):
    assert (
        strict_sandbox.verify("def f(): return range(10**15)", "assert sum(f())").verdict
        == "cpu_limit"
    )
    assert strict_sandbox.verify("x = 1", "while x: pass").verdict in ("cpu_limit", "wall_limit")
    assert strict_sandbox.verify("x = 1", "assert x").passed


def test_remaining_tests_fail_without_running_after_the_total_timeout():
    with Sandbox(cpu_seconds=0.1, patience_seconds=0.1) as sandbox:
        for code, tests in [
            ("def f(x):\n    while x: pass", "for x in range(500): assert not f(x)"),
            ("x = int(input())\nwhile x: pass", [(str(x), "") for x in range(500)]),
        ]:
            verdicts = [result.verdict for result in sandbox.verify(code, tests).results]
            assert verdicts == ["passed"] + ["cpu_limit"] * 499


def test_run_queue_time_does_not_count_toward_the_wall_limit():
    core = min(os.sched_getaffinity(0))
    set_affinity = f"import os, time; os.sched_setaffinity(0, [{core}])\n"
    busy_processes = [
        subprocess.Popen([sys.executable, "-c", set_affinity + "while 1: pass"]) for _ in range(3)
    ]
    try:
        with Sandbox(cpu_seconds=0.5, wall_seconds=0.5) as sandbox:
            busy_loop = "while time.process_time() < 0.2: pass"
            assert sandbox.verify(set_affinity + busy_loop, [("", "")]).passed
    finally:
        for process in busy_processes:
            process.kill()
            process.wait()
