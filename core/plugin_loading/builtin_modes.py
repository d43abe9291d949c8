"""Registers the modes that tasks implement. They are in core, since tasks name them as defaults."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.scaffold import Scaffold


class AnswerScaffold(Scaffold):
    """One reply with the complete code."""

    base_mode = "answer"


class RepairScaffold(Scaffold):
    """Replies with the complete code, revised after each failed public example."""

    base_mode = "repair"


class ShellScaffold(Scaffold):
    """Shell commands in a workspace, until the policy submits."""


@hookimpl
def si2ca_modes() -> dict[str, type[Scaffold]]:
    return {"answer": AnswerScaffold, "repair": RepairScaffold, "shell": ShellScaffold}
