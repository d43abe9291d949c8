"""Compares the `local` model with transformers on the same prompts, dtype and thread count.

Each request has a common system prompt, a unique task and four samples. Every implementation
gets all requests at once, after a warm-up on other prompts: `local`, transformers' continuous
batching, and `generate`. The sampled replies are then scored, as by the likelihood judge.
"""

import argparse
import asyncio
import random
import time

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from transformers.utils import logging

from si2ca._plugins.model_loading import get_fastest_dtype
from si2ca._plugins.models.local import LocalModel
from si2ca.core.interfaces.model import Message, Request
from si2ca.core.training.chat_template import ChatEncoder

SAMPLE_COUNT = 4
TARGET_SPEEDUP = 2.0
SYSTEM_PROMPT = (
    "You are a careful Python programmer. Write the function, then explain it step by step."
)
GOALS = ["the median", "the second largest", "the sum of the even ones", "the longest rising run"]


def make_requests(count, max_tokens, seed=0):
    """Return requests with prompts of about 100 to 500 tokens."""
    rng = random.Random(seed)
    requests = []
    for number in range(count):
        values = [rng.randrange(100) for _ in range(10 + 100 * number // max(count - 1, 1))]
        task = f"Given numbers such as {values}, write a function that finds {rng.choice(GOALS)}."
        messages = (
            Message(role="system", content=SYSTEM_PROMPT),
            Message(role="user", content=task),
        )
        requests.append(
            Request(messages=messages, temperature=0.8, top_p=0.95, max_tokens=max_tokens)
        )
    rng.shuffle(requests)
    return requests


async def time_local(name, dtype, requests, warmup_requests):
    """Return generated tokens per second, scoring seconds, the replies and their losses."""
    model = LocalModel(name=name, dtype=dtype)
    await asyncio.gather(
        *(model.generate(request, range(SAMPLE_COUNT)) for request in warmup_requests)
    )
    start = time.perf_counter()
    reply_groups = await asyncio.gather(
        *(model.generate(request, range(SAMPLE_COUNT)) for request in requests)
    )
    rate = sum(reply.usage.generated for group in reply_groups for reply in group) / (
        time.perf_counter() - start
    )
    await model.close()

    # Reload the model, so that scoring starts with an empty cache.
    await model.supports_feature("tools")
    replies = [[reply.message for reply in group] for group in reply_groups]
    start = time.perf_counter()
    scores = await asyncio.gather(*map(model.compute_likelihoods, requests[::4], replies[::4]))
    seconds = time.perf_counter() - start
    await model.close()
    return rate, seconds, replies, [score.loss for group in scores for score in group]


def time_continuous_batching(model, encoder, requests, warmup_requests):
    """Return the generated tokens per second of transformers' continuous batching."""
    first = requests[0]
    generation_config = GenerationConfig(
        do_sample=True,
        temperature=first.temperature,
        top_p=first.top_p,
        top_k=0,
        eos_token_id=encoder.tokenizer.eos_token_id,
    )
    # On a CPU, the default would reserve most of the host's memory.
    config = ContinuousBatchingConfig(
        **{"num_blocks": 128, "max_batch_tokens": 512} if model.device.type == "cpu" else {}
    )
    with model.continuous_batching_context_manager(
        generation_config, continuous_batching_config=config
    ) as manager:
        for batch in (warmup_requests, requests):
            prompts = [encoder.encode_prompt(request.messages) for request in batch]
            start = time.perf_counter()
            for prompt in prompts:
                for _ in range(SAMPLE_COUNT):
                    manager.add_request(prompt, max_new_tokens=batch[0].max_tokens)
            results = [manager.get_result(timeout=600) for _ in prompts * SAMPLE_COUNT]
            seconds = time.perf_counter() - start
    if error := next((result.error for result in results if result.error), None):
        raise SystemExit(f"continuous batching failed: {error}")
    return sum(len(result.generated_tokens) for result in results) / seconds


@torch.inference_mode()
def time_baseline_generation(model, encoder, requests):
    prompts = [encoder.encode_prompt(request.messages) for request in requests]
    batch = encoder.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    start = time.perf_counter()
    output = model.generate(
        **batch.to(model.device),
        do_sample=True,
        temperature=requests[0].temperature,
        top_p=requests[0].top_p,
        top_k=0,
        max_new_tokens=requests[0].max_tokens,
        num_return_sequences=SAMPLE_COUNT,
    )[:, batch["input_ids"].shape[1] :]
    is_stop_token = output == encoder.tokenizer.eos_token_id
    generated = int((is_stop_token.cumsum(1) - is_stop_token.int() == 0).sum())
    return generated / (time.perf_counter() - start)


@torch.inference_mode()
def time_baseline_scoring(model, encoder, requests, replies):
    """Score each reply in a separate unpadded pass that computes only the reply's logits."""
    losses = []
    start = time.perf_counter()
    for request, group in zip(requests, replies, strict=True):
        prompt_length = len(encoder.encode_prompt(request.messages))
        for reply in group:
            ids = encoder.encode_conversation((*request.messages, reply))
            end = ids.index(encoder.tokenizer.eos_token_id, prompt_length)
            ids = torch.tensor(ids[: end + 1], device=model.device)
            logits = model(ids[None, :-1], logits_to_keep=len(ids) - prompt_length).logits[0]
            losses.append(
                float(torch.nn.functional.cross_entropy(logits.float(), ids[prompt_length:]))
            )
    return time.perf_counter() - start, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    default_dtype = str(get_fastest_dtype(device)).removeprefix("torch.")
    parser.add_argument("--dtype", default=default_dtype, choices=["bfloat16", "float32"])
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--quick", action="store_true", help="2 requests of 8 tokens")
    args = parser.parse_args()
    requests = make_requests(*((2, 8) if args.quick else (args.requests, args.max_tokens)))

    # A GPU compiles kernels and captures graphs for each shape, so its warm-up is a full run.
    warmup_size = (len(requests), requests[0].max_tokens) if device.type == "cuda" else (1, 2)
    warmup_requests = make_requests(*warmup_size, seed=1)

    rate, seconds, replies, losses = asyncio.run(
        time_local(args.model, args.dtype, requests, warmup_requests)
    )
    torch.cuda.empty_cache()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.to(device)
    encoder = ChatEncoder(AutoTokenizer.from_pretrained(args.model))
    time_baseline_generation(model, encoder, make_requests(1, 2))
    baseline_rates = {"generate": time_baseline_generation(model, encoder, requests)}
    baseline_seconds, baseline_losses = time_baseline_scoring(
        model, encoder, requests[::4], replies[::4]
    )
    torch.cuda.empty_cache()
    baseline_rates["continuous batching"] = time_continuous_batching(
        model, encoder, requests, warmup_requests
    )

    print(
        f"{args.model}, {args.dtype} on {model.device}, {torch.get_num_threads()} threads, "
        f"{len(requests)} requests of {SAMPLE_COUNT} samples"
    )
    for name, baseline_rate in baseline_rates.items():
        print(
            f"generation, prefill included: local {rate:.0f} tokens/s, transformers' {name} "
            f"{baseline_rate:.0f}: {rate / baseline_rate:.1f}x (target {TARGET_SPEEDUP}x)"
        )
    print(
        f"scoring {len(losses)} replies: local {seconds:.1f} s, "
        f"transformers {baseline_seconds:.1f} s: {baseline_seconds / seconds:.1f}x "
        f"(target {TARGET_SPEEDUP}x)"
    )
    max_difference = max(
        abs(loss - baseline_loss)
        for loss, baseline_loss in zip(losses, baseline_losses, strict=True)
    )
    print(f"maximum loss difference: {max_difference:.1e}")


if __name__ == "__main__":
    main()
