"""The row schema common to the public SWE datasets."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from si2ca._plugins.tasks.row_model import SparseRow
from si2ca.core.files.reading import JsonText, TaskId

_JOIN_LINES = BeforeValidator(
    lambda value: "\n".join(map(str, value)) if isinstance(value, list) else value
)


class _InstallConfig(BaseModel):
    test_cmd: Annotated[str, _JOIN_LINES] = ""


class _ExtraMetadata(BaseModel, coerce_numbers_to_str=True):
    bug_patch: str | None = None
    env: dict[str, str] | None = None


class SweRow(SparseRow):
    """The columns that si2ca uses, with the names that they have in the datasets."""

    instance_id: TaskId
    problem_statement: str = ""
    repo: str = ""
    source_dataset: str = ""
    subset: str = ""
    language: str = "python"
    image: str = Field("", validation_alias=AliasChoices("image", "image_name", "docker_image"))
    repo_path: str = ""
    workdir: str = ""
    base_commit: str | None = None
    version: str = ""
    patch: str = ""
    gold_patch: str = ""
    bug_patch: str = ""
    test_patch: str = ""
    fail_to_pass: Annotated[tuple[str, ...], JsonText]
    pass_to_pass: Annotated[tuple[str, ...], JsonText] = ()
    test_cmd: Annotated[str, _JOIN_LINES] = ""
    eval_script: str = ""
    eval_cmd: Annotated[str, _JOIN_LINES] = ""
    test_timeout: float | None = Field(None, gt=0)
    install_config: Annotated[_InstallConfig | None, JsonText] = None
    extra_metadata: Annotated[_ExtraMetadata, JsonText] = _ExtraMetadata()
    env: Annotated[dict[str, str], JsonText] = {}
    flag: str | None = None
