"""Decides which clients may use a server: by token, and never a web page in a browser."""

import base64
import hmac
import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from aiohttp import web

from si2ca.core.errors import BadInput
from si2ca.core.serving.options import TOKEN_VARIABLE

TOKEN_PATH_PREFIX = "/token/{token}"
"""Every route also exists under this prefix, for clients that can be given only a URL."""

_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~-]{16,}")


class HttpError(Exception):
    """Ends a request with an error response. The client sees `message`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        """A machine-readable name for the error, if the client's protocol defines one."""


def read_token(host: str) -> str | None:
    """Return the token from the environment, or None if there is none and `host` needs none.

    Raises:
        BadInput: `host` is not loopback and there is no token, or the token is malformed.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not _TOKEN_PATTERN.fullmatch(token):
        raise BadInput(f"{TOKEN_VARIABLE} must have 16 or more letters, digits or any of . _ ~ -")
    if not token and not _is_loopback(host):
        raise BadInput(
            f"--host {host} is reachable from other machines, so it needs a token: "
            f"export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    return token or None


def check_access(request: web.Request, token: str | None) -> None:
    """Raise `HttpError` if `request` comes from a web page or lacks `token`."""
    # The servers have no pages of their own, so every origin is foreign.
    if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
        raise HttpError(403, "cross-origin requests from a browser are not accepted")
    if token is not None:
        if not any(hmac.compare_digest(sent, token.encode()) for sent in _list_tokens(request)):
            raise HttpError(
                401, f"send the server's {TOKEN_VARIABLE} as the API key, or as /token/TOKEN/..."
            )
    elif not _is_loopback_header(request.headers.get("Host", "localhost")):
        # After DNS rebinding, a page's requests are same-origin, but they name its host.
        raise HttpError(403, f"a Host header other than loopback needs {TOKEN_VARIABLE}")


def _list_tokens(request: web.Request) -> Iterator[bytes]:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    for value in (
        credentials.strip(),
        request.headers.get("X-Api-Key"),
        request.match_info.get("token"),
        request.query.get("token"),
    ):
        if value:
            yield value.encode(errors="replace")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield from base64.b64decode(credentials).split(b":", 1)


@lru_cache(maxsize=16)
def _is_loopback_header(host_header: str) -> bool:
    return _is_loopback(re.sub(r":\d*$", "", host_header))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
