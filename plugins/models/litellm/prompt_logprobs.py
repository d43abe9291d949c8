"""Computes reply likelihoods from the prompt log probabilities of vLLM and SGLang."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Protocol, TypeVar

from si2ca._plugins.models.litellm.request_builder import Body, RequestBuilder
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.model import Likelihood, Message, Request
from si2ca.core.interfaces.usage import Usage
from si2ca.core.text.prefixes import get_common_prefix_length

SUPPORTED_SERVERS = ("vllm", "sglang")

_PLACEHOLDER = "\N{SNOWMAN}"
_TEMPLATE_FIELDS = {"messages", "tools", "chat_template_kwargs"}

T = TypeVar("T")


class PostFunction(Protocol):
    """POSTs `body` to `path` on the server and returns `parse(response)`."""

    async def __call__(self, path: str, body: Body, parse: Callable[[Any], T]) -> T: ...


async def locate_reply_tokens(
    post: PostFunction, request_builder: RequestBuilder, request: Request, reply: Message
) -> tuple[list[int], int]:
    """Return the conversation's token ids through `reply`, and the index where `reply` starts.

    Only the server has the chat template, so the conversation is tokenized twice: with the reply
    and with a placeholder. The reply is the range where the two differ. A dummy message is appended
    to both, because SGLang rewrites a final assistant message.
    """
    reply = reply.replace(content=request.prefill + reply.content)
    placeholder_reply = reply.replace(
        content=_PLACEHOLDER,
        reasoning=reply.reasoning and _PLACEHOLDER,
        tool_calls=[
            call.replace(arguments=f'{{"{_PLACEHOLDER}": 0}}') for call in reply.tool_calls
        ],
    )
    tool_results = [
        Message(role="tool", content=".", tool_call_id=call.id) for call in reply.tool_calls
    ]

    async def tokenize_conversation(message: Message) -> list[int]:
        messages = (
            *request.messages,
            message,
            *(tool_results or [Message(role="user", content=".")]),
        )
        body, _ = request_builder.build_body(
            Request(messages=messages, tools=request.tools), range(1), ()
        )
        template_body = {name: value for name, value in body.items() if name in _TEMPLATE_FIELDS}
        return await post(
            "/tokenize", template_body, lambda response: [*map(int, response["tokens"])]
        )

    token_ids, placeholder_ids = await gather_or_cancel(
        map(tokenize_conversation, (reply, placeholder_reply))
    )
    start = get_common_prefix_length(token_ids, placeholder_ids)
    suffix_length = get_common_prefix_length(token_ids[start:][::-1], placeholder_ids[start:][::-1])
    # The first token of the common suffix is the end-of-turn token, which belongs to the reply.
    return token_ids[: len(token_ids) - suffix_length + 1], min(start, len(token_ids) - 1)


async def compute_likelihood(
    post: PostFunction, server: str, token_ids: Sequence[int], start: int
) -> Likelihood:
    """Return the mean negative log probability of `token_ids[start:]`."""

    def parse_vllm_response(response: Any) -> Likelihood:
        entries = zip(token_ids, response["choices"][0]["prompt_logprobs"], strict=True)
        loss = -fmean(entry[str(token_id)]["logprob"] for token_id, entry in list(entries)[start:])
        return Likelihood(loss=loss, usage=Usage(prompt=len(token_ids), generated=1))

    def parse_sglang_response(response: Any) -> Likelihood:
        meta_info = response["meta_info"]
        entries = meta_info["input_token_logprobs"][start - len(token_ids) :]
        if [entry[1] for entry in entries] != token_ids[start:]:
            raise ValueError("the scored token ids differ from those in the request")
        usage = Usage(prompt=len(token_ids), cached=meta_info.get("cached_tokens") or 0)
        return Likelihood(loss=-fmean(entry[0] for entry in entries), usage=usage)

    body: Body
    if server == "vllm":
        path, parse = "/v1/completions", parse_vllm_response
        body = {"prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 0}
    else:
        path, parse = "/generate", parse_sglang_response
        # SGLang returns no log probability for the first token of the range.
        body = {"input_ids": token_ids, "return_logprob": True, "logprob_start_len": start - 1}
        body["sampling_params"] = {"max_new_tokens": 0}
    return await post(path, body, parse)
