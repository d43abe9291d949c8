"""Expands `${NAME}` and `${NAME:-default}` in a task's variables, from allowed host variables."""

import os
import re
from collections.abc import Collection, Mapping

_TEMPLATE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")


def list_missing_variables(variables: Mapping[str, str], allowed: Collection[str]) -> list[str]:
    """Return the host variables without a default that are not in `allowed`, or are not set."""
    matches = filter(None, map(_TEMPLATE.fullmatch, variables.values()))
    return [match["name"] for match in matches if _expand_template(match, allowed) is None]


def expand_variables(variables: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    """Return `variables` with their templates expanded. A missing host variable is omitted."""
    expanded = {}
    for name, text in variables.items():
        match = _TEMPLATE.fullmatch(text)
        if (value := _expand_template(match, allowed) if match else text) is not None:
            expanded[name] = value
    return expanded


def _expand_template(match: re.Match[str], allowed: Collection[str]) -> str | None:
    name, default = match.group("name", "default")
    return os.environ.get(name, default) if name in allowed else default
