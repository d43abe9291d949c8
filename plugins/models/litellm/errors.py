"""Classifies failed requests and converts them to si2ca errors."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from si2ca.core.errors import (
    BadInput,
    ContextOverflow,
    InfrastructureError,
    RunStoppedError,
    Si2caError,
)
from si2ca.core.text.redaction import replace_control_characters

UNREACHABLE, TIMED_OUT, MALFORMED_RESPONSE, EMPTY_REPLY = -1, -2, -3, -4
"""Status codes for errors that have no HTTP status."""

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"maximum context length|context_length_exceeded|ContextWindowExceeded|maximum model length"
    r"|exceeds? (the )?(available |model's )?context (size|window|limit|length)"
    r"|longer than the model's context|(prompt|input) is too long|input length.* exceeds"
    r"|context length is only|max_tokens must be at least 1, got (-\d|0)"  # vLLM
    r"|input token count.{0,40} exceeds|exceeds the maximum number of tokens allowed"  # Gemini
    r"|maximum prompt length is|greater than the context length|exceeded model token limit"
    r"|context.window.exceed|reduce the length of the messages|input validation error.{0,80}<=",
    re.IGNORECASE,
)
_OUTPUT_LIMIT_PATTERN = re.compile(r"max_tokens or model output limit was reached")
_CONTEXT_SIZE_PATTERN = re.compile(r"context length (?:is|of) (?:only )?(\d+)")
_PROMPT_SIZE_PATTERN = re.compile(r"(\d+) (?:in the messages|input tokens|tokens from the input)")
_BAD_REQUEST_AS_500_PATTERN = re.compile(r"Only one completion choice|requires --jinja")
_NO_CREDIT_PATTERN = re.compile(r"insufficient_quota|credit balance is too low")
_CONFIGURATION_ERROR_PATTERN = re.compile(
    r"model\b.{0,120}(not found|not exist|not a valid)|(invalid|unknown) model|is pinned to"
    r"|max_(completion_)?tokens|tool.choice|tool.call.parser|support (tools|function)|--jinja",
    re.IGNORECASE,
)
_MAX_MESSAGE_CHARS = 400


class RequestError(Exception):
    """A failed request attempt. The caller must redact API keys from `text`."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] = {}) -> None:
        self.status = status
        self.text = replace_control_characters(" ".join(text.split()))
        self.is_request_specific = False
        """Set if a request with the same settings and another prompt has succeeded."""
        self.retry_after = _parse_retry_after(
            {name.lower(): value for name, value in headers.items()}
        )

    @property
    def is_context_overflow(self) -> bool:
        return self.status != 429 and bool(_CONTEXT_OVERFLOW_PATTERN.search(self.text))

    @property
    def is_output_limit(self) -> bool:
        """Whether generation reached `max_tokens`, which OpenAI may report as an error."""
        return bool(_OUTPUT_LIMIT_PATTERN.search(self.text))

    @property
    def is_possibly_misconfiguration(self) -> bool:
        """Whether the error may affect all requests, although one prompt can also cause it."""
        return self.status == 403 or (
            self.is_bad_request and bool(_CONFIGURATION_ERROR_PATTERN.search(self.text))
        )

    @property
    def prompt_fits(self) -> bool:
        """Whether the prompt fits in the context, and only `max_tokens` causes the overflow."""
        context_match = _CONTEXT_SIZE_PATTERN.search(self.text)
        prompt_match = _PROMPT_SIZE_PATTERN.search(self.text)
        return bool(
            self.is_context_overflow
            and context_match
            and prompt_match
            and int(prompt_match[1]) < int(context_match[1])
        )

    @property
    def is_retryable(self) -> bool:
        """Whether the error is transient, so that the same request may succeed later."""
        if self.is_context_overflow or self.is_bad_request or _NO_CREDIT_PATTERN.search(self.text):
            return False
        return self.status in (408, 409, 429) or not (300 <= self.status < 500)

    @property
    def is_bad_request(self) -> bool:
        """Whether the server rejected the request, which may succeed without an optional field."""
        is_rejected = self.status in (400, 422, 501) or bool(
            _BAD_REQUEST_AS_500_PATTERN.search(self.text)
        )
        return is_rejected and not (
            self.is_context_overflow or self.is_output_limit or _NO_CREDIT_PATTERN.search(self.text)
        )

    def to_si2ca_error(self, model: str) -> Si2caError:
        """Return the error to raise once no retry or fallback remains."""
        detail = f"{f'HTTP {self.status}: ' * (self.status > 0)}{self.text[:_MAX_MESSAGE_CHARS]}"
        if self.is_context_overflow:
            return ContextOverflow(f"{model}: {detail}")
        if self.status == 402 or _NO_CREDIT_PATTERN.search(self.text):
            return RunStoppedError(f"{model}: the account has no credit left ({detail})")
        if self.is_request_specific:
            return InfrastructureError(f"{model}: {detail}")
        if self.status in (401, 403):
            return BadInput(f"{model}: set a valid key in the environment ({detail})")
        if self.status in (404, 405) or 300 <= self.status < 400:
            return BadInput(
                f"{model}: check the model name and --api-base, which often ends in /v1 ({detail})"
            )
        if self.is_possibly_misconfiguration:
            return BadInput(f"{model}: {detail}")
        return InfrastructureError(f"{model}: {detail}")


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    header_value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(header_value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(header_value).timestamp() - time.time())
    return 0
