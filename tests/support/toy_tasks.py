"""Small model-written tasks, and scripted replies to them."""

import random

import si2ca
from si2ca import CodeTask
from si2ca.core.store import Store
from support.scripted import PLUGIN, Script, make_code_reply, register_tasks


def make_addition_task(n, **fields):
    """A task to add `n`, with one public example and two hidden tests."""
    example = f"assert add(1) == {1 + n}"
    return CodeTask(
        **{
            "id": f"add-{n}",
            "instruction": f"Write add(x), which adds {n}.\n{example}",
            "examples": [example],
            "tests": [f"assert add(5) == {5 + n}", f"assert add(0) == {n}"],
            "reference": f"def add(x):\n    return x + {n}",
        }
        | fields
    )


def make_correct_reply(request):
    return make_code_reply(f"def add(x):\n    return x + {request.task_id.removeprefix('add-')}")


def make_incorrect_reply(number):
    return make_code_reply(f"def add(x):\n    return {-1 - number}")


def make_random_script(probability=0.4):
    """A script whose samples are each correct with `probability`, by their seed."""

    def reply(request, draw):
        generator = random.Random(request.get_sample_seed(draw))
        return (
            make_correct_reply(request)
            if generator.random() < probability
            else make_incorrect_reply(generator.randrange(99))
        )

    return Script(reply)


def curate_with_script(tasks, script, out, **options):
    """Curate a list of tasks, or a spec from `register_tasks`, with a scripted model."""
    spec = tasks if isinstance(tasks, str) else register_tasks(tasks)
    options = {"judge": "tests", "plugin": [PLUGIN], "max_tokens": 64} | options
    return si2ca.curate(spec, model=script.spec, out=out, **options)


def read_episodes(out):
    with Store(out) as store:
        return [store.episode(outcome) for outcome in store.outcomes()]


def read_trajectories(out):
    """The outcome and messages of each episode of a run, without names and times."""
    return [
        (e.outcome.task_id, e.outcome.resolved, e.outcome.cost, e.outcome.labels, e.messages)
        for e in read_episodes(out)
    ]
