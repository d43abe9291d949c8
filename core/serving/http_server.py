"""An aiohttp server with access control, a body size limit, JSON errors and a clean shutdown."""

import asyncio
import json
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from si2ca.core.errors import BadInput, format_exception, format_validation_error
from si2ca.core.events import emit_event
from si2ca.core.serving.access import TOKEN_PATH_PREFIX, HttpError, check_access, read_token
from si2ca.core.serving.options import ServerOptions

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")
ErrorFormatter = Callable[[web.Request, HttpError], web.StreamResponse]

_SHUTDOWN_TIMEOUT_SECONDS = 10
_LISTEN_BACKLOG = 4096
_READ_BUFFER_BYTES = 1 << 20
"""With a smaller buffer, aiohttp pauses and resumes reading within a typical request body."""
_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def make_json_response(value: object, status: int = 200) -> web.Response:
    """Return a response whose body is `value`, which may contain pydantic models, as JSON."""
    return web.Response(body=to_json(value), status=status, content_type="application/json")


def decode_json(data: bytes, decode: Callable[[bytes], T]) -> T:
    """Return `decode(data)`, for a request body or a part of one.

    A byte-order mark is ignored. Lone surrogates, which UTF-8 lacks, become `?`.

    Raises:
        HttpError: `data` is not JSON in UTF-8, or `decode` rejects it.
    """
    with suppress(ValueError, RecursionError):
        return decode(data)
    try:
        text = json.dumps(json.loads(data.decode("utf-8-sig")), ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the request body is not JSON in UTF-8: {error}") from None
    try:
        return decode(text.encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the request body is invalid: {error}") from None


async def read_json(request: web.Request) -> dict[str, Any]:
    """Return the JSON object in the body, or raise `HttpError`. See `decode_json`."""
    document = decode_json(await request.read(), from_json)
    if not isinstance(document, dict):
        raise HttpError(400, "the request body must be a JSON object")
    return document


async def read_model(request: web.Request, model_class: type[M]) -> M:
    """Return the body as a `model_class`, or raise `HttpError` with the invalid fields."""
    try:
        return model_class.model_validate(await read_json(request))
    except ValidationError as error:
        raise HttpError(400, format_validation_error(error)) from None


def _format_json_error(request: web.Request, error: HttpError) -> web.Response:
    return make_json_response({"error": {"message": error.message}}, error.status)


@asynccontextmanager
async def open_server(
    routes: Iterable[web.RouteDef],
    options: ServerOptions,
    format_error: ErrorFormatter = _format_json_error,
) -> AsyncIterator[str]:
    """Serve `routes` until the block exits. Requests in progress then get 10 seconds to finish.

    A handler keeps running if its client disconnects.

    Args:
        routes: The routes, such as `web.post("/verify", handler)`. A handler may raise `HttpError`.
        options: The address and the body size limit.
        format_error: Builds the response for an error, including those of the access checks.

    Yields:
        The server's URL, without a token.

    Raises:
        BadInput: The address needs a token, or cannot be bound.
    """
    token, max_body_bytes = read_token(options.host), options.max_body_mb << 20

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_access(request, token)
            if (size := request.content_length or 0) > max_body_bytes:
                raise web.HTTPRequestEntityTooLarge(max_body_bytes, size)
            return await handler(request)
        except HttpError as error:
            return format_error(request, error)
        except web.HTTPRequestEntityTooLarge:
            message = f"the request body exceeds --max-body-mb {options.max_body_mb}"
            return format_error(request, HttpError(413, message))
        except web.HTTPError as error:
            return format_error(request, HttpError(error.status, error.reason))
        except (ConnectionError, web.RequestPayloadError):
            return format_error(request, HttpError(400, "the request body is incomplete"))
        except Exception as error:
            # The client gets no detail, since it may quote data that the client must not see.
            emit_event("request_failed", message=f"a request failed: {format_exception(error)}")
            return format_error(request, HttpError(500, "internal error; see the server's log"))

    app = web.Application(middlewares=[handle_request], client_max_size=max_body_bytes)
    for route in routes:
        for prefix in ("", TOKEN_PATH_PREFIX):
            app.router.add_route(route.method, prefix + route.path, route.handler)
    # There is no access log, because a URL may contain the token.
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        read_bufsize=_READ_BUFFER_BYTES,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, options.host, options.port, backlog=_LISTEN_BACKLOG).start()
        except (OSError, UnicodeError) as error:
            raise BadInput(
                f"cannot listen on --host {options.host} --port {options.port}: {error}"
            ) from None
        host = f"[{options.host}]" if ":" in options.host else options.host
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def serve_until_stopped(
    routes: Iterable[web.RouteDef],
    options: ServerOptions,
    format_error: ErrorFormatter = _format_json_error,
) -> str:
    """Run `open_server` until SIGINT or SIGTERM, and return the URL that it had.

    It emits the event `server_started` with the `url`. Outside the main thread, which alone
    receives signals, it runs until it is cancelled.
    """
    loop, stop_requested = asyncio.get_running_loop(), asyncio.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = _SHUTDOWN_SIGNALS if is_main_thread else ()
    async with open_server(routes, options, format_error) as url:
        for signal_number in signal_numbers:
            loop.add_signal_handler(signal_number, stop_requested.set)
        try:
            emit_event("server_started", url=url, message=f"listening on {url}")
            await stop_requested.wait()
        finally:
            for signal_number in signal_numbers:
                loop.remove_signal_handler(signal_number)
    return url
