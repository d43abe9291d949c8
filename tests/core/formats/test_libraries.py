"""Tests that `datasets` and TRL accept exported files without any si2ca code."""

import json
import math

import datasets
import pytest
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import si2ca
from si2ca.core.environments.shell import BASH_TOOL
from support.json_lines import write_rows
from support.tiny_models import save_tiny_model

UNIFORM_ROW_COUNT = 12


def make_assistant_message(arguments, **fields):
    call = {"id": "call", "function": {"name": "bash", "arguments": arguments}}
    return {"role": "assistant", "content": "Next.", "tool_calls": [call]} | fields


def make_trajectory_row(instance_id, winner, loser, **fields):
    """Return a row in the si2ca dataset format with one judged turn."""
    candidates = [
        message | {"command": str(score), "judge": {"mean_weighted_total": score}}
        for message, score in ((winner, 9), (loser, 3))
    ]
    step = {"step": 0, "decision": "score_comparison", "winner_idx": 0, "candidates": candidates}
    tool_message = {"role": "tool", "content": "é", "tool_call_id": "call"}
    return {
        "instance_id": instance_id,
        "curation_strategy": "full_self_judgement",
        "messages": [{"role": "user", "content": "Fix it."}, winner, tool_message],
        "self_judgement_log": [step],
    } | fields


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run of uniform episodes, followed by two that introduce new fields and types."""
    directory = tmp_path_factory.mktemp("libraries")
    list_message, edit_message = (
        make_assistant_message({"command": "ls"}),
        make_assistant_message({"command": "touch a"}),
    )
    rows = [
        make_trajectory_row(f"a-{number}", list_message, edit_message)
        for number in range(UNIFORM_ROW_COUNT)
    ]
    rows += [
        make_trajectory_row(
            "y",
            list_message | {"reasoning_content": "Hmm."},
            make_assistant_message('{"command": "cut'),
            resolved=True,
        ),
        make_trajectory_row(
            "z",
            make_assistant_message({"command": ["ls"], "timeout": 5}),
            {"content": "Done."},
            tools=[BASH_TOOL],
        ),
    ]
    return si2ca.import_runs(write_rows(directory / "logs.jsonl", rows), out=directory / "run").out


def export_and_load(run_directory, export_format, directory):
    """Return the rows as written, and as loaded with types inferred from the first half."""
    output_path = si2ca.export(
        run_directory, format=export_format, out=directory / "rows.jsonl"
    ).out
    written = [json.loads(line) for line in output_path.read_bytes().splitlines()]
    options = {"chunksize": output_path.stat().st_size // 2, "cache_dir": str(directory / "cache")}
    return written, datasets.load_dataset(
        "json", data_files=str(output_path), split="train", **options
    )


@pytest.fixture(autouse=True)
def disable_download_counts(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def make_one_step_config(config, directory):
    output_options = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    cpu_options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    return config(
        str(directory), max_steps=1, per_device_train_batch_size=2, **output_options, **cpu_options
    )


@pytest.mark.parametrize("export_format", ["sft", "preference", "atif"])
def test_an_export_loads_unchanged_when_its_last_episodes_add_fields(
    run_directory, tmp_path, export_format
):
    written, loaded = export_and_load(run_directory, export_format, tmp_path)
    assert len(written) == UNIFORM_ROW_COUNT + 2
    assert list(loaded) == written


def test_trl_tokenizes_sft_rows_with_the_chat_template_and_trains(run_directory, tmp_path):
    written, loaded = export_and_load(run_directory, "sft", tmp_path)
    model, tokenizer = save_tiny_model(tmp_path / "model")
    config = make_one_step_config(SFTConfig, tmp_path)
    trainer = SFTTrainer(model, config, train_dataset=loaded, processing_class=tokenizer)
    for row, prepared in zip(written, trainer.train_dataset, strict=True):
        text = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
        assert tokenizer.decode(prepared["input_ids"]) == text
    assert 0 < trainer.train().training_loss < math.inf


def test_trl_tokenizes_preference_rows_with_the_chat_template_and_trains(run_directory, tmp_path):
    written, loaded = export_and_load(run_directory, "preference", tmp_path)
    _, tokenizer = save_tiny_model(tmp_path / "model")
    config = make_one_step_config(DPOConfig, tmp_path)
    trainer = DPOTrainer(str(tmp_path / "model"), args=config, train_dataset=loaded)
    for row, prepared in zip(written, trainer.train_dataset, strict=True):
        for side in ("chosen", "rejected"):
            chat = row["prompt"] + row[side]
            text = tokenizer.apply_chat_template(chat, tools=row["tools"], tokenize=False)
            assert tokenizer.decode(prepared["prompt_ids"] + prepared[f"{side}_ids"]) == text
    # At the first step the model equals the reference model, so the DPO loss is log(2).
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-3)
