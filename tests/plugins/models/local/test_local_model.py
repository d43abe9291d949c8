"""The `local` model on tiny random models, with transformers as the reference."""

import asyncio
import json
import logging
import subprocess
import sys
from collections import Counter

import pytest
import torch

from si2ca._plugins.models.local import LocalModel
from si2ca._plugins.models.local.engine.runners import PAGED_FAMILIES
from si2ca.core.errors import BadInput, ContextOverflow, InfrastructureError
from si2ca.core.interfaces.model import Message, Request
from support.tiny_models import save_tiny_model

TEXT = "Sort the list, drop its repeats, and return the sum of the three largest numbers. " * 9
PAGE_GB = 2 * 2 * 64 * 8 * 8 / 1e9
WINDOW = {"sliding_window": 40}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
ARCHITECTURES = {family: {} for family in sorted(PAGED_FAMILIES)} | {
    "gemma3_text": MIXED,
    "granitemoehybrid": {
        "layer_types": ["full_attention"] * 2,
        "mamba_n_heads": 4,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
    },
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "phi3": WINDOW,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS | WINDOW | {"use_sliding_window": True},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    # These use SequentialRunner.
    "gemma2": MIXED,
    "gpt2": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
}


def make_request(text, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return Request(messages=(Message(role="user", content=text),), **options)


def make_reply(text):
    return Message(role="assistant", content=text)


def run_with_model(model_directory, use_model, **options):
    """Run `use_model(model)` on a newly loaded model."""

    async def run_and_close():
        model = LocalModel(
            name=str(model_directory), **{"dtype": "float32", "cache_gb": 0.01} | options
        )
        try:
            return await use_model(model)
        finally:
            await model.close()

    return asyncio.run(run_and_close())


def generate_all(model_directory, requests, sample_indices=range(1), **options):
    return run_with_model(
        model_directory,
        lambda model: asyncio.gather(
            *(model.generate(request, sample_indices) for request in requests)
        ),
        **options,
    )


def get_contents(groups):
    return [[reply.message.content for reply in replies] for replies in groups]


def encode_prompt(tokenizer, request):
    chat = [{"role": message.role, "content": message.content} for message in request.messages]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text + request.prefill)


def generate_reference_reply(model, tokenizer, request, **options):
    ids = torch.tensor([encode_prompt(tokenizer, request)])
    output = model.generate(ids, max_new_tokens=request.max_tokens, do_sample=False, **options)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def compute_reference_logits(model, tokenizer, request):
    return model(torch.tensor([encode_prompt(tokenizer, request)])).logits[0, -1]


@torch.no_grad()
def compute_reference_loss(model, tokenizer, request, reply):
    prompt, reply_ids = encode_prompt(tokenizer, request), tokenizer.encode(reply + "<|im_end|>")
    labels = torch.tensor([[-100] * len(prompt) + reply_ids])
    return model(torch.tensor([prompt + reply_ids]), labels=labels).loss.item()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module", autouse=True)
def reference(model_directory):
    return save_tiny_model(model_directory)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_greedy_replies_and_losses_match_transformers(tmp_path, family):
    reference = save_tiny_model(tmp_path, family, **ARCHITECTURES[family])
    requests = [make_request(TEXT[:size]) for size in (3, 40, 150, 290)]
    reply_texts = ["", "42", TEXT[:280]]

    async def use_model(model):
        return await asyncio.gather(
            model.compute_likelihoods(
                requests[2], [make_reply(reply_text) for reply_text in reply_texts]
            ),
            *(model.generate(request, range(2)) for request in requests),
        )

    scores, *replies = run_with_model(tmp_path, use_model)
    assert get_contents(replies) == [
        [generate_reference_reply(*reference, request)] * 2 for request in requests
    ]
    losses = [
        compute_reference_loss(*reference, requests[2], reply_text) for reply_text in reply_texts
    ]
    assert [score.loss for score in scores] == pytest.approx(losses, abs=1e-4)


def test_reply_can_exceed_the_original_context_size_of_longrope(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    reference = save_tiny_model(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32
    )
    request = make_request("A question", max_tokens=20)
    expected = generate_reference_reply(*reference, request, use_cache=False)
    assert get_contents(generate_all(tmp_path, [request])) == [[expected]]


def test_bfloat16_losses_are_close_to_float32(model_directory, reference):
    request = make_request(TEXT[:100])
    (score,) = run_with_model(
        model_directory,
        lambda model: model.compute_likelihoods(request, [make_reply(TEXT)]),
        dtype="bfloat16",
    )
    assert score.loss == pytest.approx(compute_reference_loss(*reference, request, TEXT), abs=0.05)


def test_sample_is_independent_of_other_sequences_in_the_batch(model_directory):
    request = make_request(TEXT[:90], temperature=1)
    others = [make_request(TEXT[:size], temperature=1) for size in (10, 95, 400)]
    batched = get_contents(generate_all(model_directory, [*others, request], range(4)))[-1]
    assert get_contents(generate_all(model_directory, [request], range(2, 4), batch=1)) == [
        batched[2:]
    ]
    assert len(set(batched)) == 4


@pytest.mark.parametrize("page_count", [6, 9])
def test_small_cache_does_not_change_replies(model_directory, page_count):
    requests = [
        make_request(TEXT[index : index + 30 * index], temperature=1, max_tokens=70)
        for index in range(1, 7)
    ]
    small_cache_replies = generate_all(
        model_directory, requests, range(2), cache_gb=(page_count + 0.5) * PAGE_GB
    )
    assert get_contents(small_cache_replies) == get_contents(
        generate_all(model_directory, requests, range(2))
    )


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.4}, {"top_k": 9, "top_p": 0.6}],
    ids=str,
)
def test_samples_follow_the_requested_distribution(model_directory, reference, options):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    request = make_request("hi", **{"temperature": 1, "max_tokens": 1, "top_logprobs": 1} | options)
    logits = compute_reference_logits(*reference, request)[None] / request.temperature
    logits = TopKLogitsWarper(request.top_k or 999)(None, logits)
    expected = Counter()
    for token, probability in enumerate(
        TopPLogitsWarper(request.top_p)(None, logits)[0].softmax(0)
    ):
        expected[reference[1].decode([token])] += float(probability)
    (replies,) = generate_all(model_directory, [request], range(600))
    counts = Counter(reply.tokens[0].text for reply in replies)
    assert all(expected[text] > 0 for text in counts)
    assert (
        max(abs(counts[text] / 600 - probability) for text, probability in expected.items()) < 0.06
    )


def test_alternatives_have_the_unscaled_logprobs(model_directory, reference):
    request = make_request("hi", top_logprobs=5, temperature=0.3)
    ((reply,),) = generate_all(model_directory, [request])
    logprobs = compute_reference_logits(*reference, request).log_softmax(0)
    assert len(reply.tokens) == reply.usage.generated
    max_logprob = reply.tokens[0].alternatives[reference[1].decode([int(logprobs.argmax())])]
    assert max_logprob == pytest.approx(float(logprobs.max()), abs=1e-4)


def test_alternatives_include_the_sampled_token(model_directory):
    request = make_request("hi", top_logprobs=1, temperature=3)
    ((reply,),) = generate_all(model_directory, [request])
    assert all(token.text in token.alternatives for token in reply.tokens)
    assert any(len(token.alternatives) == 2 for token in reply.tokens)


@pytest.mark.parametrize("prefill", ["", '{"reason": "a'])
def test_random_model_replies_match_the_json_schema(model_directory, prefill):
    properties = {"reason": {"type": "string", "maxLength": 4}, "score": {"enum": [1, 7, 10]}}
    schema = {"properties": properties, "required": list(properties)}
    schema |= {"type": "object", "additionalProperties": False}
    unconstrained = make_request("Judge.", temperature=2, top_p=0.9, max_tokens=70)
    requests = [unconstrained.replace(json_schema=schema, prefill=prefill), unconstrained]
    replies, other_replies = generate_all(model_directory, requests, range(8))
    objects = [json.loads(prefill + reply.message.content) for reply in replies]
    assert all(len(value["reason"]) <= 4 and value["score"] in (1, 7, 10) for value in objects)
    assert len({value["reason"] for value in objects}) > 1
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert get_contents([other_replies]) == get_contents(
        generate_all(model_directory, [unconstrained], range(8))
    )


@pytest.mark.parametrize(
    "options",
    [{"json_schema": {"type": "table"}}, {"json_schema": {"type": "integer"}, "prefill": "x"}],
)
def test_unenforceable_json_schema_raises_bad_input(model_directory, options):
    with pytest.raises(BadInput, match="cannot enforce json_schema"):
        generate_all(model_directory, [make_request("Judge.", **options)])


def test_samples_with_a_common_prefix_equal_separate_samples(model_directory):
    request = make_request(TEXT[:40], temperature=0.25, max_tokens=20)

    async def use_model(model):
        return [(await model.generate(request, range(i, i + 1)))[0] for i in range(12)]

    separate = get_contents([run_with_model(model_directory, use_model)])
    assert len({text[:2] for text in separate[0]}) < len(set(separate[0]))
    for batch in (2, 64):
        assert (
            get_contents(generate_all(model_directory, [request], range(12), batch=batch))
            == separate
        )


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2"])
def test_16_bit_checkpoint_is_computed_in_float32(tmp_path, family):
    from transformers import AutoModelForCausalLM

    model, tokenizer = save_tiny_model(tmp_path, family, tie_word_embeddings=True)
    model.bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    request = make_request("hi")
    (score,) = run_with_model(
        tmp_path, lambda model: model.compute_likelihoods(request, [make_reply(TEXT[:50])])
    )
    expected = compute_reference_loss(model, tokenizer, request, TEXT[:50])
    assert score.loss == pytest.approx(expected, abs=2e-5)


def test_prefill_conditions_the_reply_and_is_excluded_from_it(model_directory, reference):
    request = make_request("hi", prefill="def f(")

    async def use_model(model):
        return await model.generate(request, range(1)), await model.compute_likelihoods(
            request, [make_reply("x")]
        )

    (reply,), (score,) = run_with_model(model_directory, use_model)
    assert reply.message.content == generate_reference_reply(*reference, request)
    assert score.loss == pytest.approx(compute_reference_loss(*reference, request, "x"), abs=1e-4)


def test_a_later_turn_reuses_the_earlier_prompt(model_directory, reference):
    first = make_request(TEXT[:200])
    second = first.replace(
        messages=(*first.messages, make_reply("No."), *make_request("Again.").messages)
    )

    async def use_model(model):
        return [await model.generate(request, range(3)) for request in (first, second)]

    first_replies, second_replies = run_with_model(model_directory, use_model)
    assert [reply.usage.cached for reply in first_replies] == [0] * 3
    assert [reply.usage.cached for reply in second_replies] == [first_replies[0].usage.prompt] * 3
    assert second_replies[0].usage.prompt == len(encode_prompt(reference[1], second))
    assert second_replies[0].message.content == generate_reference_reply(*reference, second)
    assert second_replies[0].usage.money == 0


def test_scored_replies_compute_their_context_once(model_directory, reference):
    request = make_request(TEXT)
    scores = run_with_model(
        model_directory,
        lambda model: model.compute_likelihoods(request, [make_reply(x) for x in "abc"]),
    )
    context = len(encode_prompt(reference[1], request))
    assert [score.usage.cached for score in scores] == [0, context - 1, context - 1]


def test_a_reply_ends_at_a_stop_token_or_a_limit(model_directory):
    requests = [
        make_request(TEXT[:9], temperature=5, max_tokens=60),
        make_request("x" * 1000, max_tokens=99),
    ]
    sampled_replies, long_prompt_replies = generate_all(model_directory, requests, range(30))
    assert {reply.finish_reason for reply in sampled_replies} == {"stop", "length"}
    assert all(
        reply.usage.generated == 60 for reply in sampled_replies if reply.finish_reason == "length"
    )
    assert not any("<|im_end|>" in reply.message.content for reply in sampled_replies)
    assert (long_prompt_replies[0].finish_reason, long_prompt_replies[0].usage.tokens) == (
        "length",
        1024,
    )


def test_prompt_longer_than_the_context_raises_context_overflow(model_directory):
    assert run_with_model(model_directory, lambda model: model.get_context_size()) == 1024
    with pytest.raises(ContextOverflow, match="1024"):
        generate_all(model_directory, [make_request("x" * 1024)])
    with pytest.raises(ContextOverflow, match="1024"):
        run_with_model(
            model_directory,
            lambda model: model.compute_likelihoods(make_request("x"), [make_reply("y" * 1024)]),
        )


def test_a_cache_too_small_for_one_sequence_names_the_option(model_directory):
    with pytest.raises(BadInput, match="cache_gb"):
        generate_all(model_directory, [make_request(TEXT)], cache_gb=3 * PAGE_GB)


def test_canceled_request_is_not_computed(model_directory):
    async def use_model(model):
        await model.supports_feature("tools")
        busy = asyncio.create_task(model.generate(make_request("a", max_tokens=999), range(99)))
        waiting = asyncio.create_task(model.generate(make_request(TEXT), range(1)))
        await asyncio.sleep(0.01)
        for task in (waiting, busy):
            task.cancel()
        await asyncio.wait([waiting, busy])
        return await model.generate(make_request(TEXT), range(1))

    (reply,) = run_with_model(model_directory, use_model, batch=1)
    assert reply.usage.cached < len(TEXT)


def test_failed_step_raises_infrastructure_error_and_the_model_recovers(tmp_path):
    # The added token has no embedding, so the forward pass fails. On a GPU, that would be fatal.
    reference = save_tiny_model(tmp_path)
    reference[1].add_tokens(["☃"])
    reference[1].save_pretrained(tmp_path)

    async def use_model(model):
        with pytest.raises(InfrastructureError):
            await model.generate(make_request("☃"), range(2))
        return await model.generate(make_request("e"), range(1))

    assert run_with_model(tmp_path, use_model, device="cpu")[
        0
    ].message.content == generate_reference_reply(*reference, make_request("e"))


def test_adapter_directory_matches_the_peft_model(model_directory, reference, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model_directory)
    adapted = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    request = make_request(TEXT[:50])
    expected = generate_reference_reply(adapted.eval(), reference[1], request)
    assert get_contents(generate_all(tmp_path, [request])) == [[expected]]
    assert expected != generate_reference_reply(*reference, request)
    (score,) = run_with_model(
        tmp_path,
        lambda model: model.compute_likelihoods(request, [make_reply(TEXT)]),
        dtype="bfloat16",
    )
    assert score.loss == pytest.approx(
        compute_reference_loss(adapted, reference[1], request, TEXT), abs=0.05
    )


def test_revision_changes_when_the_model_directory_is_overwritten(tmp_path):
    model = LocalModel(name=str(tmp_path))
    save_tiny_model(tmp_path)
    before = model.get_revision()
    (tmp_path / "notes.txt").write_text("Not part of the model.")
    assert model.get_revision() == before
    save_tiny_model(tmp_path)
    assert model.get_revision() != before
    assert LocalModel(name="owner/model").get_revision() == ""


def test_load_failure_raises_bad_input_with_a_one_line_message(model_directory, tmp_path):
    save_tiny_model(tmp_path / "base", chat_template=None)
    save_tiny_model(tmp_path / "truncated")
    (tmp_path / "truncated" / "model.safetensors").write_bytes(b"truncated")
    (tmp_path / "empty").mkdir()
    for name, options, message in [
        (tmp_path / "base", {}, "no chat template"),
        (tmp_path / "truncated", {}, "cannot load"),
        (tmp_path / "empty", {}, "cannot load"),
        (tmp_path / "missing", {}, "no such directory"),
        (model_directory, {"device": "abacus"}, "device abacus"),
    ]:
        with pytest.raises(BadInput, match=message) as raised:
            generate_all(name, [make_request("hi")], **options)
        assert "\n" not in str(raised.value)


def test_missing_weights_are_rejected(tmp_path):
    model, _ = save_tiny_model(tmp_path)
    model.config.num_hidden_layers = 3
    model.config.save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"lacks .*layers\.2"):
        generate_all(tmp_path, [make_request("hi")])


def test_custom_model_code_is_never_executed(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}'
    )
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match="custom code"):
        generate_all(tmp_path, [make_request("hi")])
    assert not (tmp_path / "ran").exists()


def test_loading_and_generating_print_nothing(tmp_path, capfd, caplog, monkeypatch):
    _, tokenizer = save_tiny_model(tmp_path)
    tokenizer.clean_up_tokenization_spaces = True
    tokenizer.save_pretrained(tmp_path)
    capfd.readouterr()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    generate_all(tmp_path, [make_request("hi", top_logprobs=1)])
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")


def test_missing_torch_is_reported_on_first_use_with_the_install_command():
    code = """
import asyncio, sys
sys.modules["torch"] = None
from si2ca._plugins.models.local import LocalModel
asyncio.run(LocalModel(name="any").supports_feature("tools"))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith("BadInput: local: needs torch: pip install 'si2ca[local]'\n")


def test_models_with_tied_weights_load_concurrently(tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    models = [LocalModel(name=str(tmp_path), cache_gb=0.01) for _ in range(8)]

    async def generate_concurrently():
        try:
            return await asyncio.gather(
                *(model.generate(make_request("Hi"), range(1)) for model in models)
            )
        finally:
            await asyncio.gather(*(model.close() for model in models))

    assert (
        len({replies[0].message.content for replies in asyncio.run(generate_concurrently())}) == 1
    )
