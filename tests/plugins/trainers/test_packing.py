import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from trl.trainer.utils import add_fused_lm_head

import si2ca
from si2ca._plugins import model_loading
from si2ca._plugins.trainers.packing import find_activation_capacity, group_by_token_budget
from support.json_lines import write_rows
from support.random_answer_model import make_chat_row
from support.tiny_models import save_tiny_model


@given(st.lists(st.integers(1, 60), min_size=1), st.integers(1, 100), st.integers(1, 9), st.data())
def test_groups_hold_each_sequence_once_within_the_limits(lengths, max_tokens, max_count, data):
    min_groups = data.draw(st.integers(1, len(lengths)))
    groups = group_by_token_budget(lengths, max_tokens, max_count, min_groups)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert len(groups) >= min_groups
    for group in groups:
        assert 1 <= len(group) <= max_count
        assert len(group) == 1 or sum(lengths[index] for index in group) <= max_tokens


@pytest.mark.parametrize(
    ("family", "overrides", "is_packed"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 16}, True),
        # The convolution would carry state from one packed sequence to the next.
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_default_sft_pads_nothing_and_trains_as_one_sequence_per_pass_does(
    family, overrides, is_packed, tmp_path, monkeypatch
):
    model = tmp_path / "model"
    save_tiny_model(model, family, **overrides)
    rows = [make_chat_row(f"t{n}", f"Say {n}.", "yes " * n**2) for n in range(10)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"model": model, "validation_share": 0}
    spec = "sft:epochs=1,batch=5,lora_rank=4,learning_rate=0.001"
    expected = si2ca.train(f"{spec},micro_batch=1", data, out=tmp_path / "single", **options)
    token_counts, forward = [], torch.nn.Embedding.forward

    def count_and_forward(self, ids):
        token_counts.extend([ids.numel()] * self.training)
        return forward(self, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", count_and_forward)
    result = si2ca.train(spec, data, out=tmp_path / "packed", **options)
    assert sum(token_counts) == result.figures["tokens"]
    assert (len(token_counts) < len(rows)) == is_packed
    assert result.curve == [pytest.approx(point, rel=1e-4) for point in expected.curve]
    packed, single = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("packed", "single")
    )
    torch.testing.assert_close(packed, single, atol=1e-4, rtol=0)


def test_mixed_precision_with_recomputation_gives_nearly_the_float32_losses(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "model", initializer_range=0.05)
    rows = [make_chat_row(f"t{n}", f"Say {n}.", "yes " * n) for n in range(5)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    losses = {}
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(model_loading, "get_fastest_dtype", lambda _, dtype=dtype: dtype)
        spec = f"sft:steps=2,learning_rate=0.003,recompute={dtype == torch.bfloat16}"
        result = si2ca.train(spec, data, model=tmp_path / "model", out=tmp_path / str(dtype))
        losses[dtype] = [point["loss"] for point in result.curve + result.validation_curve]
    assert losses[torch.bfloat16] != losses[torch.float32]
    assert losses[torch.bfloat16] == pytest.approx(losses[torch.float32], abs=0.02)


@pytest.mark.parametrize(("free_megabytes", "expected"), [(9000, 1024), (1000, 512), (200, 0)])
def test_activation_capacity_is_the_largest_halving_that_fits(
    free_megabytes, expected, tmp_path, monkeypatch
):
    # A simulated CUDA device, on which each token of a pass takes one megabyte.
    model, _ = save_tiny_model(tmp_path)
    add_fused_lm_head(model)
    token_counts = []

    def allocate_memory(module, arguments):
        token_counts.append(arguments[0].numel())
        if token_counts[-1] > free_megabytes:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(allocate_memory)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_megabytes * 10**6, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: token_counts[-1] * 10**6)
    assert find_activation_capacity(model, 1024) == expected
    assert all(weight.grad is None for weight in model.parameters())
