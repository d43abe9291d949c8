"""Soak test: grades many solutions, 1% of them faulty, and checks for memory growth and leaks.

The full run is `--jobs 100000`, which takes a few minutes.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from si2ca import Sandbox
from si2ca.core.verifier.processes import ProcessTree

FAULTY_SOLUTIONS = [
    ("cpu_limit", "while True: pass"),
    ("wall_limit", "import time; time.sleep(600)"),
    ("memory_limit", "x = b'x' * (8 << 30)"),
    ("output_limit", "while True: print('x' * 10_000)"),
    ("file_size_limit", "open('big', 'wb').write(bytes(8 << 20))"),
    ("process_limit", "import os, time\nwhile True: os.fork() or time.sleep(600)"),
    ("runtime_error", "import os; os._exit(0)"),
    ("runtime_error", "import ctypes; ctypes.string_at(0)"),
    ("wrong_answer", "import os, time\nif not os.fork(): os.setsid(); time.sleep(600)\nf = str"),
    ("wrong_answer", "for p in ('x', '/tmp/x', '/dev/shm/x'): open(p, 'w')\nf = str"),
]
MAX_GROWTH_MB = 8


def make_job(index: int) -> tuple[str, str, str]:
    """Return the expected verdict, the solution and the test."""
    verdict, code = "passed", f"def f(x): return [x, {index}]"
    if index % 100 == 50:
        verdict, code = FAULTY_SOLUTIONS[index // 100 % len(FAULTY_SOLUTIONS)]
    return verdict, code, f"assert f(1) == [1, {index}]"


def measure_resources() -> dict[str, int]:
    time.sleep(0.2)  # A worker forks its next job just after it has replied.
    tree = ProcessTree(os.getpid())
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "parent MB": resident_pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        "worker MB": tree.memory_mb,
        "processes": len(tree.pids),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "files": len(os.listdir(tempfile.gettempdir())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    job_count, batch_size = (2000 if options.quick else options.jobs), 1000
    limits = {"cpu_seconds": 0.2, "wall_seconds": 0.4, "file_size_mb": 4, "output_mb": 1}
    mismatch_count, samples, start = 0, [], time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TMPDIR"] = tempfile.tempdir = directory
        before = measure_resources()
        with Sandbox(**limits, processes=16, workers=2) as sandbox:
            for offset in range(0, job_count, batch_size):
                jobs = [make_job(index) for index in range(offset, offset + batch_size)]
                grades = sandbox.verify_many(job[1:] for job in jobs)
                mismatch_count += sum(g.verdict != j[0] for g, j in zip(grades, jobs, strict=True))
                samples.append(measure_resources())
                if len(samples) == 1 or len(samples) % 10 == 0:
                    print(f"after {offset + batch_size:7,}: {samples[-1]}", flush=True)
        after = measure_resources()
    print(f"before: {before}\nclosed: {after}")
    growth = max(samples[-1][key] - samples[0][key] for key in ("parent MB", "worker MB"))
    leaks = sum(after[key] - before[key] for key in ("processes", "descriptors", "files"))
    print(
        f"{job_count:,} jobs in {time.perf_counter() - start:.0f} s: "
        f"{mismatch_count} wrong verdicts and {leaks} leaks (target 0), "
        f"memory grew {growth} MB (target under {MAX_GROWTH_MB})"
    )
    sys.exit(bool(mismatch_count or leaks or growth >= MAX_GROWTH_MB))


if __name__ == "__main__":
    main()
