"""The terminal output of `si2ca doctor`."""

from si2ca.cli.output import print_cost_table, print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.doctor import DoctorOptions, DoctorResult, doctor
from si2ca.core.interfaces.usage import Usage


def print_result(result: DoctorResult) -> None:
    print_table(
        ["component", "check", "status", "finding"],
        [[check.part, check.name, check.status, check.finding] for check in result.checks],
    )
    for check in result.checks:
        if check.advice:
            print_line(f"{check.part}, {check.name}: {check.advice}")
    if estimate := result.estimate:
        print_line(f"\nEstimate for {estimate.tasks:,} tasks, from {estimate.episodes} episodes:")
        print_cost_table(estimate.cost | {"total": sum(estimate.cost.values(), Usage())})
        print_line(f"Range over the pilot episodes: {estimate.low:,} to {estimate.high:,} tokens.")
    elif result.complete and all(check.part != "run" for check in result.checks):
        print_line("To estimate a run's tokens, pass its tasks: si2ca doctor TASKS --model MODEL")
    if not result.complete:
        print_line("A run would fail: see the checks marked failed.")


command = CliCommand(doctor, DoctorOptions, print_result)
