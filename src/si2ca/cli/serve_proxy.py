"""The terminal output of `si2ca serve proxy`."""

from si2ca.cli.output import print_cost_table, print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.serve_proxy import ProxyResult, serve_proxy
from si2ca.core.interfaces.usage import Usage
from si2ca.proxy.options import ProxyOptions


def print_result(result: ProxyResult) -> None:
    print_table(
        [">episodes", ">resolved", ">without a reward", ">errors"],
        [[result.episodes, result.resolved, result.ungraded, result.errors]],
    )
    print_cost_table(result.cost | {"total spent": sum(result.spent.values(), Usage())})
    print_line(f"Run directory: {result.out}")


command = CliCommand(serve_proxy, ProxyOptions, print_result, positional_names=())
