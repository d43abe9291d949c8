"""The command line. It only parses arguments and prints the results of `si2ca.commands`."""

import gc
import importlib
import sys
from types import ModuleType

import typer

from si2ca.core.errors import BadInput, Si2caError
from si2ca.core.text.redaction import redact_secrets, replace_control_characters

COMMANDS = {
    "search": "Find the best branching strategy, and write it to best.toml.",
    "curate": "Generate trajectories with one strategy.",
    "verify": "Grade existing solutions or patches.",
    "compete": "Rank teacher models, and build a curriculum from their solutions.",
    "export": "Export runs as training data.",
    "import": "Import external trajectories into a run directory.",
    "train": "Train a student with SFT or GRPO.",
    "eval": "Measure a model's pass@k on held-out tasks.",
    "improve": "Search, curate, train and evaluate, in rounds.",
    "report": "Write an HTML report of one or more runs.",
    "tasks check": "Flag the tasks that have unreliable tests.",
    "tasks build": "Generate tasks from MBPP, CodeContests or a Python repository.",
    "screen": "Rank strategies on logs of the `full` strategy, without calling a model.",
    "serve proxy": "Give an external agent self-judgement, and record its episodes.",
    "serve sandbox": "Run and grade code for verl, slime or any HTTP client.",
    "plugins": "List the installed plugins.",
    "doctor": "Test a model and an executor, and estimate the cost of a run.",
}
"""Each command's summary. Its module in this package is imported only when the command runs."""

_MODULES = {
    "eval": "evaluate",
    "import": "import_runs",
    "serve proxy": "serve_proxy",
    "serve sandbox": "serve_sandbox",
    "tasks build": "build_tasks",
    "tasks check": "check_tasks",
}
"""Module names that differ from the command's name."""
_GROUPS = {"tasks": "Check or build tasks.", "serve": "Run an HTTP server."}
_EXIT_INCOMPLETE, _EXIT_BAD_INPUT = 1, 2


def main() -> None:
    """Run the command in `sys.argv`, and exit with 0 (done), 1 (incomplete) or 2 (bad input)."""
    # Garbage collection during imports and at exit would take 20% of a short command's run time.
    gc.set_threshold(50_000)
    exit_status = run_command_line(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_status)


def run_command_line(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    if arguments == ["--version"]:
        print("si2ca", importlib.import_module("importlib.metadata").version("si2ca"))
        return 0
    try:
        app = _build_app(arguments)
        exit_status = app(arguments or ["--help"], prog_name="si2ca", standalone_mode=False)
    except typer.TyperException as error:
        return _report_error(error.format_message(), _EXIT_BAD_INPUT)
    except BadInput as error:
        return _report_error(str(error), _EXIT_BAD_INPUT)
    except (Si2caError, OSError) as error:
        return _report_error(str(error), _EXIT_INCOMPLETE)
    return int(exit_status or 0)


def import_command_module(name: str) -> ModuleType:
    """Import the module of `si2ca.cli` that defines the command `name`."""
    return importlib.import_module(f"si2ca.cli.{_MODULES.get(name, name)}")


def _build_app(arguments: list[str]) -> typer.Typer:
    app = _create_typer("Better training data for coding agents.")
    groups = {"": app} | {name: _create_typer(summary) for name, summary in _GROUPS.items()}
    for name, summary in COMMANDS.items():
        group, _, subcommand = name.rpartition(" ")
        callback = _reject_misplaced_command
        if name.split() == arguments[: len(name.split())]:
            module = import_command_module(name)
            callback = module.command.build_callback()
        groups[group].command(subcommand, help=summary)(callback)
    for name in _GROUPS:
        app.add_typer(groups[name], name=name)
    return app


def _create_typer(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _reject_misplaced_command() -> None:
    raise BadInput("put the command first, before any option")


def _report_error(message: str, exit_status: int) -> int:
    line = replace_control_characters(" ".join(redact_secrets(message).split()))
    print(f"si2ca: {line}", file=sys.stderr)
    return exit_status
