"""The `rubric` judge from the paper: several scores per candidate on weighted rubric items."""

from collections.abc import Mapping, Sequence
from math import fsum
from statistics import fmean
from typing import Any

from pydantic import Field

from si2ca._plugins.judges.reply_parser import build_object_schema, parse_judge_reply
from si2ca._plugins.judges.rubric_base import JudgeSession, RubricBasedJudge
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.judge import JudgeSample, Score

# More providers support `enum` in a JSON schema than `minimum` and `maximum`.
_ITEM_SCHEMA = {"type": "integer", "enum": list(range(1, 11))}


class RubricJudge(RubricBasedJudge):
    """Score each candidate on the rubric's items, and select the highest mean total."""

    reply_format = "rubric"

    samples: int = Field(3, ge=1, le=8, description="Judge samples per candidate.")
    margin: float = Field(
        0,
        ge=0,
        le=4,
        description="Stop after one sample if the best total leads by this much; 0 disables.",
    )

    async def score_candidates(self, session: JudgeSession) -> Sequence[Score | None]:
        sample_count = session.case.samples or self.samples
        initial_count = 1 if self.margin else sample_count
        samples = await _sample_all_candidates(session, range(initial_count))
        if initial_count < sample_count and not self._has_decisive_margin(samples):
            extra_samples = await _sample_all_candidates(
                session, range(initial_count, sample_count)
            )
            samples = [old + new for old, new in zip(samples, extra_samples, strict=True)]
        return [
            Score(value=fmean(s.total for s in candidate_samples), samples=candidate_samples)
            if candidate_samples
            else None
            for candidate_samples in samples
        ]

    def _has_decisive_margin(self, samples: Sequence[tuple[JudgeSample, ...]]) -> bool:
        """Return whether the best first sample exceeds the second best by at least `margin`."""
        if not all(samples):
            return False
        *_, second, best = sorted(candidate_samples[0].total for candidate_samples in samples)
        return round(best - second, 9) >= self.margin


async def _sample_all_candidates(
    session: JudgeSession, sample_indices: range
) -> list[tuple[JudgeSample, ...]]:
    scores_schema = build_object_schema(dict.fromkeys(session.weights, _ITEM_SCHEMA))
    schema = build_object_schema({"justification": {"type": "string"}, "scores": scores_schema})

    async def sample_candidate(candidate_index: int) -> tuple[JudgeSample, ...]:
        request = session.build_request([candidate_index], json_schema=schema)
        replies = await session.sample_replies(request, sample_indices)
        parsed_replies = (
            parse_judge_reply(reply.message, "scores", request.messages) for reply in replies
        )
        return tuple(
            s for parsed in parsed_replies if (s := _parse_sample(*parsed, session.weights))
        )

    return await gather_or_cancel(map(sample_candidate, range(len(session.case.candidates))))


def _parse_sample(
    raw_scores: Any, justification: str, weights: Mapping[str, float]
) -> JudgeSample | None:
    """Return the weighted sample, or None if an item is missing or not between 1 and 10."""
    try:
        # Converting through `str` accepts "7" and rejects `true`.
        scores = {item: float(str(raw_scores[item.lower()])) for item in weights}
    except (KeyError, TypeError, ValueError):
        return None
    if not all(1 <= score <= 10 for score in scores.values()):
        return None
    total = fsum(weights[item] * score for item, score in scores.items())
    return JudgeSample(total=round(total, 9), scores=scores, justification=justification)
