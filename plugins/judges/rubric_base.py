"""The base class and rubric weights of the judges that prompt a model with the rubric."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from si2ca._plugins.judges.lookahead import try_candidates
from si2ca._plugins.judges.privileged import PrivilegedJudge
from si2ca._plugins.judges.prompt_builder import JudgePrompt, build_judge_prompt
from si2ca.core.errors import ContextOverflow
from si2ca.core.interfaces.environment import Action, Environment, Observation
from si2ca.core.interfaces.judge import Case, Score
from si2ca.core.interfaces.model import Reply, Request

WEIGHTS_WITHOUT_REFERENCE = {
    "R1": 0.15,
    "R2": 0.15,
    "R3": 0.1,
    "A1": 0.15,
    "A2": 0.2,
    "A3": 0.15,
    "A4": 0.1,
}
WEIGHTS_WITH_REFERENCE = {
    item: round(0.7 * weight, 3) for item, weight in WEIGHTS_WITHOUT_REFERENCE.items()
} | {"G1": 0.3}

MIN_HISTORY_CHARS = 500
_MIN_REPLY_TOKENS = 512
_MIN_CACHEABLE_CHARS = 4096
"""About 1,024 tokens, the shortest prefix that hosted providers cache."""
_MAX_TRACKED_PREFIXES = 20_000


@dataclass
class JudgeSession:
    """The state shared by the judge requests for one turn."""

    case: Case
    weights: Mapping[str, float]
    prompt: JudgePrompt
    max_tokens: int
    needs_cache_warmup: bool
    """Whether the prefix is cacheable and no earlier request has sent it."""
    _warmup_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def build_request(self, candidate_indices: Sequence[int], **overrides: Any) -> Request:
        """Build a request for the candidates, with the policy's sampling settings and seed."""
        return self.case.request.replace(
            messages=self.prompt.build_messages(
                [self.case.candidates[i] for i in candidate_indices]
            ),
            tools=(),
            cache_after=self.prompt.cache_after,
            **{"max_tokens": self.max_tokens} | overrides,
        )

    async def sample_replies(
        self, request: Request, sample_indices: range = range(1)
    ) -> list[Reply]:
        """Sample replies. With a cold cache, other requests wait until the first has filled it."""
        async with self._warmup_lock:
            if self.needs_cache_warmup:
                self.needs_cache_warmup = False
                return await self.case.model.draw(request, sample_indices)
        return await self.case.model.draw(request, sample_indices)


class RubricBasedJudge(PrivilegedJudge):
    """A judge whose prompt contains the rubric, the task and the episode's history."""

    reply_format: ClassVar[str]
    """The reply format that the prompt requests: the name of a built-in judge."""

    history_chars: int = Field(
        80_000, ge=MIN_HISTORY_CHARS, description="Maximum characters of history in a prompt."
    )
    lookahead: bool = Field(
        False, description="Run each candidate in a fork first, and show the judge its result."
    )
    reasoning_chars: int | None = Field(
        None, ge=2, description="Maximum characters of each candidate's reasoning in a prompt."
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Maximum tokens per reply (default: the policy's limit, at least 512).",
    )

    @abstractmethod
    async def score_candidates(self, session: JudgeSession) -> Sequence[Score | None]:
        """Score the candidates of one turn.

        Args:
            session: The case and its prompt prefix, with methods to build and send requests.

        Returns:
            One score per candidate, in order, with None for a candidate that has no valid reply.

        Raises:
            ContextOverflow: The prompt is too long. `score` then retries with half the history.
        """

    async def score(self, case: Case) -> Sequence[Score | None]:
        max_chars = self.history_chars
        trial_results = await try_candidates(case) if self.lookahead else {}
        while True:
            try:
                session = self._create_session(case, max_chars, trial_results)
                return await self.score_candidates(session)
            except ContextOverflow:
                # Retry all candidates, so that all of them are judged on the same history.
                max_chars //= 2
                if max_chars < MIN_HISTORY_CHARS:
                    raise

    def check_environment(self, environment: Environment | None) -> str | None:
        if not self.lookahead or (environment is not None and environment.supports_lookahead):
            return None
        return "lookahead needs mode shell, or tasks with public examples"

    def _create_session(
        self, case: Case, max_chars: int, trial_results: Mapping[Action, Observation]
    ) -> JudgeSession:
        reference = self.get_reference(case)
        weights = WEIGHTS_WITH_REFERENCE if reference else WEIGHTS_WITHOUT_REFERENCE
        prompt = build_judge_prompt(
            case, reference, weights, self.reply_format, max_chars, trial_results
        )
        prompt = prompt.replace(max_reasoning_chars=self.reasoning_chars)
        max_tokens = self.max_tokens or max(case.request.max_tokens, _MIN_REPLY_TOKENS)
        return JudgeSession(
            case, weights, prompt, max_tokens, needs_cache_warmup=self._register_prefix(prompt)
        )

    def _register_prefix(self, prompt: JudgePrompt) -> bool:
        """Record the prompt's prefix, and return whether it is new and long enough to cache."""
        key = (prompt.messages[1].digest, prompt.omitted_turn_count)
        if (
            key in self._sent_prefixes
            or sum(len(m.content) for m in prompt.messages) < _MIN_CACHEABLE_CHARS
        ):
            return False
        if len(self._sent_prefixes) == _MAX_TRACKED_PREFIXES:
            self._sent_prefixes.clear()
        self._sent_prefixes.add(key)
        return True

    @cached_property
    def _sent_prefixes(self) -> set[tuple[str, int]]:
        """The prefixes sent so far. They affect the timing of requests, never their content."""
        return set()
