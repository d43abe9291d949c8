"""Saves the progress of `tasks build`, so that an interrupted build resumes."""

import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from si2ca.core.errors import BadInput
from si2ca.core.store import Store
from si2ca.core.values import compute_hash

T = TypeVar("T")


class BuildCheckpoint:
    """Stores the result of each step under the hash of its inputs and of the build's settings."""

    def __init__(self, store: Store, settings_hash: str) -> None:
        self._store, self._settings_hash = store, settings_hash

    async def load_or_compute(
        self, inputs: tuple[str, ...], adapter: TypeAdapter[T], compute: Callable[[], Awaitable[T]]
    ) -> T:
        """Return the stored result for `inputs`, or call `compute` and store its result."""
        key = compute_hash(self._settings_hash, inputs)
        if (record := self._store.get_record(key)) is not None:
            return adapter.validate_json(record)
        result = await compute()
        self._store.put_records({key: adapter.dump_json(result).decode()})
        return result


@contextmanager
def open_checkpoint(output_path: Path, settings_hash: str) -> Iterator[BuildCheckpoint]:
    """Open the checkpoint beside `output_path`. It outlives only an interrupted build."""
    path = output_path.expanduser().absolute()
    is_stream = path.exists() and not path.is_file()
    directory = (
        Path(tempfile.mkdtemp()) if is_stream else path.with_name(f".{path.name}.checkpoint")
    )
    store = Store(directory, write=True)
    is_resumable = not is_stream
    try:
        with store:
            yield BuildCheckpoint(store, settings_hash)
        is_resumable = False
    except BadInput:
        # The user may now fix the environment, which the stored rejections would not reflect.
        is_resumable = False
        raise
    finally:
        if not is_resumable:
            shutil.rmtree(directory)
