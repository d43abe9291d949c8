"""The built-in strategies."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_strategies() -> dict[str, type[Plugin]]:
    from si2ca._plugins.strategies.constant import Full, Standard
    from si2ca._plugins.strategies.disagreement import Disagreement
    from si2ca._plugins.strategies.rules import Rules
    from si2ca._plugins.strategies.window import Window

    return {
        "standard": Standard,
        "full": Full,
        "window": Window,
        "rules": Rules,
        "disagreement": Disagreement,
    }
