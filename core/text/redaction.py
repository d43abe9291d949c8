"""Removes credentials and terminal control characters from logged, stored or displayed text."""

import os
import re

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSW(OR)?D|CREDENTIALS?)\d*(?![A-Z])", re.IGNORECASE
)
_NON_SECRET_NAME = re.compile(
    r"[_-](NAME|PATH|FILE|DIR|MODEL|ENV|VAR|VARIABLE|LIMIT|TYPE)$"
    r"|(?<![A-Z])(EOS|BOS|PAD|STOP|END|MAX|PER|SORT|CACHE|PUBLIC|NO)[_-]",
    re.IGNORECASE,
)
_SECRET_IN_TEXT = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|(?<=: Basic )[\w+/=]{8,}"
    # A random-looking key is secret anywhere. Other words with its prefix may be model names.
    r"|(?<![\w-])(?:sk-|hf_|gsk_|xai-|ghp_|AIza)(?=[\w-]{0,40}?[A-Za-z0-9]{20})[\w-]+"
    r"|(?<![\w/:.-])(?<!model[ =])sk-[\w*-]{8,}"
)
# A command-line flag, an assignment or an HTTP header, and its value.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]++)(?P<separator>=|[ \t]++|: )['"]?+"""
    r"""(?P<value>[^\s&,'"$<\[{-][^\s&,'"]{0,4096}+))"""
)
_MIN_SECRET_LENGTH = 8
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact_secrets(text: str) -> str:
    """Replace the values of secret variables, flags and headers, and text formatted as API keys."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _is_secret(name, value):
            text = text.replace(value, REDACTED)
    parts, offset = [], 0
    for match in _NAMED_VALUE.finditer(text):
        if match.start() >= offset and _is_secret_assignment(*match.groups()):
            parts += [text[offset : match.start("value")], REDACTED]
            offset = match.end("value")
    return _SECRET_IN_TEXT.sub(REDACTED, "".join([*parts, text[offset:]]))


def replace_control_characters(text: object) -> str:
    """Replace terminal control characters, except tab and newline, with U+FFFD."""
    return _CONTROL_CHARACTERS.sub("\ufffd", str(text))


def _is_secret_assignment(name: str, separator: str, value: str) -> bool:
    is_flag = name.startswith("-")
    is_header = separator == ": " and name.lower().endswith("api-key")
    is_assignment = is_header or separator == "=" or (is_flag and separator.isspace())
    # A placeholder such as `--api-key EMPTY`, which local servers accept, is shorter.
    return is_assignment and len(value) >= _MIN_SECRET_LENGTH and _is_secret(name, value)


def _is_secret(name: str, value: str) -> bool:
    return bool(
        _SECRET_NAME.search(name)
        and not _NON_SECRET_NAME.search(name)
        and not os.path.exists(value)
    )
