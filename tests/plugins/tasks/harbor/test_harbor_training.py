"""Multi-turn GRPO on a Harbor task, with a model that picks one of two commands at random."""

import si2ca
from si2ca.core.text.code_blocks import format_code_block
from support.harbor_tasks import write_task
from support.random_answer_model import save_random_answer_model


def test_grpo_is_rewarded_by_the_containers_final_state(tmp_path, docker_image):
    replies = [format_code_block(command, "bash") for command in ("touch done", "rm done")]
    result = si2ca.train(
        "grpo:steps=1,generations=6,max_tokens=2,format_bonus=0,replacement_rounds=0",
        f"harbor:{write_task(tmp_path / 'task', {})}",
        model=save_random_answer_model(tmp_path / "model", replies),
        executor="docker",
        max_turns=2,
        validation_share=0,
        out=tmp_path / "student",
    )
    assert 0 < result.curve[0]["reward"] < 1
