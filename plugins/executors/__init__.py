"""The built-in executors."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_executors() -> dict[str, type[Plugin]]:
    from si2ca._plugins.executors.docker import DockerExecutor
    from si2ca._plugins.executors.subprocess import SubprocessExecutor

    return {"subprocess": SubprocessExecutor, "docker": DockerExecutor}
