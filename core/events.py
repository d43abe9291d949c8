"""Structured events. They go only to registered listeners, so the library prints nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from si2ca.core.text.redaction import redact_secrets

Listener = Callable[[str, dict[str, Any]], object]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("si2ca_listeners", default=())


def emit_event(event: str, **fields: Any) -> None:
    """Call every listener. The CLI displays `progress` and any event with a `message` field."""
    for listener in _listeners.get():
        listener(event, fields)


def report_progress(stage: str, done: int, total: int | None) -> None:
    """Emit a `progress` event: `done` of `total` items of `stage` are complete."""
    emit_event("progress", stage=stage, done=done, total=total)


@contextmanager
def add_listener(listener: Listener) -> Iterator[None]:
    """Send the events that are emitted inside the `with` block to `listener`."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the events of the `with` block, except `progress`, to a JSON Lines file."""
    import structlog

    with path.open("a", encoding="utf-8") as file:
        logger = structlog.wrap_logger(
            structlog.WriteLogger(file),
            wrapper_class=structlog.BoundLogger,
            processors=[
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.JSONRenderer(),
            ],
        ).bind()

        def write_event(event: str, fields: dict[str, Any]) -> None:
            if "message" in fields:
                fields = fields | {"message": redact_secrets(fields["message"])}
            if event != "progress":
                logger.msg(event, **fields)

        with add_listener(write_event):
            yield
