"""A scripted model and simulated tasks for benchmarks/scale.py. No model runs, and no command.

What remains is si2ca's own work: the loop, the ledger, the store and the summaries.
"""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from si2ca import Grade, Message, Model, Reply, Task, TaskSource, Usage, hookimpl
from si2ca.core.grading import TestResult
from si2ca.core.interfaces.environment import Action, Environment, Observation
from si2ca.core.interfaces.model import ToolCall

# Slices of source code compress about as well as an agent's text does.
TEXT = Path(random.__file__).read_text()
REPLY_CHARS, OUTPUT_CHARS = 300, 1000


def slice_text(seed: int, length: int) -> str:
    start = seed % (len(TEXT) - length)
    return TEXT[start : start + length]


class SimulatedEnvironment(Environment):
    max_turns = 250

    def __init__(self, task: "SimulatedTask") -> None:
        self.task, self.steps = task, 0

    def get_initial_messages(self):
        return [Message(role="user", content=self.task.instruction)]

    def parse_action(self, reply):
        return Action(
            commands=(reply.tool_calls[0].arguments,), normalized_hash=reply.tool_calls[0].id
        )

    def format_observation(self, reply, observation):
        call = reply.tool_calls[0].id
        return [Message(role="tool", content=observation.outputs[0], tool_call_id=call)]

    async def step(self, action):
        self.steps += 1
        return Observation(
            outputs=(slice_text(int(action.normalized_hash), OUTPUT_CHARS),),
            mutated=self.steps % 8 == 0,
            submitted=self.steps == self.task.turns,
        )

    async def get_submission(self):
        return self.task.id


class SimulatedTask(Task):
    turns: int

    def create_environment(self, config, executor):
        return SimulatedEnvironment(self)

    async def grade_submission(self, submission, executor):
        verdict = "passed" if int(self.id) % 100 < 47 else "wrong_answer"
        return Grade(results=(TestResult(verdict=verdict),))


class SimulatedTasks(TaskSource):
    """An unbounded sequence of tasks of `turns` turns on average; pass --limit."""

    turns: int = 60

    def tasks(self) -> Iterator[SimulatedTask]:
        for n in range(sys.maxsize):
            turns = self.turns // 2 + n % (self.turns + 1)
            instruction = slice_text(7 * n, 1500)
            yield SimulatedTask(id=str(n), instruction=instruction, turns=turns, source="simulated")


class ScriptedAgent(Model):
    """Replies immediately, and prints the time of its first request to stderr."""

    async def generate(self, request, draws):
        if "has_replied" not in vars(self):
            vars(self)["has_replied"] = True
            print("first request at", time.time(), file=sys.stderr)
        replies = []
        for seed in map(request.get_sample_seed, draws):
            call = ToolCall(id=str(seed), name="bash", arguments=f'{{"command": "cat {seed}.py"}}')
            message = Message(
                role="assistant", content=slice_text(seed, REPLY_CHARS), tool_calls=(call,)
            )
            usage = Usage(
                prompt=len(request.messages) * (REPLY_CHARS + OUTPUT_CHARS) // 8,
                generated=REPLY_CHARS // 4,
            )
            replies.append(Reply(message=message, usage=usage))
        return replies


@hookimpl
def si2ca_task_sources():
    return {"simulated-agent": SimulatedTasks}


@hookimpl
def si2ca_models():
    return {"scripted-agent": ScriptedAgent}
