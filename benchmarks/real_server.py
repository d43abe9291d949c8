"""Runs against a real OpenAI-compatible server: an existing one, or a new llama-server.

`curate` runs starter tasks with each judge. On llama-server, the judges then score a growing,
model-written history. The uncached token count that the server reports is compared with its lower
bound: the tokens, under the server's template and tokenizer, after the longest prefix shared with
an earlier prompt.
"""

import argparse
import asyncio
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from operator import eq

import httpx

import si2ca
from si2ca import Case, Judge, Message, Model, Request, TaskSource
from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.plugin import parse_spec
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.store import Store
from si2ca.core.text.code_blocks import format_code_block

REGISTRY = Registry()
LLAMA_SERVER = "llama-server --jinja -t 1 -np 4 -c 8192 --kv-unified --host 127.0.0.1"


@contextmanager
def start_llama_server(gguf):
    """Start llama-server and yield its URL. Its log is written to stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = str(free_socket.getsockname()[1])
    argv = [*LLAMA_SERVER.split(), "--port", port, "-m", gguf]
    with subprocess.Popen(argv, stdout=sys.stderr) as server:
        try:
            while not is_healthy(f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    raise SystemExit(f"llama-server could not serve {gguf}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_healthy(root_url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{root_url}/health").is_success
    return False


class RecordingModel(CachedModel):
    """Records each request with the usage that the server reports for it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.recorded_requests = []

    async def draw(self, request, draws=range(1)):
        replies = await super().draw(request, draws)
        self.recorded_requests.append((request, replies[0].usage))
        return replies


def make_candidate(turn, index):
    command = f"grep -n 'def step_{turn}_{index}' src/module_{turn}.py"
    content = f"I will look for step {turn}.{index}.\n{format_code_block(command, 'bash')}"
    return Message(role="assistant", content=content), Action(
        commands=(command,), normalized_hash=command
    )


def generate_cases(model, turns):
    task = next(iter(REGISTRY.create_plugin(TaskSource, "starter").tasks()))
    # A random first word ensures that only the rubric can be cached from an earlier run.
    instruction, history = f"{secrets.token_hex(4)} {task.instruction}", []
    for turn in range(turns):
        candidates = [make_candidate(turn, index) for index in range(2)]
        yield Case(
            instruction=instruction,
            reference=task.reference,
            request=Request(messages=(), task_id=task.id),
            history=tuple(history),
            candidates=candidates,
            samples=None,
            model=model,
            try_examples=None,
        )
        output = "\n".join(f"{line}: return step_{turn}(value, {line})" for line in range(12))
        history.append((candidates[0][1], Observation(outputs=(output,))))


def count_new_tokens(root_url, requests):
    """Yield each request's token count after the longest prefix shared with an earlier one."""
    earlier_prompts = [[]]
    for request in requests:
        messages = [{"role": m.role, "content": m.content} for m in request.messages]
        text = httpx.post(f"{root_url}/apply-template", json={"messages": messages}).json()[
            "prompt"
        ]
        content = {"content": text + request.prefill, "parse_special": True}
        tokens = httpx.post(f"{root_url}/tokenize", json=content).json()["tokens"]
        yield len(tokens) - max(sum(takewhile(bool, map(eq, tokens, e))) for e in earlier_prompts)
        earlier_prompts.append(tokens)


async def measure_prefix_caching(name, api_base, spec, turns):
    plugin = REGISTRY.create_plugin(Model, name, api_base=api_base)
    judge = REGISTRY.create_plugin(Judge, f"{spec}:max_tokens=16")
    with tempfile.TemporaryDirectory() as directory, Store(directory, write=True) as store:
        model = RecordingModel(plugin, "server", StoreLedger(store), "judge")
        try:
            for case in generate_cases(model, turns):
                await judge.score(case)
        finally:
            await plugin.close()
    # Exclude the first turn, whose cache hits depend on earlier requests.
    new_counts = list(
        count_new_tokens(api_base.removesuffix("/v1"), [r for r, _ in model.recorded_requests])
    )
    usages = [usage for _, usage in model.recorded_requests[2:]]
    prompt, cached = sum(u.prompt for u in usages), sum(u.cached for u in usages)
    print(
        f"{spec} on {name}, turns 2 to {turns}: {prompt:,} prompt tokens, {cached:,} cached "
        f"({cached / prompt:.0%}), {sum(new_counts[2:]):,} new; "
        f"uncached over new {(prompt - cached) / sum(new_counts[2:]):.2f} (target: at most 1.15)"
    )


def run_curate(arguments, api_base, judge):
    with tempfile.TemporaryDirectory() as run_directory:
        result = si2ca.curate(
            "starter",
            model=arguments.model,
            api_base=api_base,
            strategy="full",
            judge=judge,
            limit=1 if arguments.quick else arguments.limit,
            max_turns=2,
            max_tokens=96,
            workers=1,
            out=run_directory,
        )
    cost = result.cost.get("judge", si2ca.Usage())
    print(
        f"curate with {judge}: {result.episodes} episodes, {result.errors} errors (target: 0), "
        f"decisions {result.labels}; judge tokens: {cost.prompt:,} prompt, {cost.cached:,} cached"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--api-base", help="URL of a running server")
    server.add_argument("--gguf", help="a model file for llama-server, which must be on the PATH")
    parser.add_argument("--model", default="openai/smollm2")
    parser.add_argument("--judges", nargs="*", default=["rubric:max_tokens=160", "expected"])
    parser.add_argument("--limit", type=int, default=2, help="number of tasks for curate")
    parser.add_argument("--quick", action="store_true", help="one task and three turns")
    arguments = parser.parse_args()
    with (
        start_llama_server(arguments.gguf)
        if arguments.gguf
        else nullcontext(arguments.api_base) as url
    ):
        for judge in arguments.judges:
            run_curate(arguments, url, judge)
        if httpx.get(f"{url}/models").json()["data"][0]["owned_by"] == "llamacpp":
            name = parse_spec(arguments.model)[0]
            for model in (f"{name},concurrency=1", name):
                for spec in ("rubric", "expected"):
                    asyncio.run(
                        measure_prefix_caching(model, url, spec, 3 if arguments.quick else 8)
                    )


if __name__ == "__main__":
    main()
