"""The base classes of the pydantic models that parse task rows."""

import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from si2ca.core.files.reading import Row, TaskId

Text = Annotated[str, AfterValidator(lambda text: text.replace("\r\n", "\n"))]

_TEST_COLUMN_PATTERN = re.compile(r"(^|_)(tests?|test_?(cases|code|list)|assert(ion)?s?)$")
_MAX_LISTED_COLUMNS = 40


class SparseRow(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    """A row in which null and empty fields count as absent, and numbers are coerced to strings."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value not in (None, "")}


class DatasetRow(SparseRow):
    """The fields common to function and contest rows."""

    task_id: TaskId = Field(validation_alias=AliasChoices("task_id", "id", "name"))
    reference: Text | None = Field(
        None, validation_alias=AliasChoices("reference", "code", "canonical_solution")
    )
    flag: str | None = None


def check_columns(
    row: Row, instruction_columns: Collection[str], test_columns: Collection[str]
) -> None:
    """Raise `BadInput` unless `row` has an instruction and tests, and no other column of tests."""
    unread_columns = [
        name
        for name, value in row.fields.items()
        if name not in test_columns
        and _TEST_COLUMN_PATTERN.search(name)
        and isinstance(value, str | list | dict)
        and value
    ]
    if unread_columns:
        reason = f"the tests in the column {unread_columns[0]!r} would be ignored"
    elif not row.fields.keys() & instruction_columns:
        reason = "there is no `instruction` column"
    elif not row.fields.keys() & test_columns:
        reason = "there is no column of tests"
    else:
        return
    columns = ", ".join(map(repr, list(row.fields)[:_MAX_LISTED_COLUMNS]))
    raise row.make_error(f"unsupported schema: {reason}; the row's columns are {columns or 'none'}")
