"""`si2ca import`: import external trajectories into a run directory."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Unpack

from pydantic import Field

from si2ca.commands.keyword_types import ImportRunsKeywords
from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.formats.si2ca_tasks import ImportedTask
from si2ca.core.formats.trajectory_reader import read_trajectories
from si2ca.core.interfaces.episode import Episode
from si2ca.core.metrics.summary import Summary
from si2ca.core.runs.options import Options, Result
from si2ca.core.store import Store, make_run_directory_path


class ImportOptions(Options):
    """The options of `si2ca import`."""

    files: tuple[Path, ...] = Field(
        (),
        description="Files or directories: si2ca, ATIF, SWE-agent or mini-swe-agent trajectories.",
    )
    out: Path | None = Field(None, description="The run directory (default: one under runs/).")


class ImportResult(Result):
    """The counts of the imported episodes."""

    episodes: int
    resolved: int
    ungraded: int
    """Number of episodes that have no reward."""
    errors: int
    out: Path


def import_runs(
    files: str | Path | Sequence[str | Path] | None = None, **options: Unpack[ImportRunsKeywords]
) -> ImportResult:
    """Create a run that `export`, `report` and `screen` can read. No imported code is executed.

    Args:
        files: Trajectory files or directories. Required unless `config` sets them.
        **options: The fields of `ImportOptions`, and `config`, a TOML file of them.

    Returns:
        The episode counts and the run directory.

    Raises:
        BadInput: An option is invalid, or a file is missing or has an unsupported format.
    """
    import_options = ImportOptions.load(files=files, **options)
    if not import_options.files:
        raise BadInput("FILES is required: pass a trajectory file or directory to import")
    absolute_paths = [str(path.expanduser().resolve()) for path in import_options.files]
    items = read_trajectories(import_options.files)
    # Read one item now, so that an invalid file is rejected before the run directory is created.
    first_item = next(items)
    episode_counts: Counter[tuple[str, str]] = Counter()
    run_directory = import_options.out or make_run_directory_path("import", *absolute_paths)
    with Store(run_directory, write=True) as store:
        store.check_or_save_settings({"command": "import", "files": absolute_paths})
        for item_count, item in enumerate(chain([first_item], items), 1):
            if isinstance(item, Episode):
                # Repeated trajectories of the same task and arm get consecutive seeds.
                key = (item.outcome.arm.digest, item.outcome.task_id)
                outcome = item.outcome.replace(seed=episode_counts[key])
                _save_episode(store, item.replace(outcome=outcome))
                episode_counts[key] += 1
            else:
                store.put_task(item)
            report_progress("import", item_count, None)
        # An earlier import of the same paths may have read files that no longer exist.
        store.delete_episodes(
            outcome
            for outcome in store.outcomes()
            if outcome.seed >= episode_counts[outcome.arm.digest, outcome.task_id]
        )
        summary = Summary.from_outcomes(store.outcomes())
        return ImportResult(
            **summary.model_dump(include={"episodes", "resolved", "ungraded", "errors"}),
            out=store.directory,
        )


def _save_episode(store: Store, episode: Episode) -> None:
    outcome = episode.outcome
    instruction = next(
        (message.content for message in episode.opening if message.role == "user"), ""
    )
    task = ImportedTask(id=outcome.task_id, instruction=instruction, source=outcome.source)
    store.put_task(task, replace=False)
    store.put_episode(episode)
