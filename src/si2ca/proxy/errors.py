"""Converts failures to the HTTP errors that an agent's client library expects."""

from si2ca.core.errors import (
    BudgetExceededError,
    ContextOverflow,
    RunStoppedError,
    Si2caError,
    format_exception,
)
from si2ca.core.events import emit_event
from si2ca.core.serving.access import HttpError
from si2ca.core.text.redaction import redact_secrets

CONTEXT_OVERFLOW_CODE = "context_length_exceeded"


def convert_policy_error(error: Si2caError) -> HttpError:
    """Return the response to a failure of the policy's server, or to an exhausted budget."""
    message, status = redact_secrets(str(error)), error.http_status or 0
    if isinstance(error, ContextOverflow):
        # Agents recognize this error by OpenAI's or by Anthropic's wording.
        prefix = "prompt is too long: This model's maximum context length is exceeded"
        return HttpError(400, f"{prefix}. {message}", CONTEXT_OVERFLOW_CODE)
    emit_event("request_failed", message=f"a request failed: {message}")
    if isinstance(error, RunStoppedError):
        return HttpError(402, message, "insufficient_quota")
    # A 401, 403 or 404 concerns the proxy's key or model name, and not the agent's.
    is_forwarded = status in (400, 408, 413, 422, 429) or status >= 500
    return HttpError(status if is_forwarded else 502, message)


def convert_internal_error(error: Exception) -> HttpError:
    """Return the response to a failure of a strategy or a judge. Its text goes only to the log."""
    if isinstance(error, BudgetExceededError):
        return convert_policy_error(error)
    emit_event("request_failed", message=f"a request failed: {format_exception(error)}")
    return HttpError(500, "the strategy or the judge failed; see the proxy's log")
