"""Compares the default SFT's tokens per second with two baselines, on rows of mixed length.

The baselines are TRL's SFTTrainer with its defaults, and the same trainer with one sequence per
backward pass. All three train the same LoRA adapter on the same batches of eight rows, so their
first losses must agree. Without `--model`, the model is a small Llama with random weights. A CPU is
timed by CPU time, and a GPU by wall-clock time. The first step is not timed.

    python benchmarks/sft_throughput.py [--quick] [--model MODEL] [--max-tokens 600]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

import si2ca
from si2ca._plugins import model_loading
from si2ca._plugins.trainers.loss_masks import LossMaskBuilder
from si2ca._plugins.trainers.trl_common import NoTelemetryMixin
from si2ca.cli.output import print_line, print_table
from si2ca.core.events import add_listener
from si2ca.core.training.conversations import read_conversations

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny_models import save_tiny_model

BATCH_SIZE = 8
ON_GPU = torch.cuda.is_available()
BASELINE_ARGUMENTS = {
    "TRL defaults": {},
    "one sequence per pass": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH_SIZE,
        "activation_checkpointing": ON_GPU,
    },
}


class BaselineTrainer(NoTelemetryMixin, SFTTrainer):
    pass


class StepRecorder(TrainerCallback):
    """Records the time and the number of embedded positions at the end of each step."""

    def __init__(self):
        self.times, self.position_counts, self._position_count = [], [], 0

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() if ON_GPU else time.process_time())
        self.position_counts.append(self._position_count)

    def get_timed_position_count(self):
        return self.position_counts[-1] - self.position_counts[0]

    def handle_event(self, event, fields):
        if event == "progress" and fields["stage"] == "train" and fields["done"]:
            self.on_step_end()

    @contextmanager
    def count_positions(self):
        """Count the inputs of `torch.nn.Embedding` layers, including padding."""
        forward = torch.nn.Embedding.forward

        def count_and_forward(module, ids):
            self._position_count += ids.numel()
            return forward(module, ids)

        torch.nn.Embedding.forward = count_and_forward
        try:
            yield
        finally:
            torch.nn.Embedding.forward = forward


def write_rows(path, row_count, max_tokens):
    """Write rows whose text has a log-uniform length, between a tenth of `max_tokens` and all."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(row_count):
            length = int(max_tokens * 10 ** -generator.random())
            text = "".join(generator.choices("0123456789", k=length))
            messages = [
                {"role": "user", "content": text[: length // 2]},
                {"role": "assistant", "content": text[length // 2 :]},
            ]
            print(json.dumps({"messages": messages}), file=file)


def run_si2ca(arguments, rows, recorder, output_directory):
    """Train with si2ca's defaults, and return the first loss."""
    with add_listener(recorder.handle_event):
        result = si2ca.train(
            f"sft:epochs=1,checkpoint_steps={arguments.steps}",
            rows,
            model=arguments.model,
            validation_share=0,
            out=output_directory,
        )
    return result.curve[0]["loss"]


def run_baseline(name, arguments, rows, recorder, output_directory):
    """Train with TRL, and return the first loss and the number of tokens in the timed steps."""
    set_seed(0)
    model, tokenizer, dtype = model_loading.load_model(arguments.model, None, None)
    model = model.float() if dtype == torch.float32 else model
    builder = LossMaskBuilder(tokenizer, model_loading.get_stop_token_ids(model, tokenizer))
    sequences = [vars(builder.label_conversation(row)[0]) for row in read_conversations(rows)]
    config = SFTConfig(
        str(output_directory),
        seed=0,
        use_cpu=not ON_GPU,
        bf16=dtype == torch.bfloat16,
        num_train_epochs=1,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **BASELINE_ARGUMENTS[name],
    )
    lora = LoraConfig(r=32, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = BaselineTrainer(
        get_peft_model(model, lora),
        config,
        train_dataset=Dataset.from_list(sequences),
        processing_class=tokenizer,
        callbacks=[recorder],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    first_step, *_, last_step = (entry for entry in trainer.state.log_history if "loss" in entry)
    return first_step["loss"], last_step["num_tokens"] - first_step["num_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model")
    parser.add_argument("--max-tokens", type=int, default=600, help="The longest row's text.")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.steps, arguments.max_tokens = 2, 100
    recorders = {name: StepRecorder() for name in ("si2ca", *BASELINE_ARGUMENTS)}
    losses = {}
    with tempfile.TemporaryDirectory() as name, model_loading.silence_transformers():
        directory = Path(name)
        if not arguments.model:
            arguments.model = str(directory / "model")
            shape = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
            heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
            save_tiny_model(arguments.model, initializer_range=0.02, **shape, **heads)
        write_rows(
            rows := directory / "rows.jsonl", arguments.steps * BATCH_SIZE, arguments.max_tokens
        )
        for name, recorder in recorders.items():
            with recorder.count_positions():
                if name == "si2ca":
                    losses[name] = run_si2ca(arguments, rows, recorder, directory / name)
                else:
                    losses[name], token_count = run_baseline(
                        name, arguments, rows, recorder, directory / name
                    )
    speeds = {
        name: token_count / (recorder.times[-1] - recorder.times[0])
        for name, recorder in recorders.items()
    }
    print_line(f"Device: {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    print_table(
        ["trainer", ">first loss", ">padding", ">tokens/s", ">si2ca's speedup"],
        [
            [
                name,
                f"{losses[name]:.4f}",
                f"{1 - token_count / recorder.get_timed_position_count():.0%}",
                f"{speeds[name]:,.0f}",
                f"{speeds['si2ca'] / speeds[name]:.2f}",
            ]
            for name, recorder in recorders.items()
        ],
    )


if __name__ == "__main__":
    main()
