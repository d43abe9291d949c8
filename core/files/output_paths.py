"""Validates output paths before a command starts the work that writes them."""

import os
from collections.abc import Iterable
from pathlib import Path

from si2ca.core.errors import BadInput


def check_output_paths(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise `BadInput` unless each output is writable and overlaps no input or other output."""
    used_paths = [path.expanduser().resolve() for path in input_paths]
    for path in output_paths:
        resolved_path = path.expanduser().resolve()
        if resolved_path.is_dir():
            raise BadInput(f"{path}: is a directory; name a file")
        if conflict := next(filter(resolved_path.is_relative_to, used_paths), None):
            raise BadInput(f"{path}: would change {conflict}; choose another output path")
        ancestor = next(filter(Path.exists, resolved_path.parents))
        if not path.exists() and not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise BadInput(f"{path}: cannot write in {ancestor}")
        used_paths.append(resolved_path)
