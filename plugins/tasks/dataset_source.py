"""The base class of the function and contest sources: reads rows and reference solutions."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from si2ca._plugins.tasks.hub import download_split_files, get_hub_cache_directory
from si2ca._plugins.tasks.published_sets import HASHED_ID_PREFIX, parse_published_row
from si2ca._plugins.tasks.row_model import DatasetRow
from si2ca.core.errors import BadInput
from si2ca.core.files.reading import Row, read_rows
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.deduplication import get_problem_id

TASK_BANK = "shawnmkim/compete-collab-taskbank"


class DatasetSource(TaskSource):
    """Tasks with a single-file solution, from a file or a split on the Hugging Face hub."""

    main_option = "rows"
    task_bank_config: ClassVar[str]

    rows: str = Field("train", description="A file of tasks, or a split of the dataset.")
    references: Path | None = Field(
        None, description="A file of reference solutions for the tasks that have none."
    )
    dataset: str = Field(TASK_BANK, description="The hub dataset that contains the split.")
    config: str | None = Field(None, description="The dataset config, if not the default one.")

    @abstractmethod
    def parse_task(self, row: Row) -> CodeTask:
        """Convert a row in the source's own schema, or raise `BadInput` with its location."""

    def includes_row(self, row: Row) -> bool:
        """Return whether the source's options select this row."""
        return True

    def tasks(self) -> Iterator[CodeTask]:
        locations_by_id: dict[str, str] = {}
        has_reference = False
        rows = (row for path in self._get_task_files() for row in read_rows(path))
        for row in filter(self.includes_row, rows):
            if "instance_id" in row.fields and "messages" not in row.fields:
                raise row.make_error("this is a repository task; read the file as swe:FILE")
            task = parse_published_row(row) or self.parse_task(row)
            if task.id in locations_by_id and task.id.startswith(HASHED_ID_PREFIX):
                continue  # The row has no id, and repeats an earlier row.
            row.register_id(task.id, locations_by_id)
            if task.reference is None and self.references:
                reference = self._references_by_id.get(task.id) or self._references_by_id.get(
                    get_problem_id(task.id)
                )
                task = task.replace(reference=reference)
            has_reference |= task.reference is not None
            yield task
        if not locations_by_id:
            raise BadInput(f"{self.rows}: contains no task")
        if self.references and not has_reference:
            raise BadInput(f"{self.references}: no task_id matches a task of {self.rows}")

    def files(self) -> Iterator[Path]:
        yield self._local_path or get_hub_cache_directory(self.dataset)
        if self.references:
            yield self.references.expanduser()

    @property
    def _local_path(self) -> Path | None:
        path = Path(self.rows).expanduser()
        return path if path.is_file() or not re.fullmatch(r"\w+", self.rows) else None

    def _get_task_files(self) -> Iterator[Path]:
        if self._local_path:
            return iter([Path(self.rows)])
        config = self.config or (self.task_bank_config if self.dataset == TASK_BANK else None)
        return download_split_files(self.dataset, config, self.rows.lower())

    @cached_property
    def _references_by_id(self) -> dict[str, str]:
        references: dict[str, str] = {}
        for row in read_rows(self.references) if self.references else ():
            parsed = row.parse_as(DatasetRow)
            code = parsed.reference
            if code is not None and references.setdefault(parsed.task_id, code) != code:
                raise row.make_error(f"conflicting reference solutions for {parsed.task_id!r}")
        if not references:
            raise BadInput(f"{self.references}: no row has a `reference` or `code` field")
        return {get_problem_id(task_id): code for task_id, code in references.items()} | references
