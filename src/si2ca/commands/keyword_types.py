"""The keyword arguments of each command function, for type checkers and editors.

Generated from the option models by `python docs/make_keyword_types.py`. Do not edit.
Every key is optional, because `config` may set it. None means the same as omitting the key.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict


class SearchKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    model: str | None
    judge_model: str | None
    judge_api_base: str | None
    cached_weight: float | None
    generated_weight: float | None
    objective: Literal["single-attempt", "yield"] | None
    strategy: str | Iterable[str] | None
    judge: str | Iterable[str] | None
    cycles: int | None
    candidates: int | None
    max_k: int | None
    max_tasks: int | None
    token_price: float | None
    turn_price: float | None
    max_cost: float | None
    logs: str | Path | Iterable[str | Path] | None
    proposer: str | None
    proposer_api_base: str | None
    storage: str | None


class CurateKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    model: str | None
    judge_model: str | None
    judge_api_base: str | None
    cached_weight: float | None
    generated_weight: float | None
    strategy: str | None
    judge: str | None
    attempts: int | None
    fallback_model: str | Iterable[str] | None


class VerifyKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    workers: int | None
    out: str | Path | None


class CompeteKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    teacher: str | Iterable[str] | None


class ExportKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    format: Literal["sft", "preference", "si2ca", "atif"] | None
    out: str | Path | None
    keep: Literal["clean", "solved", "all"] | None
    one_per_task: bool | None
    align: bool | None
    include_flagged: bool | None
    include_noisy_pairs: bool | None
    strategy: str | None
    judge: str | None
    model: str | None


class ImportRunsKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    out: str | Path | None


class TrainKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    model: str | Path | None
    out: str | Path | None
    validation: str | Path | None
    validation_share: float | None
    curriculum: str | Path | None
    pass_rates: str | Path | None
    min_pass_rate: float | None
    max_pass_rate: float | None
    only: str | Iterable[str] | None
    limit: int | None
    executor: str | None
    seed: int | None


class EvalKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    model: str | Path | None
    base: str | Path | None
    samples: int | None
    confidence: float | None
    skip_seen: bool | None


class ImproveKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    tasks: str | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    model: str | Path | None
    judge_model: str | None
    judge_api_base: str | None
    rounds: int | None
    strategy: str | None
    judge: str | None
    search: dict[str, Any] | None
    keep: Literal["solved", "clean"] | None
    trainer: str | None
    validation: str | None
    validation_share: float | None
    samples: int | None
    risk: float | None
    heldout: str | None


class ReportKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    out: str | Path | None
    trajectories: int | None
    task: str | Iterable[str] | None
    test_output: Literal["repository", "all", "none"] | None


class CheckTasksKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    heldout: str | None
    repeats: int | None
    workers: int | None
    out: str | Path | None


class BuildTasksKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    out: str | Path | None
    format: Literal["jsonl", "harbor"] | None
    image: str | None
    heldout: str | Path | None
    heldout_share: float | None
    limit: int | None
    test_cmd: str | None
    max_tests: int | None
    executor: str | None
    workers: int | None
    seed: int | None


class ScreenKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    top: int | None


class ServeProxyKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    host: str | None
    port: int | None
    max_body_mb: int | None
    model: str | None
    api_base: str | None
    strategy: str | None
    judge: str | None
    judge_model: str | None
    judge_api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    token_ids: bool | None
    seed: int | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None


class ServeSandboxKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    host: str | None
    port: int | None
    max_body_mb: int | None
    executor: str | None
    workers: int | None
    max_pending: int | None


class PluginsKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None


class DoctorKeywords(TypedDict, total=False):
    config: str | Path | None
    plugin: str | Path | Iterable[str | Path] | None
    executor: str | None
    limit: int | None
    only: str | Iterable[str] | None
    include_flagged: bool | None
    mode: str | None
    system_prompt: str | Path | None
    max_turns: int | None
    tool_calls: Literal["auto", "native", "fenced"] | None
    command_timeout: float | None
    api_base: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    seed: int | None
    workers: int | None
    ray: str | None
    budget_tokens: int | None
    budget_money: float | None
    assume_same_model: bool | None
    out: str | Path | None
    model: str | None
    judge_model: str | None
    judge_api_base: str | None
    cached_weight: float | None
    generated_weight: float | None
    strategy: str | None
    judge: str | None
    attempts: int | None
    fallback_model: str | Iterable[str] | None
    pilot: int | None
