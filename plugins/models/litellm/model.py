"""The `litellm` model and its options. LiteLLM is imported when it is first needed."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from si2ca._plugins.models.litellm.errors import RequestError
from si2ca._plugins.models.litellm.routing import Route, resolve_route
from si2ca.core.interfaces.fingerprint import Fingerprint
from si2ca.core.interfaces.model import Likelihood, Message, Model, Reply, Request
from si2ca.core.interfaces.usage import Usage

if TYPE_CHECKING:
    from si2ca._plugins.models.litellm.endpoint import Endpoint

# Fields that `extra` must not set: they would break budgeting, sampling or retries, or write an API
# key to the run directory.
_RESERVED_FIELDS = {
    *("model", "messages", "n", "seed", "stream", "max_tokens", "max_completion_tokens"),
    *("api_key", "api_base", "base_url", "extra_headers", "headers"),
    *("timeout", "max_retries", "num_retries", "drop_params"),
}


class LiteLLMModel(Model):
    """Any LiteLLM model name: a hosted API, or openai/NAME with --api-base for your own server."""

    main_option = "name"
    catch_all = True
    operational = frozenset(
        {"api_base", "key_variable", "use_n", "concurrency", "attempts", "timeout"}
        | {"input_price", "output_price"}
    )

    name: str = Field(min_length=1, description="LiteLLM model name, such as openai/NAME.")
    api_base: str | None = Field(None, description="Base URL, or space-separated URLs of replicas.")
    key_variable: str | None = Field(
        None, description="Environment variable with the API key (default: the provider's)."
    )
    extra: str | None = Field(None, description="Additional request fields, as a JSON object.")
    use_n: bool = Field(True, description="Request multiple samples with `n`, if supported.")
    concurrency: int = Field(256, ge=1, description="Maximum concurrent requests per replica.")
    attempts: int = Field(8, ge=1, description="Maximum attempts per request.")
    timeout: float = Field(
        600, gt=0, allow_inf_nan=False, description="Timeout in seconds for one request."
    )
    input_price: float | None = Field(None, ge=0, description="USD per million prompt tokens.")
    output_price: float | None = Field(None, ge=0, description="USD per million generated tokens.")

    @field_validator("api_base")
    @classmethod
    def _check_urls(cls, api_base: str | None) -> str | None:
        for url in map(urlsplit, (api_base or "").split()):
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("expected space-separated URLs such as http://localhost:8000/v1")
        return api_base

    @field_validator("extra")
    @classmethod
    def _check_extra(cls, extra: str | None) -> str | None:
        fields = json.loads(extra or "{}")
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
        if reserved_fields := fields.keys() & _RESERVED_FIELDS:
            raise ValueError(f"cannot set the reserved fields {', '.join(sorted(reserved_fields))}")
        return json.dumps(fields, sort_keys=True, separators=(",", ":")) if fields else None

    @property
    def requires_request_per_sample(self) -> bool:
        return (
            "n" in self._endpoint.request_builder.unsupported_fields
            if "_endpoint" in vars(self)
            else not self.use_n
        )

    async def generate(self, request: Request, draws: range) -> list[Reply]:
        async with self._use_endpoint() as endpoint:
            return await endpoint.generate_replies(request, draws)

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        async with self._use_endpoint() as endpoint:
            return await endpoint.compute_likelihoods(request, replies)

    async def supports_feature(self, feature: Literal["tools", "logprobs", "likelihoods"]) -> bool:
        async with self._probe_lock:
            if feature not in self._feature_support:
                async with self._use_endpoint() as endpoint:
                    self._feature_support[feature] = await endpoint.supports_feature(feature)
        return self._feature_support[feature]

    async def get_context_size(self) -> int | None:
        async with self._use_endpoint() as endpoint:
            return await endpoint.get_context_size()

    async def fetch_fingerprint(self) -> Fingerprint:
        async with self._use_endpoint() as endpoint:
            return await endpoint.fingerprint_monitor.fetch_fingerprint()

    def compute_price(self, usage: Usage) -> float | None:
        if not usage.tokens:
            return 0.0
        model_info = self._route.model_info
        # An uncached prompt token may be written to the cache, which has a higher price.
        uncached_price = model_info.get("cache_creation_input_token_cost") or model_info.get(
            "input_cost_per_token"
        )
        cached_price = model_info.get("cache_read_input_token_cost")
        generated_price = model_info.get("output_cost_per_token")
        if self.input_price is not None:
            uncached_price = cached_price = self.input_price / 1e6
        if self.output_price is not None:
            generated_price = self.output_price / 1e6
        if uncached_price is None or generated_price is None:
            return None
        prompt_cost = (usage.prompt - usage.cached) * uncached_price + usage.cached * (
            cached_price or uncached_price
        )
        return float(prompt_cost + usage.generated * generated_price)

    async def close(self) -> None:
        self.__dict__.pop("_probe_lock", None)
        if endpoint := self.__dict__.pop("_endpoint", None):
            await endpoint.transport.close()

    @asynccontextmanager
    async def _use_endpoint(self) -> AsyncIterator["Endpoint"]:
        if "_route" not in self.__dict__:
            # Importing LiteLLM takes seconds. Blocking the event loop for that long could make
            # running commands time out.
            await asyncio.to_thread(lambda: self._route)
        try:
            yield self._endpoint
        except RequestError as error:
            si2ca_error = error.to_si2ca_error(self.name)
            si2ca_error.http_status = error.status if error.status > 0 else None
            raise si2ca_error from None

    @cached_property
    def _route(self) -> Route:
        return resolve_route(self.name, self.api_base)

    @cached_property
    def _endpoint(self) -> "Endpoint":
        from si2ca._plugins.models.litellm.endpoint import Endpoint
        from si2ca._plugins.models.litellm.load_balancer import LoadBalancer
        from si2ca._plugins.models.litellm.request_builder import RequestBuilder
        from si2ca._plugins.models.litellm.transport import Transport

        return Endpoint(
            self._route,
            Transport(self._route, self.key_variable, self.timeout),
            LoadBalancer(self._route.base_urls, self.concurrency, self.attempts),
            RequestBuilder(self._route, json.loads(self.extra or "{}"), self.use_n),
        )

    @cached_property
    def _probe_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def _feature_support(self) -> dict[str, bool]:
        return {}
