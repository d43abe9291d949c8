"""Measures client CPU time per request with a 60-turn history, against a scripted server.

The server runs in a separate process, so its CPU time is excluded.
"""

import argparse
import asyncio
import multiprocessing
import sys
from pathlib import Path
from time import process_time

from si2ca import Message, Request
from si2ca._plugins.models.litellm import LiteLLMModel
from si2ca._plugins.models.litellm.routing import import_litellm
from si2ca.core.interfaces.model import ToolCall

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.loopback_server import LoopbackServer

TURNS = 60


def run_server(pipe):
    with LoopbackServer() as server:
        pipe.send(server.url)
        pipe.recv()


def generate_history():
    yield Message(role="user", content="task " * 300)
    for turn in range(TURNS):
        call = ToolCall(id=f"call{turn}", name="bash", arguments=f'{{"command": "cat {turn}.py"}}')
        yield Message(role="assistant", content="thought " * 40, tool_calls=[call])
        yield Message(role="tool", content="a line of output\n" * 100, tool_call_id=call.id)


async def measure_cpu_ms(send, request_count):
    await send()
    start = process_time()
    for _ in range(request_count):
        await send()
    return (process_time() - start) / request_count * 1000


async def main(url, request_count):
    request, cpu_ms_by_model = Request(messages=tuple(generate_history())), {}
    for name in ("openai/scripted", "lm_studio/scripted"):
        model = LiteLLMModel(name=name, api_base=url)
        cpu_ms_by_model[name] = await measure_cpu_ms(
            lambda m=model: m.generate(request, range(1)), request_count
        )
        await model.close()
    messages = [
        {"role": m.role, "content": m.content}
        | ({"tool_call_id": m.tool_call_id} if m.tool_call_id else {})
        | (
            {"tool_calls": [serialize_tool_call(call) for call in m.tool_calls]}
            if m.tool_calls
            else {}
        )
        for m in request.messages
    ]
    baseline_ms = await measure_cpu_ms(
        lambda: import_litellm().acompletion(
            "openai/scripted", messages, api_base=url, api_key="none"
        ),
        request_count,
    )
    await import_litellm().close_litellm_async_clients()
    direct_ms, translated_ms = cpu_ms_by_model.values()
    print(f"litellm.acompletion alone       {baseline_ms:5.2f} ms")
    print(f"si2ca, a translated provider    {translated_ms:5.2f} ms")
    print(
        f"si2ca, OpenAI-compatible server {direct_ms:5.2f} ms: "
        f"{baseline_ms / direct_ms:.1f}x less (target 4x)"
    )


def serialize_tool_call(call):
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="30 requests of each kind, not 300")
    request_count = 30 if parser.parse_args().quick else 300
    parent_pipe, child_pipe = multiprocessing.Pipe()
    server = multiprocessing.Process(target=run_server, args=(child_pipe,), daemon=True)
    server.start()
    asyncio.run(main(parent_pipe.recv(), request_count))
    parent_pipe.send(None)
    server.join()
