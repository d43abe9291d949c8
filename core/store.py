"""The run store: one SQLite file with a run's settings, cached results and episodes."""

import fcntl
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.external_agent.turn_chains import TurnChain, load_chain
from si2ca.core.interfaces.episode import Arm, Episode, Outcome
from si2ca.core.interfaces.task import Task
from si2ca.core.interfaces.usage import Usage
from si2ca.core.values import compute_hash

FORMAT_VERSION = 1
FILE_NAME = "run.sqlite"

_SCHEMA = f"""
BEGIN;
CREATE TABLE notes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE spent (purpose TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE tasks (id TEXT PRIMARY KEY, digest TEXT NOT NULL, body BLOB NOT NULL);
CREATE TABLE episodes (
    arm TEXT, task_id TEXT, seed INTEGER,
    inputs TEXT NOT NULL, outcome TEXT NOT NULL, body BLOB NOT NULL,
    PRIMARY KEY (arm, task_id, seed)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# A covering index: in the table, outcomes are interleaved with large transcripts.
_OUTCOME_INDEX = (
    "CREATE INDEX IF NOT EXISTS outcomes ON episodes (arm, task_id, seed, inputs, outcome)"
)
# Unlike REPLACE, this leaves the primary key's index unchanged, so a commit writes fewer pages.
_UPDATE_JSON = "DO UPDATE SET json = excluded.json"


def make_run_directory_path(command: str, *settings: object) -> Path:
    """Return `runs/COMMAND-HASH`, so that a repeated command resumes in the same directory."""
    return Path("runs") / f"{command}-{compute_hash(*settings)[:8]}"


class Store:
    """The database of a run directory. It allows one writer and any number of readers.

    Use it as a context manager, which closes it on exit.

    Args:
        directory: The run directory.
        write: Whether to lock the directory for writing, and create it if it does not exist.

    Raises:
        BadInput: The directory is not a run directory, is locked by another writer, or was
            written by a newer version of si2ca.
    """

    def __init__(self, directory: str | Path, *, write: bool = False) -> None:
        self.directory = Path(directory).expanduser()
        self._is_in_transaction = False
        with ExitStack() as stack:
            try:
                self._db = self._connect(stack, write)
            except BlockingIOError:
                raise BadInput(
                    f"{directory}: another process is using this run directory"
                ) from None
            except (OSError, sqlite3.Error) as error:
                raise BadInput(f"{directory}: cannot open this run directory: {error}") from None
            self._exit_stack = stack.pop_all()

    def _connect(self, stack: ExitStack, write: bool) -> sqlite3.Connection:
        path = self.directory / FILE_NAME
        if write:
            if not self.directory.exists():
                self.directory.mkdir(parents=True, exist_ok=True)
                # Keeps reference solutions out of commits and out of repository workspaces.
                (self.directory / ".gitignore").write_text("*\n")
            lock = stack.enter_context((self.directory / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        elif not path.is_file():
            raise BadInput(f"{self.directory}: not a run directory: it has no {FILE_NAME}")
        db = sqlite3.connect(f"{path.resolve().as_uri()}?mode={'rwc' if write else 'ro'}", uri=True)
        stack.callback(db.close)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{self.directory}: written by a newer si2ca (format {version}, "
                f"this one reads {FORMAT_VERSION}); upgrade si2ca"
            )
        if write:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if not version:
                db.executescript(_SCHEMA)
            db.execute(_OUTCOME_INDEX)
        elif not version:
            raise BadInput(
                f"{self.directory}: not a run directory: its {FILE_NAME} contains no run"
            )
        return db

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def get_metadata(self, name: str) -> Any:
        """Return the JSON value stored under `name`, such as `settings` or `result`, or None."""
        row = self._db.execute("SELECT json FROM notes WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def put_metadata(self, name: str, value: Any) -> None:
        """Store a JSON value under `name`, replacing any previous value."""
        self.put_metadata_text(name, json.dumps(value))

    def put_metadata_text(self, name: str, json_text: str) -> None:
        """Like `put_metadata`, for a value that is already serialized."""
        with self.open_transaction() as db:
            query = f"INSERT INTO notes VALUES (?, ?) ON CONFLICT (name) {_UPDATE_JSON}"
            db.execute(query, (name, json_text))

    def check_or_save_settings(
        self, settings: Mapping[str, Any], defaults: Mapping[str, Any] = {}
    ) -> None:
        """Save a new run's settings, or raise `BadInput` if they differ from the stored ones.

        A run that predates an option is assumed to have used its value in `defaults`.
        """
        stored_settings = self.get_metadata("settings")
        if stored_settings is None:
            return self.put_metadata("settings", settings)
        stored_settings = {**defaults, **stored_settings}
        for name, value in settings.items():
            if (stored_value := stored_settings.get(name, value)) != value:
                raise BadInput(
                    f"{self.directory}: this run has {name} = {stored_value!r}, not {value!r}; "
                    "use the same settings or choose another --out"
                )

    def reset(self) -> None:
        """Delete the metadata, episodes and cached records. Only for a run with no spending."""
        with self.open_transaction() as db:
            for table in ("notes", "episodes", "records"):
                db.execute(f"DELETE FROM {table}")

    def get_record(self, key: str) -> str | None:
        """Return the cached sample, observation or grade with this key as JSON, or None."""
        row = self._db.execute("SELECT json FROM records WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def delete_records(self, json_prefix: str) -> None:
        """Delete the cached records whose JSON text starts with `json_prefix`."""
        with self.open_transaction() as db:
            query = "DELETE FROM records WHERE substr(json, 1, ?) = ?"
            db.execute(query, (len(json_prefix), json_prefix))

    def put_records(
        self, records: Mapping[str, str], spent: Mapping[str, Usage] = {}, *, commit: bool = True
    ) -> None:
        """Store `records` and the updated totals `spent` in one transaction.

        If `commit` is false, the transaction stays open, and the next write commits it.
        """
        with self.open_transaction(commit=commit) as db:
            db.executemany("INSERT OR IGNORE INTO records VALUES (?, ?)", records.items())
            for purpose, usage in spent.items():
                query = f"INSERT INTO spent VALUES (?, ?) ON CONFLICT (purpose) {_UPDATE_JSON}"
                db.execute(query, (purpose, usage.model_dump_json()))

    def get_spent_usage(self) -> dict[str, Usage]:
        """Return the actual cost of the run, by purpose."""
        rows = self._db.execute("SELECT purpose, json FROM spent ORDER BY purpose")
        return {purpose: Usage.model_validate_json(text) for purpose, text in rows}

    def get_task(self, task_id: str) -> dict[str, Any]:
        """Return the fields of a stored task, including its hidden tests and reference."""
        (body,) = self._db.execute("SELECT body FROM tasks WHERE id = ?", (task_id,)).fetchone()
        return dict(json.loads(zlib.decompress(body)))

    def get_task_ids(self) -> set[str]:
        """Return the ids of the stored tasks."""
        return {task_id for (task_id,) in self._db.execute("SELECT id FROM tasks")}

    def get_task_digest(self, task_id: str) -> str | None:
        """Return the digest of a stored task, or None if there is no task with this id."""
        row = self._db.execute("SELECT digest FROM tasks WHERE id = ?", (task_id,)).fetchone()
        return row[0] if row else None

    def put_task(self, task: Task, *, replace: bool = True) -> None:
        """Store a task. If `replace` is false, an existing task with the same id is kept."""
        stored_digest = self.get_task_digest(task.id)
        if stored_digest is None or (replace and stored_digest != task.digest):
            with self.open_transaction() as db:
                row = (task.id, task.digest, _compress_text(task.model_dump_json()))
                db.execute("REPLACE INTO tasks VALUES (?, ?, ?)", row)

    def put_episode(self, episode: Episode, inputs_hash: str = "") -> None:
        """Store an episode, replacing any earlier attempt. `inputs_hash` covers task and arm."""
        body = _compress_text(episode.model_dump_json(exclude_defaults=True))
        outcome_text = episode.outcome.model_dump_json(exclude_defaults=True)
        self._put_episode_row(episode.outcome, inputs_hash, outcome_text, body)

    def put_episode_chains(self, outcome: Outcome, chains: Sequence[TurnChain]) -> None:
        """Store an episode that is still growing as references, so that no turn is copied.

        Args:
            outcome: The episode's summary.
            chains: The records of each of `Episode.earlier_segments`, and then of the episode.
        """
        self._put_episode_row(outcome, "", outcome.model_dump_json(), to_json(chains))

    def _put_episode_row(
        self, outcome: Outcome, inputs_hash: str, outcome_text: str, body: bytes
    ) -> None:
        key = (outcome.arm.digest, outcome.task_id, outcome.seed)
        with self.open_transaction() as db:
            db.execute(
                "INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?) "
                "ON CONFLICT (arm, task_id, seed) DO UPDATE SET "
                "(inputs, outcome, body) = (excluded.inputs, excluded.outcome, excluded.body)",
                (*key, inputs_hash, outcome_text, body),
            )

    def delete_episodes(self, outcomes: Iterable[Outcome]) -> None:
        """Delete episodes. Their cached samples, observations and grades are kept."""
        keys = [(outcome.arm.digest, outcome.task_id, outcome.seed) for outcome in outcomes]
        with self.open_transaction() as db:
            db.executemany("DELETE FROM episodes WHERE (arm, task_id, seed) = (?, ?, ?)", keys)

    def get_outcome(self, arm: Arm, task_id: str, seed: int) -> tuple[Outcome | None, str]:
        """Return a stored outcome and its `inputs_hash`, or (None, ""). Requires `write=True`."""
        row = self._db.execute(
            "SELECT outcome, inputs FROM episodes INDEXED BY outcomes "
            "WHERE (arm, task_id, seed) = (?, ?, ?)",
            (arm.digest, task_id, seed),
        ).fetchone()
        return (Outcome.model_validate_json(row[0]), row[1]) if row else (None, "")

    def has_unversioned_grades(self) -> bool:
        """Return whether an episode was graded before its `inputs_hash` covered the grader."""
        query = "SELECT 1 FROM episodes WHERE inputs != '' AND instr(inputs, '/') = 0"
        return self._db.execute(query).fetchone() is not None

    def outcomes(self) -> Iterator[Outcome]:
        """Iterate over the episodes' summaries, without loading transcripts.

        Yields:
            The outcome of every stored episode, ordered by arm hash, task id and seed.
        """
        for (text,) in self._db.execute("SELECT outcome FROM episodes ORDER BY arm, task_id, seed"):
            yield Outcome.model_validate_json(text)

    def episode(self, outcome: Outcome) -> Episode:
        """Load an episode with its transcript.

        Args:
            outcome: An item of `outcomes()`.

        Returns:
            The episode that `outcome` summarizes.
        """
        outcome_text, body = self._db.execute(
            "SELECT outcome, body FROM episodes WHERE (arm, task_id, seed) = (?, ?, ?)",
            (outcome.arm.digest, outcome.task_id, outcome.seed),
        ).fetchone()
        if not body.startswith(b"["):  # A zlib stream never starts with this byte.
            return Episode.model_validate_json(zlib.decompress(body))
        *earlier, fields = [
            load_chain(TurnChain(*keys), self.get_record) for keys in json.loads(body)
        ]
        return Episode.model_validate(
            fields | {"outcome": json.loads(outcome_text), "earlier_segments": earlier}
        )

    @contextmanager
    def open_transaction(self, *, commit: bool = True) -> Iterator[sqlite3.Connection]:
        """Commit the writes of the `with` block together. A nested block joins the outer one."""
        if self._is_in_transaction:
            yield self._db
            return
        self._is_in_transaction = True
        try:
            with self._db if commit else nullcontext():
                yield self._db
        except sqlite3.OperationalError as error:
            raise RunStoppedError(f"{self.directory}: cannot write: {error}") from None
        finally:
            self._is_in_transaction = False


def _compress_text(text: str) -> bytes:
    return zlib.compress(text.encode(), 1)
