"""The result types of a search. Their field names are stored in run directories."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from si2ca._search.options import ObjectiveName
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.cost import CostUnit
from si2ca.core.metrics.intervals import Interval
from si2ca.core.runs.run import RunResult
from si2ca.core.values import FrozenModel

Verdict = Literal["better", "worse", "no detectable difference"]
Origin = Literal[
    "baseline", "named", "default", "logs", "screen", "phases", "refinement", "optuna", "model"
]
"""The source that proposed an arm."""


class ArmResult(FrozenModel):
    """The metrics of one strategy and judge, relative to standard sampling."""

    strategy: str
    judge: str
    tasks: int
    resolve_rate: Interval
    gain: Interval
    """The arm's resolve rate minus that of standard sampling."""
    objective: Interval
    """The gain minus the penalties for extra cost and turns, or minus what retries would gain."""
    token_ratio: float
    cost_ratio: float = Field(default_factory=lambda fields: fields["token_ratio"])
    turn_ratio: float
    tokens: int
    """The tokens that these episodes would use without any cache hit."""


class SelectionResult(ArmResult):
    """An arm's metrics on the selection tasks.

    Most arms are paired with another branching arm, on tasks that were chosen for their mixed
    outcomes. `gain`, `objective` and the cost ratios are therefore the surrogate model's estimates.
    `resolve_rate` is measured on the arm's own tasks, so it is not comparable between arms.
    """

    origin: Origin
    expected: float
    """The surrogate model's posterior mean of the objective, by which arms are ranked."""
    pareto: bool = False
    """Whether the arm is on the Pareto front of expected benefit and cost ratio."""


class Cycle(FrozenModel):
    """The record of one search cycle. Cycle 0 evaluates the baselines."""

    number: int
    tried: tuple[SelectionResult, ...]
    challenger: SelectionResult | None = None
    advantage: Interval | None = None
    """The challenger's objective minus the incumbent's, with a 95% credible interval."""
    promoted: bool = False
    incumbent: str
    """The incumbent's strategy at the start of the cycle."""
    lesson: str = ""
    """A one-line summary of the cycle."""
    notes: str = ""
    """The proposer model's notes on the cycle. Empty without a proposer model."""


class PhaseEffect(FrozenModel):
    """The surrogate model's estimate of the gain from branching in one phase of an episode only."""

    axis: str
    """The counter that defines the phase: `turn` or `mutations`."""
    condition: str
    """The turns of the phase, as the condition of a rule."""
    turn_fraction: float
    k: int
    gain: Interval
    """The gain in resolve rate, with a 95% credible interval."""


class RetryPoint(FrozenModel):
    """What standard sampling resolves with up to `attempts` attempts per task."""

    attempts: int
    cost_ratio: float
    resolve_rate: Interval


class RetryBaseline(FrozenModel):
    """What standard sampling resolves if it spends the best candidate's extra cost on retries.

    It is a beta-binomial fit to up to three attempts per task, with 95% credible intervals.
    """

    cost_ratio: float
    """The cost of the best candidate, or of two attempts if there is no candidate."""
    resolve_rate: Interval
    gain: Interval
    """`resolve_rate` minus that of one attempt."""
    tasks: int
    retries: int
    """The number of retry episodes that were measured."""
    curve: tuple[RetryPoint, ...]


class SearchSummary(FrozenModel):
    """The selected strategy and the evidence for it."""

    strategy: str
    judge: str
    attempts: int = 1
    """The attempts per task in `best.toml`. Only the `yield` objective selects more than 1."""
    gain: Interval
    """The resolve rate of `strategy` minus that of standard sampling, on the confirmation tasks."""
    verdict: Verdict
    """How `best_guess` compares with standard sampling on the confirmation tasks."""
    best_guess: ArmResult | None
    """The metrics of the best candidate on the confirmation tasks."""
    standard: ArmResult | None
    confidence: float = 0.95
    """The level of the intervals of `best_guess`. It rises with each test in a run directory."""
    probability_better: float | None = None
    """The posterior probability, from all episodes, that `best_guess` has a positive objective."""
    retry_baseline: RetryBaseline | None = None
    phase_effects: tuple[PhaseEffect, ...] = ()
    tasks_needed: int | None
    """Confirmation tasks needed to detect `gain_to_detect`. Set if no difference was detected."""
    gain_to_detect: float | None
    selection: tuple[SelectionResult, ...]
    cycles: tuple[Cycle, ...]
    left_out: dict[str, str]
    """The reason for each judge or strategy that was excluded from the search."""
    cut_by_budget: bool
    """Whether the budget reduced the size of any batch of episodes."""
    stopped: str | None


class SearchResult(SearchSummary, RunResult):
    """The summary of a complete or stopped search, with its cost."""

    objective: ObjectiveName = "single-attempt"
    cost_unit: CostUnit = "weighted tokens"
    """The measure of every `cost_ratio`."""
    token_price: float
    turn_price: float
    episodes: int
    errors: int
    """Episodes with an infrastructure error. They have no reward and are retried on resume."""
    charged: Usage
    """What the episodes would cost without any cache hit."""
    config: Path | None
    """The path of `best.toml`, or None if no strategy has been selected."""
    next_command: str | None


class ScreenedStrategy(FrozenModel):
    """The fractions of a `full` log's turns, margin and extra tokens where a strategy branches."""

    strategy: str
    turns: float
    margin: float
    extra_tokens: float
