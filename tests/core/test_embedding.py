"""`Sandbox`, `AsyncSandbox` and the reward function, as another project uses them."""

import asyncio
import gc
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from si2ca import (
    AsyncSandbox,
    BadInput,
    CodeTask,
    ExecutionReward,
    Executor,
    Grade,
    InfrastructureError,
    Sandbox,
)
from si2ca.core.verifier.processes import ProcessTree

TESTS = ["assert f(1) == 1", "assert f(-1) == 1"]


class FailingExecutor(Executor):
    async def open(self, *, image=None, workdir=None):
        raise InfrastructureError("executor unavailable")


def count_resources():
    """Return the number of descendant processes and of open descriptors."""
    return len(ProcessTree(os.getpid()).pids), len(os.listdir("/proc/self/fd"))


def test_sandbox_imports_no_large_library_and_exits_cleanly_without_close():
    script = (
        "import sys; from si2ca import Sandbox; sandbox = Sandbox()\n"
        "assert sandbox.verify('', 'assert 1').passed\n"
        "print(*{'litellm', 'optuna', 'torch', 'docker', 'numpy'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-Werror", "-c", script], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "\n", "")


def test_killed_idle_job_does_not_fail_the_next_solution():
    before = set(ProcessTree(os.getpid()).pids)
    with Sandbox(workers=1) as sandbox:
        assert sandbox.verify("def f(): return 1", "assert f() == 1").passed
        time.sleep(0.2)
        os.kill([p for p in ProcessTree(os.getpid()).pids if p not in before][-1], signal.SIGKILL)
        time.sleep(0.2)
        assert sandbox.verify("def f(): return 1", "assert f() == 1").passed


def test_a_grade_is_true_only_if_every_test_passed(sandbox):
    assert sandbox.verify("x = 1", ["assert x == 1"])
    assert not sandbox.verify("x = 1", ["assert x == 1", "assert x == 2"])


def test_the_example_runs(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/embed_sandbox.py", run_name="__main__")
    assert "[1.1, 0.5, 0.0]" in capsys.readouterr().out


def test_verify_many_returns_grades_in_input_order(sandbox):
    grades = sandbox.verify_many((f"x = {n}", "assert x % 3") for n in range(40))
    assert [grade.passed for grade in grades] == [n % 3 != 0 for n in range(40)]


def test_synchronous_sandbox_works_inside_a_running_event_loop(sandbox):
    async def run_notebook_cell():
        return sandbox.run("echo hi").stdout

    assert asyncio.run(run_notebook_cell()) == "hi\n"


def test_commands_run_concurrently(sandbox):
    with ThreadPoolExecutor(1) as thread_pool:
        future = thread_pool.submit(
            sandbox.run, "until [ -e flag ]; do sleep 0.01; done", timeout=30
        )
        sandbox.run("sleep 0.05; touch flag")
        assert future.result().exit_code == 0


def test_a_very_long_command_runs(sandbox):
    assert sandbox.run(f"cat <<'END' | wc -c\n{'é' * 150_000}\nEND").stdout.strip() == "300001"


def test_canceling_a_call_releases_its_worker():
    async def cancel_and_retry():
        async with AsyncSandbox(workers=1, wall_seconds=600) as sandbox:
            for call in (
                sandbox.verify("import time; time.sleep(600)", TESTS),
                sandbox.run("sleep 600"),
            ):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.3)
            return (await sandbox.verify("f = abs", TESTS)).passed, (
                await sandbox.run("true")
            ).exit_code

    assert asyncio.run(cancel_and_retry()) == (True, 0)


def test_close_cancels_pending_calls_and_leaks_no_resources():
    gc.collect()
    before = count_resources()
    with ThreadPoolExecutor(1) as thread_pool, Sandbox() as sandbox:
        sandbox.verify("open('file', 'w')", TESTS)
        future = thread_pool.submit(sandbox.run, "touch started; sleep 600", timeout=600)
        sandbox.run("until [ -e started ]; do sleep 0.01; done")
    with pytest.raises(InfrastructureError, match="closed"):
        future.result()
    with pytest.raises(InfrastructureError, match="closed"):
        sandbox.run("true")
    assert count_resources() == before


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda sandbox: Sandbox(memory="1g"), "memory: no such option"),
        (lambda sandbox: Sandbox("subprocess:cpu_seconds=0"), "cpu_seconds"),
        (lambda sandbox: Sandbox(python="no-such-python"), "not an executable file"),
        (lambda sandbox: sandbox.verify("", [("only input",)]), "pairs"),
        (lambda sandbox: sandbox.verify("", {"inputs": ["1"], "outputs": []}), "0 outputs"),
        (lambda sandbox: sandbox.verify(None, TESTS), "code"),
        (lambda sandbox: sandbox.run("true", timeout=-1), "timeout"),
    ],
)
def test_invalid_arguments_raise_bad_input(sandbox, invalid_call, message):
    with pytest.raises(BadInput, match=message):
        invalid_call(sandbox)


def test_the_reward_uses_the_preamble_column():
    columns = {"tests": ["assert f(4) == 2"] * 2, "preamble": ["import math", None]}
    with ExecutionReward() as reward:
        assert reward(None, ["f = math.sqrt"] * 2, **columns) == [1, 0]


def test_the_reward_is_the_fraction_passed_plus_the_format_bonus():
    fenced_reply = [{"role": "assistant", "content": "Here:\n```python\nf = abs\n```"}]
    with ExecutionReward(format_bonus=0.25) as reward:
        rewards = reward(
            prompts=["p"] * 5,
            completions=[fenced_reply, "f = int", "No idea.", "print(input())", "f = abs"],
            tests=[TESTS, "\n".join(TESTS), TESTS, [["1", "1"]], []],
            trainer_state=None,
        )
        assert rewards == [1.25, 0.5, 0.0, 1.0, None]
        with pickle.loads(pickle.dumps(reward)) as copy:
            assert copy(completions=["f = abs"], tests=[TESTS]) == [1.0]


def test_flagged_tasks_get_no_reward():
    task = CodeTask(id="a", instruction="", tests=TESTS)
    with ExecutionReward(tasks=[task, task.replace(id="b", flag="interactive")]) as reward:
        assert reward(completions=["f = abs"] * 2, task_id=["a", "b"]) == [1.0, None]


def test_the_reward_uses_every_column_of_tests():
    with ExecutionReward() as reward:
        assert reward(completions=["f = int"], test_list=[TESTS[:1]], test=[TESTS[1]]) == [0.5]


def test_the_reward_raises_if_the_executor_cannot_start():
    with (
        ExecutionReward(FailingExecutor()) as reward,
        pytest.raises(InfrastructureError, match="cannot start: executor unavailable"),
    ):
        reward(completions=["f = abs"], tests=[TESTS])


def test_a_later_executor_failure_gives_no_reward_until_it_persists():
    class IntermittentExecutor(FailingExecutor):
        async def verify(self, code, tests):
            return grades.pop() if grades else await super().verify(code, tests)

    grades = [Grade.from_failure("wrong_answer")]
    batch = {"completions": ["```python\nf = abs\n```"], "tests": [TESTS]}
    with ExecutionReward(IntermittentExecutor(), format_bonus=0.25) as reward:
        assert [reward(**batch) for _ in range(3)] == [[0.25], [None], [None]]
        with pytest.raises(InfrastructureError):
            reward(**batch)
