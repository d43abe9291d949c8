"""The model interface, and its requests, messages and replies."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from si2ca.core.errors import BadInput
from si2ca.core.interfaces.fingerprint import Fingerprint
from si2ca.core.interfaces.plugin import Plugin
from si2ca.core.interfaces.usage import Usage
from si2ca.core.text.reasoning import split_reasoning
from si2ca.core.values import FrozenModel, compute_hash

_TRUNCATING_FINISH_REASONS = frozenset(
    {"length", "content_filter", "max_tokens", "model_length", "model_context_window_exceeded"}
)
_encode_strict_json = json.JSONEncoder(allow_nan=False).encode


class ToolCall(FrozenModel):
    """A tool call exactly as the model generated it."""

    id: str
    name: str
    arguments: str
    """JSON text, which may be malformed."""

    def parse_arguments(self) -> dict[str, Any] | None:
        """Return the arguments, or None unless they are a JSON object without NaN or Infinity."""
        try:
            arguments = from_json(self.arguments.encode() or b"{}")
            if not isinstance(arguments, dict):
                return None
            if not all(isinstance(value, str) for value in arguments.values()):
                _encode_strict_json(arguments)
        except ValueError:
            return None
        return arguments

    def to_valid_arguments(self) -> dict[str, Any]:
        """Return the arguments or, if they are malformed, an object that contains their text."""
        arguments = self.parse_arguments()
        return {"arguments": self.arguments} if arguments is None else arguments


class Message(FrozenModel):
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    """An assistant's reasoning text, if the model returns it separately from `content`."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """In a `tool` message, the `ToolCall.id` that it responds to."""
    provider_fields: dict[str, Any] | None = None
    """Opaque data that the provider requires in later requests, such as signed thinking blocks."""

    def separate_reasoning(self) -> "Message":
        """Return this message with inline reasoning, such as `<think>`, moved to `reasoning`.

        Parse actions and scores from the result. Histories and exports keep the original message.
        """
        inline_reasoning, answer, _ = split_reasoning(self.content)
        if answer == self.content:
            return self
        reasoning = "\n".join(filter(None, (self.reasoning, inline_reasoning)))
        return self.replace(content=answer, reasoning=reasoning or None)


class Request(FrozenModel):
    """The input of a model: a conversation and sampling parameters."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    """Tool definitions in OpenAI's format."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    max_tokens: int = 4096
    """The maximum number of generated tokens per sample."""
    seed: int = 0
    """Part of the request's hash. To seed a sampler, use `get_sample_seed`."""
    json_schema: dict[str, Any] | None = None
    """The JSON schema of the reply, enforced if the model supports constrained decoding."""
    top_logprobs: int = 0
    """The number of alternatives to report for each generated token."""
    prefill: str = ""
    """Text that generation continues from, if the model supports it. Not part of the reply."""
    task_id: str = ""
    """Routes an episode to one replica and looks up recorded replies. Never sent to a model."""
    cache_after: tuple[int, ...] = ()
    """Prompt cache hints: the indices of messages that end a prefix that later requests repeat."""
    provider_fields: dict[str, Any] | None = None
    """Further request fields in OpenAI's format, such as `stop`, for a model that has a server."""
    return_token_ids: bool = False
    """Whether to ask for `Reply.token_ids` and the related fields."""

    @cached_property
    def digest(self) -> str:
        """The content hash, which excludes `cache_after`."""
        # Each message caches its hash, so a turn hashes only the new messages.
        parameters = self.model_dump_json(
            exclude={"messages", "cache_after"}, exclude_defaults=True
        )
        return compute_hash("".join([message.digest for message in self.messages]), parameters)

    def get_sample_seed(self, sample_index: int) -> int:
        """Return the seed of one sample. Seeds are consecutive, as servers seed `n` choices."""
        if self.top_logprobs:  # Requesting log probabilities must not change the samples.
            return self.replace(top_logprobs=0).get_sample_seed(sample_index)
        return int(self.digest[:8], 16) // 4 + sample_index


class Token(FrozenModel):
    """A generated token, and the log probabilities of the most likely tokens at its position."""

    text: str
    alternatives: dict[str, float]


class Reply(FrozenModel):
    """One sample from a model."""

    message: Message
    finish_reason: str = "stop"
    """Why generation ended, in OpenAI's terms: `length` means that `max_tokens` was reached."""
    usage: Usage = Usage()
    """All prompt tokens of the request, and the generated tokens of this sample only."""
    tokens: tuple[Token, ...] = ()
    """The generated tokens, if the request set `top_logprobs` and the model supports it."""
    shares_prompt: bool = True
    """False if each sample needs a separate request, so that the prompt is billed for each."""
    mean_logprob: float | None = None
    """See `Draft.mean_logprob`. The caller of a model computes it from `tokens`."""
    mean_entropy: float | None = None
    """See `Draft.mean_entropy`. The caller of a model computes it from `tokens`."""
    token_ids: tuple[int, ...] = ()
    """The generated token ids, if the request asked for them and the server returned them."""
    token_logprobs: tuple[float, ...] = ()
    """The log probability of each of `token_ids`, or empty if the server returned none."""
    prompt_token_ids: tuple[int, ...] = Field(default=(), exclude=True)
    """The prompt's token ids. They are stored once per turn, as `Turn.prompt_tokens`."""

    @property
    def is_truncated(self) -> bool:
        """Whether a token limit or a content filter ended the reply, or it ends in reasoning."""
        return (
            self.finish_reason in _TRUNCATING_FINISH_REASONS
            or split_reasoning(self.message.content).is_unfinished
        )

    @property
    def is_complete(self) -> bool:
        """Whether the reply is not truncated, and has a tool call or text besides its reasoning."""
        has_output = self.message.tool_calls or self.message.separate_reasoning().content.strip()
        return bool(has_output) and not self.is_truncated


class Likelihood(FrozenModel):
    """The likelihood of a given reply under a model."""

    loss: float
    """The mean negative log probability of the reply's tokens."""
    usage: Usage = Usage()


class Model(Plugin):
    """A language model. Register subclasses with the `si2ca_models` hook.

    Only `generate` is required. An instance loads its resources on first use, serves concurrent
    requests, and is bound to one event loop. The caller handles caching and budgets.
    """

    @abstractmethod
    async def generate(self, request: Request, draws: range) -> list[Reply]:
        """Sample replies with a single billed request.

        Args:
            request: The conversation and the sampling parameters.
            draws: The sample indices. Seed sample `i` with `request.get_sample_seed(i)`.

        Returns:
            The replies for a nonempty prefix of `draws`, in order. The caller requests the
            remaining indices in another call.

        Raises:
            InfrastructureError: A transient failure persisted through the model's own retries.
            ContextOverflow: The prompt exceeds the context length.
            BadInput: No request can succeed, for example because the API key is invalid.
        """

    async def compute_likelihoods(
        self, request: Request, replies: Sequence[Message]
    ) -> list[Likelihood]:
        """Compute the likelihood of given replies, without sampling.

        Args:
            request: The conversation that each reply continues.
            replies: The assistant messages to score.

        Returns:
            One likelihood per reply, in order.

        Raises:
            BadInput: The model does not support likelihoods, which is the default.
            InfrastructureError: As in `generate`.
            ContextOverflow: As in `generate`.
        """
        raise BadInput("this model gives no likelihoods: choose another --judge or --judge-model")

    async def supports_feature(self, feature: Literal["tools", "logprobs", "likelihoods"]) -> bool:
        """Report whether the model supports an optional feature.

        Args:
            feature: `tools` for native tool calls, `logprobs` for `Reply.tokens`, or
                `likelihoods` for `compute_likelihoods`.

        Returns:
            Whether the feature is supported. The default is False for all.
        """
        return False

    async def get_context_size(self) -> int | None:
        """Return the maximum number of prompt plus generated tokens, or None if unknown."""
        return None

    @property
    def requires_request_per_sample(self) -> bool:
        """Whether `generate` is known to return one reply. If so, samples run concurrently."""
        return False

    def get_revision(self) -> str:
        """Return a string that changes with the model's local files, or "" if it has none.

        The revision is part of the cache key, so samples of an older version are not reused.
        """
        return ""

    async def fetch_fingerprint(self) -> Fingerprint:
        """Identify the weights or the program that the model's name currently refers to.

        A run records the fingerprint, and refuses to resume if it has changed.

        Returns:
            Named facts, such as a checkpoint's path, without URLs or keys. The default is none.

        Raises:
            InfrastructureError: The model cannot be reached.
        """
        return {}

    def compute_price(self, usage: Usage) -> float | None:
        """Convert token counts to a cost.

        Args:
            usage: The prompt, cached and generated token counts.

        Returns:
            The cost in US dollars, or None if unknown. `--budget-money` requires a price.
        """
        return None

    async def close(self) -> None:
        """Release connections, threads and weights. May be called more than once."""
