"""Measures `serve sandbox` with verl's client, against a server with an interpreter per request.

The client is `sandbox_fusion/utils.py` from a verl wheel (`pip download --no-deps verl`), which
needs only `requests`. It runs in a thread per connection. Every program is correct, so any result
but True is a false failure. Half of the requests are stdin programs, and half are function calls
in verl's wrapper. The baseline isolates nothing. CPU time is that of the server's process tree.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

CLIENT_PATH = "verl/utils/reward_score/sandbox_fusion/utils.py"
PROGRAM = "import sys\nprint(sum(map(int, sys.stdin.read().split())))"
FUNCTION = "def add(numbers):\n    return sum(numbers)"
TARGET_SPEEDUP = 5


async def serve_baseline():
    from aiohttp import web

    from si2ca.core.events import add_listener
    from si2ca.core.serving.http_server import serve_until_stopped
    from si2ca.core.serving.options import ServerOptions
    from si2ca.core.verifier.pool import get_cpu_count

    semaphore = asyncio.Semaphore(2 * get_cpu_count())

    async def run_code(request):
        body = await request.json()
        async with semaphore:
            with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
                print(body["code"], file=file, flush=True)
                pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
                process = await asyncio.create_subprocess_exec(sys.executable, file.name, **pipes)
                stdout, stderr = await process.communicate(body["stdin"].encode())
        result = {"status": "Finished", "return_code": process.returncode}
        result |= {"stdout": stdout.decode(), "stderr": stderr.decode()}
        status = "Failed" if process.returncode else "Success"
        return web.json_response({"status": status, "run_result": result})

    with add_listener(lambda _, fields: print(fields["message"], file=sys.stderr, flush=True)):
        await serve_until_stopped([web.post("/run_code", run_code)], ServerOptions(port=0))


def load_client(wheel_path):
    client = ModuleType("verl_client")
    with zipfile.ZipFile(wheel_path) as wheel:
        exec(wheel.read(CLIENT_PATH), vars(client))
    return client


def get_cpu_seconds(pid):
    root, total_seconds = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total_seconds += sum(process.cpu_times()[:4])
    return total_seconds


def measure_server(name, command, client, request_count, connection_count):
    """Print and return the requests per second and the server's CPU seconds per request."""
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stderr if "listening on" in line).split()[-1]
            threading.Thread(target=server.stderr.read, daemon=True).start()

            def send_case(index):
                numbers, is_call = [index, 2, 3], index % 2
                stdin = json.dumps(numbers) if is_call else " ".join(map(str, numbers))
                code, fn_name = (FUNCTION, "add") if is_call else (PROGRAM, None)
                case = (index, stdin, sum(numbers), f"{url}/run_code", code, 10, 1024, "python")
                return client._process_single_case(*case, fn_name=fn_name)[0]

            with ThreadPoolExecutor(connection_count) as threads:
                list(threads.map(send_case, range(16)))
                start_cpu_seconds, start_time = get_cpu_seconds(server.pid), time.perf_counter()
                results = Counter(map(str, threads.map(send_case, range(request_count))))
                throughput = request_count / (time.perf_counter() - start_time)
                cpu_seconds = (get_cpu_seconds(server.pid) - start_cpu_seconds) / request_count
        finally:
            server.terminate()
    print(
        f"{name:20}{request_count:6} requests, {request_count - results['True']} false failures, "
        f"{throughput:5.0f} requests/s, {1000 * cpu_seconds:5.2f} ms of server CPU each",
        flush=True,
    )
    return throughput, cpu_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verl", type=Path, metavar="WHEEL")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--baseline-requests", type=int, default=600)
    parser.add_argument("--connections", type=int, default=128)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--serve-baseline", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_baseline:
        return asyncio.run(serve_baseline())
    if not options.verl:
        return print("skipped: pass --verl WHEEL, from `pip download --no-deps verl`")
    if options.quick:
        options.requests, options.baseline_requests = 600, 100
    client = load_client(options.verl)
    servers = [
        ("fresh interpreter", [__file__, "--serve-baseline"], options.baseline_requests),
        ("si2ca", ["-m", "si2ca", "serve", "sandbox", "--port", "0"], options.requests),
    ]
    (baseline_throughput, baseline_cpu), (throughput, cpu) = (
        measure_server(name, command, client, count, options.connections)
        for name, command, count in servers
    )
    print(
        f"{throughput / baseline_throughput:.1f}x the throughput (target {TARGET_SPEEDUP}x), "
        f"{baseline_cpu / cpu:.1f}x less server CPU"
    )


if __name__ == "__main__":
    main()
