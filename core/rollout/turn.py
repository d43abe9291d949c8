"""One turn's sampling and selection. It executes no action, so it needs no environment."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.environment import Action
from si2ca.core.interfaces.episode import Candidate, Turn
from si2ca.core.interfaces.judge import Case, Judge, Score
from si2ca.core.interfaces.model import Reply, Request
from si2ca.core.interfaces.strategy import Branch, Draft, Progress, Strategy
from si2ca.core.interfaces.usage import Usage
from si2ca.core.rollout.cached_model import CachedModel
from si2ca.core.rollout.selection import select_candidate

T = TypeVar("T")


class SampledReply(NamedTuple):
    """A reply of the policy, and its action if it has a valid one."""

    reply: Reply
    action: Action | None

    def to_candidate(self, score: Score | None = None) -> Candidate:
        """Return the stored form of this reply."""
        return Candidate.from_reply(self.reply, self.action, score)


class SelectedReply(NamedTuple):
    """The result of `select_reply`."""

    reply: Reply
    action: Action | None
    turn: Turn
    """The record of the turn. The caller adds `observation` and `response` with `replace`."""


async def select_reply(
    case: Case,
    progress: Progress,
    *,
    policy: CachedModel,
    strategy: Strategy,
    judge: Judge,
    parse_reply: Callable[[Reply], Action | None],
) -> SelectedReply:
    """Sample the candidates that the strategy requests, and select one.

    Args:
        case: The judge's input without candidates. The policy gets only `case.request`.
        progress: The state of the episode before this turn.
        policy: The model to sample from.
        strategy: Decides the number of candidates.
        judge: Scores the candidates if at least two have distinct valid actions.
        parse_reply: Returns the action of a reply, or None if it has no valid action.

    Returns:
        The selected reply, its action and the record of the turn.

    Raises:
        ContextOverflow: The request is too long for the policy.
        InfrastructureError: The policy failed. A judge failure only sets the turn's decision.
        BadInput: The strategy or the judge returned a value of the wrong type.
    """
    start_time = perf_counter()
    branch, samples = await _sample_replies(case.request, progress, policy, strategy, parse_reply)
    sampled_time = perf_counter()
    score_candidates = partial(_score_candidates, judge, case, branch, samples)
    selection = await select_candidate(
        [sample.action for sample in samples],
        score_candidates if branch.use_judge else None,
        case.request.digest,
    )
    turn = Turn(
        at=progress,
        candidates=tuple(
            sample.to_candidate(selection.scores.get(index)) for index, sample in enumerate(samples)
        ),
        winner=selection.winner,
        decision=selection.decision,
        phase=branch.phase,
        draw_seconds=sampled_time - start_time,
        judge_seconds=perf_counter() - sampled_time,
    )
    return SelectedReply(*samples[selection.winner], turn)


def get_unbranched_usage(turn: Turn) -> Usage:
    """Return the tokens of one prompt and the selected reply, as if only that had been sampled."""
    usage, generated = (
        turn.candidates[0].reply.usage,
        turn.candidates[turn.winner].reply.usage.generated,
    )
    return Usage(prompt=usage.prompt, cached=usage.cached, generated=generated)


def extend_branch(
    strategy: Strategy, progress: Progress, branch: Branch, drafts: Sequence[Draft]
) -> Branch:
    """Return the plan after one call of `resample`. Sampling ends unless its `k` is larger."""
    new_branch = _check_optional_branch(strategy.resample(progress, drafts), strategy.resample)
    return new_branch if new_branch and new_branch.k >= branch.k else branch


async def _sample_replies(
    request: Request,
    progress: Progress,
    policy: CachedModel,
    strategy: Strategy,
    parse_reply: Callable[[Reply], Action | None],
) -> tuple[Branch, list[SampledReply]]:
    """Call `plan`, `widen` and `resample`, and sample as many replies as they request."""
    samples: list[SampledReply] = []
    drafts: list[Draft] = []

    async def sample_up_to(sample_count: int) -> None:
        indices = range(len(samples), sample_count)
        for reply in await policy.draw(request, indices, with_statistics=strategy.needs_logprobs):
            samples.append(SampledReply(reply, parse_reply(reply)))
            drafts.append(samples[-1].to_candidate().to_draft())

    branch = _check_return_type(strategy.plan(progress), Branch, strategy.plan)
    await sample_up_to(branch.k)
    widened_branch = _check_optional_branch(strategy.widen(progress, drafts[0]), strategy.widen)
    if widened_branch and widened_branch.k > branch.k:
        branch = widened_branch
        await sample_up_to(branch.k)
    while (branch := extend_branch(strategy, progress, branch, tuple(drafts))).k > len(samples):
        await sample_up_to(branch.k)
    return branch, samples


async def _score_candidates(
    judge: Judge,
    case: Case,
    branch: Branch,
    samples: Sequence[SampledReply],
    vote_counts_by_index: dict[int, int],
) -> Sequence[Score | None]:
    candidates = [
        (reply.message, action)
        for index, (reply, action) in enumerate(samples)
        if action and index in vote_counts_by_index
    ]
    case = replace(
        case,
        candidates=candidates,
        vote_counts=tuple(vote_counts_by_index.values()),
        samples=branch.samples,
        early_stopping=branch.early_stopping,
    )
    method = judge.score
    scores = _check_return_type(await method(case), Sequence, method)
    if len(scores) != len(candidates):
        raise BadInput(
            f"{method.__qualname__} must score each candidate once: "
            f"it returned {len(scores)} scores for {len(candidates)} candidates"
        )
    return [None if score is None else _check_return_type(score, Score, method) for score in scores]


def _check_optional_branch(value: Branch | None, method: Callable[..., object]) -> Branch | None:
    return _check_return_type(value, Branch, method) if value else None


def _check_return_type(value: T, expected_type: type, method: Callable[..., object]) -> T:
    if not isinstance(value, expected_type):
        raise BadInput(
            f"{method.__qualname__} returned {type(value).__name__}; "
            f"expected {expected_type.__name__}"
        )
    return value
