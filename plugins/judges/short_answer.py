"""Requests an answer of one token from a judge model, together with that token's probabilities."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from si2ca._plugins.judges.reply_parser import strip_reasoning
from si2ca._plugins.judges.rubric_base import JudgeSession
from si2ca.core.interfaces.model import Reply, Token
from si2ca.core.text.reasoning import split_reasoning

_SHORT_REPLY_TOKENS = 8
"""Leaves enough tokens for a model that ignores the prefill to generate it as well."""
_TOP_LOGPROBS = 20


class ShortAnswer(NamedTuple):
    """The answer that a judge model generated."""

    text: str
    tokens: Sequence[Token] = ()
    """The reply's tokens from the start of `text`, or none if they were not reported."""


async def request_short_answer(
    session: JudgeSession, candidate_indices: Sequence[int], prefill: str, pattern: re.Pattern[str]
) -> ShortAnswer | None:
    """Return group 1 of the last match of `pattern` in a greedy reply, or None without a match."""
    build_request = partial(
        session.build_request, candidate_indices, temperature=0, top_logprobs=_TOP_LOGPROBS
    )
    (reply,) = await session.sample_replies(
        build_request(prefill=prefill, max_tokens=_SHORT_REPLY_TOKENS)
    )
    answer = _find_answer(reply, pattern)
    if answer is None and reply.finish_reason == "length":
        # The model ignored the prefill and started reasoning: retry with the full token limit.
        (reply,) = await session.sample_replies(build_request())
        answer = _find_answer(reply, pattern)
    return answer


def _find_answer(reply: Reply, pattern: re.Pattern[str]) -> ShortAnswer | None:
    # If a complete reply has no `</think>`, some servers return all of it as reasoning.
    fallback_text = "" if reply.finish_reason == "length" else reply.message.reasoning
    answers = pattern.findall(strip_reasoning(reply.message) or fallback_text or "")
    if not answers:
        return None
    # The tokens may include reasoning that the message omits, so offsets need a second search.
    token_texts = [token.text for token in reply.tokens]
    text = "".join(token_texts)
    start = max(0, text.rfind(split_reasoning(text).answer))
    matches = list(pattern.finditer(text[start:]))
    if not matches or matches[-1][1] != answers[-1]:
        return ShortAnswer(answers[-1])
    token_ends = list(accumulate(map(len, token_texts)))
    token_index = bisect_right(token_ends, start + matches[-1].start(1))
    return ShortAnswer(answers[-1], reply.tokens[token_index:])
