"""The terminal output of `si2ca serve sandbox`."""

from si2ca.cli.output import print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.serve_sandbox import SandboxServerResult, serve_sandbox
from si2ca.sandbox_server.options import SandboxServerOptions


def print_result(result: SandboxServerResult) -> None:
    print_table([">completed requests", ">rejected"], [[result.completed, result.rejected]])


command = CliCommand(serve_sandbox, SandboxServerOptions, print_result, positional_names=())
