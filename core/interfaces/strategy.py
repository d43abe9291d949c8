"""The strategy interface: decides how many candidates to sample at each turn."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from pydantic import Field

from si2ca.core.interfaces.environment import Observation
from si2ca.core.interfaces.introspection import find_referenced_names
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.values import FrozenModel


class Progress(FrozenModel):
    """The episode state that a strategy sees. It excludes the task, the reference and scores."""

    turn: int = 0
    """The zero-based index of the upcoming turn."""
    observations: int = 0
    """The number of earlier turns whose action was executed."""
    mutations: int = 0
    """The number of earlier turns that modified the workspace or produced new code."""
    edits: int = 0
    """The number of mutations that modified a file that existed at the start."""
    last_exit_code: int | None = None
    """The exit code of the last executed action, or None before the first."""
    failures: int = 0
    """The number of consecutive most recent actions with a nonzero exit code."""
    repeats: int = 0
    """The number of consecutive most recent actions that repeated an earlier action."""
    last_output: str | None = Field(default=None, exclude=True)
    """The text of the last observation, or None before the first.

    It is not serialized: a loaded `Episode` restores it from the observation that it stores.
    """

    def advance_turn(self, observation: Observation | None, repeated: bool) -> "Progress":
        """Return the progress after one more turn.

        Args:
            observation: The turn's result. If None (no valid action), only `turn` changes.
            repeated: Whether the turn's action repeated an earlier action.
        """
        if observation is None:
            return self.replace(turn=self.turn + 1)
        return Progress(
            turn=self.turn + 1,
            observations=self.observations + 1,
            mutations=self.mutations + observation.mutated,
            edits=self.edits + observation.edited,
            last_exit_code=observation.exit_code,
            failures=self.failures + 1 if observation.exit_code else 0,
            repeats=self.repeats + 1 if repeated else 0,
            last_output=observation.text,
        )


class Draft(FrozenModel):
    """A sampled candidate, before its action is executed."""

    command: str | None
    """The shell command or the code, or None if the candidate has no valid action."""
    writes: bool = False
    """Whether the action may modify the workspace."""
    text: str = ""
    """The content of the reply, without tool calls and reasoning that the model returns apart."""
    normalized_hash: str | None = None
    """Equal for actions that differ only in whitespace, comments or quoting."""
    mean_logprob: float | None = None
    """The mean log probability of the reply's tokens, or None if the model reports none."""
    mean_entropy: float | None = None
    """The mean entropy of the reply's tokens in nats, or None if the model reports none.

    It is a lower bound: the tokens outside the ten most likely count as one outcome.
    """


def count_votes(drafts: Iterable[Draft]) -> list[int]:
    """Return the number of drafts that have each distinct valid action, largest first."""
    votes = Counter(d.normalized_hash or d.command for d in drafts if d.command is not None)
    return sorted(votes.values(), reverse=True)


class Branch(FrozenModel):
    """The sampling plan for one turn."""

    k: int = Field(default=1, ge=1, le=64)
    """The number of candidates to sample."""
    samples: int | None = Field(default=None, ge=1, le=64)
    """The number of judge samples per candidate, or None for the judge's default."""
    phase: str | None = None
    """A name for this phase of the episode, which prefixes the turn's decision label."""
    use_judge: bool = True
    """If False, the most frequent action is selected, and the judge is not called."""
    early_stopping: bool = False
    """Whether the judge may stop sampling once it has confirmed a leading candidate."""


class Strategy(Plugin):
    """Plans the sampling of each turn. Register subclasses with the `si2ca_strategies` hook.

    One instance serves all episodes, and a resumed episode calls it again for earlier turns, so
    all methods must be pure functions of their arguments and the instance's fields.
    `si2ca search` tunes fields that have bounds.
    """

    @abstractmethod
    def plan(self, progress: Progress) -> Branch:
        """Choose the number of candidates, before any is sampled.

        Args:
            progress: The state of the episode before this turn.

        Returns:
            The sampling plan. `Branch()` samples one candidate and skips the judge.
        """

    def widen(self, progress: Progress, draft: Draft) -> Branch | None:
        """Optionally request more candidates after seeing the first one.

        Args:
            progress: The same state that `plan` received.
            draft: The first candidate.

        Returns:
            A plan that replaces the result of `plan` if its `k` is larger, or None for no change.
        """
        return None

    def resample(self, progress: Progress, drafts: Sequence[Draft]) -> Branch | None:
        """Optionally request more candidates after seeing all that have been sampled.

        It is called after `plan` and `widen`, and again after each larger `k` that it returns.

        Args:
            progress: The same state that `plan` received.
            drafts: The candidates so far, in sampling order, including duplicate and invalid ones.

        Returns:
            A plan that replaces the current one if its `k` is at least `len(drafts)`, or None for
            no change. Sampling ends unless `k` is larger than `len(drafts)`.
        """
        return None

    @cached_property
    def needs_logprobs(self) -> bool:
        """Whether to request log probabilities for `Draft.mean_logprob` and `mean_entropy`.

        By default, whether this class, or a function of its package that it calls by name, refers
        to either field. Override this property if the fields are read elsewhere.
        """
        names = find_referenced_names(type(self), Strategy)
        return not names.isdisjoint({"mean_logprob", "mean_entropy"})
