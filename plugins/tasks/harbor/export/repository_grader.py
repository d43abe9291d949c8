"""Grades a copy of the agent's repository. It runs as /tests/grade.py, on Python 3.8 or later."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any


def copy_source_changes(submission: Path, settings: "dict[str, Any]") -> None:
    """Copy the changes to the source code, but none to the tests or their configuration."""
    source_files = set(settings["source_files"])
    new_modules = {
        str(path.relative_to(submission))
        for directory in settings["package_directories"]
        for path in (submission / directory).rglob("*.py")
        if path.name != "conftest.py"
    }
    for name in source_files | {name for name in new_modules if not os.path.lexists(name)}:
        if name in source_files:
            os.remove(name)
        if (submission / name).is_file() and not (submission / name).is_symlink():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(submission / name, name)


def compute_reward() -> int:
    """Return 1 if every listed test passes under si2ca's guard, and 0 otherwise."""
    settings = json.loads(Path("/tests/settings.json").read_bytes())
    sys.path.insert(0, "/tests/guard")
    decode_records = importlib.import_module("si2ca_guard.guard_records").decode_records
    copy_source_changes(Path(settings["submission"]), settings)
    shutil.rmtree(".git", ignore_errors=True)
    shutil.copytree("/tests/hidden", ".", dirs_exist_ok=True)
    shutil.copytree("/tests/guard", settings["guard_directory"])
    key, results_file = os.urandom(16), Path(settings["results_file"])
    Path(settings["key_file"]).write_bytes(key)
    subprocess.run(["bash", "-c", settings["command"]])
    report = decode_records(results_file.read_bytes() if results_file.is_file() else b"", key)
    passed = {test for test, outcome, _ in report.outcomes if outcome == "passed"}
    passed -= {test for test, outcome, _ in report.outcomes if outcome != "passed"}
    print(*report.findings, sep="\n")
    return int(report.finished and not report.findings and passed >= set(settings["tests"]))


if __name__ == "__main__":
    importlib.import_module("pytest")  # Without it there is no reward, instead of a reward of 0.
    Path("/tests/reward.json").write_text(json.dumps({"reward": compute_reward()}))
