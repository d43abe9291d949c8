"""Imports LiteLLM without network access or console output, and resolves model names."""

import logging
import os
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic_core import from_json

from si2ca.core.errors import BadInput

_OFFLINE_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    # In any other mode, importing LiteLLM loads a .env file into the environment.
    "LITELLM_MODE": "PRODUCTION",
}
_MODEL_TABLE_PATH = "litellm/model_prices_and_context_window_backup.json"
_BASE_URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "hosted_vllm": ("HOSTED_VLLM_API_BASE",),
}


@cache
def import_litellm() -> Any:
    """Import, configure and return the `litellm` module. The first call takes several seconds."""
    for name, value in _OFFLINE_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import litellm

    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    if "LITELLM_LOG" not in os.environ:
        logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
    return litellm


class Route(NamedTuple):
    """The provider, URLs and metadata that a LiteLLM model name resolves to."""

    provider: str
    model: str
    base_urls: tuple[str, ...]
    """The URL of each replica; empty for the provider's default URL."""
    is_openai_compatible: bool
    """Whether the servers at `base_urls` accept the OpenAI format without translation."""
    model_info: dict[str, Any]
    """The model's entry in LiteLLM's table of prices and features; empty if it has none."""


def resolve_route(name: str, api_base: str | None) -> Route:
    """Resolve `name` offline. LiteLLM is not imported for a self-hosted server."""
    provider, _, model = name.partition("/")
    if provider not in _BASE_URL_VARIABLES or not model:
        model, provider = _get_model_and_provider(name)
    variables = _BASE_URL_VARIABLES.get(provider, ())
    configured_urls = api_base or next(filter(None, map(os.environ.get, variables)), "")
    base_urls = tuple(
        url.rstrip("/").removesuffix("/chat/completions") for url in configured_urls.split()
    )
    if provider == "hosted_vllm" and not base_urls:
        # Without a URL, LiteLLM would send the prompts to OpenAI.
        raise BadInput(f"{name}: specify the server's URL with --api-base")
    is_self_hosted = bool(variables) and any(
        urlsplit(url).hostname != "api.openai.com" for url in base_urls
    )
    # `litellm.get_model_info` would send network requests to some providers.
    table = _load_bundled_model_table() if is_self_hosted else import_litellm().model_cost
    rows = (table.get(key, {}) for key in (name, f"{provider}/{model}", model))
    provider_rows = (row for row in rows if row.get("litellm_provider", "").startswith(provider))
    return Route(provider, model, base_urls, is_self_hosted, next(provider_rows, {}))


def _get_model_and_provider(name: str) -> tuple[str, str]:
    litellm = import_litellm()
    try:
        model, provider, _, _ = litellm.get_llm_provider(name)
    except litellm.BadRequestError:
        raise BadInput(
            f"{name}: unknown LiteLLM provider or model: use openai/{name} with --api-base "
            f"for a server, PROVIDER/MODEL for a hosted API, or local:{name}"
        ) from None
    return model, provider


@cache
def _load_bundled_model_table() -> Any:
    return from_json(Path(str(distribution("litellm").locate_file(_MODEL_TABLE_PATH))).read_bytes())
