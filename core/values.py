"""The base class of immutable data models, and the content hash used in cache keys."""

import hashlib
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


def compute_hash(*values: object) -> str:
    """Hash strings, numbers and nested tuples of them. The result is stable across processes."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @cached_property
    def digest(self) -> str:
        """The content hash. It excludes defaults, so adding a field keeps old hashes valid."""
        return compute_hash(self.model_dump_json(exclude_defaults=True))

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy in which the fields named in `changes` have new values."""
        return type(self)(
            **{name: getattr(self, name) for name in type(self).model_fields} | changes
        )

    def __copy__(self) -> Self:
        # pydantic also copies cached properties, so `model_copy` would return a stale `digest`.
        return self.replace()
