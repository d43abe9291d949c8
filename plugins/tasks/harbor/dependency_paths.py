"""Decides from its path whether a changed file is part of what runs a task's tests."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from si2ca.core.files.archives import ArchiveMember

PYTEST_CONFIG_PATHS = ("/tox.ini", "/setup.cfg", "/pyproject.toml")
"""Files above /tests that may have a pytest section."""

_MAX_SCRIPT_BYTES = 1 << 20
# The programs that start test.sh and prepare its directories.
_ALWAYS_USED_PROGRAMS = frozenset(
    {"sh", "ash", "dash", "bash", "busybox", "env", "cat", "chmod", "chown", "cp", "id", "mkdir"}
    | {"rm"}
)
# Outside the system's directories, any other program may be the subject of the task.
_RUNNER_PROGRAMS = frozenset({"python", "pytest", "uv", "uvx", "node", "bats", "perl", "ruby"})
_SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/etc/alternatives")
_CORE_LIBRARY = re.compile(
    r".*/((ld-[^/]*|libc|libm|libtinfo|libpython[\d.]*)\.so\.[\d.]+|(ld|libc|libm)-2\.\d+\.so)"
)
_PYTHON_FILE = re.compile(
    r"(?P<root>.*/(lib|lib64|etc)/python\d[\d.]*)/(?P<site>(site|dist)-packages/)?(?P<name>.*)"
)
_RUNNER_MODULE = re.compile(
    r"(?P<package>_?pytest|pluggy|iniconfig|unittest|(site|user)customize)(/.*)?\.(py|so)"
)
_ROOT_CONFIG_PATHS = ("/conftest.py", "/pytest.ini", "/.pytest.ini", "/pytest.toml")


def get_program_name(path: str) -> str:
    """Return the file name without a version, so `/usr/bin/python3.11` gives `python`."""
    return re.sub(r"[\d.]+$", "", posixpath.basename(path))


class DependencyPaths:
    """The programs, libraries and startup files that one task's tests depend on.

    Args:
        tests: The files of the tests. A program counts if they name it.
        search_path: The directories of the tests' `PATH`, in order.
        workdir: The directory in which the tests run.
    """

    def __init__(
        self, tests: Iterable[ArchiveMember], search_path: Sequence[str], workdir: str
    ) -> None:
        self._programs = {
            get_program_name(word.decode())
            for _, content in tests
            if len(content) <= _MAX_SCRIPT_BYTES
            for word in set(re.findall(rb"[\w.+-]+", content))
        }
        if self._programs & {"pytest", "uv", "uvx"}:
            self._programs.add("python")
        self._search_path = [posixpath.normpath(directory) for directory in search_path]
        self._workdir = workdir.rstrip("/") + "/"

    def get_component(self, path: str, added_paths: Collection[str]) -> str | None:
        """Return the name of the dependency that the changed `path` belongs to, or None."""
        directory, is_added = posixpath.dirname(path), path in added_paths
        if is_added and self.list_shadowed_paths(path):
            return get_program_name(path)
        # A link in `PATH` may lead to an interpreter in any installation.
        is_interpreter = (
            directory.endswith("/bin")
            and get_program_name(path) in _RUNNER_PROGRAMS
            and (self._workdir == "/" or not path.startswith(self._workdir))
        )
        if not is_added and (
            is_interpreter or directory in (*self._search_path, *_SYSTEM_DIRECTORIES)
        ):
            return get_program_name(path) if self._is_used_program(path) else None
        if path == "/etc/ld.so.preload" or (not is_added and _CORE_LIBRARY.fullmatch(path)):
            return "shared libraries"
        return self._get_python_component(path, added_paths) if "python" in self._programs else None

    def list_shadowed_paths(self, path: str) -> list[str]:
        """Return the paths of the used programs that a new file `path` precedes in `PATH`."""
        directory, name = posixpath.split(path)
        if directory not in self._search_path:
            return []
        later_directories = self._search_path[self._search_path.index(directory) + 1 :]
        return list(filter(self._is_used_program, (f"{item}/{name}" for item in later_directories)))

    def _is_used_program(self, path: str) -> bool:
        name = get_program_name(path)
        is_generic = name in _RUNNER_PROGRAMS or posixpath.dirname(path) in _SYSTEM_DIRECTORIES
        return name in _ALWAYS_USED_PROGRAMS or (is_generic and name in self._programs)

    def _get_python_component(self, path: str, added_paths: Collection[str]) -> str | None:
        if path in (*_ROOT_CONFIG_PATHS, *PYTEST_CONFIG_PATHS):
            return "pytest configuration" if "pytest" in self._programs else None
        if not (match := _PYTHON_FILE.fullmatch(path)):
            name = path.removeprefix(self._workdir)
            # A directory without __init__.py does not shadow an installed package.
            is_importable = "/" not in name or name.partition("/")[2] == "__init__.py"
            module = is_importable and path in added_paths and _RUNNER_MODULE.fullmatch(name)
            return module["package"] if module else None
        # The image's Python reads no new environment, except the user's site directory.
        if match["root"] in added_paths and "/.local/lib/" not in path:
            return None
        name = match["name"]
        if module := _RUNNER_MODULE.fullmatch(name):
            return module["package"]
        if match["site"]:
            return ".pth files" if name.endswith(".pth") and "/" not in name else None
        is_modified_module = path not in added_paths and name.endswith((".py", ".so"))
        return "standard library" if is_modified_module else None
