from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput
from si2ca._search.options import SearchOptions
from si2ca.cli import run_command_line
from si2ca.commands.improve import ImproveOptions
from si2ca.commands.train import TrainOptions
from si2ca.core.events import add_listener
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.runs.options import read_toml
from si2ca.core.store import Store
from si2ca.core.training.contamination import (
    load_training_records,
)
from si2ca.core.training.student import get_student_name
from support.random_answer_model import save_random_answer_model, write_identity_tasks

CONFIG_DIRECTORY = Path(__file__).parents[2] / "examples" / "configs"


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "improve.toml"
    path.write_text(f"""
        tasks = "{write_identity_tasks(tmp_path / "tasks.jsonl", range(20))}"
        model = "{save_random_answer_model(tmp_path / "base")}"
        out = "{tmp_path / "out"}"
        mode = "answer"
        max_tokens = 2
        judge = "likelihood"
        trainer = "sft:steps=8,batch=2,micro_batch=2,learning_rate=0.01,checkpoint_steps=8"
        validation_share = 0.3

        [search]
        cycles = 1
        candidates = 1
    """)
    return path


def test_two_rounds_resume_at_every_stage_and_keep_only_the_better_student(config_path, tmp_path):
    heldout = write_identity_tasks(tmp_path / "heldout.jsonl", range(30, 36))
    stages_to_interrupt = ["curate", "train", "eval of the base"]

    def interrupt_stage(event, fields):
        if (
            event == "progress"
            and fields["done"] == 2
            and [fields["stage"]] == stages_to_interrupt[:1]
        ):
            stages_to_interrupt.pop(0)
            raise InterruptedError

    for _ in range(3):
        with pytest.raises(InterruptedError), add_listener(interrupt_stage):
            si2ca.improve(config_path)
    result = si2ca.improve(config_path, heldout=heldout)
    first, second = result.rounds
    assert (first.kept, second.kept) == (True, False)
    assert result.model == first.student == second.policy
    assert result.heldout.gain[1].low > 0
    with Store(tmp_path / "out" / "round-1" / "eval") as store:
        validation_ids = {outcome.task_id for outcome in store.outcomes()}
    assert len(validation_ids) == 6
    for stage in ("round-1/search", "round-1/curate", "round-2/search", "round-2/curate"):
        with Store(tmp_path / "out" / stage) as store:
            assert not validation_ids & {outcome.task_id for outcome in store.outcomes()}
    first_records, second_records = (
        set(load_training_records(get_student_name(round_.student))) for round_ in result.rounds
    )
    assert validation_ids <= {record.id for record in first_records}
    assert first_records <= second_records
    with pytest.raises(BadInput, match="trained or selected on"):
        si2ca.eval(
            read_toml(config_path)["tasks"],
            only=validation_ids,
            model=result.model,
            out=tmp_path / "e",
        )
    with pytest.raises(BadInput, match="this run has samples = 4, not 2"):
        si2ca.improve(config_path, samples=2)


def test_grpo_rounds_need_no_curation_and_all_stages_share_one_budget(
    config_path, tmp_path, capsys
):
    arguments = [
        "improve",
        str(config_path),
        "--trainer",
        "grpo:steps=1,max_tokens=2",
        *("--rounds", "1", "--mode", "repair", "--max-turns", "2"),
    ]
    assert run_command_line([*arguments, "--budget-tokens", "0"]) == 1
    assert "Stopped" in capsys.readouterr().out
    assert run_command_line(arguments) == 0
    assert "not kept" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "out" / "round-1").iterdir()} == {"student", "eval"}
    with Store(tmp_path / "out" / "round-1" / "student") as store:
        assert store.get_metadata("settings")["episode_options"] == {
            "mode": "repair",
            "max_turns": 2,
        }


def test_a_round_without_a_resolved_episode_trains_no_student(config_path):
    # With one token, every reply is truncated.
    result = si2ca.improve(config_path, strategy="standard", max_tokens=1, rounds=1, limit=3)
    assert (result.complete, [round_.student for round_ in result.rounds]) == (True, [None])


def test_invalid_options_are_rejected_before_any_stage_runs(config_path, tmp_path):
    tasks = read_toml(config_path)["tasks"]
    for options, expected_message in [
        ({"heldout": tasks}, "heldout: the task same-0 is not held out"),
        ({"validation": tasks}, "validation: the task same-0 is not held out"),
        ({"trainer": "sft:epoch=1"}, "epoch: no such option"),
        ({"search": {"cycle": 1}}, "cycle: no such option"),
        ({"search": {"seed": 1}}, "set it above the table"),
    ]:
        with pytest.raises(BadInput, match=expected_message):
            si2ca.improve(config_path, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["si2ca-sft", "compete-grpo", "improve"])
def test_the_example_files_are_valid(name):
    path = CONFIG_DIRECTORY / f"{name}.toml"
    if name == "improve":
        options = ImproveOptions.load(path)
        SearchOptions.load(tasks=options.tasks, model=options.model, **options.search)
    else:
        options = TrainOptions.load(path, data="any", model="any")
    assert Registry().create_plugin(si2ca.Trainer, options.trainer).epochs > 0
