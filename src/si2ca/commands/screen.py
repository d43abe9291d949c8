"""`si2ca screen`: rank windows and rules on logs of the `full` strategy, without a model call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from pydantic import Field

from si2ca._search.results import ScreenedStrategy
from si2ca.commands.keyword_types import ScreenKeywords
from si2ca.core.errors import BadInput
from si2ca.core.runs.options import Options, Result


class ScreenOptions(Options):
    """The options of `si2ca screen`."""

    logs: tuple[Path, ...] = Field(
        (), description="Run directories with `full` episodes, or files of the released dataset."
    )
    top: int = Field(5, ge=1, description="How many windows, and how many rules, to list.")


class ScreenResult(Result):
    """The best windows and rules, best first."""

    proxy: str = "judge margin, not resolve rate"
    logs: tuple[Path, ...]
    episodes: int
    turns: int
    skipped: int
    """Episodes that did not branch at every turn, or that another judge scored."""
    windows: tuple[ScreenedStrategy, ...]
    rules: tuple[ScreenedStrategy, ...]
    papers_window: ScreenedStrategy | None
    """The window that the paper uses, for comparison."""


def screen(
    logs: str | Path | Sequence[str | Path] | None = None, **options: Unpack[ScreenKeywords]
) -> ScreenResult:
    """Rank windows and rules by the judge margin that they cover relative to their token cost.

    Args:
        logs: Run directories with `full` episodes, or files of the released dataset.
        **options: The fields of `ScreenOptions`, and `config`, a TOML file of them.

    Returns:
        The best windows and rules. The margin is only a proxy for the resolve rate.

    Raises:
        BadInput: An option is invalid, a log is malformed, or the logs contain no `full` turn at
            which the judge preferred a candidate.
    """
    # Imported here because it loads numpy, which `--help` does not need.
    from si2ca._search.screening.runner import screen_logs

    screen_options = ScreenOptions.load(logs=logs, **options)
    if not screen_options.logs:
        raise BadInput("logs: pass a run directory, or a file of the released dataset")
    summary = screen_logs(screen_options.logs, screen_options.top)
    return ScreenResult(
        logs=screen_options.logs,
        episodes=summary.episode_count,
        turns=summary.turn_count,
        skipped=summary.skipped_count,
        windows=summary.windows,
        rules=summary.rules,
        papers_window=summary.paper_window,
    )
