"""The `mbpp` source: function tasks, graded by Python test code."""

from si2ca._plugins.tasks.dataset_source import DatasetSource
from si2ca._plugins.tasks.function_rows import TEST_COLUMNS, parse_function_row
from si2ca._plugins.tasks.row_model import check_columns
from si2ca.core.files.reading import Row
from si2ca.core.tasks.code_task import CodeTask


class Mbpp(DatasetSource):
    """Function tasks from the task bank's `mbpp` config, upstream MBPP or a local file."""

    task_bank_config = "mbpp"

    def parse_task(self, row: Row) -> CodeTask:
        if row.fields.get("tests_io") or row.fields.get("public_tests"):
            raise row.make_error("this is a contest task; read the file as contests:FILE")
        check_columns(row, ("instruction", "text", "prompt"), (*TEST_COLUMNS, "given_tests"))
        return parse_function_row(row)
