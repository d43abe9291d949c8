"""The built-in task sources."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_task_sources() -> dict[str, type[Plugin]]:
    from si2ca._plugins.tasks.contests import Contests
    from si2ca._plugins.tasks.harbor import Harbor
    from si2ca._plugins.tasks.mbpp import Mbpp
    from si2ca._plugins.tasks.starter import Starter
    from si2ca._plugins.tasks.swe import Swe

    return {"starter": Starter, "mbpp": Mbpp, "contests": Contests, "swe": Swe, "harbor": Harbor}
