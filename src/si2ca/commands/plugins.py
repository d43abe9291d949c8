"""`si2ca plugins`: list the installed plugins."""

from typing import Unpack

from pydantic.fields import FieldInfo

from si2ca.commands.keyword_types import PluginsKeywords
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.plugin_loading.registry import Registry, get_base_classes
from si2ca.core.runs.options import Options, Result
from si2ca.core.values import FrozenModel


class PluginOption(FrozenModel):
    """One option of a plugin."""

    name: str
    default: str | None
    """None if the option is required."""
    description: str


class PluginEntry(FrozenModel):
    """One installed plugin."""

    kind: str
    name: str
    summary: str
    options: tuple[PluginOption, ...]


class PluginsResult(Result):
    """The installed plugins, and the errors of those that failed to load."""

    plugins: tuple[PluginEntry, ...]
    broken: dict[str, str]


def plugins(**options: Unpack[PluginsKeywords]) -> PluginsResult:
    """List every plugin with its options.

    Args:
        **options: `plugin`, additional plugin files to load, and `config`, a TOML file.

    Returns:
        The plugins, grouped by kind. An installed package that fails to load is in `broken`.

    Raises:
        BadInput: An option is invalid, or a file in `plugin` cannot be loaded.
    """
    registry = Registry(Options.load(**options).plugin)
    entries = tuple(
        _describe_plugin(kind, name, plugin_class)
        for kind, base in get_base_classes().items()
        for name, plugin_class in registry.get_classes(base).items()
    )
    return PluginsResult(plugins=entries, broken=registry.load_errors)


def _describe_plugin(kind: str, name: str, plugin_class: type[Plugin]) -> PluginEntry:
    return PluginEntry(
        kind=kind,
        name=name,
        summary=(plugin_class.__doc__ or "").strip().partition("\n")[0],
        options=tuple(_describe_option(*field) for field in plugin_class.model_fields.items()),
    )


def _describe_option(name: str, field: FieldInfo) -> PluginOption:
    default = None if field.is_required() else str(field.get_default(call_default_factory=True))
    return PluginOption(name=name, default=default, description=field.description or "")
