"""The optional language model that proposes rules and writes notes on each cycle.

Its prompts contain only statistics and per-turn features: no task text, task id, command or
reference solution. Its proposals are parsed as rules, and its notes are never interpreted.
"""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

from pydantic import BaseModel, ValidationError

from si2ca._search.evaluation.evaluator import EpisodeKey, Evaluator
from si2ca._search.evaluation.history import EpisodeHistory
from si2ca._search.options import SearchOptions
from si2ca._search.results import Cycle
from si2ca._search.screening.rule_space import format_rules_spec
from si2ca.core.errors import BadInput, ContextOverflow, InfrastructureError, RunStoppedError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.model import Message, Request
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rules import parse_rules
from si2ca.core.text.templates import render_prompt

_MAX_PROPOSALS = 2
_MAX_CONTRASTS = 4
_MAX_TURNS_PER_EPISODE = 80
_MAX_NOTE_CHARS = 1000


# The class name and docstring are in the request's JSON schema, and so in its cache key.
class Proposals(BaseModel):
    """The form of the proposer's reply."""

    strategies: list[str]


class LlmProposer:
    """Queries the proposer model. Replies are cached, so a resumed search gets the same ones."""

    def __init__(self, model: CachedModel, evaluator: Evaluator, options: SearchOptions) -> None:
        self._model = model
        self._evaluator = evaluator
        self._options = options

    async def propose_strategies(
        self, cycles: Sequence[Cycle], history: EpisodeHistory, best_arms: Sequence[Arm]
    ) -> list[str]:
        """Return the `rules` specs of the model's valid proposals."""
        text = await self._query_model(
            "propose",
            Proposals.model_json_schema(),
            cycles=cycles,
            contrasts=[
                pair for arm in best_arms for pair in self._get_contrasting_episodes(history, arm)
            ],
            count=_MAX_PROPOSALS,
            max_k=self._options.max_k,
        )
        try:
            proposals = Proposals.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
        except ValidationError:
            emit_event(
                "proposal_refused", message="the proposer's reply does not match the JSON schema"
            )
            return []
        specs = []
        for rules_text in proposals.strategies[:_MAX_PROPOSALS]:
            try:
                specs.append(format_rules_spec(parse_rules(rules_text.removeprefix("rules:"))))
            except BadInput as error:
                emit_event("proposal_refused", message=f"rejected a proposal: {error}")
        return specs

    async def write_notes(self, cycles: Sequence[Cycle]) -> str:
        """Return the model's notes on the last of `cycles`, as one line."""
        text = await self._query_model("record", None, cycles=cycles)
        return " ".join(text.split())[:_MAX_NOTE_CHARS]

    def _get_contrasting_episodes(
        self, history: EpisodeHistory, arm: Arm
    ) -> list[list[dict[str, Any]]]:
        """Return episode pairs for tasks that exactly one of `arm` and standard resolved."""

        def describe_episode(key: EpisodeKey, resolved: bool) -> dict[str, Any]:
            turns = self._evaluator.get_turns(key)[:_MAX_TURNS_PER_EPISODE]
            return {"strategy": key.arm.strategy, "resolved": resolved, "turns": turns}

        contrasts = []
        for key, metrics in history.get_episodes(arm).items():
            standard_key = key._replace(arm=history.standard)
            standard_metrics = history.episodes.get(standard_key)
            if standard_metrics and standard_metrics.resolved != metrics.resolved:
                contrasts.append([(key, metrics.resolved), (standard_key, not metrics.resolved)])
        return [list(starmap(describe_episode, pair)) for pair in contrasts[:_MAX_CONTRASTS]]

    async def _query_model(
        self, template_name: str, json_schema: dict[str, Any] | None, **variables: object
    ) -> str:
        prompt = render_prompt(__package__, template_name, **variables)
        request = Request(
            messages=(Message(role="user", content=prompt),),
            max_tokens=self._options.max_tokens,
            seed=self._options.seed,
            json_schema=json_schema,
        )
        try:
            (reply,) = await self._model.draw(request)
        except ContextOverflow:
            emit_event(
                "proposal_refused",
                message="the search history exceeds the proposer's context length",
            )
            return ""
        except InfrastructureError as error:
            raise RunStoppedError(f"the proposer failed: {error}") from None
        return reply.message.separate_reasoning().content
