"""Shows progress and messages on stderr while a command runs."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from si2ca.core.events import add_listener
from si2ca.core.text.redaction import redact_secrets, replace_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

_PROGRESS_LINE_INTERVAL_SECONDS = 15
_MAX_REPEATED_MESSAGES = 5
_RATE_LIMITED_EVENTS = ("episode_error", "judge_unavailable")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a progress bar if stderr is a terminal, and otherwise print progress periodically."""
    with ExitStack() as stack, add_listener(_ProgressReporter(stack).handle_event):
        yield


class _ProgressReporter:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._event_counts: Counter[str] = Counter()
        self._stage = ""
        self._last_line_time = 0.0

    @cached_property
    def _bar(self) -> "Progress":
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task("")
        return self._stack.enter_context(bar)

    def handle_event(self, event: str, fields: dict[str, Any]) -> None:
        if event == "progress":
            self._update_progress(**fields)
        elif "message" in fields:
            self._event_counts[event] += 1
            if (
                event not in _RATE_LIMITED_EVENTS
                or self._event_counts[event] <= _MAX_REPEATED_MESSAGES
            ):
                message = replace_control_characters(redact_secrets(fields["message"]))
                print(message, file=sys.stderr)

    def _update_progress(self, stage: str, done: int, total: int | None) -> None:
        is_new_stage, self._stage = stage != self._stage, stage
        if sys.stderr.isatty():
            self._bar.update(self._bar.task_ids[0], description=stage, completed=done, total=total)
        elif (
            is_new_stage
            or done == total
            or time.monotonic() - self._last_line_time > _PROGRESS_LINE_INTERVAL_SECONDS
        ):
            self._last_line_time = time.monotonic()
            print(f"{stage}: {done}" + (f"/{total}" if total else ""), file=sys.stderr)
