"""Starts the guard in the test process of a repository task, before any code of the repository.

It is copied into the grading workspace, where it runs as a pytest plugin or from `sitecustomize`.
"""

# ruff: noqa: UP032
import ast
import atexit
import glob
import hashlib
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from si2ca.core.verifier.guard import Guard, is_library_file
from si2ca.core.verifier.guard_records import RecordEncoder

SETTINGS_FILE, KEY_FILE, RESULTS_FILE = "settings.json", "key", "results.jsonl"
PYTEST_OPTIONS = "-p " + __name__ + " --continue-on-collection-errors"
ACTIVE_VARIABLE = "SI2CA_GUARD_ACTIVE"
"""Set while tests run, so that the processes that they start are not recorded."""

_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_ASSERTION_LIBRARIES = ("numpy.testing", "pandas.testing")


class GuardedProcess:
    """Connects a `Guard` to the files of the workspace and to the import system."""

    def __init__(self) -> None:
        with open(os.path.join(_DIRECTORY, SETTINGS_FILE)) as file:
            settings = json.load(file)
        self._root = os.path.dirname(os.path.dirname(_DIRECTORY)) + os.sep
        self._test_directories = tuple(settings["test_directories"])
        self._test_hashes = {path: _hash_file(self._root + path) for path in settings["test_files"]}
        self._is_instrumented = settings["is_instrumented"]
        self._key = _take_key()
        self._encoder = RecordEncoder(self._key)
        self._has_records = False
        self._import_callbacks = {}  # type: dict[str, Callable[[Any], None]]
        self.guard = Guard(
            self._write_record, self._is_test_file, self._is_submitted_file, settings["is_strict"]
        )
        self.guard.watch_attributes(GuardedProcess)
        for path in self._test_hashes:
            directory, name = os.path.split(glob.escape(self._root + path))
            # Cached bytecode would be used instead of the instrumented source.
            for cache in glob.glob("{}/__pycache__/{}.*.pyc".format(directory, name[:-3])):
                os.remove(cache)
        atexit.register(self._return_key, os.getpid())
        self.instrument_compiler(importlib.import_module("importlib._bootstrap_external"))
        sys.meta_path.insert(0, self)
        for name in _ASSERTION_LIBRARIES:
            self.call_after_import(name, self.guard.watch_attributes)

    def instrument_compiler(self, module: Any) -> None:
        """Make the calls of `compile` in `module` instrument the test files."""
        vars(module)["compile"] = self._compile_source

    def call_after_import(self, name: str, callback: "Callable[[Any], None]") -> None:
        """Call `callback` with the module `name` as soon as it has been executed."""
        self._import_callbacks[name] = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        callback = self._import_callbacks.pop(name, None)
        if callback is None:
            return None
        spec = importlib.util.find_spec(name)  # type: Any
        self._import_callbacks[name] = callback
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, callback)
        return spec

    def _compile_source(
        self, source: Any, filename: Any, mode: str, *args: Any, **kwargs: Any
    ) -> Any:
        path = self._get_relative_path(str(filename))
        if path in self._test_hashes and _hash_file(self._root + path) != self._test_hashes[path]:
            self.guard.report_finding(path + " was modified while the tests ran")
        if self._is_instrumented and mode == "exec" and self._is_test_file(str(filename)):
            tree = source if isinstance(source, ast.Module) else ast.parse(source, filename)
            source = self.guard.instrument(tree, path)
        return compile(source, filename, mode, *args, **kwargs)

    def _get_relative_path(self, filename: str) -> str:
        """Return `filename` relative to the repository, or "" if it is not in the repository."""
        path = os.path.normpath(os.path.join(self._root, filename))
        return path[len(self._root) :] if path.startswith(self._root) else ""

    def _is_test_file(self, filename: str) -> bool:
        path = self._get_relative_path(filename)
        return (
            path in self._test_hashes
            or path.startswith(self._test_directories)
            or os.path.basename(path) == "conftest.py"
        )

    def _is_submitted_file(self, filename: str) -> bool:
        is_internal = self._get_relative_path(filename).startswith(".git/")
        return not (is_internal or is_library_file(filename) or self._is_test_file(filename))

    # The functions are bound at definition time, because tests may replace them with mocks.
    def _write_record(
        self, record: "list[Any]", open_file: Any = os.open, write: Any = os.write
    ) -> None:
        self._has_records = True
        if record[0] == "start":
            os.environ[ACTIVE_VARIABLE] = "1"
        descriptor = open_file(
            _DIRECTORY + "/" + RESULTS_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT
        )
        write(descriptor, self._encoder.encode_record(record))
        os.close(descriptor)

    def _return_key(self, pid: int) -> None:
        """Leave the key to the next process, if this one was only a preparation step."""
        if self._key and not self._has_records and os.getpid() == pid:
            with open(os.path.join(_DIRECTORY, KEY_FILE), "wb") as file:
                file.write(self._key)


class _NotifyingLoader:
    def __init__(self, loader: Any, callback: "Callable[[Any], None]") -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


class _EnvironmentCleaner:
    def pytest_collection(self) -> None:
        # Any xdist workers have already started, and subprocesses of the tests must not inherit
        # this plugin.
        options = os.environ.pop("PYTEST_ADDOPTS", "").replace(PYTEST_OPTIONS, "").strip()
        if options:
            os.environ["PYTEST_ADDOPTS"] = options


def _take_key() -> bytes:
    """Read and delete the key. It is empty if an earlier process has it."""
    path = os.path.join(_DIRECTORY, KEY_FILE)
    try:
        with open(path, "rb") as file:
            os.remove(path)
            return file.read()
    except FileNotFoundError:
        return b""


def _hash_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).digest()
    except OSError:
        return b""


_processes = []  # type: list[GuardedProcess]
_pytest_plugins = []  # type: list[Any]


def get_guarded_process() -> GuardedProcess:
    """Return the instance of this process, which the first call creates."""
    if not _processes:
        _processes.append(GuardedProcess())
    return _processes[0]


def pytest_addoption() -> None:
    """Start the guard. pytest calls this hook before it imports other plugins and conftest.py."""
    if not _pytest_plugins and ACTIVE_VARIABLE not in os.environ:
        from si2ca.core.verifier.guard_pytest import GuardPlugin

        process = get_guarded_process()
        process.instrument_compiler(sys.modules["_pytest.assertion.rewrite"])
        _pytest_plugins.extend([GuardPlugin(process.guard), _EnvironmentCleaner()])


def pytest_configure(config: Any) -> None:
    # Do not record a nested pytest session that a test starts.
    if ACTIVE_VARIABLE not in os.environ:
        for plugin in _pytest_plugins:
            config.pluginmanager.register(plugin)
