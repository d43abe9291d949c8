"""Builds the files that install the guard in a grading workspace."""

import json
import re
from collections.abc import Collection
from functools import cache
from importlib.resources import files

from si2ca.core.tasks.repository.protected_paths import find_test_directories

GUARD_DIRECTORY = ".git/si2ca"
KEY_FILE = f"{GUARD_DIRECTORY}/key"
RESULTS_FILE = f"{GUARD_DIRECTORY}/results.jsonl"

# The package is renamed so that it does not shadow si2ca in a repository that uses it.
_PACKAGE = "si2ca_guard"
_MODULES_BY_PACKAGE = {
    "si2ca.core.verifier": (
        "guard",
        "guard_instrumentation",
        "guard_pytest",
        "guard_records",
        "guard_values",
    ),
    "si2ca.core.tasks.repository": ("guard_runners", "guard_startup"),
}
PYTEST_OPTIONS = f"-p {_PACKAGE}.guard_startup --continue-on-collection-errors"
_SITECUSTOMIZE = f"""import os, sys
if sys.version_info >= (3, 5):
    from {_PACKAGE} import guard_runners
    guard_runners.import_original_sitecustomize(os.path.dirname(os.path.abspath(__file__)))
    guard_runners.install_runner_hooks()
"""


def build_guard_files(
    test_files: Collection[str],
    *,
    is_strict: bool,
    is_pytest: bool,
    is_instrumented: bool = True,
    reference_paths: Collection[str] = (),
) -> dict[str, bytes]:
    """Return the content of each file, by its path under `GUARD_DIRECTORY`.

    Args:
        test_files: The files of the graded tests, which the submission cannot change.
        is_strict: See `Guard`.
        is_pytest: Whether the command calls pytest. If not, `sitecustomize` starts the guard.
        is_instrumented: See `Suite.is_instrumented`.
        reference_paths: The files that the reference solution changes.
    """
    settings = {
        "test_files": sorted(test_files),
        "test_directories": find_test_directories(test_files, reference_paths),
        "is_strict": is_strict,
        "is_instrumented": is_instrumented,
    }
    startup = {} if is_pytest else {"sitecustomize.py": _SITECUSTOMIZE.encode()}
    return _read_guard_sources() | startup | {"settings.json": json.dumps(settings).encode()}


@cache
def _read_guard_sources() -> dict[str, bytes]:
    package_pattern = re.compile("|".join(map(re.escape, _MODULES_BY_PACKAGE)))
    sources = {}
    for package, modules in _MODULES_BY_PACKAGE.items():
        for module in modules:
            source = files(package).joinpath(f"{module}.py").read_text("utf-8")
            sources[f"{_PACKAGE}/{module}.py"] = package_pattern.sub(_PACKAGE, source).encode()
    return sources | {
        f"{_PACKAGE}/__init__.py": b"",
        "watchdog.py": files(__package__).joinpath("watchdog.py").read_bytes(),
    }
