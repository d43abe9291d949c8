"""Attributes unexpected exceptions to the third-party plugin that raised them."""

import inspect
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from si2ca.core.errors import BadInput, Si2caError, format_exception
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.plugin_loading.registry import is_third_party


def get_third_party_file(cls: type) -> str | None:
    """Return the source file of a third-party class, or None for a built-in class."""
    return getattr(inspect.getmodule(cls), "__file__", None) if is_third_party(cls) else None


@contextmanager
def attribute_errors(plugins: Collection[Plugin]) -> Iterator[None]:
    """Convert an exception from a third-party plugin to `BadInput` with its file and line.

    `plugins` is read when the exception occurs, so it may grow inside the `with` block.
    """
    try:
        yield
    except Si2caError:
        raise
    except Exception as error:
        plugin_files = {get_third_party_file(type(plugin)) for plugin in plugins}
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename in plugin_files:
                location = f"{frame.filename}:{frame.lineno}"
                raise BadInput(f"{location}: {format_exception(error)}") from error
        raise
