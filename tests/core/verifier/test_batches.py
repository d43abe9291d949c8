import asyncio
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from si2ca import AsyncSandbox, InfrastructureError, Sandbox

READS_LEFTOVER = "import os\nf = lambda: not os.path.exists('leftover')"
CRASHING_TEST = "import ctypes\nctypes.string_at(0)\nassert f()"
SLEEPING_JOB = ("import time\ntime.sleep(600)", "assert f()")
JOBS = [
    ("f = lambda: True", "assert f()"),
    ("f = lambda: False", "assert f()"),
    ("open('leftover', 'w')\nf = lambda: True", "assert f()"),
    (READS_LEFTOVER, "assert f()"),
    ("print(input())", [("1", "1"), ("2", "3")]),
    ("f = abs", []),
    ("f = lambda: True", CRASHING_TEST),
]


def test_batched_jobs_get_the_grades_of_single_jobs():
    indices = random.Random(0).choices(range(len(JOBS)), [8, 8, 2, 8, 2, 1, 1], k=80)
    assert set(indices) == set(range(len(JOBS)))
    with Sandbox(workers=1) as sandbox:
        expected = [sandbox.verify(*job) for job in JOBS]
        grades = sandbox.verify_many(JOBS[index] for index in indices)
    assert grades == [expected[index] for index in indices]
    assert expected[3].passed


def test_waiting_jobs_do_not_wait_for_a_slow_job_of_their_batch():
    async def grade_around_slow_job():
        async with AsyncSandbox(workers=2, wall_seconds=600) as sandbox:
            jobs = [JOBS[0]] * 5 + [SLEEPING_JOB] + [JOBS[1]] * 20
            tasks = [asyncio.create_task(sandbox.verify(*job)) for job in jobs]
            slow_task = tasks.pop(5)
            grades = await asyncio.wait_for(asyncio.gather(*tasks), 60)
        with pytest.raises(InfrastructureError, match="closed"):
            await slow_task
        return [grade.passed for grade in grades]

    assert asyncio.run(grade_around_slow_job()) == [True] * 5 + [False] * 20


def test_canceling_a_job_does_not_affect_the_others_of_its_batch():
    async def cancel_slow_job():
        async with AsyncSandbox(workers=1, wall_seconds=600) as sandbox:
            jobs = [JOBS[0], JOBS[0], SLEEPING_JOB, JOBS[1], JOBS[0]]
            tasks = [asyncio.create_task(sandbox.verify(*job)) for job in jobs]
            await tasks[0]
            tasks.pop(2).cancel()
            return [grade.passed for grade in await asyncio.wait_for(asyncio.gather(*tasks), 60)]

    assert asyncio.run(cancel_slow_job()) == [True, True, False, True]


def test_each_thread_gets_the_grade_of_its_own_job():
    def grade_number(number):
        padding = "#" * 300_000 * (number % 20 == 0)  # More than one `send` accepts.
        return sandbox.verify(f"f = lambda: {number}{padding}", "assert f() == -1").detail

    with Sandbox(workers=2) as sandbox, ThreadPoolExecutor(12) as threads:
        details = list(threads.map(grade_number, range(100)))
    assert details == [f"assert f() == -1\ngot {number}, expected -1" for number in range(100)]


def test_closing_the_sandbox_fails_the_running_and_waiting_threads():
    with ThreadPoolExecutor(3) as threads, Sandbox(workers=1, wall_seconds=600) as sandbox:
        assert sandbox.verify(*JOBS[0])
        futures = [threads.submit(sandbox.verify, *SLEEPING_JOB) for _ in range(3)]
        assert not wait(futures, timeout=0.1).done
    for future in futures:
        with pytest.raises(InfrastructureError, match="closed"):
            future.result()
