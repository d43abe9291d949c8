"""The token ids of a multi-turn episode. Sampled ids are appended and never tokenized again."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Sample(NamedTuple):
    """The generated token ids of one reply, and their log probabilities if vLLM reports them."""

    ids: list[int]
    logprobs: list[float] | None = None


@dataclass
class TokenTrajectory:
    """An episode's first prompt, followed by its replies and the observations between them."""

    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """For each of `completion_ids`, 1 if the policy sampled it and 0 otherwise."""
    logprobs: list[float] = field(default_factory=list)
    """For each of `completion_ids`, the sampler's log probability, or 0 if there is none."""

    def append_turn(self, context_ids: list[int], sample: Sample) -> None:
        """Append the tokens that precede a reply, and the reply."""
        if not self.prompt_ids:
            self.prompt_ids, context_ids = context_ids, []
        self.completion_ids += context_ids + sample.ids
        self.loss_mask += [0] * len(context_ids) + [1] * len(sample.ids)
        self.logprobs += [0.0] * len(context_ids) + (sample.logprobs or [0.0] * len(sample.ids))
