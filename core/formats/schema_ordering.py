"""Reorders rows for loaders that infer the column types from the start of a file."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

_TypesByPath = defaultdict[tuple[str, ...], set[object]]


def order_for_schema_inference(rows: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows that introduce a field or type first, and otherwise preserve the order."""
    types_by_path: _TypesByPath = defaultdict(set)
    deferred_count = 0
    with tempfile.TemporaryFile() as deferred_file:
        for row in rows:
            if _record_types(row, (), types_by_path):
                yield row
            else:
                pickle.dump(row, deferred_file)
                deferred_count += 1
        deferred_file.seek(0)
        yield from (pickle.load(deferred_file) for _ in range(deferred_count))


def _record_types(value: Any, path: tuple[str, ...], types_by_path: _TypesByPath) -> bool:
    """Add the types in `value` to `types_by_path`, and return whether any of them is new."""
    known_types = types_by_path[path]
    # `datasets` stores a field with mixed types as JSON, which accepts any further type.
    if value is None or len(known_types - {int}) > 1:
        return False
    value_type = frozenset(value) if isinstance(value, dict) else type(value)
    is_new = [value_type not in known_types]
    known_types.add(value_type)
    if isinstance(value, dict):
        is_new += (
            _record_types(field, (*path, name), types_by_path) for name, field in value.items()
        )
    elif isinstance(value, list):
        is_new += (_record_types(item, (*path, "[]"), types_by_path) for item in value)
    return any(is_new)
