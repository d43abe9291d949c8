"""Options that commands share. Each field is a CLI flag, a TOML key and a keyword argument."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator

from si2ca.core.environments.system_prompt import read_system_prompt
from si2ca.core.errors import BadInput, format_validation_error
from si2ca.core.text.parsing import parse_toml
from si2ca.core.values import FrozenModel, compute_hash

_MAX_TOML_BYTES = 16 << 20


def read_toml(path: str | Path) -> dict[str, Any]:
    """Parse a TOML file, or raise `BadInput` if it is unreadable, invalid or too large."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_TOML_BYTES + 1)
        if len(content) > _MAX_TOML_BYTES:
            raise ValueError(f"over {_MAX_TOML_BYTES >> 20} MiB")
        return parse_toml(content.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not TOML in UTF-8: {error}") from None


class Options(FrozenModel):
    """The options of every command."""

    plugin: tuple[Path, ...] = Field(
        (), description="A Python file that defines plugins. May be repeated."
    )

    @classmethod
    def load(cls, config: str | Path | None = None, **overrides: Any) -> Self:
        """Merge options from a TOML file and from keyword arguments, and validate them.

        Args:
            config: The path of a TOML file. Keys are case-insensitive, and `-` equals `_`.
            **overrides: Options that take precedence over the file. None means unset.

        Returns:
            The validated options.

        Raises:
            BadInput: The file is invalid, or an option is unknown, missing or invalid.
        """
        file_options: dict[str, Any] = {}
        for key, value in read_toml(config).items() if config else ():
            if (name := key.lower().replace("-", "_")) in file_options:
                raise BadInput(f"{config}: the option {name} is given twice")
            file_options[name] = value
        overrides = {key: value for key, value in overrides.items() if value is not None}
        try:
            return cls(**file_options | overrides)
        except ValidationError as error:
            missing = [detail["loc"][0] for detail in error.errors() if detail["type"] == "missing"]
            if missing and (file_options | overrides).keys() <= cls.model_fields.keys():
                name = "TASKS" if missing[0] == "tasks" else f"--{missing[0]}".replace("_", "-")
                raise BadInput(f"{name} is required") from None
            invalid_names = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
            is_from_file = invalid_names & (file_options.keys() - overrides.keys())
            prefix = f"{config}: " if is_from_file else ""
            raise BadInput(prefix + format_validation_error(error)) from None

    @field_validator("*", mode="before")
    @classmethod
    def _wrap_single_value(cls, value: Any, info: Any) -> Any:
        is_repeatable = isinstance(cls.model_fields[info.field_name].default, tuple)
        return (value,) if is_repeatable and isinstance(value, str | Path) else value


class TaskOptions(Options):
    """The options of every command that runs tests on tasks."""

    tasks: str = Field(description="A task source, such as starter or mbpp:tasks.jsonl.")
    executor: str = Field("subprocess", description="The executor that runs untrusted code.")
    limit: int | None = Field(None, ge=1, description="Use only the first N tasks.")
    only: tuple[str, ...] = Field(
        (), description="Use only the task with this id. May be repeated."
    )
    include_flagged: bool = Field(False, description="Also use tasks flagged for unreliable tests.")


class EpisodeOptions(Options):
    """The options that configure an episode's environment, which `train grpo` takes too."""

    mode: str | None = Field(
        None,
        description="The scaffold: answer, repair, shell or a plugin's "
        "(default: shell for repositories, else repair).",
    )
    system_prompt: Path | None = Field(
        None, description="A text file that replaces the system prompt of shell mode."
    )
    max_turns: int | None = Field(
        None,
        ge=1,
        description="Maximum turns per episode (default: 3 in repair mode, 250 in shell).",
    )
    tool_calls: Literal["auto", "native", "fenced"] = Field(
        "auto", description="Whether shell commands are native tool calls or fenced code blocks."
    )
    command_timeout: float = Field(
        60, gt=0, description="Timeout of one shell command, in seconds."
    )

    @cached_property
    def system_prompt_text(self) -> str | None:
        """The content of `system_prompt`. Once read, it is pickled with the options for `--ray`."""
        return read_system_prompt(self.system_prompt) if self.system_prompt else None

    def get_system_prompt_setting(self) -> dict[str, str]:
        """Return the stored form of `system_prompt`, if set. It depends only on the content."""
        text = self.system_prompt_text
        return {"system_prompt": f"text with hash {compute_hash(text)[:16]}"} if text else {}


class RolloutOptions(EpisodeOptions, TaskOptions):
    """The options of every command that runs episodes."""

    operational: ClassVar[frozenset[str]] = frozenset(
        {"plugin", "limit", "only", "api_base", "judge_api_base", "workers", "ray", "out"}
        | {"budget_tokens", "budget_money", "assume_same_model"}
    )
    """Options that cannot change an episode. They are not stored, so may vary on resume."""

    api_base: str | None = Field(
        None, description="The model server's URL, or several separated by spaces."
    )
    temperature: float = Field(1.0, ge=0, le=5, description="The policy's sampling temperature.")
    top_p: float = Field(0.95, gt=0, le=1, description="The policy's top-p.")
    top_k: int = Field(10, ge=0, description="The policy's top-k; 0 disables it.")
    max_tokens: int = Field(4096, ge=1, description="Maximum generated tokens per sample.")
    seed: int = Field(0, ge=0, lt=2**62, description="The seed for sampling and tie-breaking.")
    workers: int = Field(16, ge=1, le=10_000, description="Maximum concurrent episodes.")
    ray: str | None = Field(None, description="The address of a Ray cluster to run episodes on.")
    budget_tokens: int | None = Field(
        None, ge=0, description="Maximum tokens that the run may use."
    )
    budget_money: float | None = Field(
        None, ge=0, description="Maximum cost of the run, in US dollars."
    )
    assume_same_model: bool = Field(
        False, description="Resume although a model's checkpoint path or program has changed."
    )
    out: Path | None = Field(
        None, description="The run directory (default: a subdirectory of runs/)."
    )

    def get_api_base(self, model_spec: str) -> str | None:
        """Return the URL of a model that has no URL option of its own."""
        return self.api_base

    def get_judge_endpoint(self) -> tuple[str, str | None] | None:
        """Return the judge model's spec and URL, or None if the policy is the judge model."""
        return None


class JudgedRolloutOptions(RolloutOptions):
    """The options of commands in which a judge selects among one policy's candidates."""

    model: str = Field(
        description="The policy: a LiteLLM model name, or local:HUB_ID_OR_DIRECTORY."
    )
    judge_model: str | None = Field(None, description="The judge model (default: the policy).")
    judge_api_base: str | None = Field(
        None,
        description="The judge model's URL (default: --api-base, if the provider is the same).",
    )

    def get_api_base(self, model_spec: str) -> str | None:
        # Another provider's API key must not be sent to the policy's server.
        same_provider = model_spec.partition("/")[0] == self.model.partition("/")[0]
        return self.api_base if same_provider else None

    def get_judge_endpoint(self) -> tuple[str, str | None] | None:
        if self.judge_model is None and self.judge_api_base is None:
            return None
        spec = self.judge_model or self.model
        return spec, self.judge_api_base or self.get_api_base(spec)


class Result(FrozenModel):
    """The return value of a command, which `--json` prints."""

    complete: bool = True
    """False if work remains. Repeating the command resumes it."""
