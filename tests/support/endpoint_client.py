"""Functions and fixtures for testing the LiteLLM model against a scripted loopback server."""

import asyncio

import pytest

from si2ca import Message, Request
from si2ca._plugins.models.litellm import LiteLLMModel, load_balancer

DIRECT_MODEL, TRANSLATED_MODEL = "openai/scripted", "lm_studio/scripted"
parametrize_routes = pytest.mark.parametrize(
    "name", [DIRECT_MODEL, TRANSLATED_MODEL, "deepseek/scripted"]
)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(load_balancer, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for provider in ("DEEPSEEK", "ANTHROPIC"):
        monkeypatch.setenv(f"{provider}_API_KEY", "a-key-for-tests")


def make_user_message(text):
    return Message(role="user", content=text)


def make_request(*messages, **fields):
    return Request(
        **{"messages": messages or (make_user_message("hello"),), "max_tokens": 64} | fields
    )


def run_with_model(url, action, name=DIRECT_MODEL, **options):
    """Create a model for `url`, return `await action(model)`, and close the model."""

    async def main():
        model = LiteLLMModel(name=name, api_base=url, **options)
        try:
            return await action(model)
        finally:
            await model.close()

    return asyncio.run(main())


def generate_replies(server, request=None, draws=range(1), **options):
    return run_with_model(
        server.url, lambda model: model.generate(request or make_request(), draws), **options
    )
