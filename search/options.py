"""The options of `si2ca search`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from si2ca.core.runs.cost_meter import CostOptions

ObjectiveName = Literal["single-attempt", "yield"]


class SearchOptions(CostOptions):
    """The options of `si2ca search`."""

    # These select which episodes run but do not affect any episode, so a search with other values
    # can reuse the same run directory and all of its episodes.
    operational = CostOptions.operational | {
        *("strategy", "judge", "cycles", "candidates", "max_k", "max_tasks", "max_cost"),
        *("token_price", "turn_price", "logs", "proposer", "proposer_api_base", "storage"),
        "objective",
    }

    objective: ObjectiveName = Field(
        "single-attempt",
        description="Maximize the resolve rate of one attempt minus the cost penalties, or the "
        "tasks that attempts with retries resolve for their cost.",
    )
    strategy: tuple[str, ...] = Field(
        (), description="Search only this strategy. Options in its spec stay fixed. Repeatable."
    )
    judge: tuple[str, ...] = Field(
        (), description="Use only this judge. Options in its spec stay fixed. Repeatable."
    )
    cycles: int | None = Field(
        None,
        ge=1,
        le=100,
        description="Search cycles (default: 2 to 5, by the number of tasks and the evidence).",
    )
    candidates: int = Field(4, ge=1, le=64, description="Optuna proposals in each cycle.")
    max_k: int = Field(
        4, ge=2, le=64, description="Maximum samples per turn in a proposed strategy."
    )
    max_tasks: int = Field(1000, ge=2, description="Search on a sample of at most this many tasks.")
    token_price: float = Field(
        0.01,
        ge=0,
        le=1,
        description="Resolve rate penalty for twice the cost of standard sampling "
        "(0.01 is one percentage point).",
    )
    turn_price: float = Field(
        0.05,
        ge=0,
        le=1,
        description="Resolve rate penalty for using twice the turns of standard sampling.",
    )
    max_cost: float | None = Field(
        None,
        ge=1,
        description="Maximum cost of the selected strategy and its attempts, as a multiple of "
        "one standard attempt.",
    )
    logs: tuple[Path, ...] = Field(
        (),
        description="Logs to rank as `screen` does. The best window and rule are evaluated in "
        "the first cycle.",
    )
    proposer: str | None = Field(
        None, description="A model that proposes additional rules and writes notes on each cycle."
    )
    proposer_api_base: str | None = Field(
        None, description="The URL of the proposer model (default: --api-base)."
    )
    storage: str | None = Field(
        None,
        description="A database URL for the Optuna studies (default: a file in the run directory).",
    )

    def get_proposer_endpoint(self) -> tuple[str, str | None] | None:
        """Return the proposer's spec and URL, resolved like the judge model's, or None if unset."""
        if self.proposer is None:
            return None
        as_judge = self.replace(judge_model=self.proposer, judge_api_base=self.proposer_api_base)
        return as_judge.get_judge_endpoint()
