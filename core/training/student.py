"""Resolves the name and the base model of a student (a model trained by si2ca)."""

import os
from contextlib import suppress
from pathlib import Path

from si2ca.core.errors import BadInput
from si2ca.core.files.reading import read_rows
from si2ca.core.interfaces.plugin import format_spec, get_spec_name, parse_spec
from si2ca.core.interfaces.trainer import SEEN_FILE
from si2ca.core.store import Store

_LOCAL_PLUGIN_NAME = "local"


def get_student_name(spec: str) -> str:
    """Return the hub id or absolute directory in `local:NAME` or in a bare `NAME`."""
    name, _ = parse_spec(spec)
    if get_spec_name(spec) == _LOCAL_PLUGIN_NAME:
        name = name.partition(":")[2]
    # Use os.path, because pathlib raises for some specs that are not valid paths.
    directory = os.path.expanduser(name)
    return os.path.realpath(directory) if os.path.isdir(directory) else name


def format_local_spec(name: str | Path, options_from: str = "") -> str:
    """Return the spec `local:NAME` with the options of the spec `options_from`."""
    return format_spec(_LOCAL_PLUGIN_NAME, parse_spec(options_from)[1], name)


def get_base_model(name: str) -> str | None:
    """Return the base model of an adapter, or the initial model of a fully trained student.

    Args:
        name: A hub id or a model directory.

    Returns:
        A hub id or a directory, or None if `name` is neither an adapter nor a student.
    """
    config_path = Path(name, "adapter_config.json")
    if os.path.isfile(config_path):
        base_names = (row.fields.get("base_model_name_or_path") for row in read_rows(config_path))
        return get_student_name(str(next(base_names, None) or "")) or None
    if os.path.isfile(Path(name, SEEN_FILE)):
        with suppress(BadInput), Store(name) as store:
            return (store.get_metadata("settings") or {}).get("model")
    return None
