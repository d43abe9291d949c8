"""Gives each plugin one stored spec per run, however the paths in its options are written."""

import os
from typing import TypeVar

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.plugin_loading.instances import PluginInstances
from si2ca.core.plugin_loading.path_options import with_absolute_paths
from si2ca.core.store import Store
from si2ca.core.text.redaction import redact_secrets

P = TypeVar("P", bound=Plugin)

_METADATA_KEY = "spellings"


class SpecNames:
    """Formats the specs of plugin instances, and remembers how a run first wrote each one."""

    def __init__(self, plugins: PluginInstances) -> None:
        self._plugins = plugins
        self._stored_specs: dict[str, str] = {}
        """The stored spec of each plugin, under both its absolute and its relative spec."""

    def get_absolute_spec(self, base: type[P], plugin: P) -> str:
        """Return a spec that creates the same plugin from any working directory."""
        return self._plugins.registry.get_spec(base, with_absolute_paths(plugin))

    def get_relative_spec(self, base: type[P], plugin: P) -> str:
        """Return the absolute spec without the working directory, so that it survives a move."""
        return _strip_working_directory(self.get_absolute_spec(base, plugin))

    def get_stored_spec(self, base: type[P], plugin: P) -> str:
        """Return the spec to store and display, with its paths as the run first wrote them.

        Absolute paths would tie a run to one location, and would appear in its exported rows.
        """
        current_spec = self._plugins.registry.get_spec(base, plugin)
        absolute_spec = self.get_absolute_spec(base, plugin)
        keys = (absolute_spec, _strip_working_directory(absolute_spec))
        stored_spec = next(filter(None, map(self._stored_specs.get, keys)), current_spec)
        self._stored_specs |= dict.fromkeys(keys, stored_spec)
        if stored_spec != current_spec:
            self._plugins.add_alias(base, stored_spec, plugin)
        if base is Model and (redacted_spec := redact_secrets(stored_spec)) != stored_spec:
            raise BadInput(
                f"{redacted_spec}: a model spec is stored in the run directory; "
                "pass API keys in environment variables"
            )
        return stored_spec

    def load_spec_names(self, store: Store) -> None:
        """Replace the stored specs with those of the run in `store`."""
        self._stored_specs = store.get_metadata(_METADATA_KEY) or {}

    def save_spec_names(self, store: Store) -> None:
        """Save the stored specs. Call this only after `store` has accepted the run's settings."""
        store.put_metadata(_METADATA_KEY, self._stored_specs)


def _strip_working_directory(spec: str) -> str:
    return spec.replace(os.path.join(os.getcwd(), ""), "")
