"""Finds and reads trajectory files for import."""

import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from si2ca.core.errors import BadInput, format_validation_error
from si2ca.core.files.reading import Row, read_nonempty_rows
from si2ca.core.formats.atif_reader import AtifDocument
from si2ca.core.formats.mini_swe_agent import MiniSweFile
from si2ca.core.formats.si2ca_tasks import TASK_FIELDS, ImportedTask
from si2ca.core.formats.si2ca_trajectories import TrajectoryRow
from si2ca.core.formats.swe_agent import SweAgentFile
from si2ca.core.interfaces.episode import Episode

_FILE_SUFFIXES = (
    ".parquet",
    ".jsonl",
    ".jsonl.gz",
    ".traj.json",
    ".traj.json.gz",
    ".traj",
    ".traj.gz",
)


def read_trajectories(paths: Iterable[Path]) -> Iterator[Episode | ImportedTask]:
    """Read trajectory files lazily.

    Args:
        paths: Files, or directories to search recursively.

    Yields:
        An episode for each trajectory row, and a task for each task row.

    Raises:
        BadInput: A path contains no trajectory, or a row is invalid.
    """
    for file in (file for path in paths for file in _list_data_files(path.expanduser())):
        for row in read_nonempty_rows(file, record_kind="trajectory"):
            try:
                yield _parse_row(row, file)
            except ValidationError as error:
                raise row.make_error(format_validation_error(error)) from None


def _list_data_files(path: Path) -> list[Path]:
    """List the data files under `path`, except hidden ones such as macOS and Jupyter create."""
    if not path.is_dir():
        return [path]
    visible_paths = (f for f in path.rglob("*") if "/." not in f"/{f.relative_to(path)}")
    files = [file for file in visible_paths if not file.is_dir() and _is_data_file(file)]
    if not files:
        raise BadInput(
            f"{path}: contains no trajectory file (ATIF .json, {', '.join(_FILE_SUFFIXES)})"
        )
    # A Harbor trial has the agent's own log of the same episode beside its ATIF document.
    atif_directories = {file.parent for file in files if file.match("agent/trajectory.json")}
    return sorted(
        file
        for file in files
        if file.match("agent/trajectory*.json")
        or atif_directories.isdisjoint([*file.parents, file.parent / "agent"])
    )


def _is_data_file(file: Path) -> bool:
    if file.name.lower().endswith(_FILE_SUFFIXES):
        return True
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    if not file.stat().st_size:  # Skipping a trial's empty trajectory would hide its loss.
        return file.match("agent/trajectory.json")
    # ATIF has no suffix of its own, and shares directories with other JSON files.
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(b'"ATIF-v') >= 0


def _parse_row(row: Row, file: Path) -> Episode | ImportedTask:
    fields = row.fields
    if "curation_strategy" in fields:
        return TrajectoryRow.model_validate(fields).to_episode()
    if "schema_version" in fields and "steps" in fields:
        return AtifDocument.model_validate(fields).to_episode(file)
    defaults = {"instance_id": re.split(r"(?i)\.traj", file.name)[0]}
    if "history" in fields:
        return SweAgentFile.model_validate(defaults | fields).to_episode()
    if "messages" in fields and ("info" in fields or "exit_status" in fields):
        return MiniSweFile.model_validate(defaults | fields).to_episode()
    if "gold_patch" not in fields:
        raise row.make_error(
            "neither a row of the si2ca dataset nor an ATIF, SWE-agent or mini-swe-agent trajectory"
        )
    return ImportedTask.model_validate(
        {
            "id": fields.get("instance_id"),
            "instruction": fields.get("problem_statement") or "",
            "reference": fields["gold_patch"],
            "source": fields.get("source_dataset") or "",
            "row": {field: fields.get(field) for field in TASK_FIELDS},
        }
    )
