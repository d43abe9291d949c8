"""Derives the arguments and flags of a Typer command from the fields of an options model."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_origin

import typer
from pydantic.fields import FieldInfo

from si2ca.cli.progress import show_progress
from si2ca.core.errors import RunStoppedError
from si2ca.core.runs.options import Options, Result

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class CliCommand(Generic[R]):
    """Connects a function of `si2ca.commands` to the command line."""

    function: Callable[..., R]
    options_class: type[Options]
    print_result: Callable[[R], None]
    positional_names: tuple[str, ...] = ("tasks",)
    """The options that are positional arguments, in order."""
    should_print: Callable[[], bool] = field(default=lambda: True, kw_only=True)
    """Whether this process prints the result. Only one does in distributed training."""

    def build_callback(self) -> Callable[..., Any]:
        """Return the function that Typer calls. It passes strings, which the options validate."""

        def run_command(json: bool, **values: Any) -> int:
            options = {name: value for name, value in values.items() if value not in (None, [])}
            try:
                # Only the result goes to stdout, even if a plugin or a library prints.
                with redirect_stdout(sys.stderr), show_progress():
                    result = self.function(**options)
            except KeyboardInterrupt:
                raise RunStoppedError("interrupted; run the same command to resume") from None
            if not self.should_print():
                return 0
            if json:
                print(result.model_dump_json())
            else:
                self.print_result(result)
            return 0 if result.complete else 1

        parameters = self._build_parameters()
        vars(run_command)["__signature__"] = inspect.Signature(parameters)
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    def _build_parameters(self) -> list[inspect.Parameter]:
        fields = self.options_class.model_fields
        config_flag = typer.Option(None, metavar="FILE", help="A TOML file of these options.")
        json_flag = typer.Option(False, "--json", help="Print the result as one JSON object.")
        return [
            *(_build_argument(name, fields[name]) for name in self.positional_names),
            *(
                _build_flag(name, field_info)
                for name, field_info in fields.items()
                if name not in self.positional_names and not is_toml_table(field_info)
            ),
            _build_parameter("config", str | None, config_flag),
            _build_parameter("json", bool, json_flag),
        ]


def is_toml_table(field_info: FieldInfo) -> bool:
    """Return whether an option is a mapping, which has no command-line flag."""
    return get_origin(field_info.annotation) is dict


def _build_argument(name: str, field_info: FieldInfo) -> inspect.Parameter:
    argument = typer.Argument(None, metavar=name.upper(), help=_format_help(field_info))
    return _build_parameter(name, _get_string_annotation(field_info), argument)


def _build_flag(name: str, field_info: FieldInfo) -> inspect.Parameter:
    flag, help_text = name.replace("_", "-"), _format_help(field_info)
    if field_info.annotation is bool:
        option = typer.Option(None, f"--{flag}/--no-{flag}", help=help_text)
        return _build_parameter(name, bool | None, option)
    option = typer.Option(None, f"--{flag}", metavar=_get_metavar(field_info), help=help_text)
    return _build_parameter(name, _get_string_annotation(field_info), option)


def _format_help(field_info: FieldInfo) -> str:
    description = field_info.description or ""
    if field_info.is_required() or field_info.annotation is bool:
        return description
    default = field_info.get_default(call_default_factory=True)
    return description if default in (None, (), "") else f"{description}  [default: {default}]"


def _get_string_annotation(field_info: FieldInfo) -> object:
    return list[str] | None if get_origin(field_info.annotation) is tuple else str | None


def _get_metavar(field_info: FieldInfo) -> str:
    annotation = str(field_info.annotation)
    if "Literal" in annotation:
        return "|".join(re.findall(r"'([^']+)'", annotation))
    metavars = {"Path": "PATH", "int": "N", "float": "X"}
    return next((metavars[name] for name in metavars if name in annotation), "TEXT")


def _build_parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
