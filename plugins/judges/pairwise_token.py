"""The `pairwise-token` judge: compares two candidates by the probabilities of one token."""

import re
from collections.abc import Sequence
from math import exp, log
from statistics import fmean

from pydantic import Field

from si2ca._plugins.judges.rubric_base import MIN_HISTORY_CHARS, JudgeSession, RubricBasedJudge
from si2ca._plugins.judges.short_answer import ShortAnswer, request_short_answer
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.judge import JudgeSample, Score
from si2ca.core.interfaces.model import Model

_PREFILL = "Winner:"
_WINNER_PATTERN = re.compile(r"(?i:\A|winner(?: is)?)\W{0,8}(?i:candidate )?([AB])\b")
_LETTER_PATTERN = re.compile(r"\W*([AB])\W*")
_LITERAL_LOG_ODDS = 2.0
"""The log-odds that an answer counts for if its probabilities are not reported."""
_MIN_LOGPROB = -50.0


class PairwiseTokenJudge(RubricBasedJudge):
    """Compare candidates in pairs by one token's log-odds, averaged over both orders."""

    reply_format = "pairwise-token"

    history_chars: int = Field(
        12_000, ge=MIN_HISTORY_CHARS, description="Maximum characters of history in a prompt."
    )
    reasoning_chars: int | None = Field(
        200, ge=2, description="Maximum characters of each candidate's reasoning in a prompt."
    )

    async def score_candidates(self, session: JudgeSession) -> Sequence[Score | None]:
        """Run a single-elimination bracket. A loser's score is its winner's minus the log-odds."""
        indices = range(len(session.case.candidates))
        remaining = list(indices)
        matches: list[tuple[int, int, Sequence[float]]] = []
        while len(remaining) > 1:
            pairs = list(zip(remaining[::2], remaining[1::2], strict=False))
            remaining = remaining[2 * len(pairs) :]
            results = await gather_or_cancel(_compare_pair(session, *pair) for pair in pairs)
            for (first, second), log_odds in zip(pairs, results, strict=True):
                if sum(log_odds) < 0:
                    first, second, log_odds = second, first, [-value for value in log_odds]
                matches.append((first, second, log_odds))
                remaining.append(first)
        if not any(log_odds for *_, log_odds in matches):
            return [None for _ in indices]
        totals = {remaining[0]: [0.0, 0.0]}
        for winner, loser, log_odds in reversed(matches):
            margins = zip(totals[winner], log_odds or (0, 0), strict=True)
            totals[loser] = [total - margin for total, margin in margins]
        return [
            Score(value=fmean(totals[i]), samples=tuple(JudgeSample(total=t) for t in totals[i]))
            for i in indices
        ]

    async def check_compatibility(self, model: Model) -> str | None:
        if await model.supports_feature("logprobs"):
            return None
        return "it needs token log-probabilities, which this model does not return"


async def _compare_pair(session: JudgeSession, first: int, second: int) -> Sequence[float]:
    """Return the log-odds that `first` is better in each order, or nothing if an answer is invalid.

    A bias toward one position adds to one value what it subtracts from the other.
    """
    # In sequence, since hosted APIs cache the shared prefix only after the first reply.
    forward = await request_short_answer(session, [first, second], _PREFILL, _WINNER_PATTERN)
    if forward is None:
        return ()
    backward = await request_short_answer(session, [second, first], _PREFILL, _WINNER_PATTERN)
    if backward is None:
        return ()
    return _compute_log_odds(forward), -_compute_log_odds(backward)


def _compute_log_odds(answer: ShortAnswer) -> float:
    """Return log P(A) - log P(B), summing the variants of each letter, such as "A" and " A"."""
    alternatives = answer.tokens[0].alternatives if answer.tokens else {}
    probabilities: dict[str, float] = {}
    for text, logprob in alternatives.items():
        if letter := _LETTER_PATTERN.fullmatch(text):
            probability = exp(min(max(logprob, _MIN_LOGPROB), 0))
            probabilities[letter[1]] = probabilities.get(letter[1], 0) + probability
    if not probabilities or len(alternatives) == 1:
        return _LITERAL_LOG_ODDS if answer.text == "A" else -_LITERAL_LOG_ODDS
    # An unreported letter is at most as likely as the least likely alternative.
    upper_bound = exp(min(max(min(alternatives.values()), _MIN_LOGPROB), 0))
    return log(probabilities.get("A", upper_bound) / probabilities.get("B", upper_bound))
