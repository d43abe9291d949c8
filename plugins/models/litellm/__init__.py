"""The `litellm` model: hosted APIs and OpenAI-compatible servers."""

from si2ca._plugins.models.litellm.model import LiteLLMModel

__all__ = ["LiteLLMModel"]
