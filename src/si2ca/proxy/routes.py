"""The HTTP routes of the proxy."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from aiohttp import web
from pydantic import Field, ValidationError

from si2ca.core.errors import format_exception, format_validation_error
from si2ca.core.interfaces.model import Reply
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import decode_json, make_json_response, read_model
from si2ca.core.values import FrozenModel
from si2ca.proxy import anthropic_protocol, openai_protocol
from si2ca.proxy.conversation import ConversationParser
from si2ca.proxy.openai_protocol import ChatRequest, Json
from si2ca.proxy.service import ProxyService

EPISODE_HEADER = "X-Si2ca-Episode"
"""The response header with the episode's id, under which a client can post the reward."""

_EPISODE_PREFIX = "/episodes/{episode_id}"
_SUPPORTED_ROUTES = (
    "under /episodes/ID, where ID is percent-encoded, the proxy serves POST /v1/chat/completions, "
    "POST /v1/messages, POST /reward and PUT /task"
)


class _RewardBody(FrozenModel):
    reward: float = Field(allow_inf_nan=False)


class _TaskBody(FrozenModel):
    task_id: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    reference: str | None = None


class ProxyRoutes:
    """The request handlers of one `ProxyService`."""

    def __init__(self, service: ProxyService) -> None:
        self._service = service
        self._openai_parser = ConversationParser(openai_protocol.parse_chat_message)
        self._anthropic_parser = ConversationParser(anthropic_protocol.parse_anthropic_message)
        self._is_adapter_loaded = False

    def list_routes(self) -> Iterator[web.RouteDef]:
        """Yield the routes, for `open_server`."""
        for prefix in ("", _EPISODE_PREFIX):
            yield web.post(f"{prefix}/v1/chat/completions", self._create_chat_completion)
            yield web.post(f"{prefix}/v1/messages", self._create_message)
            yield web.get(f"{prefix}/v1/models", self._list_models)
        yield web.post(f"{_EPISODE_PREFIX}/reward", self._set_reward)
        yield web.put(f"{_EPISODE_PREFIX}/task", self._set_task)

    async def _create_chat_completion(self, request: web.Request) -> web.Response:
        chat = decode_json(await request.read(), openai_protocol.decode_request)
        episode_id, response_id, reply = await self._answer_request(
            request, chat, self._openai_parser
        )
        completion = openai_protocol.build_completion(reply, response_id, str(chat.model))
        include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        events = openai_protocol.generate_events(completion, include_usage) if chat.stream else None
        return _make_response(episode_id, completion, events)

    async def _create_message(self, request: web.Request) -> web.Response:
        body = decode_json(await request.read(), anthropic_protocol.decode_request)
        if not self._is_adapter_loaded:
            await asyncio.to_thread(anthropic_protocol.load_adapter)
            self._is_adapter_loaded = True
        with _reject_malformed_body():
            is_claude = "claude" in self._service.arm.model.lower()
            chat = anthropic_protocol.translate_request(body, forward_thinking=is_claude)
        episode_id, response_id, reply = await self._answer_request(
            request, chat, self._anthropic_parser
        )
        message = anthropic_protocol.build_message(reply, response_id, body)
        events = anthropic_protocol.generate_events(message) if body.stream else None
        return _make_response(episode_id, message, events)

    async def _answer_request(
        self, request: web.Request, chat: ChatRequest, parser: ConversationParser
    ) -> tuple[str, str, Reply]:
        with _reject_malformed_body():
            tools = openai_protocol.parse_tools(bytes(chat.tools))
            conversation = parser.parse_conversation(chat.messages)
        if not conversation.messages:
            raise HttpError(400, "messages: every message is empty")
        episode_id = request.match_info.get("episode_id")
        return await self._service.answer_request(episode_id, conversation, tools, chat)

    async def _list_models(self, request: web.Request) -> web.Response:
        entry = {"id": self._service.arm.model, "object": "model", "owned_by": "si2ca"}
        return make_json_response({"object": "list", "data": [entry | {"created": 0}]})

    async def _set_reward(self, request: web.Request) -> web.Response:
        body, episode_id = await read_model(request, _RewardBody), request.match_info["episode_id"]
        if not self._service.recorder.has_episode(episode_id):
            raise HttpError(404, f"there is no episode {episode_id!r}")
        self._service.recorder.set_reward(episode_id, body.reward)
        return make_json_response({"episode_id": episode_id, "reward": body.reward})

    async def _set_task(self, request: web.Request) -> web.Response:
        body, episode_id = await read_model(request, _TaskBody), request.match_info["episode_id"]
        self._service.recorder.set_task(episode_id, body.task_id, body.reference)
        return make_json_response({"episode_id": episode_id})


def format_error(request: web.Request, error: HttpError) -> web.Response:
    """Return an error response in the protocol of the request's route."""
    if error.status in (404, 405) and request.match_info.http_exception:
        error = HttpError(error.status, f"{error.message}; {_SUPPORTED_ROUTES}")
    protocol = anthropic_protocol if "/v1/messages" in request.path else openai_protocol
    return make_json_response(protocol.build_error(error), error.status)


def _make_response(episode_id: str, body: Json, events: Iterable[bytes] | None) -> web.Response:
    # Selection needs complete candidates, so a stream starts only when the reply is final.
    if events is None:
        response = make_json_response(body)
    else:
        response = web.Response(body=b"".join(events), content_type="text/event-stream")
    response.headers[EPISODE_HEADER] = quote(episode_id, safe="")
    return response


@contextmanager
def _reject_malformed_body() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise HttpError(400, format_validation_error(error)) from None
    except KeyError as error:
        raise HttpError(400, f"the request lacks the field {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise HttpError(400, f"the request is malformed: {format_exception(error)}") from None
