"""Converts rows of a public SWE dataset or of a local file to repository tasks."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from si2ca._plugins.tasks.swe import dataset_defaults
from si2ca._plugins.tasks.swe.eval_script import parse_eval_script
from si2ca._plugins.tasks.swe.row_flags import NETWORK_FLAG, detect_flag
from si2ca._plugins.tasks.swe.schema import SweRow
from si2ca.core.errors import format_validation_error
from si2ca.core.files.reading import Row
from si2ca.core.tasks.repository.archive import compute_directory_fingerprint
from si2ca.core.tasks.repository.checkout import Repository
from si2ca.core.tasks.repository.patches import reverse_patch
from si2ca.core.tasks.repository.suite import Suite
from si2ca.core.tasks.repository.task import RepositoryTask

_IMAGE_COLUMNS = frozenset({"image", "image_name", "docker_image"})
_MISSING_IMAGE = "<no image>"


def get_repository_directory(row: Row, file: Path | None) -> Path | None:
    """Resolve the row's `repo_path` relative to `file`, which is None for a row from the hub."""
    name = row.fields.get("repo_path")
    if not name:
        return None
    if file is None:
        raise row.make_error("repo_path is not allowed in a row from the hub")
    if not isinstance(name, str) or "\0" in name:
        raise row.make_error(f"repo_path: expected a path, got {name!r}")
    directory = (file.parent / os.path.expanduser(name)).resolve()
    if not os.path.isdir(directory):
        raise row.make_error(f"repo_path: {directory} is not a directory")
    return directory


def convert_rows(
    rows: Iterable[tuple[Path | None, Row]], test_timeout: float
) -> Iterator[RepositoryTask]:
    """Convert (file, row) pairs to tasks. `test_timeout` applies to rows that have none."""
    get_cached_fingerprint = cache(compute_directory_fingerprint)
    locations_by_id: dict[str, str] = {}
    for file, row in rows:
        task = _convert_row(row, file, test_timeout)
        row.register_id(task.id, locations_by_id)
        if (repository := task.repository).path is not None:
            content = get_cached_fingerprint(repository.path, repository.commit, repository.private)
            task = task.replace(repository=repository.replace(content=content))
        yield task


def _convert_row(row: Row, file: Path | None, test_timeout: float) -> RepositoryTask:
    directory, columns = get_repository_directory(row, file), row.parse_as(SweRow)
    bug_patch = (
        columns.bug_patch
        or columns.extra_metadata.bug_patch
        or dataset_defaults.get_bug_patch(columns)
    )
    reference = reverse_patch(bug_patch) if bug_patch else columns.gold_patch or columns.patch
    is_file_in_repository = (
        file is not None and directory is not None and file.resolve().is_relative_to(directory)
    )
    columns = dataset_defaults.normalize_test_ids(columns)
    image = dataset_defaults.get_image(columns, infer=directory is None)
    # A dataset's image is null if its build failed. Without the column, the row is malformed.
    lacks_image = not (image or directory or _IMAGE_COLUMNS.isdisjoint(row.fields))
    eval_script = parse_eval_script(columns.eval_script, uses_image=directory is None)
    try:
        suite = Suite(
            command=columns.test_cmd
            or (eval_script.command if eval_script else dataset_defaults.get_test_command(columns)),
            script=columns.eval_cmd or ("" if eval_script else columns.eval_script),
            timeout=columns.test_timeout or test_timeout,
        )
        return RepositoryTask(
            id=columns.instance_id,
            instruction=columns.problem_statement,
            reference=reference or None,
            source=columns.source_dataset or dataset_defaults.detect_dataset(columns),
            flag=columns.flag
            or detect_flag(columns, suite)
            or (NETWORK_FLAG if eval_script and eval_script.needs_network else None)
            or ("no image" if lacks_image else None),
            repository=Repository(
                path=directory,
                commit=columns.base_commit if directory else None,
                private=(file.resolve(),) if file and is_file_in_repository else (),
                image=_MISSING_IMAGE if lacks_image else image,
                workdir=columns.workdir or dataset_defaults.get_workdir(columns),
                bug_patch=bug_patch,
                env=columns.env
                or columns.extra_metadata.env
                or ({} if directory else dataset_defaults.get_environment_variables(columns)),
            ),
            suite=suite,
            fail_to_pass=columns.fail_to_pass,
            pass_to_pass=_remove_log_fragments(columns, suite),
            test_patch=columns.test_patch,
        )
    except ValidationError as error:
        raise row.make_error(format_validation_error(error)) from None


def _remove_log_fragments(columns: SweRow, suite: Suite) -> tuple[str, ...]:
    """Return `pass_to_pass` without the text, such as "[100%]", that log parsers took for ids."""
    if suite.is_pytest and all("::" in test for test in columns.fail_to_pass):
        return tuple(test for test in columns.pass_to_pass if "::" in test)
    return columns.pass_to_pass
