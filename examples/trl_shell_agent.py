"""Trains a shell agent with your own GRPOTrainer. si2ca provides the tool and the reward.

The model's chat template must support tool calls.

    python examples/trl_shell_agent.py Qwen/Qwen3-4B-Instruct-2507 starter
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from si2ca import ExecutionReward, ShellEnvironmentFactory


def train_agent(model, tasks, config):
    with ShellEnvironmentFactory(tasks) as environments, ExecutionReward() as reward:
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list(environments.list_rows()),
            environment_factory=environments,
            peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
        trainer.save_model()
    return trainer


if __name__ == "__main__":
    # max_completion_length covers all turns and tool results of an episode together.
    config = GRPOConfig("shell-agent", max_completion_length=4096, max_tool_calling_iterations=10)
    train_agent(sys.argv[1], sys.argv[2], config)
