"""Generates `si2ca.commands.keyword_types` from the option models.

A type checker cannot derive `**options` from a pydantic model, so each command has a `TypedDict`.
For a new command, first add an empty `TypedDict` to that module, so that the command imports.
A test checks that the module is current.
"""

from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from si2ca.cli import COMMANDS, import_command_module

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "si2ca" / "commands" / "keyword_types.py"
HEADER = '''"""The keyword arguments of each command function, for type checkers and editors.

Generated from the option models by `python docs/make_keyword_types.py`. Do not edit.
Every key is optional, because `config` may set it. None means the same as omitting the key.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict
'''


def list_input_types(annotation: Any) -> list[str]:
    """Return the source text of each type, except None, that a field of this type accepts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is NoneType:
        return []
    if annotation is Path:
        return ["str", "Path"]
    if annotation in (Any, bool, float, int, str):
        return [annotation.__name__]
    if origin is Annotated:
        return list_input_types(arguments[0])
    if origin in (Union, UnionType):
        names = (name for argument in arguments for name in list_input_types(argument))
        return list(dict.fromkeys(names))
    if origin is Literal:
        values = ", ".join(repr(value).replace("'", '"') for value in arguments)
        return [f"Literal[{values}]"]
    if origin is dict:
        key_type, value_type = (" | ".join(list_input_types(argument)) for argument in arguments)
        return [f"dict[{key_type}, {value_type}]"]
    if origin is tuple and arguments[1:] == (...,):
        item_types = list_input_types(arguments[0])
        # `Options` also accepts a single string or path in place of a tuple.
        single_types = [name for name in item_types if name in ("str", "Path")]
        return [*single_types, f"Iterable[{' | '.join(item_types)}]"]
    raise TypeError(f"list_input_types does not support {annotation}; add a case for it")


def format_field_type(field: FieldInfo) -> str:
    annotation = field.annotation
    for item in field.metadata:
        # A validator such as `ACCEPTS_PATH` can declare a wider input type.
        if (
            isinstance(item, BeforeValidator)
            and item.json_schema_input_type is not PydanticUndefined
        ):
            annotation = item.json_schema_input_type
    return " | ".join([*list_input_types(annotation), "None"])


def generate_classes() -> Iterator[str]:
    for name in COMMANDS:
        command = import_command_module(name).command
        class_name = command.function.__name__.title().replace("_", "") + "Keywords"
        yield f"\n\nclass {class_name}(TypedDict, total=False):\n"
        yield "    config: str | Path | None\n"
        for field_name, field in command.options_class.model_fields.items():
            if field_name not in command.positional_names:
                yield f"    {field_name}: {format_field_type(field)}\n"


def generate_module() -> str:
    return HEADER + "".join(generate_classes())


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_module(), encoding="utf-8")
