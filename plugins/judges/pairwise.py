"""The `pairwise` judge: compares two candidates per request, in a single-elimination bracket."""

import random
from collections.abc import Sequence

from pydantic import Field

from si2ca._plugins.judges.reply_parser import build_object_schema, parse_judge_reply
from si2ca._plugins.judges.rubric_base import MIN_HISTORY_CHARS, JudgeSession, RubricBasedJudge
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.judge import JudgeSample, Score

_REPLY_SCHEMA = build_object_schema(
    {"justification": {"type": "string"}, "winner": {"type": "string", "enum": ["A", "B", "tie"]}}
)
_POINTS_FOR_A = {"a": 1.0, "tie": 0.5, "b": 0.0}

VotesByCandidate = dict[int, list[JudgeSample]]


class PairwiseJudge(RubricBasedJudge):
    """Compare candidates in pairs on the rubric's items, in a seeded random order."""

    reply_format = "pairwise"

    history_chars: int = Field(
        40_000, ge=MIN_HISTORY_CHARS, description="Maximum characters of history in a prompt."
    )
    samples: int = Field(
        1, ge=1, le=4, description="Votes per pair; every second vote uses the reverse order."
    )

    async def score_candidates(self, session: JudgeSession) -> Sequence[Score | None]:
        """Score each candidate as its last round's index plus its vote fraction in that round."""
        indices = range(len(session.case.candidates))
        rng = random.Random(f"pairwise {session.case.request.digest}")
        remaining = rng.sample(indices, len(indices))
        samples: VotesByCandidate = {index: [] for index in indices}
        values: dict[int, float] = {}
        round_index = 0
        while len(remaining) > 1:
            pairs = list(zip(remaining[::2], remaining[1::2], strict=False))
            remaining = remaining[2 * len(pairs) :]
            for votes in await gather_or_cancel(
                self._collect_votes(session, *pair) for pair in pairs
            ):
                for index, candidate_votes in votes.items():
                    samples[index] += candidate_votes
                    values[index] = round_index + (
                        sum(s.total for s in candidate_votes) / len(candidate_votes)
                        if candidate_votes
                        else 0.5
                    )
                remaining.append(max(votes, key=values.__getitem__))
            round_index += 1
        if not any(samples.values()):
            return [None for _ in indices]
        return [Score(value=values[index], samples=tuple(samples[index])) for index in indices]

    async def _collect_votes(
        self, session: JudgeSession, first: int, second: int
    ) -> VotesByCandidate:
        """Sample votes on one pair, half of them with the candidates in reverse order."""
        votes: VotesByCandidate = {first: [], second: []}

        async def request_votes(
            index_a: int, index_b: int, vote_count: int
        ) -> list[tuple[int, JudgeSample]]:
            request = session.build_request([index_a, index_b], json_schema=_REPLY_SCHEMA)
            parsed_votes = []
            for reply in await session.sample_replies(request, range(vote_count)):
                winner, justification = parse_judge_reply(reply.message, "winner", request.messages)
                points = _POINTS_FOR_A.get(str(winner).lower().removeprefix("candidate").strip())
                if points is not None:
                    parsed_votes.append(
                        (index_a, JudgeSample(total=points, justification=justification))
                    )
                    parsed_votes.append(
                        (index_b, JudgeSample(total=1 - points, justification=justification))
                    )
            return parsed_votes

        sample_count = session.case.samples or self.samples
        orders = [
            (first, second, sample_count - sample_count // 2),
            (second, first, sample_count // 2),
        ]
        for parsed_votes in await gather_or_cancel(
            request_votes(index_a, index_b, vote_count)
            for index_a, index_b, vote_count in orders
            if vote_count
        ):
            for index, sample in parsed_votes:
                votes[index].append(sample)
        return votes
