"""The judge interface: scores a turn's candidates before any of them is executed."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import FiniteFloat

from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.environment import Action, Environment, Observation
from si2ca.core.interfaces.model import Likelihood, Message, Model, Reply, Request
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.values import FrozenModel


class JudgeSample(FrozenModel):
    """One evaluation of a candidate, parsed from one reply of the judge model."""

    total: FiniteFloat
    scores: dict[str, FiniteFloat] = {}
    """The score of each rubric item."""
    justification: str = ""
    stated_total: FiniteFloat | None = None
    """The total that the judge model reported, if any. It is recorded but not used."""


class Score(FrozenModel):
    """A judge's result for one candidate."""

    value: FiniteFloat
    """The candidate with the highest value is selected."""
    samples: tuple[JudgeSample, ...] = ()
    """The evaluations that `value` aggregates, for reports and exports."""


class JudgeModel(Protocol):
    """The model that a judge queries. Its results are cached and count toward the run's budget.

    Its methods raise the errors of `Model`. A judge should let them propagate.
    """

    @property
    def plugin(self) -> Model:
        """The underlying model. Requests sent to it directly bypass the cache and the budget."""

    async def draw(self, request: Request, draws: range = ...) -> list[Reply]:
        """Sample replies.

        Args:
            request: The prompt and the sampling parameters.
            draws: The sample indices, by default `range(1)`. The same request and index always
                return the same reply within a run.

        Returns:
            Exactly one reply per index, in order.
        """

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        """Compute the likelihood of each of `replies`. See `Model.compute_likelihoods`."""

    async def supports_tools(self) -> bool:
        """Return whether the model supports native tool calls."""


async def _return_none(*_: object) -> None:
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """The input of a judge for one turn. It contains no hidden tests."""

    instruction: str
    """The task's instruction."""
    reference: str | None
    """The task's reference solution, if it has one. The policy never sees it."""
    request: Request
    """The policy's request. Reuse its `seed` and `task_id` in requests to the judge model."""
    history: Sequence[tuple[Action, Observation]]
    """The actions executed in earlier turns, with their observations."""
    candidates: Sequence[tuple[Message, Action]] = ()
    """Two or more replies of the policy, with distinct valid actions."""
    vote_counts: Sequence[int] = ()
    """For each of `candidates`, how many of the turn's samples had that action. Default: 1 each."""
    samples: int | None = None
    """The judge samples per candidate that the strategy requested, or None for the default."""
    early_stopping: bool = False
    """Whether the strategy accepts fewer judge samples once a leading candidate is confirmed."""
    model: JudgeModel
    """The judge model."""
    try_examples: Callable[[Action], Awaitable[Grade | None]] = _return_none
    """Grades an action on the public examples. See `Environment.try_examples`."""
    try_tests: Callable[[Action, Tests], Awaitable[Grade | None]] = _return_none
    """Grades an action on tests that the judge provides. See `Environment.try_tests`."""
    try_action: Callable[[Action], Awaitable[Observation | None]] = _return_none
    """Returns an action's observation in a fork of the workspace, which is then discarded.

    The result is cached. It is None if there is no environment that can execute actions.
    """
    reads_stdin: bool = False
    """Whether a solution is a program that reads standard input, rather than a function."""

    def __post_init__(self) -> None:
        if not self.vote_counts:
            object.__setattr__(self, "vote_counts", (1,) * len(self.candidates))


class Judge(Plugin):
    """Scores the candidates of a turn. Register subclasses with the `si2ca_judges` hook.

    One instance serves all episodes concurrently. `si2ca search` tunes fields that have bounds.
    """

    @abstractmethod
    async def score(self, case: Case) -> Sequence[Score | None]:
        """Score each candidate.

        Args:
            case: The task, the episode so far, the candidates and the judge model.

        Returns:
            One item for each of `case.candidates`, in order: a `Score`, or None if that
            candidate could not be scored. If all are None, the first valid candidate is selected.

        Raises:
            InfrastructureError: The judge model failed. The first valid candidate is selected,
                and the episode is rerun on resume.
            ContextOverflow: The prompt is too long for the judge model. The first valid candidate
                is selected, and the episode is final.
        """

    async def check_compatibility(self, model: Model) -> str | None:
        """Check, before any episode starts, that this judge can use a judge model.

        Args:
            model: The judge model.

        Returns:
            The reason why the judge cannot use `model`, or None if it can.
        """
        return None

    def check_environment(self, environment: Environment | None) -> str | None:
        """Check, before any episode starts, that this judge can work in a task's environment.

        Args:
            environment: An unopened environment, or None if another program executes the actions.

        Returns:
            The reason why the judge cannot tell candidates apart there, or None if it can.
        """
        return None
