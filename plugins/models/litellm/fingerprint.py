"""Reads which weights a server has loaded, and detects a change while a run is in progress."""

from typing import Any

from si2ca._plugins.models.litellm.errors import MALFORMED_RESPONSE, RequestError
from si2ca._plugins.models.litellm.load_balancer import LoadBalancer
from si2ca._plugins.models.litellm.routing import Route
from si2ca._plugins.models.litellm.transport import Transport
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.interfaces.fingerprint import Fingerprint, format_fingerprint

_PROVIDERS_WITH_MODEL_LIST = ("lm_studio", "llamafile", "openai_like", "litellm_proxy")
# These servers list only the served name, and report the weights on another route.
_DETAIL_PATHS_BY_SERVER = {"sglang": ("/model_info", "/get_model_info"), "llamacpp": ("/props",)}
_FINGERPRINT_FIELDS = ("id", "root", "parent", "n_params", "size", "model_path", "weight_version")
_MAX_ATTEMPTS = 3


class FingerprintMonitor:
    """Fetches the fingerprint of a model's replicas, and checks it again after each failure."""

    def __init__(self, route: Route, transport: Transport) -> None:
        self._route = route
        self._transport = transport
        self._expected_fingerprint: Fingerprint = {}
        self._verified_urls: set[str] = set()

    async def fetch_fingerprint(self) -> Fingerprint:
        """Return the fingerprint of the reachable replicas. Raise `RequestError` if none is."""
        route = self._route
        if not (route.is_openai_compatible or route.provider in _PROVIDERS_WITH_MODEL_LIST):
            return {}
        results = await gather_or_cancel(map(self._fetch_with_retries, route.base_urls))
        fingerprints = [result for result in results if isinstance(result, dict)]
        if not fingerprints and (errors := [r for r in results if isinstance(r, RequestError)]):
            raise errors[0]
        self._expected_fingerprint = expected = next(filter(None, fingerprints), {})
        if other := next((f for f in fingerprints if f and f != expected), None):
            raise BadInput(
                f"{route.model}: the replicas serve different models "
                f"({format_fingerprint(expected)}; {format_fingerprint(other)}); "
                "serve one checkpoint from the same path on every replica"
            )
        url_results = zip(route.base_urls, results, strict=True)
        self._verified_urls = {url for url, result in url_results if result == expected}
        return expected

    def mark_unverified(self, base_url: str) -> None:
        """Check `base_url` again before its next request, since it may have been restarted."""
        self._verified_urls.discard(base_url)

    async def verify_replica(self, base_url: str) -> None:
        """Raise `RunStoppedError` if the replica no longer serves the fetched model."""
        if not self._expected_fingerprint or base_url in self._verified_urls:
            return
        fingerprint = await self._fetch_once(base_url)
        if fingerprint and fingerprint != self._expected_fingerprint:
            raise RunStoppedError(
                f"{self._route.model}: the server changed from "
                f"{format_fingerprint(self._expected_fingerprint)} to "
                f"{format_fingerprint(fingerprint)}; serve the first model again to resume, "
                "or choose another --out"
            )
        self._verified_urls.add(base_url)

    async def _fetch_with_retries(self, base_url: str) -> Fingerprint | RequestError:
        load_balancer = LoadBalancer([base_url], max_concurrency=1, max_attempts=_MAX_ATTEMPTS)
        try:
            return await load_balancer.send_with_retries("", self._fetch_once)
        except RequestError as error:
            # Some servers generate correctly although their model list always fails.
            return {} if error.status in (500, MALFORMED_RESPONSE) else error

    async def _fetch_once(self, base_url: str) -> Fingerprint:
        rows = (await self._fetch_object(f"{base_url}/models")).get("data")
        rows = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
        # A server with a single model, such as llama-server, may accept any model name.
        matches = [row for row in rows if row.get("id") == self._route.model] or rows
        if len(matches) != 1:
            return {}
        fields = matches[0]
        if fields.get("id") == self._route.model:
            del fields["id"]
        if isinstance(metadata := fields.get("meta"), dict):
            fields |= metadata
        for path in _DETAIL_PATHS_BY_SERVER.get(str(fields.get("owned_by")), ()):
            if details := await self._fetch_object(base_url.removesuffix("/v1") + path):
                fields |= details
                break
        return {
            name: self._transport.redact_credentials(str(fields[name]).rstrip("/"))
            for name in _FINGERPRINT_FIELDS
            if fields.get(name)
        }

    async def _fetch_object(self, url: str) -> dict[str, Any]:
        """Return the JSON object at `url`, or {} if the server does not offer that route."""
        try:
            response = await self._transport.send_http_request(url)
        except RequestError as error:
            if error.is_retryable:
                raise
            return {}
        return response if isinstance(response, dict) else {}
