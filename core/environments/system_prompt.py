"""Reads the file of `--system-prompt`, and applies it to an environment."""

from collections.abc import Sequence
from pathlib import Path

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.environment import Environment
from si2ca.core.interfaces.model import Message
from si2ca.core.interfaces.scaffold import EnvironmentWrapper

_MAX_CHARS = 1_000_000


def read_system_prompt(path: Path) -> str:
    """Return the text of a UTF-8 file, with LF line endings and no surrounding whitespace.

    Raises:
        BadInput: The file is unreadable, empty, too large or not UTF-8 text.
    """
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARS + 1)
    except OSError as error:
        raise BadInput(f"--system-prompt {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadInput(f"--system-prompt {path}: not UTF-8 text: {error}") from None
    if "\0" in text:
        raise BadInput(f"--system-prompt {path}: not UTF-8 text: it contains NUL bytes")
    if len(text) > _MAX_CHARS:
        raise BadInput(f"--system-prompt {path}: the file has over {_MAX_CHARS:,} characters")
    if not text.strip():
        raise BadInput(f"--system-prompt {path}: the file is empty")
    return text.strip()


class SystemPromptWrapper(EnvironmentWrapper):
    """Replaces the system message of an environment, or adds one."""

    def __init__(self, wrapped: Environment, system_prompt: str) -> None:
        super().__init__(wrapped)
        self._system_message = Message(role="system", content=system_prompt)

    def get_initial_messages(self) -> Sequence[Message]:
        messages = self.wrapped.get_initial_messages()
        return [self._system_message, *(m for m in messages if m.role != "system")]
