"""Converts a task directory to a `HarborTask`."""

import re
import tomllib
from pathlib import Path

from pydantic import ValidationError

from si2ca._plugins.tasks.harbor.config import TaskConfig
from si2ca._plugins.tasks.harbor.definition import HostAccess, TaskDefinition, TaskDirectory
from si2ca._plugins.tasks.harbor.task import HarborTask
from si2ca._plugins.tasks.harbor.variables import list_missing_variables
from si2ca.core.errors import BadInput, format_validation_error

_CANARY_LINES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*", re.I)
_UNSUPPORTED_FILES = (
    "environment/docker-compose.yaml",
    "tests/docker-compose.yaml",
    "trajectory.json",
)


def load_task(directory: Path, task_id: str, host_access: HostAccess) -> HarborTask:
    """Read the task in `directory`. A task that si2ca cannot run is flagged.

    Raises:
        BadInput: A required file is missing or malformed.
    """
    try:
        return _read_task(directory, task_id, host_access)
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None


def _read_task(directory: Path, task_id: str, host_access: HostAccess) -> HarborTask:
    config = _read_config(directory)
    unsupported_keys = config.list_unsupported_keys(host_access.network)
    unsupported_keys += [
        Path(name).name for name in _UNSUPPORTED_FILES if (directory / name).exists()
    ]
    if unsupported_keys:
        return HarborTask(
            id=task_id,
            instruction="",
            flag=f"unsupported: {', '.join(unsupported_keys)}",
            definition=TaskDefinition(
                config=config, environment=TaskDirectory(), host_access=host_access
            ),
            unsupported_keys=tuple(unsupported_keys),
        )
    environment, tests, solution = (
        TaskDirectory.from_path(_get_contained_path(directory, name))
        for name in ("environment", "tests", "solution")
    )
    instruction = _CANARY_LINES.sub("", _read_text(directory, "instruction.md")).strip()
    if not instruction:
        raise BadInput(f"{directory / 'instruction.md'}: has no instruction")
    if not (config.environment.docker_image or environment.has_dockerfile):
        raise BadInput(f"{directory}: needs environment/Dockerfile or [environment] docker_image")
    has_reference = (directory / "solution/solve.sh").exists()
    task = HarborTask(
        id=task_id,
        instruction=instruction,
        reference=(has_reference and _read_text(directory, "solution/solve.sh")) or None,
        source="harbor",
        flag=_flag_missing_variables(config, host_access),
        definition=TaskDefinition(config=config, environment=environment, host_access=host_access),
        tests=tests,
        solution=solution,
    )
    if not task.verifier.has_own_image and not (directory / "tests/test.sh").is_file():
        raise BadInput(f"{directory / 'tests/test.sh'}: no such file")
    return task


def _flag_missing_variables(config: TaskConfig, host_access: HostAccess) -> str | None:
    tables = (config.environment, config.verifier_environment, config.verifier, config.solution)
    names = {
        name
        for table in tables
        for name in list_missing_variables(table.env, host_access.variables)
    }
    if not names:
        return None
    return f"needs host variables: set them and add host_variables={'+'.join(sorted(names))}"


def _read_config(directory: Path) -> TaskConfig:
    path = directory / "task.toml"
    try:
        return TaskConfig.model_validate(tomllib.loads(_read_text(directory, path.name)))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path}: {error}") from None
    except ValidationError as error:
        raise BadInput(f"{path}: {format_validation_error(error)}") from None


def _read_text(directory: Path, name: str) -> str:
    try:
        return _get_contained_path(directory, name).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{directory / name}: line {line_number} is not UTF-8") from None


def _get_contained_path(directory: Path, name: str) -> Path:
    """Return `directory / name`, unless a link would send another host file to the model."""
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):
        raise BadInput(f"{path}: is a link that leaves the task's directory; copy its target")
    return path
