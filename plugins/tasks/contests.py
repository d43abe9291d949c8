"""The `contests` source: programs that read standard input and are graded on standard output."""

from pydantic import BaseModel, Field

from si2ca._plugins.tasks.contest_rows import parse_contest_row
from si2ca._plugins.tasks.dataset_source import DatasetSource
from si2ca._plugins.tasks.row_model import check_columns
from si2ca.core.files.reading import Row
from si2ca.core.tasks.code_task import CodeTask

_TEST_COLUMNS = ("tests_io", "public_tests", "private_tests", "generated_tests")


class DifficultyRow(BaseModel, defer_build=True):
    """A row with CodeContests' difficulty, in which 7 is Codeforces' problem A."""

    difficulty: int


class Contests(DatasetSource):
    """Contest tasks from the task bank's `contests` config, CodeContests or a local file."""

    task_bank_config = "contests"

    min_difficulty: int | None = Field(None, description="Skip rows with a lower `difficulty`.")
    max_difficulty: int | None = Field(None, description="Skip rows with a higher `difficulty`.")

    def includes_row(self, row: Row) -> bool:
        if self.min_difficulty is None and self.max_difficulty is None:
            return True
        difficulty = row.parse_as(DifficultyRow).difficulty
        max_difficulty = difficulty if self.max_difficulty is None else self.max_difficulty
        return (self.min_difficulty or 0) <= difficulty <= max_difficulty

    def parse_task(self, row: Row) -> CodeTask:
        if any(row.fields.get(name) for name in ("tests", "test_list", "test")):
            raise row.make_error("this is a function task; read the file as mbpp:FILE")
        check_columns(row, ("instruction", "description"), _TEST_COLUMNS)
        return parse_contest_row(row)
