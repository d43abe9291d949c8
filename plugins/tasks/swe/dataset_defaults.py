"""Per-dataset defaults for image names, working directories and test commands."""

import re
import shlex

from si2ca._plugins.tasks.swe.schema import SweRow
from si2ca.core.tasks.repository.patches import get_changed_paths, reverse_patch
from si2ca.core.tasks.repository.suite import DEFAULT_COMMAND

SMITH, REBENCH, GYM, BENCH = "SWE-smith", "SWE-rebench-V2", "SWE-Gym", "SWE-bench"

_ACTIVATE_CONDA = (
    "[ ! -e /opt/miniconda3/envs/testbed ] || . /opt/miniconda3/bin/activate testbed\n"
)
_GYM_REPOSITORIES = frozenset(
    {
        *("bokeh/bokeh", "conan-io/conan", "dask/dask", "facebookresearch/hydra", "getmoto/moto"),
        *("iterative/dvc", "modin-project/modin", "pandas-dev/pandas", "project-monai/monai"),
        *("pydantic/pydantic", "python/mypy"),
    }
)
# pytest compiles a -k expression recursively.
_MAX_SELECTED_NAMES = 300
_MIDO, _MYPY = "mido__mido", "python__mypy"
_SMITH_COMMANDS = {
    _MIDO: f"{DEFAULT_COMMAND} -c /dev/null --rootdir=.",
    _MYPY: f"{DEFAULT_COMMAND} -n0",
    # The dependencies are in uv's environment, which it must not try to update.
    "pydantic__pydantic": "/root/.local/bin/uv run --no-sync pytest",
}
_SMITH_UNITTEST_COMMANDS = {
    "tornadoweb__tornado": "python -m tornado.test --verbose",
    "un33k__python-slugify": "python test.py --verbose",
}


def detect_dataset(row: SweRow) -> str:
    """Return the name of the public dataset that `row` is from, or "" for a custom row."""
    if row.source_dataset in (SMITH, REBENCH):
        return row.source_dataset
    if row.repo.startswith("swesmith/") or "swesmith." in row.image:
        return SMITH
    if row.install_config is not None:
        return REBENCH
    if row.subset == "gym":
        return GYM
    if not (row.version and re.fullmatch(r".+__.+-\d+", row.instance_id)):
        return ""
    return GYM if row.repo.lower() in _GYM_REPOSITORIES else BENCH


def get_image(row: SweRow, infer: bool) -> str | None:
    """Return the row's image. With `infer`, fall back to the dataset's published image."""
    if row.image.startswith("swesmith."):
        return f"swebench/{row.image.replace('__', '_1776_')}".lower()
    if row.image or not infer:
        return row.image or None
    owner, separator = {BENCH: ("swebench", "_1776_"), GYM: ("xingyaoww", "_s_")}.get(
        detect_dataset(row), ("", "")
    )
    instance = row.instance_id.replace("__", separator).lower()
    return f"{owner}/sweb.eval.x86_64.{instance}:latest" if owner else None


def get_workdir(row: SweRow) -> str:
    """Return the repository's directory in the image."""
    uses_repository_name = (
        detect_dataset(row) == REBENCH and row.repo and "sweb.eval" not in row.image
    )
    return f"/{row.repo.rpartition('/')[2]}" if uses_repository_name else "/testbed"


def get_bug_patch(row: SweRow) -> str:
    """Return the patch that injects the bug. Only SWE-smith images contain the correct code."""
    if detect_dataset(row) != SMITH:
        return ""
    return reverse_patch(row.gold_patch) if row.gold_patch else row.patch


def get_test_command(row: SweRow) -> str:
    """Return the test command for a row without `test_cmd`."""
    if row.install_config is not None and row.install_config.test_cmd:
        return row.install_config.test_cmd
    files = sorted(path for path in get_changed_paths(row.test_patch) if path.endswith(".py"))
    command = DEFAULT_COMMAND
    if row.repo == "django/django":
        modules = (path.removeprefix("tests/")[:-3].replace("/", ".") for path in files)
        # Only Django 1.9 is run without these two options.
        options = "" if row.version == "1.9" else "--settings=test_sqlite --parallel 1 "
        command = f"python tests/runtests.py --verbosity 2 {options}{shlex.join(modules)}"
    elif row.repo == "sympy/sympy":
        command = f"python bin/test --no-subprocess -C --verbose {shlex.join(files)}"
    elif detect_dataset(row) == SMITH:
        command = _get_smith_command(row)
    return _ACTIVATE_CONDA + command if detect_dataset(row) in (SMITH, GYM, BENCH) else command


def normalize_test_ids(row: SweRow) -> SweRow:
    """Make the ids relative to the repository. SWE-smith ran mido's tests with /dev as the root."""
    if _get_smith_project(row) != _MIDO:
        return row
    return row.model_copy(
        update={
            column: tuple(test.removeprefix("../dev/") for test in getattr(row, column))
            for column in ("fail_to_pass", "pass_to_pass")
        }
    )


def _get_smith_project(row: SweRow) -> str:
    return row.instance_id.partition(".")[0] if detect_dataset(row) == SMITH else ""


def _get_smith_command(row: SweRow) -> str:
    project = _get_smith_project(row)
    if project in _SMITH_UNITTEST_COMMANDS and not any("::" in test for test in row.fail_to_pass):
        return _SMITH_UNITTEST_COMMANDS[project]
    command = _SMITH_COMMANDS.get(project, DEFAULT_COMMAND)
    if project == _MYPY:
        # One of mypy's test files collects thousands of cases, so they are selected by name.
        tests = row.fail_to_pass + row.pass_to_pass
        names = {re.split(r"[^\w.-]", test.rpartition("::")[2])[0] for test in tests} - {""}
        if len(names) <= _MAX_SELECTED_NAMES:
            command += f" -k {shlex.quote(' or '.join(sorted(names)))}"
    return command


def get_environment_variables(row: SweRow) -> dict[str, str]:
    """Return the environment variables that the dataset's image requires."""
    if row.repo == "django/django":
        # Older versions are installed as a copy, which would shadow the patched code.
        return {"PYTHONPATH": get_workdir(row), "LC_ALL": "C.UTF-8", "PYTHONIOENCODING": "utf8"}
    if row.repo == "sympy/sympy":
        return {"PYTHONWARNINGS": "ignore::UserWarning,ignore::SyntaxWarning"}
    return {}
