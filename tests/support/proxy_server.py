"""Runs `si2ca serve proxy` in a separate process or in a thread, with scripted policies."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import httpx

import si2ca
from si2ca.core.serving.http_server import open_server
from si2ca.proxy.options import ProxyOptions
from si2ca.proxy.routes import ProxyRoutes, format_error
from si2ca.proxy.service import open_proxy_service

BASH_SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
BASH_TOOL = {"type": "function", "function": {"name": "bash", "parameters": BASH_SCHEMA}}


@contextmanager
def run_proxy_thread(**options):
    """Yield an HTTP client whose base URL is that of a new proxy."""
    started = Future()

    async def serve_proxy():
        proxy_options, stop_requested = ProxyOptions.load(port=0, **options), asyncio.Event()
        async with open_proxy_service(proxy_options) as service:
            routes = ProxyRoutes(service).list_routes()
            async with open_server(routes, proxy_options, format_error) as url:
                started.set_result((url, asyncio.get_running_loop(), stop_requested))
                await stop_requested.wait()

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(asyncio.run, serve_proxy())
        server.add_done_callback(
            lambda _: started.done() or started.set_exception(server.exception())
        )
        url, loop, stop_requested = started.result()
        try:
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                yield client
        finally:
            loop.call_soon_threadsafe(stop_requested.set)
        server.result()


@contextmanager
def run_proxy_process(*arguments):
    """Yield the process of a new proxy, and its URL."""
    command = [sys.executable, "-m", "si2ca", "serve", "proxy", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            output = ""
            while not (match := re.search(r"listening on (\S+)", output)):
                line = process.stderr.readline()
                assert line, output
                output += line
            yield process, match[1]
        finally:
            process.kill()


def make_command_reply(command, call_id="call", **fields):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": call_id, "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]} | fields


def count_turns(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def reply_with_commands(body, seed):
    """A scripted policy whose candidates at a turn are distinct."""
    turn = count_turns(body)
    return make_command_reply(f"echo {turn} {'x' * (1 + seed % 4)} {seed % 997:03}", f"call{turn}")


def export_rows(run_directory, **options):
    path = run_directory.parent / "rows.jsonl"
    si2ca.export(run_directory, out=path, **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


def normalize_messages(messages):
    """Return the role, text, tool calls and tool call id of messages in OpenAI's format."""

    def normalize_call(call):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return call["id"], name, json.loads(arguments) if isinstance(arguments, str) else arguments

    return [
        (
            message["role"],
            message.get("content") or "",
            [normalize_call(call) for call in message.get("tool_calls") or ()],
            message.get("tool_call_id"),
        )
        for message in messages
    ]
