"""The mean log probability and the mean entropy of a reply's tokens."""

from collections.abc import Collection, Sequence
from math import exp, log
from statistics import fmean

from si2ca.core.interfaces.model import Token


def compute_token_statistics(tokens: Sequence[Token]) -> dict[str, float]:
    """Return `mean_logprob` and `mean_entropy` by name, or nothing without log probabilities."""
    tokens = [token for token in tokens if token.alternatives]
    if not tokens:
        return {}
    return {
        # A sampled token that is not among the alternatives is at most as likely as the last one.
        "mean_logprob": fmean(
            token.alternatives.get(token.text, min(token.alternatives.values())) for token in tokens
        ),
        "mean_entropy": fmean(_compute_entropy(token.alternatives.values()) for token in tokens),
    }


def _compute_entropy(logprobs: Collection[float]) -> float:
    """Return the entropy in nats, counting all unreported tokens as one outcome."""
    probabilities = [exp(min(logprob, 0)) for logprob in logprobs]
    probabilities.append(1 - sum(probabilities))
    return sum(-probability * log(probability) for probability in probabilities if probability > 0)
