"""The `expected` judge: the expected value of a one-digit score, with no justification."""

import re
from collections.abc import Sequence
from math import exp

from si2ca._plugins.judges.rubric_base import JudgeSession, RubricBasedJudge
from si2ca._plugins.judges.short_answer import request_short_answer
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.judge import Score
from si2ca.core.interfaces.model import Model, Token

_PREFILL = "Score: "
# The maximum score is 9, a single token in every tokenizer. A model may still output 10.
_SCORE_PATTERN = re.compile(r"(?:\A|score(?: is| of)?)\W{0,8}(10|[0-9])(?![0-9])", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"\W*(10|[0-9])\W*")


class ExpectedJudge(RubricBasedJudge):
    """Request one overall score, and use its expected value under the token probabilities."""

    reply_format = "expected"

    async def score_candidates(self, session: JudgeSession) -> Sequence[Score | None]:
        return await gather_or_cancel(
            _score_candidate(session, i) for i in range(len(session.case.candidates))
        )

    async def check_compatibility(self, model: Model) -> str | None:
        if await model.supports_feature("logprobs"):
            return None
        return "the expected judge needs token log-probabilities, which this model does not return"


async def _score_candidate(session: JudgeSession, candidate_index: int) -> Score | None:
    answer = await request_short_answer(session, [candidate_index], _PREFILL, _SCORE_PATTERN)
    if answer is None:
        return None
    mean = _compute_expected_value(answer.tokens) if answer.tokens else None
    return Score(value=float(answer.text) if mean is None else mean)


def _compute_expected_value(tokens: Sequence[Token]) -> float | None:
    """Return the probability-weighted mean of the numeric alternatives of `tokens[0]`."""
    distribution = [
        (float(number[1]), exp(logprob))
        for text, logprob in tokens[0].alternatives.items()
        if (number := _NUMBER_PATTERN.fullmatch(text))
    ]
    total_probability = sum(probability for _, probability in distribution)
    if not total_probability > 0:
        return None
    weighted_sum = sum(number * probability for number, probability in distribution)
    if tokens[0].text.strip() == "1" and len(tokens) > 1:
        # If each digit is a token, "1" means 10 with the probability that "0" follows it.
        zero_logprob = tokens[1].alternatives.get("0")
        one_probability = sum(probability for number, probability in distribution if number == 1)
        weighted_sum += (
            9
            * one_probability
            * (tokens[1].text == "0" if zero_logprob is None else exp(zero_logprob))
        )
    return weighted_sum / total_probability
