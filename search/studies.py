"""Writes one Optuna study per cycle, for viewing in optuna-dashboard."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend

from si2ca._search.results import Cycle
from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.values import compute_hash

JOURNAL_FILE_NAME = "optuna.log"


@contextmanager
def silence_optuna() -> Iterator[None]:
    """Suppress Optuna's log messages and warnings, because si2ca as a library prints nothing."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class StudyWriter:
    """Exports cycles to Optuna storage. The search never reads them; a resume rewrites them."""

    def __init__(self, run_directory: Path, storage_url: str | None) -> None:
        self._storage: optuna.storages.BaseStorage
        if storage_url is None:
            for stale_file in run_directory.glob(f"{JOURNAL_FILE_NAME}*"):
                stale_file.unlink()
            journal = JournalFileBackend(str(run_directory / JOURNAL_FILE_NAME))
            self._storage, self._name_prefix = optuna.storages.JournalStorage(journal), ""
            return
        absolute_path = run_directory.resolve()
        self._name_prefix = f"{absolute_path.name}-{compute_hash(str(absolute_path))[:6]} "
        try:
            with silence_optuna():
                self._storage = optuna.storages.RDBStorage(storage_url)
        except Exception as error:
            reason = _format_storage_error(error)
            raise BadInput(f"--storage: cannot open this database: {reason}") from None

    def write_study(self, cycle: Cycle, trials: Sequence[optuna.trial.FrozenTrial]) -> None:
        """Create or replace the study of `cycle`."""
        name = f"{self._name_prefix}cycle {cycle.number}"
        try:
            with silence_optuna():
                with suppress(KeyError):
                    optuna.delete_study(study_name=name, storage=self._storage)
                study = optuna.create_study(
                    storage=self._storage, study_name=name, direction="maximize"
                )
                study.set_metric_names(["expected objective"])
                study.set_user_attr("lesson", cycle.lesson)
                study.add_trials(trials)
        except Exception as error:
            reason = _format_storage_error(error)
            raise RunStoppedError(f"cannot write the Optuna study: {reason}") from None


def _format_storage_error(error: BaseException) -> str:
    """Return the redacted first line of a database driver's error, which Optuna may wrap."""
    return redact_secrets(str(error.__cause__ or error).partition("\n")[0])
