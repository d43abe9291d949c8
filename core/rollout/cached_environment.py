"""An environment wrapper that caches observations and rebuilds the workspace only on demand."""

import asyncio
from functools import partial
from typing import cast

from si2ca.core.errors import InfrastructureError
from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.environment import Action, Environment, Observation
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.rollout.ledger import Ledger
from si2ca.core.values import compute_hash

_OPTIONAL_GRADE = cast(type[Grade | None], Grade | None)
_OPTIONAL_OBSERVATION = cast(type[Observation | None], Observation | None)


class ReplayMismatchError(Exception):
    """Replaying cached actions produced a workspace state that differs from the recorded one."""


class CachedEnvironment:
    """The environment of one episode, with observations cached by the sequence of actions.

    Episodes with the same `root_key` share observations until their actions first differ. On a
    cache miss, the actions that were skipped are replayed first, to restore the workspace.
    """

    def __init__(self, environment: Environment, ledger: Ledger, root_key: str) -> None:
        self.environment = environment
        self.progress = Progress()
        self.history: list[tuple[Action, Observation]] = []
        self._ledger = ledger
        self._root_key = self._cache_key = root_key
        self._executed_count = 0
        self._action_hashes: set[str] = set()
        self._replay_lock = asyncio.Lock()
        self._is_replay_incomplete = self._has_diverged = False

    async def step(self, action: Action | None) -> Observation | None:
        """Advance one turn. If `action` is None, only the turn count changes."""
        if action is None:
            self.progress = self.progress.advance_turn(None, repeated=False)
            return None
        self._cache_key = compute_hash(self._cache_key, action.commands)
        observation = await self._ledger.get_or_compute(
            self._cache_key, Observation, partial(self._execute_action, action)
        )
        repeated = action.normalized_hash in self._action_hashes
        self.progress = self.progress.advance_turn(observation, repeated=repeated)
        self._action_hashes.add(action.normalized_hash)
        self.history.append((action, observation))
        return observation

    async def get_submission(self) -> str:
        """Return the code or patch that the actions so far have produced."""
        key = f"{self._cache_key}/submission"
        return await self._ledger.get_or_compute(key, str, self._compute_submission)

    async def try_tests(self, action: Action, tests: Tests) -> Grade | None:
        """Grade `action` on a judge's tests. Cached, so that a resumed episode selects the same."""
        key = f"{compute_hash(self._root_key, action.commands, tests.digest)}/tests"
        compute = partial(self.environment.try_tests, action, tests)
        return await self._ledger.get_or_compute(key, _OPTIONAL_GRADE, compute)

    async def try_action(self, action: Action) -> Observation | None:
        """Return the observation of `action` in a fork. Cached, so that a judge's prompt is too."""
        # Not the key of `step`: a hit there would defer the action to a replay, which may differ.
        key = f"{compute_hash(self._cache_key, action.commands)}/trial"
        compute = partial(self._try_after_replay, action)
        return await self._ledger.get_or_compute(key, _OPTIONAL_OBSERVATION, compute)

    async def _try_after_replay(self, action: Action) -> Observation | None:
        await self._replay_cached_actions()
        return await self.environment.try_action(action)

    async def _execute_action(self, action: Action) -> Observation:
        await self._replay_cached_actions()
        self._executed_count += 1
        return await self.environment.step(action)

    async def _compute_submission(self) -> str:
        await self._replay_cached_actions()
        return await self.environment.get_submission()

    async def _replay_cached_actions(self) -> None:
        async with self._replay_lock:
            if self._is_replay_incomplete:  # A failed judge does not end the episode by itself.
                raise InfrastructureError("restoring the workspace was interrupted")
            if skipped_steps := self.history[self._executed_count :]:
                self._is_replay_incomplete = True
                for action, _ in skipped_steps:
                    replayed_observation = await self.environment.step(action)
                self._is_replay_incomplete = False
                self._executed_count = len(self.history)
                self._has_diverged = replayed_observation.state != skipped_steps[-1][1].state
            if self._has_diverged:
                raise ReplayMismatchError
