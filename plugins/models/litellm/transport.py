"""Sends single request attempts, without retries. A failed attempt raises `RequestError`."""

import json
import os
import re
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
import msgspec

from si2ca._plugins.models.litellm.errors import (
    MALFORMED_RESPONSE,
    TIMED_OUT,
    UNREACHABLE,
    RequestError,
)
from si2ca._plugins.models.litellm.routing import Route, import_litellm
from si2ca.core.errors import BadInput
from si2ca.core.text.redaction import REDACTED, redact_secrets

_CONNECT_TIMEOUT_SECONDS = 10
_MISSING_KEY_PATTERN = re.compile(
    r"api.?key.{0,40}must be set|missing.{0,30}(key|credentials)", re.IGNORECASE
)
_CONNECTION_ERROR_PATTERN = re.compile(r"Cannot connect to host|Connection (error|refused)")
_MIN_CREDENTIAL_LENGTH = 6

_litellm_users: "WeakSet[Transport]" = WeakSet()
"""The open transports that share LiteLLM's process-wide cache of HTTP clients."""


class Transport:
    """Sends one model's requests, directly over HTTP or through LiteLLM."""

    def __init__(self, route: Route, key_variable: str | None, timeout: float) -> None:
        self._route = route
        self._timeout = timeout
        default_variable = f"{route.provider.upper()}_API_KEY" if route.is_openai_compatible else ""
        self._key = os.environ.get(key_variable or default_variable, "").strip()
        if key_variable and not self._key:
            # The value is omitted, in case the user passed the API key instead of a variable name.
            raise BadInput("the environment variable named by key_variable is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput(
                f"the API key in {key_variable or default_variable} contains a non-ASCII or "
                "unprintable character"
            )
        for url in map(urlsplit, route.base_urls if route.is_openai_compatible else ()):
            if url.query or ("@" in url.netloc and self._key):
                url_component = (
                    "a query string"
                    if url.query
                    else f"credentials while {key_variable or default_variable} is set"
                )
                raise BadInput(f"the URL of {url.hostname} cannot have {url_component}")
        self._get_proxy = cache(_get_proxy)

    async def send_chat_request(self, base_url: str, body: dict[str, Any]) -> Any:
        """Send a chat completion request. `body` and the result use the OpenAI format."""
        if self._route.is_openai_compatible:
            # No translation is needed, and `litellm.acompletion` uses several times more CPU.
            return await self.send_http_request(f"{base_url}/chat/completions", body)
        return await self._send_through_litellm(base_url, body)

    async def send_http_request(self, url: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to `url` on an OpenAI-compatible server, or GET `url` if `body` is None."""
        body = None if body is None else {"model": self._route.model} | body
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else msgspec.json.encode(body),
                # Set per request: aiohttp also sends session headers to the proxy, outside TLS.
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                proxy=self._get_proxy(url),
                allow_redirects=False,
            ) as response:
                content = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._make_error(UNREACHABLE, f"cannot connect to {url}: {error}") from None
        except TimeoutError:
            raise self._make_error(
                TIMED_OUT, f"no response within timeout={self._timeout:g} seconds"
            ) from None
        except ValueError:
            raise BadInput("the endpoint or proxy URL is invalid or cannot be encoded") from None
        except aiohttp.ClientError as error:
            # `str(error)` may include the URL, which can contain an API key.
            reason = getattr(error, "message", None) or type(error).__name__
            raise self._make_error(MALFORMED_RESPONSE, f"the connection failed: {reason}") from None
        if not 200 <= response.status < 300:
            raise self._make_error(response.status, _decode_text(content), response.headers)
        try:
            document = _decode_json(content)
        except (ValueError, RecursionError):
            raise self._make_error(
                MALFORMED_RESPONSE, f"the response is not JSON: {_decode_text(content)!r}"
            ) from None
        # A gateway such as OpenRouter sends HTTP 200 before it knows that the provider failed.
        if isinstance(document, dict) and document.get("error") and not document.get("choices"):
            code = document["error"].get("code") if isinstance(document["error"], dict) else None
            is_status = isinstance(code, int) and 400 <= code < 600
            status = code if code and is_status else MALFORMED_RESPONSE
            raise self._make_error(status, _decode_text(content))
        return document

    async def close(self) -> None:
        if session := self.__dict__.pop("_session", None):
            await session.close()
        if self in _litellm_users:
            _litellm_users.remove(self)
            if not _litellm_users:
                litellm = import_litellm()
                await litellm.close_litellm_async_clients()
                # LiteLLM keeps closed clients in its cache, and would use them for later requests.
                litellm.in_memory_llm_clients_cache.flush_cache()

    def redact_credentials(self, text: str) -> str:
        """Remove the API key, and each part of the base URLs that could be a key, from `text`."""
        for base_url in filter(None, self._route.base_urls):
            text = text.replace(
                base_url, urlsplit(base_url)._replace(path="/...", query="").geturl()
            )
        for credential in self._possible_credentials:
            text = text.replace(credential, REDACTED)
        return redact_secrets(text)

    @cached_property
    def _possible_credentials(self) -> list[str]:
        # Some gateways accept the API key as part of the URL, which their errors then quote.
        url_parts = [
            part
            for url in map(urlsplit, self._route.base_urls)
            for part in (*re.split("[/&=]", f"{url.path}/{url.query}"), url.password or "")
            if part not in (self._route.model, self._route.provider)
        ]
        encodings = {
            encoding
            for part in (self._key, *url_parts)
            if len(part) >= _MIN_CREDENTIAL_LENGTH
            for encoding in (part, unquote(part), quote(unquote(part), safe=""))
        }
        return sorted(encodings, key=len, reverse=True)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(self._timeout, sock_connect=_CONNECT_TIMEOUT_SECONDS),
        )

    async def _send_through_litellm(self, base_url: str, body: dict[str, Any]) -> Any:
        litellm = import_litellm()
        _litellm_users.add(self)
        # LiteLLM cannot read `msgspec.Raw`, and it modifies its arguments.
        arguments = msgspec.json.decode(msgspec.json.encode(body))
        try:
            response = await litellm.acompletion(
                model=f"{self._route.provider}/{self._route.model}",
                api_base=base_url or None,
                api_key=self._key or None,
                timeout=self._timeout,
                max_retries=0,
                num_retries=0,
                drop_params=True,
                **arguments,
            )
        except Exception as error:  # LiteLLM's provider exceptions have no common base class.
            text, status = str(error), getattr(error, "status_code", MALFORMED_RESPONSE)
            if isinstance(error, litellm.Timeout):
                status = TIMED_OUT
            elif _MISSING_KEY_PATTERN.search(text):
                status = 401
            elif _CONNECTION_ERROR_PATTERN.search(text):
                status = UNREACHABLE
            elif "Unable to get json response" in text:
                status = MALFORMED_RESPONSE
            headers = getattr(error, "litellm_response_headers", None)
            raise self._make_error(status, text, headers) from None
        return response.model_dump(warnings=False)

    def _make_error(self, status: int, text: str, headers: Any = None) -> RequestError:
        return RequestError(status, self.redact_credentials(text), headers or {})


def _decode_text(content: bytes) -> str:
    return content.decode(errors="replace")


def _decode_json(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except ValueError:
        # msgspec rejects -Infinity, lone surrogates and invalid UTF-8, all of which servers send.
        return json.loads(_decode_text(content))


def _get_proxy(url: str) -> str | None:
    """Return the proxy for `url`. aiohttp's lookup uses a thread per request and reads ~/.netrc."""
    url_parts = urlsplit(url)
    proxy = getproxies().get(url_parts.scheme) or getproxies().get("all")
    if not proxy or proxy_bypass(url_parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
