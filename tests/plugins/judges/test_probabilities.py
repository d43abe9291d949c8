"""Tests of the judges that use token probabilities: `expected` and `likelihood`."""

import asyncio
from math import log

import pytest

from si2ca import Judge, Message, Model, Reply
from si2ca.core.interfaces.model import Likelihood, Token
from support.judge_fixtures import POLICY_REQUEST, REGISTRY, get_score_values


def make_token_model(tokens=lambda request: [], loss=None, content=None):
    """Return a model that generates `tokens(request)`.

    Each token is a string, or a dict of probabilities whose first key is the sampled token.
    """

    class TokenModel(Model):
        async def generate(self, request, draws):
            distributions = [{t: 1} if isinstance(t, str) else t for t in tokens(request)]
            generated = [
                Token(text=next(iter(p)), alternatives={t: log(c) for t, c in p.items()})
                for p in distributions[: request.max_tokens]
            ]
            is_truncated = len(generated) < len(distributions)
            text = (
                "".join(t.text for t in generated)
                if content is None
                else content * (not is_truncated)
            )
            reasoning = None if content is None else "".join(t.text for t in generated)
            message = Message(role="assistant", content=text, reasoning=reasoning)
            return [Reply(message=message, tokens=generated, finish_reason="length" * is_truncated)]

        async def compute_likelihoods(self, request, replies):
            return [Likelihood(loss=loss(request, reply)) for reply in replies]

    return TokenModel()


MEAN_SEVEN = {"8": 0.3, "6": 0.3, "Good": 0.4}


@pytest.mark.parametrize(
    ("tokens", "mean"),
    [
        ([MEAN_SEVEN], 7),
        ([" ", MEAN_SEVEN, "/", "9"], 7),
        ([{" 8": 0.25, "8": 0.25, " 6": 0.5}], 7),
        (["Score", ":", " ", MEAN_SEVEN], 7),
        (["**", "Score", ":**", " ", MEAN_SEVEN], 7),
        (["R", "1", " ok", ". The score is ", MEAN_SEVEN], 7),
        ([{"10": 0.5, "8": 0.5}], 9),
        ([{"1": 0.5, "8": 0.5}, "0"], 9),
        ([{"1": 0.5, "8": 0.5}, {"0": 0.8, "\n": 0.2}], 8.1),
        ([{"1": 0.5, "3": 0.5}, "\n"], 2),
        ([{"1": 0.5, "3": 0.5}], 2),
        (["<think>", "Score: ", "2", *["hm "] * 20, "</think>", "\n\n", MEAN_SEVEN], 7),
        (["I", " cannot"], None),
        (["8", "5"], None),
    ],
)
def test_expected_uses_the_distribution_at_the_score_token(tokens, mean):
    assert (
        get_score_values("expected", make_token_model(lambda _: tokens))
        == [pytest.approx(mean)] * 2
    )


def test_expected_finds_the_score_after_separately_returned_reasoning():
    tokens = ["Score: ", "2", *["hm "] * 20, "<|channel|>", "Score: ", MEAN_SEVEN]
    model = make_token_model(lambda _: tokens, content="Score: 8")
    assert get_score_values("expected", model) == [pytest.approx(7)] * 2


def test_expected_finds_a_score_that_the_server_returned_as_reasoning():
    assert (
        get_score_values("expected", make_token_model(lambda _: [MEAN_SEVEN], content=""))
        == [pytest.approx(7)] * 2
    )


def test_expected_uses_the_literal_score_without_logprobs():
    assert get_score_values("expected", make_token_model(content="Score: 4")) == [4, 4]


def compute_loss(request, reply):
    """`bad` has the lower loss, and the reference reduces the loss of `good` more."""
    has_reference = "THE FIX" in request.model_dump_json()
    return (4 - 2 * has_reference) if "good" in reply.content else (2 - has_reference)


@pytest.mark.parametrize(
    ("spec", "reference", "expected"),
    [
        ("likelihood", "THE FIX", [-2, -1]),
        ("likelihood:gain=true", "THE FIX", [2, 1]),
        ("likelihood:reference=false", "THE FIX", [-4, -2]),
        ("likelihood:gain=true", None, [-4, -2]),
    ],
)
def test_likelihood_prefers_low_loss_or_high_gain(spec, reference, expected):
    assert (
        get_score_values(spec, make_token_model(loss=compute_loss), reference=reference) == expected
    )


@pytest.mark.parametrize(("placement", "index"), [("task", 1), ("candidate", 3)])
def test_the_reference_is_appended_to_the_task_or_the_last_message(placement, index):
    roles = ["system", "user", "assistant", "tool"]
    request = POLICY_REQUEST.replace(messages=[Message(role=role, content=role) for role in roles])

    def encode_reference_index(request, reply):
        assert [m.content.split("\n")[0] for m in request.messages] == roles
        return -["THE FIX" in m.content for m in request.messages].index(True)

    spec = f"likelihood:placement={placement}"
    assert (
        get_score_values(spec, make_token_model(loss=encode_reference_index), request=request)
        == [index] * 2
    )


def test_an_infinite_loss_leaves_the_candidate_unscored():
    model = make_token_model(loss=lambda _, reply: float("inf") if "bad" in reply.content else 1)
    assert get_score_values("likelihood", model) == [-1, None]


def test_only_judges_that_need_probabilities_reject_a_model_without_them():
    incompatible_judges = {
        name
        for name, judge in REGISTRY.get_classes(Judge).items()
        if asyncio.run(judge().check_compatibility(make_token_model()))
    }
    assert incompatible_judges == {"expected", "likelihood", "pairwise-token"}
