import asyncio
import random

import pytest

from si2ca import Action, Case, Message, Request
from si2ca._plugins.judges.similarity import SimilarityJudge


def score_texts(texts, vote_counts=()):
    message = Message(role="assistant", content="")
    case = Case(
        instruction="",
        reference=None,
        request=Request(messages=(message,)),
        history=(),
        candidates=[(message, Action(commands=(text,), normalized_hash=text)) for text in texts],
        vote_counts=vote_counts,
        model=None,
    )
    return [score.value for score in asyncio.run(SimilarityJudge().score(case))]


def test_the_action_that_resembles_the_others_scores_highest():
    assert score_texts(["a b", "b c", "c d"]) == pytest.approx([4 / 9, 5 / 9, 4 / 9])


def test_a_repeated_action_counts_once_per_sample():
    assert score_texts(["ls", "pwd"], [1, 3]) == [0.25, 0.75]


def test_scores_depend_on_neither_the_order_nor_shared_lines():
    generator = random.Random(0)
    for _ in range(50):
        texts = [" ".join(generator.choices("abcde+", k=generator.randrange(5))) for _ in range(4)]
        expected = score_texts(texts)
        assert score_texts(texts[::-1])[::-1] == pytest.approx(expected)
        assert score_texts([f"def a(b, c):\n    {text}" for text in texts]) == expected
