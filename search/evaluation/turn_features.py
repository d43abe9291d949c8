"""Extracts the per-turn features that screening uses from stored episodes."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean

from si2ca._search.evaluation.evaluator import LoggedTurn
from si2ca.core.interfaces.episode import Episode
from si2ca.core.interfaces.usage import Usage
from si2ca.core.rules import compute_agreement


def compute_margin(scores: Sequence[tuple[float, Sequence[float]]]) -> float:
    """Return the best score minus the mean of the others, minus that difference's standard error.

    Subtracting the standard error discounts differences that are only sampling noise.

    Args:
        scores: Each candidate's score, with the judge samples from which it was computed.
    """
    if len(scores) < 2:
        return 0
    *other_values, best_value = sorted(value for value, _ in scores)
    variances = [_compute_variance_of_mean(samples) for _, samples in scores if len(samples) > 1]
    return max(0, best_value - fmean(other_values) - sqrt(2 * fmean(variances or [0])))


def _compute_variance_of_mean(samples: Sequence[float]) -> float:
    # statistics.variance uses exact fractions, which is too slow for millions of turns.
    mean = fmean(samples)
    return fmean((sample - mean) ** 2 for sample in samples) / (len(samples) - 1)


def extract_logged_turns(episode: Episode) -> list[LoggedTurn]:
    """Return the features of each turn, dividing the judge's tokens in proportion to turn size.

    The released dataset records no judge tokens. For it, each judge sample is assumed to use as
    many tokens as the candidate that it scores.
    """
    judged_sizes = [
        turn.candidates[0].reply.usage.tokens
        * sum(candidate.score is not None for candidate in turn.candidates)
        for turn in episode.turns
    ]
    judge_tokens = episode.outcome.cost.get("judge", Usage()).tokens
    judge_token_ratio = judge_tokens / (sum(judged_sizes) or 1)
    logged_turns = []
    for turn, judged_size in zip(episode.turns, judged_sizes, strict=True):
        first, *others = turn.candidates
        scores = [candidate.score for candidate in turn.candidates if candidate.score is not None]
        sample_count = max((len(score.samples) for score in scores), default=0)
        extra_policy_tokens = sum(
            other.reply.usage.generated if other.reply.shares_prompt else other.reply.usage.tokens
            for other in others
        )
        margin = compute_margin(
            [(score.value, [sample.total for sample in score.samples]) for score in scores]
        )
        drafts = [candidate.to_draft() for candidate in turn.candidates[:2]]
        logged_turns.append(
            LoggedTurn(
                turn.at,
                drafts[0],
                tokens=first.reply.usage.tokens,
                extra_tokens=extra_policy_tokens
                + (judge_token_ratio or sample_count) * judged_size,
                margin=margin,
                samples=sample_count,
                agreement=compute_agreement(drafts),
            )
        )
    return logged_turns
