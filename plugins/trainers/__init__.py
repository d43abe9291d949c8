"""The built-in trainers, based on TRL and PEFT."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_trainers() -> dict[str, type[Plugin]]:
    from si2ca._plugins.trainers.grpo import Grpo
    from si2ca._plugins.trainers.sft import Sft

    return {"sft": Sft, "grpo": Grpo}
