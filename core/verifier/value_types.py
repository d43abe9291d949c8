"""The types that are copied between the tests and the solution, by qualified name."""

from __future__ import annotations

import builtins
import ctypes
import importlib
from operator import is_
from typing import Any, Callable

PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str})
_SUPPORTED_DTYPE_KINDS = "biufcSU"
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_memcmp = ctypes.PyDLL(None).memcmp  # `PyDLL` holds the GIL, so no thread can resize a list.


def _make_getter(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _call_constructor(cls: Any, *arguments: Any) -> Any:
    return cls(*arguments)


def _build_from_items(cls: Any, *items: Any) -> Any:
    return cls(items)


def _get_string_field(value: Any) -> list[Any]:
    return [str(value)]


def _parse_dtype(name: str) -> Any:
    dtype = importlib.import_module("numpy").dtype(name)
    if dtype.kind not in _SUPPORTED_DTYPE_KINDS:
        raise TypeError(f"unsupported NumPy dtype: {name}")
    return dtype


_DATE_FIELDS = ("year", "month", "day")
_TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo")

# For each immutable type: a function that returns the fields of a value, and a function that
# rebuilds the value from its class and those fields.
VALUE_CONVERTERS: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "builtins.int": (lambda v: [hex(v)], lambda cls, digits: int(digits, 16)),
    "builtins.tuple": (list, _build_from_items),
    "builtins.frozenset": (list, _build_from_items),
    "builtins.bytes": (lambda v: [v.hex()], lambda cls, digits: bytes.fromhex(digits)),
    "builtins.complex": (_make_getter("real", "imag"), _call_constructor),
    "builtins.range": (_make_getter("start", "stop", "step"), _call_constructor),
    "builtins.slice": (_make_getter("start", "stop", "step"), _call_constructor),
    "builtins.ellipsis": (lambda v: [], lambda cls: ...),
    "builtins.NotImplementedType": (lambda v: [], lambda cls: NotImplemented),
    "builtins.dict_keys": (list, lambda cls, *keys: dict.fromkeys(keys).keys()),
    "builtins.dict_items": (list, lambda cls, *items: dict(items).items()),
    "fractions.Fraction": (_make_getter("numerator", "denominator"), _call_constructor),
    "decimal.Decimal": (_get_string_field, _call_constructor),
    "datetime.date": (_make_getter(*_DATE_FIELDS), _call_constructor),
    "datetime.time": (_make_getter(*_TIME_FIELDS), _call_constructor),
    "datetime.datetime": (_make_getter(*_DATE_FIELDS, *_TIME_FIELDS), _call_constructor),
    "datetime.timedelta": (_make_getter("days", "seconds", "microseconds"), _call_constructor),
    "datetime.timezone": (lambda v: list(v.__getinitargs__()), _call_constructor),
    "zoneinfo.ZoneInfo": (_make_getter("key"), _call_constructor),
    "pathlib.PosixPath": (_get_string_field, _call_constructor),
    "uuid.UUID": (_get_string_field, _call_constructor),
    "numpy.generic": (
        lambda v: [v.dtype.str, v.item()],
        lambda cls, dtype, item: _parse_dtype(dtype).type(item),
    ),
}


class ContainerAdapter:
    """The operations that copy and synchronize one mutable container type.

    Args:
        set_items: Replaces the contents of a container in place.
        get_items: Returns the contents of a container as a flat list.
        get_arguments: Returns the arguments for `create_empty`, such as a deque's `maxlen`.
        create_empty: Creates an empty container from its class and those arguments.
        boxes_items: Whether `get_items` creates new objects, which must be compared by value.
    """

    def __init__(
        self,
        set_items: Callable[[Any, list[Any]], None],
        get_items: Callable[[Any], list[Any]] = list,
        get_arguments: Callable[[Any], list[Any]] = lambda value: [],
        create_empty: Callable[..., Any] = _call_constructor,
        boxes_items: bool = False,
    ) -> None:
        self.set_items, self.get_items = set_items, get_items
        self.get_arguments, self.create_empty = get_arguments, create_empty
        self.boxes_items = boxes_items


def _fill_sequence(target: Any, items: list[Any]) -> None:
    while target and not hasattr(target, "clear"):
        target.pop()
    if target:
        target.clear()
    target.extend(items)


def _fill_set(target: Any, items: list[Any]) -> None:
    """Also try to preserve the iteration order, which depends on how the hash table was resized."""
    for make_iterable in (list, frozenset, dict.fromkeys):
        target.clear()
        target.update(make_iterable(items))
        if all(map(is_, target, items)):
            return


def _fill_mapping(target: Any, items: list[Any]) -> None:
    key_count = len(items) // 2
    target.clear()
    for key, value in zip(items[:key_count], items[key_count:]):
        target[key] = value


def _fill_array(target: Any, items: list[Any]) -> None:
    if target.flags.writeable:
        target.flat[:] = items


def _flatten_mapping(mapping: Any) -> list[Any]:
    return [*mapping, *mapping.values()]


def _create_array(cls: type, shape: tuple[int, ...], dtype: str) -> Any:
    return importlib.import_module("numpy").zeros(shape, _parse_dtype(dtype))


_MAPPING_ADAPTER = ContainerAdapter(_fill_mapping, _flatten_mapping)
CONTAINER_ADAPTERS = {
    "builtins.list": ContainerAdapter(_fill_sequence),
    "builtins.bytearray": ContainerAdapter(_fill_sequence),
    "builtins.set": ContainerAdapter(_fill_set),
    "builtins.dict": _MAPPING_ADAPTER,
    "collections.Counter": _MAPPING_ADAPTER,
    "collections.OrderedDict": _MAPPING_ADAPTER,
    "collections.defaultdict": ContainerAdapter(
        _fill_mapping, _flatten_mapping, _make_getter("default_factory")
    ),
    "collections.deque": ContainerAdapter(_fill_sequence, get_arguments=lambda v: [(), v.maxlen]),
    "array.array": ContainerAdapter(
        _fill_sequence, get_arguments=_make_getter("typecode"), boxes_items=True
    ),
    "numpy.ndarray": ContainerAdapter(
        _fill_array,
        lambda v: v.ravel().tolist(),
        lambda v: [v.shape, v.dtype.str],
        _create_array,
        boxes_items=True,
    ),
}


def has_same_items(first: list[Any], second: list[Any]) -> bool:
    """Return whether two lists hold identical objects, by comparing their arrays of pointers."""
    if len(first) != len(second):
        return False
    # In CPython, the array's address is the last but one field of a list.
    offset = list.__basicsize__ - 2 * _POINTER_BYTES
    arrays = [ctypes.c_void_p.from_address(id(items) + offset) for items in (first, second)]
    return not _memcmp(*arrays, ctypes.c_size_t(len(first) * _POINTER_BYTES))


def get_type_name(cls: type) -> str:
    """Return the top-level package and the name of `cls`, such as `collections.deque`."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def get_type_key(value: Any) -> str:
    """Return the key to look up for `value` in `VALUE_CONVERTERS` and `CONTAINER_ADAPTERS`."""
    name = get_type_name(type(value))
    if name.startswith("numpy.") and hasattr(value, "dtype"):
        if value.dtype.kind not in _SUPPORTED_DTYPE_KINDS:
            return ""
        if isinstance(value, importlib.import_module("numpy").generic):
            return "numpy.generic"
    return name


def get_shared_type(name: str) -> Any:
    """Return the class with this name if it is built in or listed in this module, else None."""
    module, _, attribute = name.partition(".")
    cls = None
    if module == "builtins":
        cls = getattr(builtins, attribute, None)
    elif name in VALUE_CONVERTERS or name in CONTAINER_ADAPTERS:
        cls = getattr(importlib.import_module(module), attribute)
    return cls if isinstance(cls, type) else None
