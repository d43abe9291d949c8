"""The `similarity` judge: a vote in which each sample supports the actions that resemble it.

This is minimum Bayes risk selection, with the Jaccard index of token sets as the utility.
"""

import re
from collections.abc import Sequence

from si2ca.core.interfaces.judge import Case, Judge, Score

_TOKEN_PATTERN = re.compile(r"\w+|\S")


class SimilarityJudge(Judge):
    """Select the action whose text is most like the other samples. It needs three candidates."""

    async def score(self, case: Case) -> Sequence[Score | None]:
        return [Score(value=value) for value in compute_mean_similarities(case)]


def compute_mean_similarities(case: Case) -> list[float]:
    """Return each candidate's mean similarity to all samples of the turn, above 0 and up to 1.

    Lines that every candidate has, such as a signature or a docstring from the task, are ignored.
    """
    line_sets = [set(map(str.strip, action.text.splitlines())) for _, action in case.candidates]
    common_lines = set.intersection(*line_sets)
    token_sets = [
        set(_TOKEN_PATTERN.findall("\n".join(lines - common_lines))) for lines in line_sets
    ]
    return [
        sum(
            count * _compute_jaccard_index(tokens, other_tokens)
            for count, other_tokens in zip(case.vote_counts, token_sets, strict=True)
        )
        / sum(case.vote_counts)
        for tokens in token_sets
    ]


def _compute_jaccard_index(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second) if first or second else 1
