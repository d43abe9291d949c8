import asyncio
from itertools import groupby
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM
from trl import GRPOTrainer

import si2ca
from si2ca import BadInput, CodeTask, InfrastructureError, Tests
from si2ca._plugins.trainers import episode_batch, grpo_trl
from si2ca.core.environments.shell import ShellEnvironment
from si2ca.core.text.code_blocks import format_code_block
from support.random_answer_model import (
    make_word_tokenizer,
    save_random_answer_model,
    write_identity_tasks,
)
from support.scripted import PLUGIN, register_tasks
from support.small_repository import FIX_COMMAND, write_task_file
from support.tiny_models import make_byte_tokenizer, save_tiny_model

COLORS = ("RED", "GREEN", "BLUE", "WHITE")
WRITE_REPLY = format_code_block("echo 'def f(x): return x' > solution.py", "bash")
LIST_REPLY = format_code_block("ls", "bash")


@pytest.fixture(scope="module")
def shell_model(tmp_path_factory):
    return save_random_answer_model(tmp_path_factory.mktemp("shell"), [WRITE_REPLY, LIST_REPLY])


@pytest.fixture(scope="module")
def answer_model(tmp_path_factory):
    return save_random_answer_model(tmp_path_factory.mktemp("answer"))


@pytest.fixture
def task_spec(tmp_path):
    return write_identity_tasks(tmp_path / "tasks.jsonl", range(4))


@pytest.fixture
def trained_rows(monkeypatch):
    """The token ids, the loss mask and the advantage of each episode in a backward pass."""
    rows, compute_loss = [], GRPOTrainer.compute_loss

    def record_and_compute_loss(self, model, inputs, **arguments):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        is_token = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1).bool()
        mask = torch.cat([0 * inputs["prompt_mask"], inputs["tool_mask"]], 1)
        for index, advantage in enumerate(inputs["advantages"].tolist()):
            kept = is_token[index]
            rows.append((ids[index, kept].tolist(), mask[index, kept].tolist(), advantage))
        return compute_loss(self, model, inputs, **arguments)

    monkeypatch.setattr(GRPOTrainer, "compute_loss", record_and_compute_loss)
    return rows


def train_grpo(options, tasks, model, output_directory, **arguments):
    spec = f"grpo:{options}" + ("" if "max_tokens" in options else ",max_tokens=2")
    return si2ca.train(
        spec, tasks, model=model, validation_share=0, out=output_directory, **arguments
    )


def list_trained_turns(ids, mask):
    """Return the preceding ids and the ids of each span that has loss."""
    turns, start = [], 0
    for has_loss, span in groupby(mask):
        end = start + len(list(span))
        turns += [(ids[:start], ids[start:end])] * has_loss
        start = end
    return turns


def test_the_reward_rises_above_what_a_policy_that_ignores_observations_can_get(tmp_path):
    # Only the failed example names the color, so two blind guesses solve half of the tasks.
    tests = [
        Tests(code=(f"assert f() == {color}",), setup=f"{color} = {number}")
        for number, color in enumerate(COLORS)
    ]
    tasks = [
        CodeTask(id=color, instruction="Guess.", tests=test, examples=test)
        for color, test in zip(COLORS, tests, strict=True)
    ]
    replies = [format_code_block(f"def f():\n    return {number}") for number in range(len(COLORS))]
    model = save_random_answer_model(tmp_path / "model", replies, make_word_tokenizer(COLORS))
    options = "steps=24,generations=6,micro_batch=24,learning_rate=0.003,final_rate=1"
    result = train_grpo(
        f"{options},format_bonus=0,replacement_rounds=0,checkpoint_steps=100",
        register_tasks(tasks),
        model,
        tmp_path / "student",
        mode="repair",
        max_turns=2,
        plugin=PLUGIN,
    )
    rewards = [point["reward"] for point in result.curve]
    assert fmean(rewards[:3]) < 0.6 < 0.8 < fmean(rewards[-3:])
    assert result.figures["mean_turns"] > 1.5


def test_trained_ids_are_the_sampled_ids_and_observations_have_no_loss(
    task_spec, tmp_path, trained_rows, monkeypatch
):
    _, tokenizer = save_tiny_model(tmp_path / "model", max_position_embeddings=4096)
    sampled_turns, generate = [], LlamaForCausalLM.generate

    def record_and_generate(self, input_ids, attention_mask, **arguments):
        output = generate(self, input_ids=input_ids, attention_mask=attention_mask, **arguments)
        for prompt, mask, ids in zip(input_ids, attention_mask, output, strict=True):
            reply = [*ids[len(prompt) :].tolist(), tokenizer.eos_token_id]
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1][:6]
            sampled_turns.append((prompt[mask.bool()].tolist(), reply))
        return output

    monkeypatch.setattr(LlamaForCausalLM, "generate", record_and_generate)
    options = "steps=1,batch=2,generations=2,max_tokens=6,replacement_rounds=0"
    train_grpo(options, task_spec, tmp_path / "model", tmp_path / "student", mode="repair")
    trained_turns = [
        turn for ids, mask, _ in trained_rows for turn in list_trained_turns(ids, mask)
    ]
    assert len(trained_turns) == 4 * 3
    assert sorted(trained_turns) == sorted(sampled_turns)
    # Random bytes are not valid UTF-8, so tokenizing the text again would change the ids.
    assert any(tokenizer.encode(tokenizer.decode(reply)) != reply for _, reply in trained_turns)
    assert all(tokenizer.decode(ids).count("no complete code") == 2 for ids, _, _ in trained_rows)


def test_a_repository_episode_with_tool_calls_is_rewarded_only_if_resolved(tmp_path, trained_rows):
    fix_reply, list_reply = (
        f'<tool_call>{{"name": "bash", "arguments": {{"command": "{command}"}}}}</tool_call>'
        for command in (FIX_COMMAND, "ls")
    )
    model = save_random_answer_model(
        tmp_path / "model", [fix_reply, list_reply, "No."], make_byte_tokenizer()
    )
    result = train_grpo(
        "steps=1,generations=4,format_bonus=0,replacement_rounds=0",
        f"swe:{write_task_file(tmp_path)}",
        model,
        tmp_path / "student",
        max_turns=2,
    )
    texts = [AutoTokenizer.from_pretrained(model).decode(ids) for ids, _, _ in trained_rows]
    is_fixed = [fix_reply in text for text in texts]
    assert 0 < result.curve[0]["reward"] == fmean(is_fixed) < 1
    assert [advantage > 0 for _, _, advantage in trained_rows] == is_fixed
    assert any("<|im_start|>tool\nExit status 0" in text for text in texts)


def test_episodes_run_concurrently_and_a_failed_one_gets_no_reward_and_no_loss(
    shell_model, task_spec, tmp_path, trained_rows, monkeypatch
):
    step, barrier = ShellEnvironment.step, asyncio.Barrier(8)

    async def step_together(self, action):
        await asyncio.wait_for(barrier.wait(), 60)
        if action.text == "ls":
            raise InfrastructureError("the container died")
        return await step(self, action)

    monkeypatch.setattr(ShellEnvironment, "step", step_together)
    options = "steps=1,batch=1,generations=8,replacement_rounds=0"
    result = train_grpo(options, task_spec, shell_model, tmp_path / "s", mode="shell", max_turns=1)
    masked_fraction = fmean(not any(mask) for _, mask, _ in trained_rows)
    assert 0 < result.figures["errors_share"] == masked_fraction < 1
    assert result.curve[0]["reward"] == pytest.approx(1.1)


def test_an_episode_that_waits_for_another_to_finish_does_not_block_the_batch(
    shell_model, task_spec, tmp_path, monkeypatch
):
    step, close, only_workspace = ShellEnvironment.step, ShellEnvironment.close, asyncio.Lock()

    async def acquire_and_step(self, action):
        if not hasattr(self, "has_workspace"):
            self.has_workspace = await asyncio.wait_for(only_workspace.acquire(), 60)
        return await step(self, action)

    async def close_and_release(self):
        await close(self)
        only_workspace.release()

    monkeypatch.setattr(ShellEnvironment, "step", acquire_and_step)
    monkeypatch.setattr(ShellEnvironment, "close", close_and_release)
    monkeypatch.setattr(episode_batch, "MAX_WAIT_SECONDS", 0.01)
    options = "steps=1,batch=1,generations=3,replacement_rounds=0"
    result = train_grpo(options, task_spec, shell_model, tmp_path / "s", mode="shell", max_turns=2)
    assert (result.figures["mean_turns"], result.figures["errors_share"]) == (2, 0)


def test_an_episode_ends_at_max_length_and_is_still_graded(
    shell_model, task_spec, tmp_path, trained_rows
):
    options = "steps=1,batch=1,max_length=13,replacement_rounds=0"
    result = train_grpo(options, task_spec, shell_model, tmp_path / "student", mode="shell")
    assert {len(ids) for ids, _, _ in trained_rows} == {12}
    assert result.figures["mean_turns"] == 2
    assert result.curve[0]["reward"] > 0.1


@pytest.mark.parametrize("solvable_count", [0, 1])
def test_groups_with_equal_rewards_are_replaced_within_the_bound(
    solvable_count, answer_model, tmp_path, trained_rows
):
    tests = [f"assert f(1) == {1 if index < solvable_count else 5}" for index in range(3)]
    tasks = [CodeTask(id=str(n), instruction="Write f.", tests=tests[n]) for n in range(3)]
    result = train_grpo(
        "steps=3,batch=1,generations=16,micro_batch=16,format_bonus=0,replacement_rounds=2",
        register_tasks(tasks),
        answer_model,
        tmp_path / "student",
        plugin=PLUGIN,
    )
    has_signal = [any(row[2] for row in trained_rows[start : start + 16]) for start in (0, 16, 32)]
    assert has_signal == [bool(solvable_count)] * 3
    replaced_counts = [point["replaced_groups"] for point in result.curve]
    assert replaced_counts.count(0) == solvable_count
    assert solvable_count or replaced_counts == [2, 2, 2]
    # The reported reward is that of the step's own task, before any replacement.
    assert sum(point["reward"] > 0 for point in result.curve) == solvable_count


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_the_kl_reference_is_the_initial_adapter(lora_rank, answer_model, task_spec, tmp_path):
    options = "steps=2,batch=2,micro_batch=12,learning_rate=0.001"
    first = train_grpo(f"{options},lora_rank=4", task_spec, answer_model, tmp_path / "first")
    second = train_grpo(
        f"{options},lora_rank={lora_rank},kl_coefficient=0.1",
        task_spec,
        first.model,
        tmp_path / "second",
    )
    initial_divergence, later_divergence = (point["kl"] for point in second.curve)
    assert initial_divergence < 1e-7 < later_divergence
    assert not (tmp_path / "second" / "ref").exists()


class VllmStandIn:
    """Replaces TRL's vLLM client. It samples from the training model, as a synchronized engine."""

    def __init__(self, model, processing_class, temperature, **_):
        self.model, self.stop_id = model, processing_class.eos_token_id
        self.temperature = temperature

    def sync_weights(self):
        pass

    sleep = sync_weights

    @torch.no_grad()
    def generate(self, prompts, **_):
        replies, logprobs = [[] for _ in prompts], [[] for _ in prompts]
        for prompt, reply, reply_logprobs in zip(prompts, replies, logprobs, strict=True):
            while self.stop_id not in reply:
                logits = self.model(torch.tensor([prompt + reply])).logits[0, -1]
                distribution = torch.distributions.Categorical(logits=logits / self.temperature)
                reply.append(int(token := distribution.sample()))
                reply_logprobs.append([float(distribution.log_prob(token))])
        return prompts, replies, logprobs, None, None


def test_vllm_log_probabilities_line_up_with_the_trained_tokens(
    answer_model, task_spec, tmp_path, monkeypatch
):
    options = "steps=1,batch=1,micro_batch=6,vllm=colocate"
    monkeypatch.setattr(grpo_trl, "is_vllm_available", lambda: False)
    with pytest.raises(BadInput, match=r"pip install 'trl\[vllm\]'"):
        train_grpo(options, task_spec, answer_model, tmp_path / "student")
    monkeypatch.setattr(grpo_trl, "is_vllm_available", lambda: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", VllmStandIn)
    log_key = "sampling/sampling_logp_difference/max"
    monkeypatch.setitem(grpo_trl._METRIC_NAMES_BY_LOG_KEY, log_key, "difference")
    result = train_grpo(options, task_spec, answer_model, tmp_path / "student", mode="repair")
    assert result.figures["mean_turns"] > 1
    assert result.curve[0]["difference"] < 1e-4


def test_episode_options_that_cannot_apply_are_rejected(answer_model, task_spec, tmp_path):
    output_directory = tmp_path / "student"
    with pytest.raises(BadInput, match="--mode applies only to a trainer that runs episodes"):
        si2ca.train("sft", "rows.jsonl", model=answer_model, mode="shell")
    with pytest.raises(BadInput, match="--max-turns needs --mode repair or --mode shell"):
        train_grpo("steps=1", task_spec, answer_model, output_directory, max_turns=3)
    with pytest.raises(BadInput, match="use --tool-calls fenced"):
        train_grpo("steps=1", task_spec, answer_model, output_directory, tool_calls="native")
    train_grpo("steps=1,batch=1", task_spec, answer_model, output_directory)
    with pytest.raises(BadInput, match="this run has episode_options"):
        train_grpo("steps=1,batch=1", task_spec, answer_model, output_directory, mode="repair")
