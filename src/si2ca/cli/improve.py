"""The terminal output of `si2ca improve`."""

from si2ca.cli.evaluate import print_result as print_eval_result
from si2ca.cli.output import format_difference, print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.improve import ImproveOptions, ImproveResult, improve


def print_result(result: ImproveResult) -> None:
    gain_header = f">gain on {result.validation_tasks} validation tasks ({result.confidence:.0%})"
    print_table(
        [">round", "strategy", "judge", ">examples", gain_header, "student"],
        [
            [
                round_.number,
                round_.strategy or "",
                round_.judge or "",
                round_.examples,
                format_difference(round_.gain) if round_.gain else "",
                "kept" if round_.kept else "not kept" if round_.student else "nothing to train on",
            ]
            for round_ in result.rounds
        ],
    )
    if result.heldout:
        print_eval_result(result.heldout)
    print_line(f"The best model so far: {result.model}")
    if result.stopped:
        print_line(f"Stopped: {result.stopped}")
        print_line("Run the same command to resume.")


command = CliCommand(improve, ImproveOptions, print_result, positional_names=("file",))
