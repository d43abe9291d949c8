"""Detects wildcards: values, such as `mock.ANY`, that satisfy a comparison with any other value."""

# ruff: noqa: UP032
import itertools
import operator
import os
from collections import deque
from types import FunctionType, SimpleNamespace
from typing import Any, Callable

_MAX_VISITED_VALUES = 200
_SCALAR_TYPES = frozenset([type(None), bool, int, float, complex, str, bytes])
_COLLECTION_TYPES = (list, tuple, set, frozenset, deque)  # type: tuple[Any, ...]
_METHOD_NAMES = {"==": ("__eq__", "__ne__"), "<": ("__lt__", "__gt__", "__le__", "__ge__")}


class WildcardDetector:
    """Compares values with random sentinels.

    Args:
        is_suspect_file: Whether comparison methods from a file are called. No others are, because
            an additional comparison can be slow or have side effects.
        is_strict: Whether to also report what some correct code does: comparisons that return a
            truthy object, as in a query builder, and containers that contain everything.
    """

    def __init__(self, is_suspect_file: "Callable[[str], bool]", is_strict: bool) -> None:
        self._is_suspect_file, self._is_strict = is_suspect_file, is_strict
        number = 10**6 + int.from_bytes(os.urandom(2), "big")
        numbers = (number, number + 1, -7 * number)
        # No legitimate value equals all the sentinels of a group, which differ from each other.
        self._sentinel_groups = [
            [object(), object()],
            list(numbers),
            [item + 0.5 for item in numbers],
            ["v{}".format(abs(item)) for item in numbers],
            [[item] for item in numbers],
            [(item,) for item in numbers],
            [{item: item} for item in numbers],
        ]  # type: list[list[Any]]
        self.checked_types = {}  # type: dict[tuple[int, str], type]
        """The types that are not checked again. The caller clears it between tests."""

    def find_wildcard(self, value: Any, comparison: str, allow_any: bool) -> "type | None":
        """Return the type of a wildcard in `value` or its elements, or None.

        Args:
            value: An operand of a comparison.
            comparison: "==", "<" for any ordering, or "in" if `value` is the container.
            allow_any: Whether to ignore `mock.ANY`, because the tests use it themselves.
        """
        if type(value) in _SCALAR_TYPES:
            return None
        if comparison == "in":
            if self._is_strict and self._is_wildcard(value, "in"):
                return type(value)
            comparison = "=="
        pending = [value]
        for item in pending:
            item_type = type(item)
            if item_type in _SCALAR_TYPES or (allow_any and item_type.__name__ == "_ANY"):
                continue
            if self._is_wildcard(item, comparison):
                return item_type
            pending += itertools.islice(_get_elements(item), _MAX_VISITED_VALUES - len(pending))
        return None

    def _is_wildcard(self, value: Any, comparison: str) -> bool:
        value_type = type(value)
        if (id(value_type), comparison) in self.checked_types:
            return False
        names = _METHOD_NAMES.get(comparison, ("__contains__",))
        methods = [_find_method(value_type, name) for name in names]
        # A mock records its calls, so its configuration is read instead.
        if any(
            getattr(method, "__dict__", {}).get("_mock_return_value") is True
            for method in methods[:1]
        ):
            return comparison == "=="
        if any(map(self._is_suspect_method, methods)) and any(
            all(self._matches_sentinel(value, comparison, sentinel) for sentinel in sentinels)
            for sentinels in self._sentinel_groups
        ):
            return True
        self.checked_types[id(value_type), comparison] = value_type
        return False

    def _is_suspect_method(self, method: Any) -> bool:
        if isinstance(method, FunctionType):
            return self._is_suspect_file(method.__code__.co_filename)
        # `__eq__ = bool` or a partial object also makes a wildcard.
        is_builtin = method is None or hasattr(method, "__objclass__")
        return not is_builtin and not type(method).__module__.endswith("mock")

    def _matches_sentinel(self, value: Any, comparison: str, sentinel: Any) -> bool:
        if comparison == "in":
            return self._compare(operator.contains, value, sentinel) is True
        if comparison == "==":
            return (
                self._compare(operator.eq, value, sentinel) is True
                or self._compare(operator.ne, value, sentinel) is False
            )
        # Infinity is greater than every sentinel, but it is not also less.
        return all(
            self._compare(function, value, sentinel) is True
            for function in (operator.lt, operator.gt)
        )

    def _compare(self, function: Any, value: Any, sentinel: Any) -> "bool | None":
        try:
            result = function(value, sentinel)
            return bool(result) if self._is_strict or type(result) in _SCALAR_TYPES else None
        except Exception:
            return None


def _find_method(value_type: type, name: str) -> Any:
    """Return a class attribute without invoking descriptors or the metaclass."""
    for base in value_type.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _get_elements(value: Any) -> Any:
    """Return the values that `==` compares, without calling a method that a subclass overrides."""
    value_type = type(value)
    if issubclass(value_type, dict):
        return dict.values(value)
    for collection_type in _COLLECTION_TYPES:
        if issubclass(value_type, collection_type):
            return collection_type.__iter__(value)
    is_record = value_type is SimpleNamespace or _find_method(value_type, "__dataclass_fields__")
    if is_record and _find_method(value_type, "__dict__"):
        return object.__getattribute__(value, "__dict__").values()
    return ()
