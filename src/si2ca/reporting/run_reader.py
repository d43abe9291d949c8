"""Reads the settings, result and episodes of a run directory."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from si2ca.core.errors import BadInput, format_validation_error
from si2ca.core.formats.export_filter import RETRIES_METADATA_KEY
from si2ca.core.interfaces.episode import Episode, Outcome
from si2ca.core.runs.options import Result
from si2ca.core.store import Store


class RunReader:
    """Read-only access to a run, which may still be in progress."""

    def __init__(self, store: Store, name: str, result_types: Mapping[str, type[Result]]) -> None:
        self.name = name
        self._store = store
        with self._wrap_read_errors():
            self.settings: dict[str, Any] = store.get_metadata("settings") or {}
            self.command: str = self.settings.get("command", "run")
            self.has_retries = bool(store.get_metadata(RETRIES_METADATA_KEY))
            self.spent = store.get_spent_usage()
            result_type, stored_result = (
                result_types.get(self.command),
                store.get_metadata("result"),
            )
            self.result = (
                result_type.model_validate(stored_result) if result_type and stored_result else None
            )
        self.is_incomplete = result_type is not None and not (self.result and self.result.complete)

    @property
    def selects_tasks_by_outcome(self) -> bool:
        """Whether earlier results decided which episodes ran, which biases their resolve rate."""
        return self.has_retries or self.command == "search"

    def read_outcomes(self) -> Iterator[Outcome]:
        with self._wrap_read_errors():
            yield from self._store.outcomes()

    def read_episode(self, outcome: Outcome) -> Episode:
        with self._wrap_read_errors():
            return self._store.episode(outcome)

    @contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, zlib.error, ValueError) as error:
            reason = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise BadInput(f"{self._store.directory}: cannot read this run: {reason}") from None


def open_runs(
    run_directories: Sequence[Path], result_types: Mapping[str, type[Result]], stack: ExitStack
) -> list[RunReader]:
    """Open runs for reading, skipping duplicate paths.

    Args:
        run_directories: The runs to open.
        result_types: The class of each command's stored result, by command name.
        stack: Closes the stores on exit.

    Returns:
        One reader per run. Names are the shortest path suffixes that distinguish the runs.

    Raises:
        BadInput: A path is not a run directory, or its database is corrupt.
    """
    stores = {
        path.expanduser().resolve(): stack.enter_context(Store(path)) for path in run_directories
    }
    depth = 1
    while len({path.parts[-depth:] for path in stores}) < len(stores):
        depth += 1
    return [
        RunReader(store, str(Path(*path.parts[-depth:])), result_types)
        for path, store in stores.items()
    ]
