"""The parts of `task.toml` that affect a run. As in Harbor, unknown keys are ignored."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from si2ca.core.values import FrozenModel

MAIN_SERVICE = "main"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMG])B?\s*", re.IGNORECASE)
_MEGABYTES_BY_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024}

NetworkMode = Literal["public", "no-network", "allowlist"]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
User = Annotated[str, BeforeValidator(lambda user: str(user) if type(user) is int else user)]
Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str]


class _Table(FrozenModel):
    model_config = ConfigDict(extra="ignore")


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class EnvironmentTable(_Table):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    workdir: str | None = None
    os: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = "linux"
    cpus: float | None = Field(None, gt=0, allow_inf_nan=False)
    memory_mb: int | None = Field(None, ge=32)
    storage_mb: int | None = Field(None, ge=1)
    network_mode: NetworkMode = "public"
    env: Variables = {}
    healthcheck: Healthcheck | None = None
    gpus: int | None = None
    tpu: Any = Field(None, exclude=True)
    mcp_servers: Any = Field(None, exclude=True)
    skills_dir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_deprecated_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        converted: dict[str, Any] = {}
        if table.get("allow_internet") is False:
            converted["network_mode"] = "no-network"
        for key in ("memory", "storage"):
            if key in table:
                if not (match := _SIZE.fullmatch(str(table[key]))):
                    raise ValueError(f'{key} must be a size such as "2G", got {table[key]!r}')
                converted[f"{key}_mb"] = int(float(match[1]) * _MEGABYTES_BY_UNIT[match[2].upper()])
        return converted | table

    def list_unsupported_keys(self) -> list[str]:
        keys = [key for key in ("gpus", "tpu", "mcp_servers", "skills_dir") if getattr(self, key)]
        return keys if self.os == "linux" else [*keys, f"os = {self.os}"]


class AgentTable(_Table):
    timeout_sec: Seconds | None = None
    user: User | None = None
    network_mode: NetworkMode | None = None


class CollectCommand(_Table):
    command: str
    service: str = MAIN_SERVICE
    timeout_sec: Seconds = 60
    user: User | None = None


class VerifierTable(_Table):
    timeout_sec: Seconds = 600
    user: User | None = None
    env: Variables = {}
    network_mode: NetworkMode | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: tuple[CollectCommand, ...] = ()

    @model_validator(mode="after")
    def _check_environment_mode(self) -> "VerifierTable":
        if self.environment_mode == "shared" and self.environment:
            raise ValueError('environment_mode = "shared" conflicts with [verifier.environment]')
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class SolutionTable(_Table):
    env: Variables = {}


class Artifact(_Table):
    source: str = Field(min_length=1)
    exclude: tuple[str, ...] = ()
    service: str = MAIN_SERVICE

    @model_validator(mode="before")
    @classmethod
    def _convert_path(cls, artifact: Any) -> Any:
        return {"source": artifact} if isinstance(artifact, str) else artifact


class TaskConfig(_Table):
    """The content of `task.toml`."""

    environment: EnvironmentTable = EnvironmentTable()
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: SolutionTable = SolutionTable()
    artifacts: tuple[Artifact, ...] = ()
    steps: Any = Field(None, exclude=True)

    @property
    def verifier_environment(self) -> EnvironmentTable:
        return self.verifier.environment or self.environment

    @property
    def agent_network_mode(self) -> NetworkMode:
        return self.agent.network_mode or self.environment.network_mode

    @property
    def verifier_network_mode(self) -> NetworkMode:
        return self.verifier.network_mode or self.verifier_environment.network_mode

    def list_unsupported_keys(self, allows_network: bool) -> list[str]:
        """Return the keys that si2ca cannot honor. Without a network, no network key matters."""
        keys = ["steps"] if self.steps else []
        keys += self.environment.list_unsupported_keys()
        keys += self.verifier_environment.list_unsupported_keys()
        services = {artifact.service for artifact in self.artifacts}
        if (services | {hook.service for hook in self.verifier.collect}) - {MAIN_SERVICE}:
            keys.append("service")
        network_modes = {self.agent_network_mode, self.verifier_network_mode}
        if allows_network and "allowlist" in network_modes:
            keys.append("network_mode = allowlist")
        elif allows_network and len(network_modes) > 1 and not self.verifier.is_separate:
            keys.append("network_mode that differs between agent and verifier")
        return list(dict.fromkeys(keys))
