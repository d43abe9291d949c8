"""Annotations that the option models of several commands share."""

from os import PathLike, fspath
from pathlib import Path

from pydantic import BeforeValidator


def _convert_path_to_string(value: object) -> object:
    return fspath(value) if isinstance(value, PathLike) else value


ACCEPTS_PATH = BeforeValidator(_convert_path_to_string, json_schema_input_type=str | Path)
"""Marks a string option that also accepts a `Path`: `Annotated[str, ACCEPTS_PATH]`."""
