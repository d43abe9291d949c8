"""Sends the verifier's source to a Python interpreter that does not have si2ca installed."""

from __future__ import annotations

import marshal
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING

from si2ca.core.verifier import framing

if TYPE_CHECKING:
    from si2ca.core.grading import Limits

BOOTSTRAP_SOURCE = """\
import os, sys
sys.path[:] = filter(None, sys.path)
os.environ.pop("LD_BIND_NOW", None)
def read_exactly(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data
exec(read_exactly(int.from_bytes(read_exactly(4), "big")))
"""
"""The argument of `python -c`. It executes the first frame on standard input."""

BASE_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Numerical libraries would start one thread per core and exceed the process limit.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
EAGER_BINDING_ENVIRONMENT = {"LD_BIND_NOW": "1"}
"""Resolves dynamic symbols once at startup, not in every forked job. The bootstrap unsets it."""

_CALLER_MODULES = frozenset(
    f"{__package__}.{name}"
    for name in ("blocking_pool", "bootstrap", "connection", "cpp", "messages", "pool")
)
_IMPORTER_SOURCE = """\
from importlib.machinery import ModuleSpec
class Importer:
    def find_spec(self, name, path=None, target=None):
        if name in SOURCES:
            return ModuleSpec(name, self, is_package=not SOURCES[name])
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        code = SOURCES[module.__name__]
        if type(code) is str:
            code = compile(code, module.__name__, "exec", dont_inherit=True)
        exec(marshal.loads(code) if type(code) is bytes else code, vars(module))
sys.meta_path.insert(0, Importer())
"""


def build_program(
    function: str,
    *arguments: object,
    packages: dict[str, Path] | None = None,
    use_bytecode: bool = False,
) -> bytes:
    """Build the standard input that makes `BOOTSTRAP_SOURCE` call a function.

    Args:
        function: The qualified name of a function in the verifier or in `packages`.
        *arguments: Its positional arguments, which are sent as their `repr`.
        packages: Additional flat packages to send, as a mapping from name to directory.
        use_bytecode: Whether to send bytecode, which starts faster and uses less memory than
            source. The receiver must then be the same interpreter as the current one.

    Returns:
        A frame with the startup code, followed by the marshaled modules.
    """
    sources: dict[str, str | bytes] = {}
    for package, directory in {__package__: Path(__file__).parent, **(packages or {})}.items():
        components = package.split(".")
        sources.update({".".join(components[:end]): "" for end in range(1, len(components) + 1)})
        for file in directory.glob("[!_]*.py"):
            if (name := f"{package}.{file.stem}") in _CALLER_MODULES:
                continue
            loader = SourceFileLoader(name, str(file))
            sources[name] = (
                marshal.dumps(loader.get_code(name)) if use_bytecode else file.read_text("utf-8")
            )
    module, _, name = function.rpartition(".")
    call = f"from {module} import {name}\n{name}(*{arguments!r})"
    payload = marshal.dumps(sources, 4)
    preamble = f"import marshal\nSOURCES = marshal.loads(read_exactly({len(payload)}))\n"
    return framing.encode_frame(f"{preamble}{_IMPORTER_SOURCE}{call}".encode()) + payload


def build_container_program(limits: Limits) -> bytes:
    """Build the program that runs a worker as PID 1 of a container."""
    # The kernel counts processes per user across containers, so each one gets random user ids.
    base_uid = 2000 + 3 * (int.from_bytes(os.urandom(4), "big") % 19000)
    return build_program(f"{__package__}.worker.serve_container", limits.as_dict(), base_uid)
