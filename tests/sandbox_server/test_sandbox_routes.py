import asyncio
import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import aiohttp
import httpx
import pytest

from si2ca import AsyncSandbox, BadInput, InfrastructureError, Sandbox
from si2ca.core.serving.http_server import open_server
from si2ca.core.serving.options import ServerOptions
from si2ca.sandbox_server import request_queue
from si2ca.sandbox_server.routes import SandboxRoutes
from si2ca.verl import compute_score

DOUBLE_PYTHON = "print(2 * int(input()))"
DOUBLE_CPP = '#include <cstdio>\nint main() { int n; scanf("%d", &n); printf("%d\\n", 2 * n); }'
DOUBLE_TESTS = {"inputs": ["1", ["21"]], "outputs": ["2\n", ["42"]]}
requires_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


@pytest.fixture(scope="module")
def client():
    command = [sys.executable, "-m", "si2ca", "serve", "sandbox", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "listening on" in line).split()[-1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http_client:
                yield http_client
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def run_code(client, code, language="python", **fields):
    return client.post("/run_code", json={"code": code, "language": language, **fields}).json()


def test_ping(client):
    assert client.get("/v1/ping").json() == "pong"


@pytest.mark.parametrize(
    ("code", "fields", "return_code", "stdout", "stderr"),
    [
        (DOUBLE_PYTHON, {"stdin": "21"}, 0, "42\n", ""),
        ("import statistics\nprint(__name__)", {}, 0, "__main__\n", ""),
        ("print(1)\n1 / 0", {}, 1, "1\n", "    1 / 0\n"),
        ("raise SystemExit('stopped')", {}, 1, "", "stopped"),
        ("def f(:", {}, 1, "", "SyntaxError"),
        ("while True: pass", {"run_timeout": 0.2}, None, "", ""),
        ("import time; time.sleep(600)", {"run_timeout": 0.2}, None, "", ""),
        ("x = b'x' * (100 << 20)", {"memory_limit_MB": 64}, 137, "", "64 MB"),
        ("x = b'x' * (100 << 20)", {"memory_limit_MB": -1}, 0, "", ""),
        ("read n; echo $n; exit 3", {"language": "bash", "stdin": "7\n"}, 3, "7\n", ""),
        ("\ufeffecho a\r\necho b\r\n", {"language": "bash"}, 0, "a\nb\n", ""),
        ("exit 124", {"language": "bash"}, 124, "", ""),
        ("echo a; sleep 600", {"language": "bash", "run_timeout": 0.2}, None, "a\n", ""),
        ("while True: pass", {"fetch_files": ["a"], "run_timeout": 0.2}, None, "", ""),
        ("x = b'x' * (100 << 20)", {"fetch_files": ["a"], "memory_limit_MB": 64}, 137, "", "64 MB"),
    ],
)
def test_run_code_reports_the_result(client, code, fields, return_code, stdout, stderr):
    response = run_code(client, code, **fields)
    result = response["run_result"]
    assert response["status"] == ("Success" if return_code == 0 else "Failed")
    assert result["status"] == ("TimeLimitExceeded" if return_code is None else "Finished")
    assert (result["return_code"], result["stdout"]) == (return_code, stdout)
    assert stderr in result["stderr"]


def test_waiting_for_a_core_does_not_count_toward_the_timeout_of_a_command(client):
    core = min(os.sched_getaffinity(0))
    pin_to_core = f"import os, time; os.sched_setaffinity(0, [{core}])\n"
    code = f"{pin_to_core}end = time.monotonic() + 1.2\nwhile time.monotonic() < end: pass"
    busy_command = [sys.executable, "-c", f"{pin_to_core}while True: pass"]
    with ExitStack() as stack:
        for _ in range(3):  # The scheduler may divide a core between sessions, not processes.
            process = stack.enter_context(subprocess.Popen(busy_command, start_new_session=True))
            stack.callback(process.kill)
        response = run_code(client, code, fetch_files=["a"], run_timeout=0.9)
    assert response["status"] == "Success"


def test_requests_share_no_files_or_random_state(client):
    code = "import statistics, random; print(random.random())"
    assert len({run_code(client, code)["run_result"]["stdout"] for _ in range(4)}) == 4
    assert run_code(client, "open('a', 'w')")["status"] == "Success"
    assert "FileNotFoundError" in run_code(client, "open('a')")["run_result"]["stderr"]


def test_files_are_written_and_fetched_inside_the_sandbox(client, tmp_path):
    (host_file := tmp_path / "host.txt").write_text("host")
    code = f"import os; os.rename('d/a', 'b'); os.symlink({str(host_file)!r}, 'link')"
    files = {"d/a": base64.b64encode(b"\xff").decode(), "skipped": None}
    response = run_code(client, code, files=files, fetch_files=["b", "missing", "link"])
    assert response["files"] == {"b": files["d/a"]}


@pytest.mark.parametrize(
    "fields",
    [
        {"files": {"../a": ""}},
        {"fetch_files": ["/a"]},
        {"files": {"a": "x"}},
        {"files": {"a": "-_-_"}},
        {"files": {".si2ca-supervisor/a": ""}},
        {"language": "go"},
    ],
)
def test_invalid_requests_are_refused(client, fields):
    body = {"code": "", "language": "python"} | fields
    assert client.post("/run_code", json=body).status_code == 400


@requires_compiler
def test_cpp_is_compiled_once(client):
    first, second = (run_code(client, DOUBLE_CPP, "cpp", stdin=stdin) for stdin in ("1", "21"))
    assert [r["run_result"]["stdout"] for r in (first, second)] == ["2\n", "42\n"]
    assert first["compile_result"] == second["compile_result"]
    failed = run_code(client, "int main() { x; }", "cpp")
    assert (failed["status"], failed["run_result"]) == ("Failed", None)
    assert "error" in failed["compile_result"]["stderr"]
    in_workspace = run_code(client, DOUBLE_CPP, "cpp", stdin="2", fetch_files=["missing"])
    assert in_workspace["run_result"]["stdout"] == "4\n"


@requires_compiler
@pytest.mark.parametrize("isolation", ["auto", "landlock"])
def test_cpp_solutions_are_graded(isolation):
    with Sandbox(isolation=isolation) as sandbox:
        try:
            sandbox.run("true")
        except InfrastructureError as error:
            pytest.skip(str(error))
        sources = [DOUBLE_CPP, "int main() {}", "int main() { x; }", "int main() { return 1; }"]
        grades = sandbox.verify_many((source, DOUBLE_TESTS) for source in sources)
    expected = ["passed", "wrong_answer", "syntax_error", "runtime_error"]
    assert [grade.verdict for grade in grades] == expected


def test_unusable_compiler_gives_no_grade():
    with Sandbox(memory_mb=48) as sandbox, pytest.raises(InfrastructureError, match=r"g\+\+"):
        sandbox.verify("#include <bits/stdc++.h>\nint main() {}", DOUBLE_TESTS)


@pytest.mark.parametrize(
    "tests",
    [
        "\ufeffif True:\r\n    assert f() == 1\r\n",
        '\ufeff["assert f() == 1"]\r\n',
        {"inputs": ["\ufeffab\r\n"], "outputs": ["\ufeff2\r\n"]},
    ],
)
def test_a_byte_order_mark_and_crlf_do_not_change_a_grade(client, tests):
    code = "\ufefff = lambda: 1\r\nif __name__ == '__main__': print(len(input()))\r\n"
    assert client.post("/verify", json={"code": code, "tests": tests}).json()["passed"]


def test_verify_and_reward_grade_fenced_replies(client):
    reply = "Here:\n```python\nprint(2)\n```"
    grade = client.post("/verify", json={"code": reply, "tests": DOUBLE_TESTS}).json()
    assert (grade["passed"], grade["verdict"], grade["reward"]) == (False, "wrong_answer", 0.5)
    body = {"prompt": "", "response": reply, "label": json.dumps(DOUBLE_TESTS)}
    assert client.post("/reward", json=body).json() == 0.5
    assert client.post("/reward", json=body | {"prompt": "<think>\n"}).json() == 0
    assert client.post("/reward", json=body | {"label": []}).status_code == 422
    assert client.post("/reward", json=body | {"label": None}).status_code == 400


def test_overload_gives_504_and_queued_requests_outlast_the_read_timeout(monkeypatch):
    monkeypatch.setattr(request_queue, "KEEPALIVE_INTERVAL_SECONDS", 0.01)

    async def send_requests():
        async with AsyncSandbox() as sandbox, aiohttp.ClientSession() as session:
            queue = request_queue.RequestQueue(worker_count=1, max_pending=2)
            routes = SandboxRoutes(sandbox.executor, queue).list_routes()
            async with open_server(routes, ServerOptions(port=0)) as url:

                def post_code(code):
                    body = {"code": code, "language": "python", "run_timeout": 600}
                    return session.post(f"{url}/run_code", json=body)

                running = await post_code("import time; time.sleep(600)")
                queued = await post_code("print(1)")
                assert await queued.content.readexactly(3) == b"   "
                assert (await post_code("print(1)")).status == 504
                running.close()
                assert (await queued.json())["run_result"]["stdout"] == "1\n"

    asyncio.run(send_requests())


@pytest.mark.parametrize(
    ("reply", "ground_truth", "score"),
    [
        (f"```python\n{DOUBLE_PYTHON}\n```", json.dumps(DOUBLE_TESTS), 1),
        pytest.param(
            f"```cpp\n{DOUBLE_CPP}\n```\n```\n42\n```", DOUBLE_TESTS, 1, marks=requires_compiler
        ),
        ("print(2)", DOUBLE_TESTS, 0.5),
        ("def f(a, b): return a + b", {"fn_name": "f", "inputs": [[1, 2]], "outputs": [[3]]}, 1),
        (
            "class Solution:\n    def f(self, a: List[int], b): return a + [b]",
            {"fn_name": "f", "inputs": ["[1]\n2", "[]\n2"], "outputs": ["[1, 2]", "[3]"]},
            0.5,
        ),
        ("def f(): exit(0)", {"assert_case": ["assert f() == 1"]}, 0),
    ],
)
def test_verl_reward_function(reply, ground_truth, score):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: compute_score("taco", reply, ground_truth), range(2)))
    assert results == [{"score": score, "acc": float(score == 1)}] * 2


@pytest.mark.parametrize(
    "ground_truth", [{"inputs": ["1"], "outputs": []}, {"inputs": []}, {"a": 1}]
)
def test_verl_reward_function_refuses_unusable_tests(ground_truth):
    with pytest.raises(BadInput):
        compute_score("taco", "print(1)", ground_truth)
