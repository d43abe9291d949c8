"""Reads logs of the `full` strategy, and ranks windows and rules on their turns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from si2ca._search.evaluation.evaluator import LoggedTurn
from si2ca._search.evaluation.turn_features import extract_logged_turns
from si2ca._search.results import ScreenedStrategy
from si2ca._search.screening.ranking import get_simple_rules, get_window_rules, rank_rules
from si2ca._search.screening.turn_log import TurnLog
from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.interfaces.episode import Episode, Outcome
from si2ca.core.interfaces.plugin import get_spec_name
from si2ca.core.interfaces.strategy import Draft
from si2ca.core.store import FILE_NAME, Store

_PAPER_WINDOW_SPEC = "window:start=1,until_mutation=3"


class ScreeningSummary(NamedTuple):
    """The best windows and rules, best first, and the size of the logs that ranked them."""

    episode_count: int
    turn_count: int
    skipped_count: int
    windows: tuple[ScreenedStrategy, ...]
    rules: tuple[ScreenedStrategy, ...]
    paper_window: ScreenedStrategy | None


def screen_logs(paths: Sequence[Path], top_count: int) -> ScreeningSummary:
    """Rank windows and rules on the `full` episodes in `paths`.

    Args:
        paths: Run directories, or files or directories of trajectories.
        top_count: How many windows, and how many rules, to return.

    Raises:
        BadInput: A log is malformed, or the logs contain no `full` turn with a positive margin.
    """
    turns: list[LoggedTurn] = []
    interned_values: dict[Any, Any] = {}
    episode_count = skipped_count = 0
    for path in paths:
        for episode in _read_episodes(path.expanduser()):
            if episode is None:
                skipped_count += 1
            else:
                episode_count += 1
                for turn in extract_logged_turns(episode):
                    turns.append(_compact_turn(turn, interned_values))
            report_progress("screen", episode_count, None)
    log = TurnLog(turns)
    if not log.margins.any():
        reason = "the judge never preferred a candidate" if turns else "no episode of `full`"
        raise BadInput(f"{', '.join(map(str, paths))}: nothing to screen: {reason}")
    windows = get_window_rules()
    paper_window_rows = rank_rules(log, [(_PAPER_WINDOW_SPEC, windows[_PAPER_WINDOW_SPEC])])
    return ScreeningSummary(
        episode_count=episode_count,
        turn_count=len(turns),
        skipped_count=skipped_count,
        windows=tuple(rank_rules(log, windows.items())[:top_count]),
        rules=tuple(rank_rules(log, get_simple_rules().items())[:top_count]),
        paper_window=next(iter(paper_window_rows), None),
    )


def _read_episodes(path: Path) -> Iterator[Episode | None]:
    """Yield each episode in `path`, or None for an episode that cannot be screened."""
    from si2ca.core.formats.trajectory_reader import read_trajectories

    if (path / FILE_NAME).is_file():
        yield from _read_run_episodes(path)
        return
    for trajectory in read_trajectories([path]):
        if isinstance(trajectory, Episode):
            yield trajectory if _uses_full_strategy(trajectory.outcome) else None


def _read_run_episodes(run_directory: Path) -> Iterator[Episode | None]:
    """Read only the `full` arm with the most episodes, because judges use different scales."""
    with Store(run_directory) as store:
        episode_counts = Counter(
            outcome.arm for outcome in store.outcomes() if _uses_full_strategy(outcome)
        )
        selected_arms = [arm for arm, _ in episode_counts.most_common(1)]
        for outcome in store.outcomes():
            is_selected = outcome.is_final and outcome.arm in selected_arms
            yield store.episode(outcome) if is_selected else None


def _uses_full_strategy(outcome: Outcome) -> bool:
    return get_spec_name(outcome.arm.strategy) == "full"


def _compact_turn(turn: LoggedTurn, interned_values: dict[Any, Any]) -> LoggedTurn:
    """Remove all text and intern equal values. The released dataset has 600,000 turns."""
    draft = Draft(command=turn.draft.command and "", writes=turn.draft.writes)
    progress = turn.progress.replace(last_output=None)
    return turn._replace(
        progress=interned_values.setdefault(progress, progress),
        draft=interned_values.setdefault(draft, draft),
    )
