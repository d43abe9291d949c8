"""The `local` model: in-process inference with transformers."""

from si2ca._plugins.models.local.model import LocalModel

__all__ = ["LocalModel"]
