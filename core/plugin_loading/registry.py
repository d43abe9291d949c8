"""Discovers plugin classes, and converts between specs and plugin instances."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import pluggy
from pydantic import ValidationError

from si2ca.core.errors import BadInput, format_exception, format_validation_error
from si2ca.core.hookspecs import HookSpecs
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.judge import Judge
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.plugin import Plugin, format_spec, parse_spec
from si2ca.core.interfaces.scaffold import Scaffold
from si2ca.core.interfaces.strategy import Strategy
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.interfaces.trainer import Trainer
from si2ca.core.plugin_loading import builtin_modes
from si2ca.core.plugin_loading.validation import check_methods
from si2ca.core.values import compute_hash

P = TypeVar("P", bound=Plugin)

KINDS: dict[type[Plugin], str] = {
    TaskSource: "task_sources",
    Executor: "executors",
    Scaffold: "modes",
    Strategy: "strategies",
    Judge: "judges",
    Trainer: "trainers",
    Model: "models",
}
"""The name of each plugin kind, by base class. The kind's hook is `si2ca_` plus this name."""


def get_base_classes() -> dict[str, type[Plugin]]:
    """Return the base class of each plugin kind, by the kind's name."""
    return {kind: base for base, kind in KINDS.items()}


class Registry:
    """The plugin classes of all installed packages and of `plugin_files`."""

    def __init__(self, plugin_files: Iterable[str | Path] = ()) -> None:
        self.load_errors: dict[str, str] = {}
        """The error message of each installed plugin that failed to load, by entry point name."""
        self._manager = pluggy.PluginManager("si2ca")
        self._manager.add_hookspecs(HookSpecs)
        self._classes: dict[type[Plugin], dict[str, type[Any]]] = {}
        self.plugin_files = list(
            dict.fromkeys(Path(file).expanduser().resolve() for file in plugin_files)
        )
        # Built-in plugins register first, so a name conflict is attributed to the other package.
        self._manager.register(builtin_modes, "si2ca-modes")
        for entry_point in sorted(
            _get_entry_points(), key=lambda entry: (not entry.module.startswith("si2ca."), entry)
        ):
            self._register_module(entry_point.name, entry_point.load)
        for file in self.plugin_files:
            self._register_module(str(file), partial(load_plugin_file, file))

    def get_classes(self, base: type[P]) -> Mapping[str, type[P]]:
        """Return every registered subclass of `base`, by lowercase name."""
        if base not in self._classes:
            classes: dict[str, type[Any]] = {}
            hook = getattr(self._manager.hook, f"si2ca_{KINDS[base]}")
            for implementation in hook.get_hookimpls():
                with self._handle_load_errors(implementation.plugin_name):
                    hook_result = implementation.function() or {}
                    if not isinstance(hook_result, Mapping):
                        raise BadInput(f'{hook.name} must return {{"name": class}}')
                    for name, cls in hook_result.items():
                        if not (isinstance(cls, type) and issubclass(cls, base)):
                            raise BadInput(
                                f"{hook.name}: {name!r} must be a subclass of "
                                f"si2ca.{base.__name__}, not {cls!r}"
                            )
                        if classes.setdefault(name.lower(), cls) is not cls:
                            raise BadInput(f"the name {name} is already registered; choose another")
            self._classes[base] = classes
        return self._classes[base]

    def create_plugin(self, base: type[P], spec: str, **defaults: Any) -> P:
        """Create a new instance from `spec`. Each of `defaults` applies if it is an option."""
        head, spec_options = parse_spec(spec)
        name, _, value = head.partition(":")
        classes = self.get_classes(base)
        cls = classes.get(name.lower())
        if cls is None:
            cls, value = next((c for c in classes.values() if c.catch_all), None), head
        if cls is None:
            raise BadInput(self._format_unknown_name_error(base, head))
        if is_third_party(cls):
            check_methods(cls, base)
        options = {k: v for k, v in defaults.items() if k in cls.model_fields and v is not None}
        options |= {k: None if v.lower() == "none" else v for k, v in spec_options.items()}
        if value:
            if cls.main_option is None:
                raise BadInput(f"{name}: write options as key=value, not {value!r}")
            options[cls.main_option] = value
        try:
            return cls(**options)
        except ValidationError as error:
            option_names = ", ".join(cls.model_fields) or "none"
            reason = format_validation_error(error)
            raise BadInput(f"{name}: {reason} (its options: {option_names})") from None
        except TypeError as error:
            raise BadInput(f"{name}: {error}") from None

    def get_spec(self, base: type[P], plugin: P) -> str:
        """Return the canonical spec of `plugin`, without default and operational options."""
        name = next(name for name, cls in self.get_classes(base).items() if cls is type(plugin))
        options = plugin.model_dump(
            mode="json", exclude_defaults=True, exclude=set(plugin.operational)
        )
        value = options.pop(plugin.main_option or "", None)
        if plugin.catch_all:
            return ",".join([str(value), format_spec("", options)[1:]]).rstrip(",")
        return format_spec(name, options, value)

    def _format_unknown_name_error(self, base: type[Plugin], head: str) -> str:
        name, known_names = head.partition(":")[0], ", ".join(self.get_classes(base))
        if name.endswith(".py"):
            return f"load {name} with --plugin, and use the name that its hook returns as the spec"
        if Path(head).suffix and os.path.exists(head):
            return f"write NAME:{head}, where NAME is one of {known_names}"
        message = f"{name!r} is none of the {KINDS[base].replace('_', ' ')}: {known_names}"
        # Loading the other kinds also reports a class that was returned from the wrong hook.
        for other_base, kind in KINDS.items():
            if name.lower() in self.get_classes(other_base):
                message += f"; it is one of the {kind.replace('_', ' ')}"
        for plugin_name, error in self.load_errors.items():
            message += f"; the plugin {plugin_name} failed to load: {error}"
        return message

    def _register_module(self, name: str, load_module: Callable[[], object]) -> None:
        with self._handle_load_errors(name):
            module = load_module()
            if self._manager.is_registered(module):
                return
            try:
                self._manager.register(module, name)
                self._manager.check_pending()
            except pluggy.PluginValidationError as error:
                self._manager.unregister(module)
                reason = " ".join(str(error).partition(" in plugin <")[0].split())
                hook_names = ", ".join(f"si2ca_{kind}()" for kind in KINDS.values())
                raise BadInput(f"{reason}; the hooks are {hook_names}") from None
            if not self._manager.get_hookcallers(module):
                raise BadInput("the module has no function decorated with @hookimpl")

    @contextmanager
    def _handle_load_errors(self, name: str) -> Iterator[None]:
        """Raise the error of a plugin file. Only record the error of an installed package."""
        try:
            yield
        except (Exception, SystemExit) as error:
            message = format_exception(error)
            if Path(name) in self.plugin_files:
                frames = traceback.extract_tb(error.__traceback__)
                lines = [f":{frame.lineno}" for frame in frames if frame.filename == name]
                raise BadInput(f"{name}{lines[-1] if lines else ''}: {message}") from error
            self.load_errors[name] = message


def is_third_party(cls: type) -> bool:
    """Return whether `cls` is defined outside the `si2ca` package."""
    return not cls.__module__.startswith("si2ca.")


@cache
def _get_entry_points() -> tuple[Any, ...]:
    return tuple(entry_points(group="si2ca"))


def load_plugin_file(path: Path) -> ModuleType:
    """Import a plugin file. It is imported again only if its contents have changed."""
    if not path.is_file():
        raise BadInput("no such file; --plugin takes a Python file")
    name = f"si2ca_plugin_{compute_hash(str(path), path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise BadInput("a plugin file's name must end in .py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
