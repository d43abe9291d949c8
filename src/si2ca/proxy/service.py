"""Answers an agent's request with the rollout's own sampling and selection."""

import time
from collections.abc import AsyncIterator, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from si2ca.core.errors import BadInput, Si2caError
from si2ca.core.events import log_to_file
from si2ca.core.external_agent.actions import parse_candidate
from si2ca.core.interfaces.episode import Arm, Status
from si2ca.core.interfaces.judge import Case, Judge
from si2ca.core.interfaces.model import Model, Reply, Request
from si2ca.core.interfaces.plugin import Plugin, get_spec_name
from si2ca.core.interfaces.strategy import Progress, Strategy
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.ledger import StoreLedger
from si2ca.core.rollout.turn import select_reply
from si2ca.core.runs.judge_compatibility import warn_about_missing_logprobs
from si2ca.core.runs.model_changes import ModelChangeDetector
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.serving.access import HttpError
from si2ca.core.store import Store, make_run_directory_path
from si2ca.core.values import compute_hash
from si2ca.proxy.conversation import Conversation
from si2ca.proxy.episode_state import EpisodeState
from si2ca.proxy.errors import CONTEXT_OVERFLOW_CODE, convert_internal_error, convert_policy_error
from si2ca.proxy.openai_protocol import ChatRequest, Tools
from si2ca.proxy.options import DEFAULT_MAX_TOKENS, ProxyOptions
from si2ca.proxy.recorder import AnsweredRequest, EpisodeRecorder

P = TypeVar("P", bound=Plugin)

_MODEL_ATTEMPTS = 3
"""Lower than in a rollout, because the agent waits for the reply and has retries of its own."""
_MAX_IDENTICAL_REPLIES = 3
"""Covers a client's retries. An agent that asks yet again has rejected the reply."""


class _ProxyPlugins(RunPlugins):
    def get_instance(
        self, base: type[P], spec: str, api_base: str | None = None, **defaults: Hashable
    ) -> P:
        if issubclass(base, Model):
            defaults["attempts"] = _MODEL_ATTEMPTS
        return super().get_instance(base, spec, api_base, **defaults)


class _Policy(CachedModel):
    """The agent may see this model's errors. A judge's errors could quote the reference."""

    async def draw(
        self, request: Request, draws: range = range(1), *, with_statistics: bool = False
    ) -> list[Reply]:
        try:
            return await super().draw(request, draws, with_statistics=with_statistics)
        except Si2caError as error:
            raise convert_policy_error(error) from None


class ProxyService:
    """The open run of a proxy. See `open_proxy_service`."""

    def __init__(self, options: ProxyOptions, plugins: RunPlugins, store: Store, arm: Arm) -> None:
        self.options, self.store, self.arm = options, store, arm
        self._is_standard = arm.strategy == "standard"
        # Without a judge to wait for, a sample is committed together with its turn.
        self.ledger = StoreLedger(
            store, options.budget_tokens, options.budget_money, commit=not self._is_standard
        )
        self.model_change_detector = ModelChangeDetector(store, plugins, options.assume_same_model)
        self._plugins = plugins
        self._is_model_checked = False
        self._strategy = plugins.get_instance(Strategy, arm.strategy)
        self._judge = plugins.get_instance(Judge, arm.judge)
        policy, judge_model = plugins.get_model(arm.model), plugins.get_judge_model(arm.model)
        # Each request wraps the models anew, because a wrapper counts the tokens of its calls.
        self._wrap_policy = partial(
            _Policy, policy, plugins.get_model_identity(policy), self.ledger, "policy"
        )
        self._wrap_judge_model = partial(
            CachedModel, judge_model, plugins.get_model_identity(judge_model), self.ledger, "judge"
        )
        self.recorder = EpisodeRecorder(store, arm, self._wrap_policy())

    async def answer_request(
        self, episode_id: str | None, conversation: Conversation, tools: Tools, chat: ChatRequest
    ) -> tuple[str, str, Reply]:
        """Sample candidates, select one and store the turn.

        Args:
            episode_id: The id in the URL, or None to find the episode by its messages.
            conversation: The request's messages.
            tools: The request's tools.
            chat: The request's sampling parameters, and the fields to forward.

        Returns:
            The episode's id, an id for the response, and the selected reply.

        Raises:
            HttpError: There is no reply.
        """
        arrival_time, plugins = time.time_ns(), self._plugins
        state = self.recorder.load_state(episode_id or self.recorder.find_episode_id(conversation))
        request = self._build_request(state, conversation, tools, chat)
        base_digest, (last_digest, repeat_count) = request.digest, state.repeated_request
        if state.reward is not None:
            if not self.recorder.has_answered(state, conversation, base_digest):
                raise HttpError(400, f"episode {state.id} has its reward; use a new episode id")
        elif base_digest == last_digest and repeat_count >= _MAX_IDENTICAL_REPLIES:
            request = request.replace(seed=request.seed + repeat_count // _MAX_IDENTICAL_REPLIES)
        policy, judge_model = self._wrap_policy(), self._wrap_judge_model()
        # `standard` reads no progress and compares no actions, so the store infers both on loading.
        inferred_turns = [] if self._is_standard else conversation.infer_turns()
        parse_reply = partial(parse_candidate, tools.definitions)
        case = Case(
            instruction=conversation.opening.instruction,
            reference=state.reference,
            request=request,
            history=[
                (t.action, t.observation) for t in inferred_turns if t.action and t.observation
            ],
            model=judge_model,
        )
        try:
            if not self._is_model_checked:
                if error := await self.model_change_detector.check_arm(self.arm, retry=True):
                    raise convert_policy_error(error)
                self._is_model_checked = True
            with plugins.wrap_plugin_errors():
                reply, _, turn = await select_reply(
                    case,
                    inferred_turns[-1].progress if inferred_turns else Progress(),
                    policy=policy,
                    strategy=self._strategy,
                    judge=self._judge,
                    parse_reply=(lambda _: None) if self._is_standard else parse_reply,
                )
            if turn.decision == "teacher_unavailable":
                # Exports exclude an episode with such a turn, and the proxy cannot run it again.
                raise HttpError(503, "the judge's model is unavailable; see the proxy's log")
        except Exception as error:
            failure = error if isinstance(error, HttpError) else convert_internal_error(error)
            status: Status = (
                "context_overflow" if failure.code == CONTEXT_OVERFLOW_CODE else "error"
            )
            self.recorder.record_failure(
                state.id, conversation, arrival_time, (status, failure.message)
            )
            raise failure from None
        answered = AnsweredRequest(
            conversation,
            request,
            tools.digest,
            arrival_time,
            turn,
            policy.charged,
            judge_model.charged,
        )
        self.recorder.record_turn(state.id, answered, base_digest, episode_id is None)
        return state.id, request.digest, reply

    def _build_request(
        self, state: EpisodeState, conversation: Conversation, tools: Tools, chat: ChatRequest
    ) -> Request:
        options, temperature = self.options, chat.temperature
        # Greedy candidates would all be equal, so branching would cost tokens and select nothing.
        if temperature is None or (temperature == 0 and not self._is_standard):
            temperature = 1.0
        top_k = chat.top_k if options.top_k is None else options.top_k
        token_limits = (chat.max_completion_tokens, chat.max_tokens, options.max_tokens)
        return Request(
            messages=conversation.messages,
            tools=tools.definitions,
            temperature=temperature if options.temperature is None else options.temperature,
            top_p=options.top_p or chat.top_p or 1.0,
            top_k=top_k if top_k and top_k > 0 else None,
            max_tokens=min(filter(None, token_limits), default=DEFAULT_MAX_TOKENS),
            seed=int(compute_hash(options.seed, state.id, chat.seed)[:13], 16),
            top_logprobs=(chat.top_logprobs or 1) if chat.logprobs else 0,
            prefill=conversation.prefill,
            task_id=state.task_id,
            cache_after=(len(conversation.messages) - 1,),
            provider_fields=chat.get_forwarded_fields() or None,
            return_token_ids=options.token_ids,
        )


@asynccontextmanager
async def open_proxy_service(options: ProxyOptions) -> AsyncIterator[ProxyService]:
    """Validate the options, then create or resume the run directory.

    Raises:
        BadInput: A spec is invalid, the judge needs si2ca's own executor, or the directory is
            locked or has other settings.
    """
    async with AsyncExitStack() as stack:
        plugins = await stack.enter_async_context(_ProxyPlugins(options.to_rollout_options()))
        _, settings = _resolve_settings(options, plugins)
        if get_spec_name(options.strategy) != "standard" and (
            reason := plugins.get_instance(Judge, options.judge).check_environment(None)
        ):
            raise BadInput(f"the judge {options.judge} cannot work in the proxy: {reason}")
        directory = options.out or make_run_directory_path(
            "proxy", *settings.items(), options.api_base, options.judge_api_base
        )
        store = stack.enter_context(Store(directory, write=True))
        plugins.spec_names.load_spec_names(store)
        arm, settings = _resolve_settings(options, plugins)
        stored_settings = store.get_metadata("settings") or settings
        is_changed = (
            stored_settings["command"] == settings["command"] and stored_settings != settings
        )
        if is_changed and not store.get_spent_usage():
            store.reset()  # No request has succeeded yet, so the user may correct the settings.
        store.check_or_save_settings(settings)
        plugins.spec_names.save_spec_names(store)
        stack.enter_context(log_to_file(store.directory / "events.jsonl"))
        service = ProxyService(options, plugins, store, arm)
        await service.model_change_detector.check_arm(arm, retry=False)
        await plugins.require_compatible_judge(arm)
        await warn_about_missing_logprobs(plugins, arm)
        yield service


def _resolve_settings(options: ProxyOptions, plugins: RunPlugins) -> tuple[Arm, dict[str, Any]]:
    """Return the arm, and the options that must not change when the run is resumed."""
    arm = plugins.create_arm(options.strategy, options.judge, options.model)
    judge_model = options.judge_model and plugins.spec_names.get_stored_spec(
        Model, plugins.get_judge_model(arm.model)
    )
    sampling = options.model_dump(include={"temperature", "top_p", "top_k", "max_tokens", "seed"})
    settings = {"command": "serve proxy", **arm.model_dump(), "judge_model": judge_model}
    return arm, settings | sampling
