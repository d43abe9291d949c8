"""The base class of all plugins, and the spec syntax: `NAME[:VALUE][,key=value...]`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from si2ca.core.errors import BadInput
from si2ca.core.values import FrozenModel

_OPTION_KEY_PATTERN = r"\s*[A-Za-z_][\w-]*\s*="


class Plugin(FrozenModel):
    """A component that users select and configure with a spec, such as `window:k=4`.

    The pydantic fields of a subclass are its options. Instances are frozen, so keep mutable
    state in a `functools.cached_property`.
    """

    main_option: ClassVar[str | None] = None
    """The positional option: the field that `NAME:VALUE` sets."""
    catch_all: ClassVar[bool] = False
    """Whether this class handles unregistered names, and gets `NAME[:VALUE]` as its main option."""
    operational: ClassVar[frozenset[str]] = frozenset()
    """Options that cannot change a result. They are not stored or hashed, so may vary on resume."""

    def get_absolute_path_options(self) -> dict[str, object]:
        """Make the options that refer to files independent of the working directory.

        The default covers every option whose value is a `Path`. Override this if a path is
        embedded in another value, such as a command line.

        Returns:
            The new value of each such option, by name.
        """
        options = {name: getattr(self, name) for name in type(self).model_fields}
        return {
            name: to_absolute_path(value)
            for name, value in options.items()
            if isinstance(value, Path)
        }


def to_absolute_path(path: str | Path) -> Path:
    """Return an absolute path, with symlinks resolved in its directories only."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        return Path(os.path.realpath(path))
    # A virtual environment's `python` is a symlink, and resolving it would leave the environment.
    return Path(os.path.realpath(path.parent), path.name)


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split a spec into `NAME[:VALUE]` and its options. A value ends only at the next `,key=`."""
    head, *pairs = re.split(f",(?={_OPTION_KEY_PATTERN})", spec.strip())
    name, _, value = head.partition(":")
    if re.match(_OPTION_KEY_PATTERN, value):
        head, pairs = name, [value, *pairs]
    options: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key in options:
            raise BadInput(f"{name}: the option {key} is given twice")
        options[key] = value.strip()
    return head.strip(), options


def get_spec_name(spec: str) -> str:
    """Return the plugin name of a spec in lowercase, such as `window` for `Window:k=2`."""
    return spec.partition(":")[0].partition(",")[0].strip().lower()


def format_spec(name: str, options: Mapping[str, object], value: object = None) -> str:
    """Build a spec from a name, options and the main option's `value`. Inverts `parse_spec`."""
    arguments = [] if value is None else [str(value)]
    for key, option in options.items():
        is_keyword = option is None or isinstance(option, bool)
        arguments.append(f"{key}={str(option).lower() if is_keyword else option}")
    return f"{name}:{','.join(arguments)}" if arguments else name
