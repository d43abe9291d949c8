import asyncio
import json
import runpy
from pathlib import Path
from statistics import fmean

import pytest

from si2ca import (
    BadInput,
    CodeTask,
    ExecutionReward,
    Executor,
    InfrastructureError,
    ShellEnvironmentFactory,
)
from si2ca.core.text.code_blocks import format_code_block
from support.small_repository import SUBMIT_COMMAND

SOLUTION = "def f(x): return x"
WRITE_COMMAND = f"echo '{SOLUTION}' > solution.py"
TASK = CodeTask(id="a", instruction="Write f.", tests=["assert f(1) == 1"])


def run_episodes(factory, environments, scripts):
    """Run one list of commands per environment, all at once, and return outputs and rewards."""

    async def run_commands():
        return await asyncio.gather(
            *(
                asyncio.gather(*map(environment.bash, commands))
                for environment, commands in zip(environments, scripts, strict=True)
            )
        )

    for environment in environments:
        environment.reset(**factory.list_rows()[0])
    outputs = asyncio.run(run_commands())
    with ExecutionReward() as reward:
        return outputs, reward(completions=[""] * len(scripts), environments=environments)


def test_each_episode_has_its_own_workspace_which_is_graded_as_submitted():
    with ShellEnvironmentFactory([TASK, TASK.replace(id="b", flag="interactive")]) as factory:
        assert [row["task_id"] for row in factory.list_rows()] == ["a"]
        environments = [factory(), factory()]
        scripts = [[WRITE_COMMAND, "cat solution.py", SUBMIT_COMMAND, "rm solution.py"], ["ls"]]
        outputs, rewards = run_episodes(factory, environments, scripts)
        assert SOLUTION in outputs[0][1]
        assert rewards == [1, 0]
        assert run_episodes(factory, environments, [["ls"], [WRITE_COMMAND]])[1] == [0, 1]
        with pytest.raises(BadInput, match="task_id must hold ids from `list_rows`, got b"):
            environments[0].reset(task_id="b")


@pytest.mark.parametrize("error_type", [InfrastructureError, BadInput])
def test_an_executor_failure_is_never_a_reward_of_zero(error_type):
    class FailingExecutor(Executor):
        async def open(self, **_):
            raise error_type("no workspace")

    with ShellEnvironmentFactory([TASK], FailingExecutor()) as factory:
        if error_type is InfrastructureError:
            assert run_episodes(factory, [factory()], [["ls"]])[1] == [None]
        else:
            with pytest.raises(BadInput, match="no workspace"):
                run_episodes(factory, [factory()], [["ls"]])


def make_call_reply(arguments):
    call = {"type": "function", "function": {"name": "run", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    "solving_reply",
    [
        {"role": "assistant", "content": format_code_block(SOLUTION)},
        make_call_reply({"code": SOLUTION}),
        make_call_reply(json.dumps({"solution": SOLUTION})),
        make_call_reply({"path": "solution.py", "content": SOLUTION}),
    ],
)
def test_the_reward_grades_the_last_solution_of_a_multi_turn_episode(solving_reply):
    wrong_code = format_code_block("def f(x): return 0")
    wrong_reply = {"role": "assistant", "content": wrong_code}
    observation = {"role": "tool", "content": wrong_code}
    closing_text = (
        f"<think>{wrong_code}</think>Done. Use it so:\n{format_code_block('print(f(2))')}"
    )
    closing_reply = {"role": "assistant", "content": closing_text}
    completions = [
        [wrong_reply, observation, solving_reply, observation, closing_reply],
        [solving_reply, observation, wrong_reply, observation, closing_reply],
    ]
    with ExecutionReward(tasks=[TASK]) as reward:
        assert reward(completions=completions, task_id=["a", "a"]) == [1, 0]


def test_the_example_trains_with_the_tool_loop_of_trl(tmp_path, monkeypatch):
    import trl

    from support.random_answer_model import save_random_answer_model
    from support.tiny_models import make_byte_tokenizer

    call = json.dumps({"name": "bash", "arguments": {"command": WRITE_COMMAND}})
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    model = save_random_answer_model(
        tmp_path / "model",
        [f"<tool_call>\n{call}\n</tool_call>", "Done."],
        make_byte_tokenizer(template),
    )
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr(trl.GRPOTrainer, "_send_telemetry", lambda self: None)
    config = trl.GRPOConfig(
        str(tmp_path / "student"),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        num_generations=8,
        per_device_train_batch_size=8,
        max_tool_calling_iterations=1,
    )
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "trl_shell_agent.py")
    trainer = example["train_agent"](model, [TASK], config)
    has_written = [environment.episode._submission != "" for environment in trainer.environments]
    assert 0 < trainer.state.log_history[0]["reward"] == fmean(has_written) < 1
    assert [tool.__name__ for tool in trainer.tools] == ["bash"]


def test_the_reward_of_a_repository_episode_grades_its_final_patch():
    from si2ca._plugins.tasks.starter import Starter

    task = next(Starter(kind="repositories").tasks())
    completion = [
        {"role": "assistant", "content": format_code_block("print('reproduce the bug')")},
        {"role": "tool", "content": "reproduce the bug"},
        {"role": "assistant", "content": format_code_block(task.reference, "diff")},
    ]
    with ExecutionReward(tasks=[task]) as reward:
        assert reward(completions=[completion], task_id=[task.id]) == [1]
