"""Runs a judge on test cases through `CachedModel`, with a scripted or loopback model."""

import asyncio
import json
import tempfile

from si2ca import Judge, Message, Model, Request
from si2ca.core.interfaces.environment import Action, Observation
from si2ca.core.interfaces.judge import Case
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.store import Store
from si2ca.core.text.code_blocks import format_code_block
from support.scripted import PLUGIN

RUBRIC_ITEMS = ("R1", "R2", "R3", "A1", "A2", "A3", "A4", "G1")
REGISTRY = Registry([PLUGIN])
POLICY_REQUEST = Request(messages=(Message(role="user", content="Fix it."),), seed=5, task_id="t1")


def make_rubric_reply(default_score=5, **item_scores):
    """Return a judge model's JSON reply in the rubric format."""
    return json.dumps(
        {
            "justification": "because",
            "scores": dict.fromkeys(RUBRIC_ITEMS, default_score) | item_scores,
        }
    )


def make_action(command):
    return Action(commands=(command,), normalized_hash=command)


def make_turn(command, output):
    return make_action(command), Observation(outputs=(output,))


def make_case(model, commands=("good", "bad"), **fields):
    candidates = [
        (
            Message(role="assistant", content=f"I will try.\n{format_code_block(command, 'bash')}"),
            make_action(command),
        )
        for command in commands
    ]
    defaults = {
        "instruction": "Fix it.",
        "reference": "THE FIX",
        "request": POLICY_REQUEST,
        "history": (),
    }
    defaults |= {"candidates": candidates, "samples": None, "try_examples": None}
    return Case(model=model, **defaults | fields)


def score_cases(spec, model, cases):
    """Return the scores of each case, in order. `model` is a `Model` or a `Script`."""
    judge = REGISTRY.create_plugin(Judge, spec)
    plugin = model if isinstance(model, Model) else REGISTRY.create_plugin(Model, model.spec)

    async def score_all(store):
        cached_model = CachedModel(plugin, "model", StoreLedger(store), "judge")
        try:
            return [await judge.score(make_case(cached_model, **fields)) for fields in cases]
        finally:
            await plugin.close()

    with tempfile.TemporaryDirectory() as run_directory, Store(run_directory, write=True) as store:
        return asyncio.run(score_all(store))


def get_score_values(spec, model, **fields):
    """Return each candidate's score value for one case, or None if it has no score."""
    return [score and score.value for score in score_cases(spec, model, [fields])[0]]
