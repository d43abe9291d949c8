"""A model wrapper that caches results by content hash and counts the tokens of one episode."""

from collections.abc import Sequence
from functools import partial

from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.errors import InfrastructureError
from si2ca.core.interfaces.model import Likelihood, Message, Model, Reply, Request
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.token_statistics import compute_token_statistics
from si2ca.core.rollout.ledger import Ledger
from si2ca.core.values import compute_hash

_MAX_CHAT_TEMPLATE_TOKENS = 512
_STATISTICS_TOP_LOGPROBS = 10


class CachedModel:
    """Implements `JudgeModel`, and is also how the rollout loop calls the policy.

    The ledger records the cost of cache misses under `purpose`. `charged` counts cache hits too,
    so it is what the same calls would cost with an empty cache.
    """

    def __init__(self, model: Model, identity: str, ledger: Ledger, purpose: str) -> None:
        self.plugin = model
        self.charged = Usage()
        self._identity = identity
        self._ledger = ledger
        self._purpose = purpose
        self._charged_samples: set[tuple[str, int]] = set()

    async def draw(
        self, request: Request, draws: range = range(1), *, with_statistics: bool = False
    ) -> list[Reply]:
        """Return one reply per sample index in `draws`, generating only the uncached ones.

        `with_statistics` requests log probabilities, and sets `mean_logprob` and `mean_entropy`.
        """
        key_prefix = compute_hash(self._identity, request.digest) + "/statistics" * with_statistics
        replies: dict[int, Reply] = {}
        async with self._ledger.lock_key(key_prefix):
            for index in draws:
                if record := await self._ledger.get_record(f"{key_prefix}/{index}"):
                    replies[index] = Reply.model_validate_json(record)
            generate = partial(self._generate_and_store, request, key_prefix, with_statistics)
            while missing := [index for index in draws if index not in replies]:
                if self.plugin.requires_request_per_sample:
                    single_requests = (generate(range(index, index + 1)) for index in missing)
                    for new_replies in await gather_or_cancel(single_requests):
                        replies |= new_replies
                else:
                    start = missing[0]
                    stop = min((index for index in replies if index > start), default=draws.stop)
                    replies |= await generate(range(start, stop))
        # A repeated call would hit the cache even if the cache had started empty.
        new_indices = [i for i in draws if (key_prefix, i) not in self._charged_samples]
        self._charged_samples.update((key_prefix, index) for index in new_indices)
        self.charged += self._compute_usage([replies[index] for index in new_indices])
        return [replies[index] for index in draws]

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        """Return the likelihood of each of `replies`, computing only the uncached ones."""
        key_prefix = compute_hash(self._identity, request.digest, "likelihood")
        keys = [f"{key_prefix}/{reply.digest}" for reply in replies]
        likelihoods: dict[str, Likelihood] = {}
        async with self._ledger.lock_key(key_prefix):
            for key in keys:
                if record := await self._ledger.get_record(key):
                    likelihoods[key] = Likelihood.model_validate_json(record)
            reply_by_key = zip(keys, replies, strict=True)
            if missing := {key: reply for key, reply in reply_by_key if key not in likelihoods}:
                uncached_replies = list(missing.values())
                get_bound = partial(self._get_scoring_upper_bound, request, uncached_replies)
                async with self._ledger.reserve_budget(get_bound):
                    computed = await self.plugin.compute_likelihoods(request, uncached_replies)
                    likelihoods |= zip(missing, computed, strict=True)
                    usage = sum((likelihood.usage for likelihood in computed), Usage())
                    await self._ledger.put_records(
                        {key: likelihoods[key].model_dump_json() for key in missing},
                        {self._purpose: self.add_price(usage)},
                    )
        self.charged += self.add_price(sum((likelihoods[key].usage for key in keys), Usage()))
        return [likelihoods[key] for key in keys]

    async def supports_tools(self) -> bool:
        """Return whether the model supports native tool calls. Cached for the whole run."""
        key = f"{compute_hash(self._identity)}/tools"
        probe = partial(self.plugin.supports_feature, "tools")
        return await self._ledger.get_or_compute(key, bool, probe)

    def add_price(self, usage: Usage) -> Usage:
        """Return the same token counts, with `money` set from this model's prices."""
        money = self.plugin.compute_price(usage)
        return Usage(
            prompt=usage.prompt, cached=usage.cached, generated=usage.generated, money=money
        )

    def split_cost(self, total: Usage, kept: Usage) -> dict[str, Usage]:
        """Return the cost of the tokens in `kept`, and of the rest of `total` as `discarded`."""
        discarded = Usage(
            prompt=total.prompt - kept.prompt,
            cached=total.cached - kept.cached,
            generated=total.generated - kept.generated,
        )
        return {"kept": self.add_price(kept), "discarded": self.add_price(discarded)}

    async def _generate_and_store(
        self, request: Request, key_prefix: str, with_statistics: bool, indices: range
    ) -> dict[int, Reply]:
        get_bound = partial(self._get_sampling_upper_bound, request, len(indices))
        generate = self._generate_with_statistics if with_statistics else self.plugin.generate
        async with self._ledger.reserve_budget(get_bound):
            replies = dict(zip(indices, await generate(request, indices), strict=False))
            if not replies:
                raise InfrastructureError("the model returned no reply")
            await self._ledger.put_records(
                {
                    f"{key_prefix}/{index}": reply.model_dump_json(exclude_defaults=True)
                    for index, reply in replies.items()
                },
                {self._purpose: self._compute_usage(list(replies.values()))},
            )
        return replies

    async def _generate_with_statistics(self, request: Request, indices: range) -> list[Reply]:
        top_logprobs = request.top_logprobs or _STATISTICS_TOP_LOGPROBS
        replies = await self.plugin.generate(request.replace(top_logprobs=top_logprobs), indices)
        # The tokens are about 100 times the size of the text, so they are stored only on request.
        return [
            reply.replace(
                **compute_token_statistics(reply.tokens),
                tokens=reply.tokens if request.top_logprobs else (),
            )
            for reply in replies
        ]

    def _compute_usage(self, replies: Sequence[Reply]) -> Usage:
        billed_prompts = [
            reply.usage for i, reply in enumerate(replies) if i == 0 or not reply.shares_prompt
        ]
        return self.add_price(
            Usage(
                prompt=sum(usage.prompt for usage in billed_prompts),
                cached=sum(usage.cached for usage in billed_prompts),
                generated=sum(reply.usage.generated for reply in replies),
            )
        )

    def _get_sampling_upper_bound(self, request: Request, sample_count: int) -> Usage:
        prompt_tokens = _get_token_upper_bound(request)
        return self.add_price(
            Usage(prompt=prompt_tokens, generated=sample_count * request.max_tokens)
        )

    def _get_scoring_upper_bound(self, request: Request, replies: Sequence[Message]) -> Usage:
        prompt_tokens = len(replies) * _get_token_upper_bound(request)
        prompt_tokens += sum(map(_get_token_upper_bound, replies))
        return self.add_price(Usage(prompt=prompt_tokens, generated=len(replies)))


def _get_token_upper_bound(value: Request | Message) -> int:
    # A token is at least one byte long, so this bound holds for every tokenizer.
    return len(value.model_dump_json(exclude_defaults=True).encode()) + _MAX_CHAT_TEMPLATE_TOKENS
