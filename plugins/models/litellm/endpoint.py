"""Generation, likelihood scoring and feature detection for one endpoint, with retries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from si2ca._plugins.models.litellm import prompt_logprobs, response_parser
from si2ca._plugins.models.litellm.errors import MALFORMED_RESPONSE, RequestError
from si2ca._plugins.models.litellm.fingerprint import FingerprintMonitor
from si2ca._plugins.models.litellm.load_balancer import LoadBalancer
from si2ca._plugins.models.litellm.request_builder import Body, RequestBuilder
from si2ca._plugins.models.litellm.routing import Route
from si2ca._plugins.models.litellm.transport import Transport
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.model import Likelihood, Message, Reply, Request
from si2ca.core.interfaces.model_probes import GREETING_PROBE, TOOL_PROBE

T = TypeVar("T")


class Endpoint:
    """One model's servers. Methods raise `RequestError` once no retry or fallback remains."""

    def __init__(
        self,
        route: Route,
        transport: Transport,
        load_balancer: LoadBalancer,
        request_builder: RequestBuilder,
    ) -> None:
        self.request_builder = request_builder
        self.transport = transport
        self.fingerprint_monitor = FingerprintMonitor(route, transport)
        self._route = route
        self._load_balancer = load_balancer
        self._model_entry: dict[str, Any] | None = None
        self._accepted_settings: set[tuple[int, bool]] = set()

    async def generate_replies(self, request: Request, draws: range) -> list[Reply]:
        try:
            return await self._send_chat_request(request, draws)
        except RequestError as error:
            if error.is_possibly_misconfiguration and request.task_id:
                error.is_request_specific = await self._are_settings_accepted(request)
            raise

    async def _are_settings_accepted(self, request: Request) -> bool:
        """Return whether the server accepts `request`'s settings with a harmless prompt."""
        if _get_settings_key(request) not in self._accepted_settings:
            probe = GREETING_PROBE.replace(tools=request.tools, max_tokens=request.max_tokens)
            try:
                await self._send_chat_request(probe, range(1))
            except RequestError as error:
                return error.is_retryable
        return True

    async def _send_chat_request(self, request: Request, draws: range) -> list[Reply]:
        async def send_attempt(body: Body, base_url: str) -> list[Reply]:
            try:
                await self.fingerprint_monitor.verify_replica(base_url)
                response = await self.transport.send_chat_request(base_url, body)
            except RequestError as error:
                if error.is_output_limit:
                    return [response_parser.make_truncated_reply(request)]
                if error.is_retryable and error.status != 429:
                    self.fingerprint_monitor.mark_unverified(base_url)
                raise
            replies = _parse_response(
                response,
                partial(response_parser.parse_chat_completion, request=request, draws=draws),
            )
            if len(replies) == 1 < body.get("n", 1):
                self.request_builder.mark_unsupported("n")
            if request.return_token_ids and not replies[0].token_ids:
                # Log probabilities make a response large, and are of no use without the ids.
                self.request_builder.mark_unsupported("return_token_ids")
            return replies

        replies = await self.request_builder.send_with_fallback(
            request,
            draws,
            lambda body: self._load_balancer.send_with_retries(
                request.task_id, partial(send_attempt, body)
            ),
        )
        self._accepted_settings.add(_get_settings_key(request))
        if "n" in self.request_builder.unsupported_fields or request.temperature == 0:
            return [reply.replace(shares_prompt=len(replies) > 1) for reply in replies]
        return replies

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        server = (await self._get_model_entry()).get("owned_by")
        if server not in prompt_logprobs.SUPPORTED_SERVERS:
            raise BadInput(
                f"{self._route.model}: likelihoods require vLLM, SGLang or a local: model"
            )
        post = partial(self._send_request, request.task_id)

        async def score_reply(reply: Message) -> Likelihood:
            token_ids, start = await prompt_logprobs.locate_reply_tokens(
                post, self.request_builder, request, reply
            )
            return await prompt_logprobs.compute_likelihood(post, server, token_ids, start)

        return await gather_or_cancel(map(score_reply, replies))

    async def supports_feature(self, feature: str) -> bool:
        """Check LiteLLM's table or send a greedy probe. An outage raises instead of deciding."""
        try:
            if feature == "likelihoods":
                server = (await self._get_model_entry()).get("owned_by")
                if server not in prompt_logprobs.SUPPORTED_SERVERS:
                    return False
                reply = Message(role="assistant", content="Hello.")
                await prompt_logprobs.locate_reply_tokens(
                    partial(self._send_request, ""), self.request_builder, GREETING_PROBE, reply
                )
                return True
            if feature == "logprobs":
                probe = GREETING_PROBE.replace(top_logprobs=1)
                return bool((await self.generate_replies(probe, range(1)))[0].tokens)
            if self._route.model_info.get("supports_function_calling"):
                return True
            (tool_reply,) = await self.generate_replies(TOOL_PROBE, range(1))
            truncated_reasoning = (
                tool_reply.finish_reason == "length" and tool_reply.message.reasoning
            )
            return bool(tool_reply.message.tool_calls or truncated_reasoning)
        except RequestError as error:
            if error.is_bad_request or (feature == "likelihoods" and error.status == 404):
                return False
            raise

    async def get_context_size(self) -> int | None:
        model_entry = await self._get_model_entry()
        size = model_entry.get("max_model_len") or (model_entry.get("meta") or {}).get("n_ctx")
        return size or self._route.model_info.get("max_input_tokens")

    async def _get_model_entry(self) -> dict[str, Any]:
        """Return this model's entry in the server's /v1/models, or {} if unavailable."""

        def parse_model_list(response: Any) -> dict[str, Any]:
            rows = response.get("data") or [{}]
            return dict(next((row for row in rows if row.get("id") == self._route.model), rows[0]))

        if self._model_entry is None and self._route.is_openai_compatible:
            try:
                self._model_entry = await self._send_request(
                    "", "/v1/models", None, parse_model_list
                )
            except RequestError as error:
                if error.status not in (400, 403, 404, 405, 501):
                    raise
                self._model_entry = {}
        return self._model_entry or {}

    async def _send_request(
        self, task_id: str, path: str, body: Body | None, parse: Callable[[Any], T]
    ) -> T:
        async def send_attempt(base_url: str) -> T:
            url = base_url.removesuffix("/v1") + path
            return _parse_response(await self.transport.send_http_request(url, body), parse)

        return await self._load_balancer.send_with_retries(task_id, send_attempt)


def _get_settings_key(request: Request) -> tuple[int, bool]:
    return request.max_tokens, bool(request.tools)


def _parse_response(response: Any, parse: Callable[[Any], T]) -> T:
    try:
        return parse(response)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # The message omits the response, because an error body may contain the API key.
        raise RequestError(
            MALFORMED_RESPONSE, f"the response is malformed ({type(error).__name__})"
        ) from None
