"""Makes the paths in a plugin's options independent of the working directory."""

import os
from pathlib import Path
from typing import TypeVar

from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import Plugin, to_absolute_path
from si2ca.core.interfaces.task import TaskSource

P = TypeVar("P", bound=Plugin)


def get_main_option_path(plugin: Plugin) -> Path | None:
    """Return the main option as an absolute path, or None if it is not one, such as a Hub id."""
    value = getattr(plugin, plugin.main_option or "", None)
    if not (isinstance(value, str | Path) and os.path.exists(os.path.expanduser(value))):
        return None
    path = to_absolute_path(value)
    if isinstance(plugin, TaskSource):
        return path if path in map(to_absolute_path, plugin.files()) else None
    return path if isinstance(plugin, Model) and plugin.get_revision() else None


def with_absolute_paths(plugin: P) -> P:
    """Return an equivalent plugin whose path options are all absolute."""
    changes = plugin.get_absolute_path_options()
    main_option = plugin.main_option
    if main_option and main_option not in changes and (path := get_main_option_path(plugin)):
        changes[main_option] = str(path)
    return plugin.replace(**changes) if changes else plugin
