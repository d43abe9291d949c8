"""The rollout loop: at each turn, sample candidates, select one and execute it."""

from dataclasses import dataclass, field

from si2ca.core.errors import ContextOverflow
from si2ca.core.interfaces.episode import Status, Turn
from si2ca.core.interfaces.judge import Case, Judge
from si2ca.core.interfaces.model import Request
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import Task
from si2ca.core.rollout.cached_environment import CachedEnvironment
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.turn import select_reply

MAX_INVALID_TURNS = 3
"""The number of consecutive turns without a valid action that ends an episode."""


@dataclass
class Rollout:
    """A running episode. Only the judge receives the task's reference solution."""

    task: Task
    cached_environment: CachedEnvironment
    policy: CachedModel
    strategy: Strategy
    judge: Judge
    judge_model: CachedModel
    turns: list[Turn] = field(default_factory=list)

    async def run(self, request: Request) -> Status:
        """Run turns from the initial `request` until the policy submits or reaches a limit."""
        environment = self.cached_environment.environment
        invalid_turn_count = 0
        while len(self.turns) < environment.max_turns:
            try:
                reply, action, turn = await select_reply(
                    self._make_case(request),
                    self.cached_environment.progress,
                    policy=self.policy,
                    strategy=self.strategy,
                    judge=self.judge,
                    parse_reply=environment.parse_reply,
                )
            except ContextOverflow:
                return "context_overflow"
            observation = await self.cached_environment.step(action)
            response = tuple(environment.format_observation(reply.message, observation))
            self.turns.append(turn.replace(observation=observation, response=response))
            if observation is not None and observation.submitted:
                return "submitted"
            invalid_turn_count = invalid_turn_count + 1 if action is None else 0
            if invalid_turn_count == MAX_INVALID_TURNS:
                return "format_error"
            messages = (*request.messages, reply.message, *response)
            request = request.replace(messages=messages, cache_after=(len(messages) - 1,))
        return "turn_limit"

    def _make_case(self, request: Request) -> Case:
        return Case(
            instruction=self.task.instruction,
            reference=self.task.reference,
            request=request,
            history=tuple(self.cached_environment.history),
            model=self.judge_model,
            try_examples=self.cached_environment.environment.try_examples,
            try_action=self.cached_environment.try_action,
            try_tests=self.cached_environment.try_tests,
            reads_stdin=self.cached_environment.environment.reads_stdin,
        )
