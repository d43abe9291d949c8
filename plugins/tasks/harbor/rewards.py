"""Reads the reward file of a test run, and keeps the agent from writing it."""

import asyncio
import json
import math
import re
import secrets
import tarfile
from collections.abc import Sequence
from contextlib import suppress

from si2ca._plugins.tasks.harbor.containers import SCRIPT_TIMEOUT_SECONDS
from si2ca.core.errors import InfrastructureError, TaskDefectError
from si2ca.core.files.archives import ArchiveMember, read_archive
from si2ca.core.interfaces.container import ROOT_USER, Container

LOG_DIRECTORY = "/logs/verifier"
REWARD_FILES = ("reward.json", "reward.txt")
"""In order of precedence."""
_INVALID_REWARD_FLAG = "invalid reward file"
_FILE_EXISTS_EXIT_CODE = 3
_LOG_DIRECTORY_PATTERN = re.compile(re.escape(LOG_DIRECTORY).encode() + rb"(?![\w-])")


def redirect_log_directory(tests: Sequence[ArchiveMember]) -> tuple[list[ArchiveMember], str]:
    """Make the tests write to a random directory, so that the agent's code misses their reward.

    Returns:
        The tests, and their log directory. If the tests do not spell out both the directory and a
        reward file, a library writes the reward, and both are unchanged.
    """
    contents = [content for _, content in tests]
    names_directory = any(map(_LOG_DIRECTORY_PATTERN.search, contents))
    names_file = any(name.encode() in content for content in contents for name in REWARD_FILES)
    if not (names_directory and names_file):
        return list(tests), LOG_DIRECTORY
    # An equal length keeps the offsets in compiled tests valid.
    directory = f"/.{secrets.token_hex(16)}"[: len(LOG_DIRECTORY)]
    return [
        ArchiveMember(header, _LOG_DIRECTORY_PATTERN.sub(directory.encode(), content))
        for header, content in tests
    ], directory


async def clear_rewards(container: Container, directory: str, setup_script: str = "") -> bool:
    """Run `setup_script` as root, remove the reward files, and return whether they are gone."""
    paths = " ".join(f"{directory}/{name}" for name in REWARD_FILES)
    return await _check_rewards_absent(container, directory, f"{setup_script}rm -rf {paths}")


async def has_reward_writer(container: Container, directory: str) -> bool:
    """Return whether a background process recreates a reward file after the tests have ended."""
    if not await clear_rewards(container, directory):
        return True
    # In a random directory, a writer must overwrite the reward before it is read, so it is fast.
    await asyncio.sleep(2 if directory == LOG_DIRECTORY else 0.5)
    return not await _check_rewards_absent(container, directory)


async def _check_rewards_absent(container: Container, directory: str, script: str = "") -> bool:
    # The check uses only the shell, because the agent may have replaced `rm`.
    for name in REWARD_FILES:
        path = f"{directory}/{name}"
        script += f"\n[ ! -e {path} ] && [ ! -L {path} ] || exit {_FILE_EXISTS_EXIT_CODE}"
    result = await container.run_as_user(ROOT_USER, script, timeout=SCRIPT_TIMEOUT_SECONDS)
    if result.exit_code not in (0, _FILE_EXISTS_EXIT_CODE):
        raise InfrastructureError(f"preparing the tests failed with exit code {result.exit_code}")
    return result.exit_code == 0


async def read_rewards(container: Container, directory: str) -> tuple[str, dict[str, float]] | None:
    """Return the name of the first reward file in `directory` and its rewards, or None.

    Raises:
        TaskDefectError: The file is empty, or has a value that is not a finite number.
    """
    for name in REWARD_FILES:
        try:
            archive = await container.download_archive(f"{directory}/{name}")
            return name, parse_rewards(name, next(read_archive(archive)).content)
        except FileNotFoundError:
            continue
        except (OSError, tarfile.TarError) as error:
            raise TaskDefectError(_INVALID_REWARD_FLAG, f"{name}: {error}") from None
    return None


def parse_rewards(file_name: str, content: bytes) -> dict[str, float]:
    """Parse reward.json or reward.txt. Raises `TaskDefectError` if it has no valid reward."""
    with suppress(ValueError, OverflowError, RecursionError):
        values = json.loads(content) if file_name == "reward.json" else {"reward": float(content)}
        numbers = values.values() if isinstance(values, dict) else ()
        if numbers and all(isinstance(n, int | float) and math.isfinite(n) for n in numbers):
            return {name: float(value) for name, value in values.items()}
    text = content[:100].decode(errors="replace")
    raise TaskDefectError(_INVALID_REWARD_FLAG, f"{file_name} must hold finite numbers: {text!r}")
