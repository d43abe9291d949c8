"""Runs one turn's sampling and selection with a scripted policy, and without an environment."""

import asyncio
import tempfile

from si2ca import Case, Judge, Model, Progress, Score, Strategy
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.rollout.turn import select_reply
from si2ca.core.store import Store
from support.judge_fixtures import POLICY_REQUEST, REGISTRY, make_action
from support.scripted import Script


class RecordingJudge(Judge):
    """Prefers the last candidate, and records its inputs."""

    cases: list = []

    async def score(self, case):
        self.cases.append(case)
        return [Score(value=index) for index in range(len(case.candidates))]


def parse_reply(reply):
    return None if reply.message.content == "-" else make_action(reply.message.content)


def run_turn(strategy, commands):
    """Return the turn and the judge's cases. Sample i is `commands[i]`, where "-" is invalid."""
    if isinstance(strategy, str):
        strategy = REGISTRY.create_plugin(Strategy, strategy)
    plugin = REGISTRY.create_plugin(Model, Script(lambda _, index: commands[index]).spec)
    judge = RecordingJudge()
    with tempfile.TemporaryDirectory() as run_directory, Store(run_directory, write=True) as store:
        policy = CachedModel(plugin, "model", StoreLedger(store), "policy")
        case = Case(
            instruction="Fix it.", reference=None, request=POLICY_REQUEST, history=(), model=policy
        )
        selected = asyncio.run(
            select_reply(
                case,
                Progress(),
                policy=policy,
                strategy=strategy,
                judge=judge,
                parse_reply=parse_reply,
            )
        )
    return selected.turn, judge.cases
