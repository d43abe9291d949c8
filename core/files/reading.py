"""Reads records from JSON Lines, JSON (both optionally gzipped) and Parquet files."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic_core import from_json

from si2ca.core.errors import BadInput, format_validation_error

M = TypeVar("M", bound=BaseModel)

MAX_TEXT_BYTES = 512 << 20
"""The maximum size of one JSON document: a line of JSON Lines, or a whole JSON file."""

# A document is refused if its estimated size as Python objects exceeds both of these limits.
_MIN_PARSED_BYTES_LIMIT = 320 << 20
_MAX_EXPANSION_FACTOR = 8
_CONTAINER_BYTES, _ITEM_BYTES = 64, 48
_CHUNK_BYTES = 1 << 20
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"


def _convert_integral_float(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


TaskId = Annotated[str, BeforeValidator(_convert_integral_float)]
"""An id that may be a number. pandas writes 17 as 17.0 if the column has a missing value."""

JsonText = BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)
"""A validator for a list or object field that some files store as a JSON string."""


@dataclass(frozen=True, slots=True)
class Row:
    """One record and its location in a file."""

    location: str
    """The path and the line, item or row number, for error messages."""
    fields: dict[str, Any]
    """The record, with lowercase keys, and with None for NaN (the missing value of pandas)."""

    def parse_as(self, model: type[M]) -> M:
        """Validate the record as `model`, or raise `BadInput` with the record's location."""
        try:
            return model.model_validate(self.fields)
        except ValidationError as error:
            raise self.make_error(format_validation_error(error)) from None

    def register_id(self, task_id: str, location_by_id: dict[str, str]) -> None:
        """Add this record to `location_by_id`, or raise `BadInput` if `task_id` is a duplicate."""
        if task_id in location_by_id:
            raise self.make_error(
                f"the id {task_id!r} is already used at {location_by_id[task_id]}"
            )
        location_by_id[task_id] = self.location

    def make_error(self, reason: str) -> BadInput:
        """Return an error whose message starts with this record's location."""
        return BadInput(f"{self.location}: {reason}")


def read_rows(path: str | Path) -> Iterator[Row]:
    """Stream the records of a file. The format is detected from the contents, not the suffix."""
    try:
        with Path(path).expanduser().open("rb") as file:
            magic = file.peek(4)[:4]
            if magic == _PARQUET_MAGIC:
                records = _read_parquet_records(path, file)
            elif magic.startswith(_GZIP_MAGIC):
                records = _read_json_records(path, cast(IO[bytes], gzip.open(file)))  # noqa: SIM115
            else:
                records = _read_json_records(path, file)
            for location, record in records:
                yield from _expand_record(location, record)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_nonempty_rows(path: str | Path, record_kind: str) -> Iterator[Row]:
    """Like `read_rows`, but raise a `BadInput` that names `record_kind` if the file is empty."""
    row = None
    for row in read_rows(path):
        yield row
    if row is None:
        raise BadInput(f"{path}: contains no {record_kind}")


def _expand_record(location: str, record: Any) -> list[Row]:
    """Return one row, or one per value of an object keyed by id, like SWE-bench's `preds.json`."""
    if not isinstance(record, dict):
        raise BadInput(f"{location}: expected an object, found {type(record).__name__}")
    if record and all(
        isinstance(value, dict) and key in value.values() for key, value in record.items()
    ):
        return [_make_row(f"{location}: {key}", value) for key, value in record.items()]
    return [_make_row(location, record)]


def _make_row(location: str, record: dict[str, Any]) -> Row:
    fields = {
        key.strip().lower(): value if value == value else None for key, value in record.items()
    }
    if len(fields) < len(record):
        raise BadInput(f"{location}: two field names differ only in letter case")
    return Row(location, fields)


def _read_json_records(path: str | Path, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    is_first_record = True
    for line_number, raw_line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), b""), 1):
        line = raw_line.removeprefix(codecs.BOM_UTF8)
        stripped = line.strip()
        if not stripped:
            continue
        if is_first_record and (stripped.startswith(b"[") or stripped.endswith((b"{", b"[", b","))):
            document = _parse_json(path, line_number, _read_document(line, file))
            records = document if isinstance(document, list) else [document]
            for item_number, record in enumerate(records, 1):
                yield f"{path}: item {item_number}", record
            return
        is_first_record = False
        yield f"{path}:{line_number}", _parse_json(path, line_number, line.rstrip(b"\r\n"))


def _read_document(first_line: bytes, file: IO[bytes]) -> bytes:
    """Read the rest of `file` in chunks, because `read(size)` allocates `size` bytes at once."""
    chunks, size = [first_line], len(first_line)
    while size <= MAX_TEXT_BYTES and (chunk := file.read(_CHUNK_BYTES)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def _has_too_many_values(text: bytes) -> bool:
    """Return whether parsing would take far more memory than real data of this size does."""
    max_bytes = max(_MIN_PARSED_BYTES_LIMIT, _MAX_EXPANSION_FACTOR * len(text))
    if len(text) * _CONTAINER_BYTES <= max_bytes or _estimate_parsed_bytes(text) <= max_bytes:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    parsed_bytes = quote_count = 0
    for start in range(0, len(text), _CHUNK_BYTES):
        parts = text[start : start + _CHUNK_BYTES].split(b'"')
        parsed_bytes += _estimate_parsed_bytes(b"".join(parts[quote_count % 2 :: 2]))
        quote_count += len(parts) - 1
    return parsed_bytes > max_bytes


def _estimate_parsed_bytes(text: bytes) -> int:
    container_count = text.count(b"{") + text.count(b"[")
    return _CONTAINER_BYTES * container_count + _ITEM_BYTES * (text.count(b",") + text.count(b":"))


def _parse_json(path: str | Path, line_number: int, text: bytes) -> Any:
    if len(text) > MAX_TEXT_BYTES:
        raise BadInput(
            f"{path}:{line_number}: over {MAX_TEXT_BYTES >> 20} MiB; use shorter JSON Lines"
        )
    # The parser aborts the process if it runs out of memory.
    if _has_too_many_values(text):
        raise BadInput(f"{path}:{line_number}: too many JSON values; use shorter JSON Lines")
    try:
        return from_json(text)
    except ValueError as error:
        reason = str(error)
        if line_match := re.search(r"line (\d+) ", reason):
            line_number += int(line_match[1]) - 1
            reason = reason.replace(line_match[0], "")
        if reason.startswith("trailing characters"):
            reason += "; put each record on a separate line"
        raise BadInput(f"{path}:{line_number}: not JSON in UTF-8: {reason}") from None


def _read_parquet_records(path: str | Path, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=32)
        records = (record for batch in batches for record in batch.to_pylist())
        for row_number, record in enumerate(records, 1):
            yield f"{path}: row {row_number}", record
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise BadInput(f"{path}: not a readable Parquet file: {error}") from None
