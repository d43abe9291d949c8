"""A scripted model and model-written tasks that need no state, so that any process can load them.

The model appends each request to its `log` file as it starts.
"""

import asyncio
import os
import random

from si2ca import CodeTask, Message, Model, Reply, TaskSource, Usage, hookimpl


class AdditionTask(CodeTask):
    """A task class defined by the plugin, which a cluster's nodes must be able to import."""


class AdditionTasks(TaskSource):
    main_option = "count"
    count: int

    def tasks(self):
        for n in range(self.count):
            yield AdditionTask(
                id=f"add-{n}",
                instruction=f"Write add(x), which adds {n}.",
                examples=[f"assert add(1) == {1 + n}"],
                tests=[f"assert add(5) == {5 + n}"],
            )


class SeededRandomModel(Model):
    """Replies correctly with probability 0.1, determined by the sample's seed."""

    operational = frozenset({"delay", "log"})
    delay: float = 0
    log: str | None = None

    async def generate(self, request, draws):
        if self.log:
            with open(self.log, "a") as log:
                print(f"{request.digest}/{draws.start}", os.getpid(), __file__, file=log)
        await asyncio.sleep(self.delay)
        return [
            self._make_reply(request, random.Random(request.get_sample_seed(draw)))
            for draw in draws
        ]

    def _make_reply(self, request, generator):
        addend = int(request.task_id[4:]) if generator.random() < 0.1 else -generator.randint(1, 99)
        content = f"```python\ndef add(x): return x + {addend}\n```"
        usage = Usage(prompt=20 * len(request.messages), generated=12)
        return Reply(message=Message(role="assistant", content=content), usage=usage)


@hookimpl
def si2ca_models():
    return {"dice": SeededRandomModel}


@hookimpl
def si2ca_task_sources():
    return {"dice": AdditionTasks}
