"""The options of `si2ca serve proxy`."""

from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from si2ca.core.runs.options import EpisodeOptions, JudgedRolloutOptions
from si2ca.core.serving.options import ServerOptions

DEFAULT_MAX_TOKENS = 4096

_AGENT_OPTIONS = {
    *("executor", "attempts", "cached_weight", "generated_weight"),
    *(EpisodeOptions.model_fields.keys() - {"plugin"}),
}
"""The keys of a `best.toml` that configure si2ca's own agent, which the proxy does not run."""


def _get_rollout_field(name: str) -> Any:
    return JudgedRolloutOptions.model_fields[name]


class ProxyOptions(ServerOptions):
    """The options of `si2ca serve proxy`."""

    model: str = _get_rollout_field("model")
    api_base: str | None = _get_rollout_field("api_base")
    strategy: str = Field(
        "window",
        description="The strategy, which decides at which turns to sample several candidates.",
    )
    judge: str = Field("rubric", description="The judge, which scores the candidates.")
    judge_model: str | None = _get_rollout_field("judge_model")
    judge_api_base: str | None = _get_rollout_field("judge_api_base")
    temperature: float | None = Field(
        None,
        ge=0,
        le=5,
        description="The policy's temperature (default: the agent's, but 1 instead of 0 unless "
        "the strategy is standard).",
    )
    top_p: float | None = Field(
        None, gt=0, le=1, description="The policy's top-p (default: the agent's)."
    )
    top_k: int | None = Field(
        None, ge=0, description="The policy's top-k; 0 disables it (default: the agent's)."
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="An upper limit on the tokens of a sample (default: the agent's limit, or "
        f"{DEFAULT_MAX_TOKENS} if it sends none).",
    )
    token_ids: bool = Field(
        True, description="Keep the token ids and log probabilities that the server returns."
    )
    seed: int = _get_rollout_field("seed")
    budget_tokens: int | None = _get_rollout_field("budget_tokens")
    budget_money: float | None = _get_rollout_field("budget_money")
    assume_same_model: bool = _get_rollout_field("assume_same_model")
    out: Path | None = _get_rollout_field("out")

    @model_validator(mode="before")
    @classmethod
    def _drop_agent_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in _AGENT_OPTIONS}

    def to_rollout_options(self) -> JudgedRolloutOptions:
        """Return the options from which `RunPlugins` creates the models."""
        names = {"plugin", "model", "api_base", "judge_model", "judge_api_base"}
        return JudgedRolloutOptions(tasks="", **self.model_dump(include=names))
