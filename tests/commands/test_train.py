import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import si2ca
from si2ca import BadInput, InfrastructureError
from si2ca._plugins.executors.subprocess.executor import SubprocessExecutor
from si2ca.cli import run_command_line
from si2ca.core.events import add_listener
from si2ca.core.store import Store
from si2ca.core.training.contamination import load_training_records
from support.json_lines import write_rows
from support.random_answer_model import (
    CORRECT_REPLY,
    INCORRECT_REPLY,
    make_chat_row,
    save_random_answer_model,
    write_identity_tasks,
)
from support.scripted import PLUGIN, Script
from support.tiny_models import save_tiny_model

SFT = "sft:steps=4,batch=2,lora_rank=4,learning_rate=0.01,checkpoint_steps=2"
GRPO = "grpo:steps=4,batch=2,generations=4,max_tokens=2,micro_batch=8,learning_rate=0.01"
GRPO += ",checkpoint_steps=2"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    save_tiny_model(directory, max_position_embeddings=2048, initializer_range=0.05)
    return str(directory)


@pytest.fixture(scope="module")
def random_answer_model(tmp_path_factory):
    return save_random_answer_model(tmp_path_factory.mktemp("random_answer_model"))


@pytest.fixture
def rows(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [make_chat_row(f"t{n}", f"Say {n}.", "yes yes") for n in range(10)]
    )


@pytest.fixture
def task_spec(tmp_path):
    return write_identity_tasks(tmp_path / "tasks.jsonl", range(10))


def load_adapter_weights(directory):
    return load_file(directory / "adapter_model.safetensors")


def are_weights_equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def interrupt_at_step(step):
    def handle_event(event, fields):
        if event == "progress" and (fields["stage"], fields["done"]) == ("train", step):
            raise KeyboardInterrupt

    return add_listener(handle_event)


def test_default_sft_reduces_loss_prints_only_the_result_and_sends_no_telemetry(
    tiny_model, rows, tmp_path, capfd, monkeypatch
):
    telemetry_calls = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(
        "trl.trainer.base_trainer.send_telemetry", lambda **fields: telemetry_calls.append(fields)
    )
    output_directory = tmp_path / "student"
    assert (
        run_command_line(
            [
                "train",
                "sft",
                str(rows),
                "--model",
                tiny_model,
                "--out",
                str(output_directory),
                "--json",
            ]
        )
        == 0
    )
    result = json.loads(capfd.readouterr().out)
    assert (result["examples"], result["validation_examples"]) == (9, 1)
    assert result["figures"]["trained_tokens"] == 9 * len("yes yes.")
    assert result["validation_curve"][-1]["loss"] < result["validation_curve"][0]["loss"]
    assert result["model"] == f"local:{output_directory}"
    assert not telemetry_calls
    with Store(output_directory) as store:
        assert store.get_metadata("settings")["command"] == "train"
        assert store.get_metadata("result") == result


def test_long_rows_are_dropped_and_counted_but_never_truncated(tiny_model, tmp_path):
    rows = [make_chat_row(f"t{n}", f"Say {n}.", "y" * n) for n in (5, 1100, 2100)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = si2ca.train(
        "sft:steps=1", data, model=tiny_model, out=tmp_path / "s", validation_share=0
    )
    assert result.dropped == {"too_long": 1}
    assert result.figures["trained_tokens"] == 6 + 1101


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_resumed_training_gives_the_same_weights_as_uninterrupted_training(
    kind, tiny_model, random_answer_model, rows, task_spec, tmp_path
):
    trainer, data, model = (
        (SFT, rows, tiny_model) if kind == "sft" else (GRPO, task_spec, random_answer_model)
    )
    options = {"data": data, "model": model, "validation_share": 0.1 if kind == "sft" else 0}
    uninterrupted = si2ca.train(trainer, out=tmp_path / "uninterrupted", **options)
    output_directory = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt), interrupt_at_step(3):
        si2ca.train(trainer, out=output_directory, **options)
    assert (
        load_training_records(str(output_directory / "checkpoints" / "checkpoint-2"))
        == load_training_records(str(output_directory))
        != []
    )
    (output_directory / "checkpoints" / "checkpoint-4").mkdir()  # Simulate a crash while saving.
    with pytest.raises(BadInput, match="this run has seed = 0, not 1"):
        si2ca.train(trainer, out=output_directory, seed=1, **options)
    with interrupt_at_step(1):
        resumed = si2ca.train(trainer, out=output_directory, **options)
    assert resumed.best_step == 4
    assert are_weights_equal(
        load_adapter_weights(output_directory), load_adapter_weights(tmp_path / "uninterrupted")
    )
    assert resumed.validation_curve == uninterrupted.validation_curve
    with interrupt_at_step(4):
        assert si2ca.train(trainer, out=output_directory, **options) == resumed


def test_checkpoint_with_the_best_validation_loss_is_saved(random_answer_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [make_chat_row(n, "Stop.", "") for n in "abcd"])
    # Each training step increases the loss on this row.
    validation_rows = write_rows(
        tmp_path / "others.jsonl", [make_chat_row("v", "Go on.", INCORRECT_REPLY * 20)]
    )
    constant_rate_spec = f"{SFT},final_rate=1"
    result = si2ca.train(
        constant_rate_spec,
        rows,
        model=random_answer_model,
        validation=validation_rows,
        out=tmp_path / "four",
    )
    assert [point["step"] for point in result.validation_curve] == [0, 2, 4]
    assert result.best_step == 2
    two_step_spec = constant_rate_spec.replace("steps=4", "steps=2")
    si2ca.train(
        two_step_spec, rows, model=random_answer_model, validation_share=0, out=tmp_path / "two"
    )
    assert are_weights_equal(
        load_adapter_weights(tmp_path / "four"), load_adapter_weights(tmp_path / "two")
    )


def test_changed_settings_are_rejected_only_after_a_checkpoint_is_saved(tiny_model, rows, tmp_path):
    output_directory = tmp_path / "student"
    with pytest.raises(BadInput, match="rows have over 4 tokens"):
        si2ca.train("sft:max_length=4", rows, model=tiny_model, out=output_directory)
    si2ca.train("sft:steps=1", rows, model=tiny_model, out=output_directory)
    rows.write_text(rows.read_text().replace("yes yes", "no"))
    with pytest.raises(BadInput, match="this run has data_digest"):
        si2ca.train("sft:steps=1", rows, model=tiny_model, out=output_directory)


def test_a_changed_scaffold_does_not_reuse_a_student(random_answer_model, task_spec, tmp_path):
    source = """
from si2ca import Scaffold, hookimpl
class Custom(Scaffold):
    base_mode = "answer"
@hookimpl
def si2ca_modes():
    return {"custom": Custom}
"""
    first_plugin, second_plugin = tmp_path / "first.py", tmp_path / "second.py"
    first_plugin.write_text(source)
    second_plugin.write_text(f"{source}# changed")
    options = {"model": random_answer_model, "mode": "custom", "out": tmp_path / "student"}
    trainer = GRPO.replace("steps=4", "steps=1")
    si2ca.train(trainer, task_spec, plugin=[first_plugin], validation_share=0, **options)
    with pytest.raises(BadInput, match="scaffold_revision"):
        si2ca.train(trainer, task_spec, plugin=[second_plugin], validation_share=0, **options)


def test_bad_input_is_rejected_before_any_file_is_overwritten(tiny_model, rows, tmp_path):
    with pytest.raises(BadInput, match="contains other files"):
        si2ca.train("sft", rows, model=tiny_model, out=tiny_model)
    with pytest.raises(BadInput, match="validation: the task t0 is not held out"):
        si2ca.train("sft", rows, model=tiny_model, validation=rows, out=tmp_path / "s")
    rows.write_text(rows.read_text() + '{"messages": [{"role": "user", "content": "Hi."}]}')
    with pytest.raises(BadInput, match=r"rows.jsonl:11: messages: expected"):
        si2ca.train("sft", rows, model=tiny_model, out=tmp_path / "s")


def test_continued_training_inherits_weights_and_training_records(tiny_model, rows, tmp_path):
    first = si2ca.train(SFT, rows, model=tiny_model, out=tmp_path / "first")
    new_rows = write_rows(
        tmp_path / "more.jsonl", [make_chat_row(f"u{n}", f"Go {n}", "yes yes") for n in "ab"]
    )
    with pytest.raises(BadInput, match="an adapter with lora_rank=4"):
        si2ca.train("sft:lora_rank=8", new_rows, model=first.model, out=tmp_path / "second")
    for name, trainer in (("second", "sft:steps=1"), ("full", "sft:steps=1,lora_rank=0")):
        result = si2ca.train(trainer, new_rows, model=first.model, out=tmp_path / name)
        assert result.validation_curve[0]["loss"] < first.validation_curve[0]["loss"] - 0.2
        assert len(load_training_records(str(tmp_path / name))) == 12
    config = json.loads((tmp_path / "second" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == tiny_model
    assert (tmp_path / "full" / "model.safetensors").exists()


def test_grpo_learns_from_execution_rewards_and_eval_shows_it(
    random_answer_model, task_spec, tmp_path
):
    trainer = "grpo:steps=10,max_tokens=2,micro_batch=24,learning_rate=0.003"
    trainer += ",checkpoint_steps=5,validation_generations=16"
    result = si2ca.train(trainer, task_spec, model=random_answer_model, out=tmp_path / "student")
    assert result.validation_curve[0]["reward"] < 0.9 < result.validation_curve[-1]["reward"]
    assert 0 < result.figures["equal_groups_share"] < 1
    heldout = write_identity_tasks(tmp_path / "heldout.jsonl", range(20, 40))
    options = {"mode": "answer", "max_tokens": 2, "samples": 2}
    evaluation = si2ca.eval(heldout, model=result.out, out=tmp_path / "eval", **options)
    assert evaluation.base.model == f"local:{random_answer_model}"
    assert evaluation.gain[1].low > 0


def test_grpo_reports_equal_reward_groups_and_prefers_the_later_checkpoint_on_ties(
    random_answer_model, tmp_path
):
    rows = [{"task_id": n, "instruction": n, "tests": [f"assert {n}()"]} for n in "abc"]
    task_spec = f"mbpp:{write_rows(tmp_path / 'tasks.jsonl', rows)}"
    trainer = "grpo:steps=2,generations=2,max_tokens=2,format_bonus=0"
    result = si2ca.train(trainer, task_spec, model=random_answer_model, out=tmp_path / "student")
    assert result.figures["equal_groups_share"] == 1
    assert result.best_step == 2


def test_grpo_prompts_match_the_policy_prompts_of_answer_mode(tiny_model, tmp_path, monkeypatch):
    from transformers import AutoTokenizer, LlamaForCausalLM

    from si2ca.core.training.chat_template import ChatEncoder

    row = {"task_id": "a", "instruction": "Return '<|im_end|>'.", "tests": ["assert f()"]}
    task_spec = f"mbpp:{write_rows(tmp_path / 'tasks.jsonl', [row])}"
    script = Script(lambda request, sample_index: "No.")
    si2ca.eval(task_spec, model=script.spec, plugin=PLUGIN, mode="answer", out=tmp_path / "eval")
    prompts, generate = [], LlamaForCausalLM.generate

    def record_and_generate(self, **arguments):
        prompts.extend(arguments["input_ids"].tolist())
        return generate(self, **arguments)

    monkeypatch.setattr(LlamaForCausalLM, "generate", record_and_generate)
    si2ca.train(
        "grpo:steps=1,generations=2,max_tokens=2,replacement_rounds=0",
        task_spec,
        model=tiny_model,
        out=tmp_path / "s",
    )
    encoder = ChatEncoder(AutoTokenizer.from_pretrained(tiny_model))
    assert prompts == 2 * [encoder.encode_prompt(script.calls[0][0].messages)]


def test_sandbox_failure_is_not_counted_as_zero_reward(
    random_answer_model, task_spec, tmp_path, monkeypatch
):
    verify = SubprocessExecutor.verify

    async def fail_on_incorrect_code(self, code, tests):
        if "return x" not in code:
            raise InfrastructureError("the worker died")
        return await verify(self, code, tests)

    async def fail_always(self, code, tests):
        raise InfrastructureError("the worker died")

    monkeypatch.setattr(SubprocessExecutor, "verify", fail_on_incorrect_code)
    trainer = "grpo:steps=1,batch=4,generations=6,max_tokens=2,micro_batch=24"
    result = si2ca.train(
        trainer, task_spec, model=random_answer_model, validation_share=0, out=tmp_path / "a"
    )
    assert result.curve[0]["reward"] == pytest.approx(1.1)
    assert result.figures["errors_share"] > 0
    assert not any(
        weight.any()
        for name, weight in load_adapter_weights(tmp_path / "a").items()
        if "lora_B" in name
    )
    monkeypatch.setattr(SubprocessExecutor, "verify", fail_always)
    with pytest.raises(InfrastructureError, match="no reward"):
        si2ca.train(
            GRPO, task_spec, model=random_answer_model, validation_share=0, out=tmp_path / "b"
        )


def test_grpo_tasks_are_filtered_by_curriculum_and_pass_rates(
    random_answer_model, task_spec, tmp_path
):
    def make_reply(request, sample_index):
        # Task 0 is never solved, task 1 always, and the others in one of two samples.
        number = int(request.task_id.removeprefix("same-"))
        return CORRECT_REPLY if number == 1 or (number and request.seed) else "No."

    pass_rates_directory = tmp_path / "rates"
    si2ca.eval(
        task_spec,
        model=Script(make_reply).spec,
        plugin=PLUGIN,
        mode="answer",
        samples=2,
        out=pass_rates_directory,
    )
    curriculum = write_rows(
        tmp_path / "union.jsonl", [make_chat_row(f"same-{n}", "?", "") for n in range(4)]
    )
    options = {"curriculum": curriculum, "pass_rates": pass_rates_directory, "validation_share": 0}
    si2ca.train(
        "grpo:steps=1,max_tokens=2",
        task_spec,
        model=random_answer_model,
        out=tmp_path / "s",
        **options,
    )
    assert [problem.id for problem in load_training_records(str(tmp_path / "s"))] == [
        "same-2",
        "same-3",
    ]


def test_two_processes_train_under_accelerate(random_answer_model, task_spec, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rows = [make_chat_row(f"t{n}", f"Say {n}.", CORRECT_REPLY) for n in range(10)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    # Run both trainers in one launch, because importing torch takes longer than training.
    script = tmp_path / "both.py"
    commands = [
        [
            "train",
            trainer,
            str(source),
            "--model",
            random_answer_model,
            "--out",
            str(tmp_path / name),
            "--json",
        ]
        for name, trainer, source in (("sft", SFT, data), ("grpo", GRPO, task_spec))
    ]
    script.write_text(
        "from si2ca.cli import run_command_line\n"
        f"raise SystemExit(max(map(run_command_line, {commands})))"
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run([*launch, script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    sft, grpo = map(json.loads, process.stdout.splitlines())
    assert sft["validation_curve"][-1]["loss"] < sft["validation_curve"][0]["loss"]
    assert grpo["steps"] == 4
    for name in ("sft", "grpo"):
        assert any(
            weight.any()
            for key, weight in load_adapter_weights(tmp_path / name).items()
            if "lora_B" in key
        )
        with Store(tmp_path / name) as store:
            assert store.get_metadata("settings")["processes"] == 2
