"""The terminal output of `si2ca train`."""

import shlex

from si2ca.cli.output import format_counts, print_flagged_counts, print_line, print_table
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.train import TrainOptions, TrainResult, train
from si2ca.core.interfaces.trainer import is_main_process


def print_result(result: TrainResult) -> None:
    if result.validation_curve:
        print_table(
            [">step", f">validation {result.metric}", ""],
            [
                [
                    int(point["step"]),
                    f"{point[result.metric]:.4f}",
                    "saved" * (point["step"] == result.best_step),
                ]
                for point in result.validation_curve
            ],
        )
    print_line(
        f"Trained {result.steps} steps on {result.examples} examples, "
        f"and validated on {result.validation_examples}."
    )
    for name, value in result.figures.items():
        formatted_value = f"{value:.1%}" if name.endswith("_share") else f"{value:,.10g}"
        print_line(f"  {name.replace('_', ' ')}: {formatted_value}")
    if result.dropped:
        print_line(f"Dropped: {format_counts(result.dropped)}")
    print_flagged_counts(result.flagged)
    print_line(f"Evaluate it with: si2ca eval HELD_OUT_TASKS --model {shlex.quote(result.model)}")


command = CliCommand(
    train,
    TrainOptions,
    print_result,
    positional_names=("trainer", "data"),
    should_print=is_main_process,
)
