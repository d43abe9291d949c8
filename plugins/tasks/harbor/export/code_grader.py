"""Grades solution.py with si2ca's verifier. It runs as /tests/grade.py, on Python 3.8 or later."""

import gzip
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

_FRAME_HEADER = struct.Struct(">I")
_RESULTS_START = b'{"results":'


def compute_reward() -> float:
    """Return the fraction of tests that the solution passes."""
    settings = json.loads(Path("/tests/settings.json").read_bytes())
    os.remove("/tests/settings.json")  # The solution could read the expected values.
    solution = Path(settings["solution"])
    code = solution.read_text("utf-8-sig", "replace") if solution.is_file() else ""
    request = json.dumps([{"code": code, "tests": settings["tests"]}]).encode()
    program = gzip.decompress(Path("/tests/verifier.gz").read_bytes())
    with subprocess.Popen(
        [sys.executable, "-c", settings["bootstrap"]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**settings["variables"], "PATH": os.environ.get("PATH", os.defpath)},
        cwd="/tmp",
    ) as verifier:
        assert verifier.stdin is not None and verifier.stdout is not None
        # The input stays open until the reply, because the verifier exits when it is closed.
        verifier.stdin.write(program + _FRAME_HEADER.pack(len(request)) + request)
        verifier.stdin.flush()
        reply = b""
        while _RESULTS_START not in reply:
            (size,) = _FRAME_HEADER.unpack(verifier.stdout.read(_FRAME_HEADER.size))
            reply = verifier.stdout.read(size)
    text = reply[reply.index(_RESULTS_START) :].decode(errors="replace")
    results = json.JSONDecoder().raw_decode(text)[0]["results"]
    for index, failure in enumerate(results):
        print(f"test {index}: {': '.join(failure[:2]) if failure else 'passed'}")
    return float(results.count(None) / len(results))


if __name__ == "__main__":
    Path("/tests/reward.json").write_text(json.dumps({"reward": compute_reward()}))
