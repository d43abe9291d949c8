"""Reads repository tasks from a file or from the hub."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from si2ca._plugins.tasks.hub import download_split_files, get_hub_cache_directory
from si2ca.core.files.reading import Row, read_nonempty_rows, read_rows
from si2ca.core.interfaces.task import Task, TaskSource

# Maps a short name to (hub id, config, split).
_KNOWN_DATASETS = {
    "si2ca": ("Self-Improving-Coding-Agents/SI2CA-Training-Trajectories", "tasks", "train"),
    "smith": ("SWE-bench/SWE-smith", None, "train"),
    "rebench": ("nebius/SWE-rebench-V2", None, "train"),
    "bench": ("SWE-bench/SWE-bench", None, "test"),
    "lite": ("SWE-bench/SWE-bench_Lite", None, "test"),
    "verified": ("SWE-bench/SWE-bench_Verified", None, "test"),
}
_HUB_DATASET_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)(?<!\.jsonl)(?<!\.gz)(?<!\.parquet)")


class Swe(TaskSource):
    """Repository tasks: an issue to resolve in a container image or a local directory."""

    main_option: ClassVar[str | None] = "path"

    path: str = Field(
        "si2ca",
        min_length=1,
        description=f"A file of rows, a hub dataset, or one of {', '.join(_KNOWN_DATASETS)}.",
    )
    config: str | None = Field(None, description="The hub dataset's config.")
    split: str | None = Field(
        None, description="The hub dataset's split. Default: its standard split."
    )
    test_timeout: float = Field(
        1800, gt=0, description="Test timeout in seconds, for rows that specify none."
    )

    def tasks(self) -> Iterator[Task]:
        from si2ca._plugins.tasks.swe.conversion import convert_rows

        return convert_rows(self._read_rows(), self.test_timeout)

    def files(self) -> Iterator[Path]:
        from si2ca._plugins.tasks.swe.conversion import get_repository_directory

        if (dataset := self._resolve_dataset()) is not None:
            yield get_hub_cache_directory(dataset[0])
            return
        yield self._get_local_path()
        directories = dict.fromkeys(
            get_repository_directory(row, file) for file, row in self._read_rows()
        )
        yield from filter(None, directories)
        # Hide an installed package only if every task's repository contains it, because any
        # other repository may depend on it.
        if copies := [
            _find_installed_copies(directory) if directory else set() for directory in directories
        ]:
            yield from sorted(set.intersection(*copies))

    def _get_local_path(self) -> Path:
        return Path(self.path).expanduser().absolute()

    def _resolve_dataset(self) -> tuple[str, str | None, str] | None:
        if self._get_local_path().is_file():
            return None
        for name, entry in _KNOWN_DATASETS.items():
            if self.path.lower() in (name, entry[0].lower()):
                return entry
        on_hub = _HUB_DATASET_ID.fullmatch(self.path) and not self._get_local_path().exists()
        return (self.path, None, "train") if on_hub else None

    def _read_rows(self) -> Iterator[tuple[Path | None, Row]]:
        if (dataset := self._resolve_dataset()) is None:
            yield from (
                (self._get_local_path(), row)
                for row in read_nonempty_rows(self.path, record_kind="task")
            )
            return
        name, config, split = dataset
        for file in download_split_files(name, self.config or config, self.split or split):
            yield from ((None, row) for row in read_rows(file))


def _find_installed_copies(directory: Path) -> set[Path]:
    """Find copies of the repository's packages in this environment, which may contain the fix."""
    site_packages = Path(sysconfig.get_path("purelib"))
    names = set()
    for root in (directory, directory / "src"):
        names |= {module.name for module in root.glob("*.py")}
        names |= {init_file.parent.name for init_file in root.glob("*/__init__.py")}
    return {site_packages / name for name in names if (site_packages / name).exists()}
