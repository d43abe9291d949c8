"""Converts validated tasks to Harbor task directories that need no installation of si2ca.

Each has a separate verifier, which receives only the solution from the agent's container.
"""

import gzip
import json
import os
import posixpath
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w

from si2ca.core.environments.solution_workspace import SOLUTION_FILE
from si2ca.core.errors import BadInput
from si2ca.core.files.archives import read_archive
from si2ca.core.grading import Limits
from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.repository import guard_files
from si2ca.core.tasks.repository.checkout import GIT_APPLY_COMMAND, encode_patch
from si2ca.core.tasks.repository.file_lookup import get_pytest_files
from si2ca.core.tasks.repository.patches import get_changed_paths
from si2ca.core.tasks.repository.protected_paths import (
    IMPORT_ROOTS,
    SHARED_CONFIG_FILES,
    ProtectedPaths,
)
from si2ca.core.tasks.repository.task import RepositoryTask
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash
from si2ca.core.verifier import bootstrap

_WORKDIR, _SUBMISSION_DIRECTORY = "/app", "/submission"
_PROMPT_PACKAGE = "si2ca.core.environments"
_FILE_TIME = 1700000000
_MAX_NAME_CHARS = 100
_INSTALL_PYTEST = 'RUN python3 -c "import pytest" || python3 -m pip install pytest\n'
# The solution may have written reward files, so they are replaced after it has exited.
_TEST_SCRIPT = """#!/bin/bash
python3 -I /tests/grade.py
status=$?
rm -rf /logs/verifier/reward.json /logs/verifier/reward.txt
[ $status = 0 ] && cp /tests/reward.json /logs/verifier/reward.json
"""


def check_output_directory(directory: Path) -> None:
    """Raise `BadInput` unless `directory` is missing or empty."""
    path = directory.expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BadInput(f"{directory}: already exists; remove it, or name a new directory")


def write_harbor_tasks(directory: Path, tasks: Iterable[Task], image: str) -> None:
    """Write one subdirectory per task. `directory` appears only when all are complete.

    Args:
        directory: A missing or empty directory.
        tasks: Code tasks, or repository tasks with a local directory and a bug patch.
        image: The base image, which has bash, Python and the dependencies of the tests.
    """
    directory = directory.expanduser().resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as parent:
        output_directory = Path(parent, "tasks")
        output_directory.mkdir()
        for task in tasks:
            task_directory = output_directory / _make_directory_name(task.id)
            if isinstance(task, RepositoryTask):
                _write_repository_task(task_directory, task, image)
            elif isinstance(task, CodeTask):
                _write_code_task(task_directory, task, image)
        output_directory.replace(directory)


def _make_directory_name(task_id: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", task_id).strip("_.-")[:_MAX_NAME_CHARS]
    return name if name == task_id else f"{name or 'task'}-{compute_hash(task_id)[:8]}"


def _write_code_task(directory: Path, task: CodeTask, image: str) -> None:
    limits, tests, path = Limits(), task.tests, f"{_WORKDIR}/{SOLUTION_FILE}"
    program = bootstrap.build_program("si2ca.core.verifier.worker.serve_once", limits.as_dict())
    settings = {
        "solution": path,
        "tests": tests.model_dump(mode="json"),
        "bootstrap": bootstrap.BOOTSTRAP_SOURCE,
        "variables": bootstrap.BASE_ENVIRONMENT,
    }
    install = _INSTALL_PYTEST * any("pytest" in code for code in (*tests.code, tests.setup))
    instruction = render_prompt(
        _PROMPT_PACKAGE,
        "solution_task",
        instruction=task.instruction,
        stdin=bool(tests.io),
        file=path,
    )
    contents: dict[str, str | bytes] = {
        "instruction.md": instruction,
        "environment/Dockerfile": f"FROM {image}\n{install}WORKDIR {_WORKDIR}\nRUN touch {path}\n",
        "tests/verifier.gz": gzip.compress(program, mtime=0),
    }
    if task.reference:
        contents["solution/solve.sh"] = (
            f"#!/bin/bash\nprintf %s {shlex.quote(task.reference)} >{path}\n"
        )
    timeout = 600 + limits.wall_seconds * (len(tests.code) + len(tests.io))
    _write_files(directory, contents)
    _write_verifier(directory, task, "code_grader.py", settings, path, {"timeout_sec": timeout})


def _write_repository_task(directory: Path, task: RepositoryTask, image: str) -> None:
    repository, tree = task.repository, directory / "environment/repository"
    changed_paths = get_changed_paths(repository.bug_patch)
    names = _extract_tree(repository.get_archive() or b"", tree)
    fixed_files = {f"solution/files/{name}": (tree / name).read_bytes() for name in changed_paths}
    subprocess.run(
        GIT_APPLY_COMMAND.split(),
        input=encode_patch(repository.bug_patch),
        cwd=tree,
        env={"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": os.devnull},
        capture_output=True,
        check=True,
    )
    (directory / "tests/hidden").mkdir(parents=True)
    for name in task.hidden_paths:
        (directory / "tests/hidden" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(tree / name, directory / "tests/hidden" / name)
    for path in tree.rglob("*"):  # Modification times would reveal the location of the bug.
        os.utime(path, (_FILE_TIME, _FILE_TIME), follow_symlinks=False)

    tests = task.fail_to_pass + task.pass_to_pass
    suite = task.suite.replace(files=get_pytest_files(tests))
    top_level_paths = {
        root + name.removeprefix(root).partition("/")[0]
        for root in IMPORT_ROOTS
        for name in names
        if name.startswith(root)
    }
    protected_paths = ProtectedPaths(suite.files, changed_paths, suite.command, top_level_paths)
    source_files = [
        name
        for name in names
        if (tree / name).is_file()
        and not (protected_paths.is_protected(name) or name in SHARED_CONFIG_FILES)
    ]
    package_directories = {posixpath.dirname(name) for name in source_files if name.endswith(".py")}
    settings = {
        "submission": _SUBMISSION_DIRECTORY,
        "source_files": source_files,
        # A new module in an import root could shadow a module of the test runner.
        "package_directories": sorted(package_directories - {r.rstrip("/") for r in IMPORT_ROOTS}),
        "tests": tests,
        "command": suite.build_shell_script(uses_plugin=True),
        "guard_directory": guard_files.GUARD_DIRECTORY,
        "key_file": guard_files.KEY_FILE,
        "results_file": guard_files.RESULTS_FILE,
    }
    guard = guard_files.build_guard_files(
        list(filter(protected_paths.is_protected, suite.files)),
        is_strict=False,
        is_pytest=True,
        reference_paths=changed_paths,
    )
    python_path = _WORKDIR if "src/__init__.py" in names else f"{_WORKDIR}/src:{_WORKDIR}"
    patch_comment = "".join(f"# {line}\n" for line in (task.reference or "").splitlines())
    contents: dict[str, str | bytes] = {
        "instruction.md": render_prompt(
            _PROMPT_PACKAGE, "repository_task", instruction=task.instruction
        ),
        "environment/Dockerfile": f"FROM {image}\n{_INSTALL_PYTEST}WORKDIR {_WORKDIR}\n"
        f"ENV PYTHONPATH={python_path}\nCOPY repository .\n",
        "solution/solve.sh": f"#!/bin/bash\n{patch_comment}cp -R /solution/files/. {_WORKDIR}\n",
    }
    _write_files(directory, contents | fixed_files)
    _write_files(directory / "tests/guard", guard)
    # The verifier needs the original tree at the working directory, so it receives a copy.
    copy_command = f"rm -rf {_SUBMISSION_DIRECTORY}; cp -R {_WORKDIR} {_SUBMISSION_DIRECTORY}"
    table = {"timeout_sec": 60 + 2 * suite.timeout, "collect": [{"command": copy_command}]}
    _write_verifier(directory, task, "repository_grader.py", settings, _SUBMISSION_DIRECTORY, table)


def _extract_tree(archive: bytes, directory: Path) -> list[str]:
    """Write the files of a repository's archive, and return the names of regular ones."""
    members = sorted(read_archive(archive), key=lambda member: member.header.issym())
    for header, content in members:
        path = directory / header.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if header.issym():
            path.symlink_to(header.linkname)
            if not path.resolve().is_relative_to(directory):
                path.unlink()  # Harbor rejects a task with a link that leaves it.
        elif header.isreg():
            path.write_bytes(content)
            path.chmod(0o755 if header.mode & 0o100 else 0o644)
    return [header.name for header, _ in members if header.isreg()]


def _write_verifier(
    directory: Path,
    task: Task,
    grader_file: str,
    settings: Mapping[str, Any],
    artifact: str,
    verifier_table: Mapping[str, Any],
) -> None:
    config = {
        "schema_version": "1.4",
        "artifacts": [artifact],
        "metadata": {"si2ca_task_id": task.id, "source": task.source},
        "environment": {"network_mode": "no-network"},
        "verifier": {"environment_mode": "separate", **verifier_table},
    }
    contents = {
        "task.toml": tomli_w.dumps(config),
        "tests/test.sh": _TEST_SCRIPT,
        "tests/grade.py": files(__package__).joinpath(grader_file).read_text("utf-8"),
        "tests/settings.json": json.dumps(settings, indent=1),
    }
    _write_files(directory, contents)


def _write_files(directory: Path, contents: Mapping[str, str | bytes]) -> None:
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o755 if name.endswith(".sh") else 0o644)
