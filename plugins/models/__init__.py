"""The built-in models."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_models() -> dict[str, type[Plugin]]:
    from si2ca._plugins.models.command import CommandModel
    from si2ca._plugins.models.litellm import LiteLLMModel
    from si2ca._plugins.models.local import LocalModel
    from si2ca._plugins.models.replay import ReplayModel

    return {
        "litellm": LiteLLMModel,
        "local": LocalModel,
        "command": CommandModel,
        "replay": ReplayModel,
    }
