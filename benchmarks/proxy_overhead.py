"""Measures a proxy's CPU time per request, for si2ca and its peers.

Every proxy is a separate process that forwards one sample per request to the same scripted server.
The figure is the CPU time of that process and its children, so waiting does not count. The proxies
get the same requests, in alternating batches, so that other load affects all of them alike.

In a workload, each request extends the previous one of its episode by a turn, and no command or
output occurs twice. Each episode's first request is sent before the measurement. Under `unseen`,
every request instead has a history that the proxy has never received.

`--peers` is the `bin` directory of an environment with `litellm[proxy]` and `its-hub[iaas]`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.proxy_server import BASH_SCHEMA, BASH_TOOL, make_command_reply


class Workload(NamedTuple):
    turn_count: int = 60
    """The mean length of a history. A turn has about 2 kB."""
    episode_count: int = 20
    is_anthropic: bool = False
    stream: bool = False
    is_unseen: bool = False
    is_concurrent: bool = False
    """Whether all episodes send their requests at once, and not one after another."""


WORKLOADS = {
    "60-turns": Workload(),
    "concurrent": Workload(is_concurrent=True),
    "unseen": Workload(episode_count=4, is_unseen=True),
    "streaming": Workload(episode_count=10, stream=True),
    "5-turns": Workload(turn_count=5, episode_count=10),
    "500-turns": Workload(turn_count=500, episode_count=2),
    "anthropic": Workload(episode_count=5, is_anthropic=True, stream=True),
}
BATCH_COUNT = 9
STARTUP_TIMEOUT_SECONDS = 300
episode_numbers = count()


def make_reply(messages):
    """Return the scripted reply, which is unique to the episode and the turn."""
    label = f"{messages[1]['content'].split()[2]}{len(messages)}".replace(".", "_")
    command, content = f"grep -n parse src/m{label}.py", "I will look at the next file."
    return make_command_reply(command, f"c{label}", role="assistant", content=content)


class UpstreamHandler(BaseHTTPRequestHandler):
    """Replies with `make_reply`, as one chunk if the request asks for a stream."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_text('{"data": []}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message, choice = make_reply(body["messages"]), {"index": 0, "finish_reason": "tool_calls"}
        usage = {"prompt_tokens": 30000, "completion_tokens": 30, "total_tokens": 30030}
        response = {"id": "1", "created": 1, "model": "scripted", "usage": usage}
        if not body.get("stream"):
            response |= {"object": "chat.completion", "choices": [choice | {"message": message}]}
            return self.send_text(json.dumps(response))
        message["tool_calls"][0]["index"] = 0
        response |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        self.send_text(f"data: {json.dumps(response)}\n\ndata: [DONE]\n\n", "text/event-stream")

    def send_text(self, text, content_type="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def start_upstream():
    """Yield the URL of the scripted server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), UpstreamHandler) as server:
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def make_result(call_id, label):
    output = "".join(f"{line}: value = parse({label}, {line})\n" for line in range(50))
    content = f"<returncode>0</returncode>\n<output>\n{output}</output>"
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def make_history(turn_count):
    """Return a new episode id and a history that shares only its system message with others."""
    episode = next(episode_numbers)
    messages = [
        {"role": "system", "content": "You are a software engineer. " * 100},
        {"role": "user", "content": f"Fix issue {episode}. " * 100},
    ]
    for turn in range(turn_count):
        command = f"sed -n '{turn},+50p' src/file{episode}.py | grep -v '^$'"
        reply = make_command_reply(
            command, f"h{turn}", role="assistant", content="Next step. " * 20
        )
        messages += [reply, make_result(f"h{turn}", f"{episode}_{turn}")]
    return episode, messages


def convert_to_anthropic(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
        return {"role": "user", "content": [result | {"content": message["content"]}]}
    blocks = [
        {"type": "tool_use", "id": call["id"], "name": "bash"}
        | {"input": json.loads(call["function"]["arguments"])}
        for call in message.get("tool_calls", ())
    ]
    text = {"type": "text", "text": message["content"]}
    return message if not blocks else {"role": "assistant", "content": [text, *blocks]}


def build_request(workload, episode, messages):
    """Return the episode, the path and the body of a request, and text that its reply must have."""
    path = "/v1/messages" if workload.is_anthropic else "/v1/chat/completions"
    body = {"model": "scripted", "messages": messages, "tools": [BASH_TOOL]}
    if workload.is_anthropic:
        body |= {"system": messages[0]["content"], "max_tokens": 4096}
        body["messages"] = list(map(convert_to_anthropic, messages[1:]))
        body["tools"] = [{"name": "bash", "input_schema": BASH_SCHEMA}]
    call_id = make_reply(messages)["tool_calls"][0]["id"]
    return episode, path, json.dumps(body | {"stream": workload.stream}).encode(), call_id


def generate_batches(workload, episode_count):
    """Yield a batch of requests to warm up with, and then `BATCH_COUNT` batches to measure."""
    first_turn = workload.turn_count - BATCH_COUNT // 2 - 1
    episodes = [make_history(first_turn) for _ in range(episode_count)]
    for _ in range(1 + BATCH_COUNT):
        if workload.is_unseen:
            episodes = [make_history(workload.turn_count) for _ in range(episode_count)]
        yield [build_request(workload, *episode) for episode in episodes]
        for _, messages in episodes:
            reply = make_reply(messages)
            call_id = reply["tool_calls"][0]["id"]
            messages += [reply, make_result(call_id, call_id)]


@contextmanager
def start_proxy(name, peers, upstream_url, directory):
    """Yield the process, and a function that sends a result of `build_request`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    if name == "si2ca":
        command = [sys.executable, "-m", "si2ca", "serve", "proxy", "--strategy", "standard"]
        command += ["--model", "openai/scripted", "--api-base", upstream_url, "--out", "run"]
    elif name == "LiteLLM":
        parameters = {"model": "openai/scripted", "api_base": upstream_url, "api_key": "unused"}
        config = {"model_list": [{"model_name": "scripted", "litellm_params": parameters}]}
        config["litellm_settings"] = {"use_chat_completions_url_for_anthropic_messages": True}
        (directory / "litellm.yaml").write_text(json.dumps(config))
        command = [peers / "litellm", "--config", "litellm.yaml"]
    else:
        command = [peers / "its-iaas"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    key = "sk-" + os.urandom(16).hex()
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "LITELLM_MASTER_KEY": key}
    environment["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    log_path = directory / f"{name}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    limits = httpx.Limits(keepalive_expiry=2)  # The peers close a connection after 5 idle seconds.
    url = f"http://127.0.0.1:{port}"
    client = httpx.Client(base_url=url, headers=headers, timeout=120, limits=limits)

    def send_request(episode, path, body, expected_text):
        prefix = f"/episodes/{episode}" if name == "si2ca" else ""
        response = client.post(prefix + path, content=body)
        if expected_text not in response.text:
            sys.exit(f"{name} sent an unexpected response: {response.text[:500]}")

    try:
        wait_until_listening(client, process, log_path)
        if name == "its-hub":
            settings = {"endpoint": upstream_url, "api_key": "unused", "model": "scripted"}
            settings |= {"alg": "self-consistency", "tool_vote": "tool_name", "budget": 1}
            settings["regex_patterns"] = ["(.*)"]
            client.post("/configure", json=settings).raise_for_status()
        yield psutil.Process(process.pid), send_request
    finally:
        client.close()
        process.terminate()
        process.wait()


def wait_until_listening(client, process, log_path):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            return client.get("/v1/models")
        time.sleep(0.2)
    sys.exit(f"the proxy did not start:\n{log_path.read_text()[-2000:]}")


def get_cpu_seconds(process):
    """Return the CPU time of a process tree. `cpu_times` has a resolution of only 10 ms."""
    return sum(
        int(path.read_text().split()[0]) / 1e9
        for member in (process, *process.children(recursive=True))
        for path in Path(f"/proc/{member.pid}/task").glob("*/schedstat")
    )


def measure_workload(proxies, workload, episode_count):
    """Return the CPU milliseconds per request, by proxy."""
    cpu_seconds = Counter()
    for batch_index, batch in enumerate(generate_batches(workload, episode_count)):
        for name, (process, send_request) in proxies.items():
            if workload.is_anthropic and name == "its-hub":  # It has no such route.
                continue
            start_seconds = get_cpu_seconds(process)
            with ThreadPoolExecutor(len(batch) if workload.is_concurrent else 1) as pool:
                list(pool.map(send_request, *zip(*batch, strict=True)))
            cpu_seconds[name] += get_cpu_seconds(process) - start_seconds if batch_index else 0
    request_count = BATCH_COUNT * episode_count
    return {name: 1000 * seconds / request_count for name, seconds in cpu_seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="without it, only si2ca is measured")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    names = ["si2ca", "its-hub", "LiteLLM"] if options.peers else ["si2ca"]
    peers = options.peers and options.peers.absolute()
    with ExitStack() as stack:
        url = stack.enter_context(start_upstream())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        proxies = {n: stack.enter_context(start_proxy(n, peers, url, directory)) for n in names}
        print(f"{'CPU ms':10}", *(f"{name:>8}" for name in names), " si2ca / best peer")
        for label in options.workloads:
            workload = WORKLOADS[label]
            episode_count = 1 if options.quick else workload.episode_count
            cpu_ms = measure_workload(proxies, workload, episode_count)
            cells = [f"{cpu_ms[name]:8.2f}" if name in cpu_ms else f"{'-':>8}" for name in names]
            own_ms, *peer_ms = cpu_ms.values()
            ratio = f"{own_ms / min(peer_ms):8.2f}" if peer_ms else ""
            print(f"{label:10}", *cells, ratio, flush=True)


if __name__ == "__main__":
    main()
