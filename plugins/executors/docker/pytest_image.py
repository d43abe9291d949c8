"""Derives an image with pytest from one without it, by copying the pytest that si2ca runs with."""

import hashlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from si2ca.core.files.archives import ArchiveMember, write_archive
from si2ca.core.interfaces.container import ImageBuild

# pytest and its dependencies, which are pure Python. Only Python 3.10 needs the last three.
_MODULES = (
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments"),
    *("exceptiongroup", "tomli", "typing_extensions"),
)
# A .pth file puts the directory last in `sys.path`, so the image's own packages take precedence.
# The verifier's root is read-only, so the bytecode is compiled here.
_DOCKERFILE = """\
FROM {image}
USER 0
COPY modules /opt/si2ca-pytest
RUN python=$(command -v python3 || command -v python) \\
 && site=$("$python" -c "import site; print(site.getsitepackages()[0])") && mkdir -p "$site" \\
 && echo /opt/si2ca-pytest >"$site/si2ca-pytest.pth" && chmod -R a+rX /opt/si2ca-pytest \\
 && "$python" -m compileall -q -x 'styles/|lexers/(?!__|_map|diff|python)' /opt/si2ca-pytest; \\
 "$python" -c "import pytest"
"""


def make_pytest_build(image: str) -> ImageBuild:
    """Return a build that adds pytest to `image` without a network. This call blocks."""
    dockerfile = ArchiveMember.from_content("Dockerfile", _DOCKERFILE.format(image=image).encode())
    context = write_archive([dockerfile, *_read_modules()])
    return ImageBuild(hashlib.sha256(context).hexdigest()[:32], lambda: context)


def _read_modules() -> Iterator[ArchiveMember]:
    for spec in filter(None, map(find_spec, _MODULES)):
        origin = Path(spec.origin or "")
        path = origin.parent if origin.name == "__init__.py" else origin
        for file in sorted(path.rglob("*.py")) if origin.name == "__init__.py" else [path]:
            if file.suffix == ".py":
                name = f"modules/{file.relative_to(path.parent)}"
                yield ArchiveMember.from_content(name, file.read_bytes())
