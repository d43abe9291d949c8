"""What `curate`, `doctor` and the preference export say about a judge's quality."""

import json
import random

import pytest

import si2ca
from si2ca.cli import run_command_line
from si2ca.core.environments.repair import RepairEnvironment
from si2ca.core.text.code_blocks import format_code_block
from support.judge_fixtures import make_rubric_reply
from support.scripted import PLUGIN, Script, get_turn_index, make_code_reply, register_tasks
from support.toy_tasks import curate_with_script, make_addition_task, read_episodes

TASKS = register_tasks([make_addition_task(2, id=f"task-{n}") for n in range(12)])
MARKER = "x + 2"


def generate_code(request, index):
    """Return one correct and one incorrect solution, in an order that depends on the task."""
    is_correct = (index + int(request.task_id.removeprefix("task-"))) % 2
    return make_code_reply(f"def add(x): return {MARKER if is_correct else 0}")


def generate_command(request, index):
    text = MARKER if index else "nothing"
    return format_code_block(f"echo {text} {get_turn_index(request)}", "bash")


def make_judge_script(signal, noise):
    """Return a rubric judge that adds `signal` to candidates with the marker, and uniform noise."""

    def generate_reply(request, index):
        offset = random.Random(request.get_sample_seed(index)).randint(-noise, noise)
        has_marker = MARKER in request.messages[-1].content
        return make_rubric_reply(5 + signal * has_marker + offset)

    return Script(generate_reply)


def run_curation(run_directory, mode, signal, noise, judge="rubric"):
    policy = Script(generate_command if mode == "shell" else generate_code)
    options = {"max_turns": 4, "limit": 3, "tool_calls": "fenced"} if mode == "shell" else {}
    options |= {"judge": judge, "judge_model": make_judge_script(signal, noise).spec}
    return curate_with_script(TASKS, policy, run_directory, strategy="full", mode=mode, **options)


def export_pairs(run_directory, **options):
    output_path = run_directory / "pairs.jsonl"
    result = si2ca.export(run_directory, format="preference", out=output_path, **options)
    return list(map(json.loads, output_path.read_text().splitlines())), result.dropped_pairs


@pytest.mark.parametrize(
    ("signal", "verdict", "accuracy", "gain", "dropped_pairs"),
    [(4, "better", 1, 0.5, {}), (-3, "worse", 0, -0.5, {"contradicted_by_execution": 12})],
)
def test_every_candidate_is_graded_and_compared_with_its_score(
    signal, verdict, accuracy, gain, dropped_pairs, tmp_path
):
    diagnostics = run_curation(tmp_path, "answer", signal, noise=1).judge_diagnostics

    for episode in read_episodes(tmp_path):
        for candidate in episode.turns[0].candidates:
            assert candidate.resolved == (MARKER in candidate.command)
    assert (diagnostics.verdict, diagnostics.pairs) == (verdict, 12)
    assert (diagnostics.accuracy.estimate, diagnostics.gain.estimate) == (accuracy, gain)
    assert diagnostics.oracle_gain.estimate == 0.5
    for include_noisy_pairs in (False, True):
        rows, dropped = export_pairs(tmp_path, include_noisy_pairs=include_noisy_pairs)
        assert (len(rows), dropped) == (12 * accuracy, dropped_pairs)


@pytest.mark.parametrize("mode", ["answer", "shell"])
def test_a_judge_that_is_pure_noise_is_reported_and_gives_no_pairs(mode, tmp_path):
    diagnostics = run_curation(tmp_path, mode, signal=0, noise=4).judge_diagnostics

    assert diagnostics.verdict == "indistinguishable"
    rows, dropped = export_pairs(tmp_path)
    assert not rows
    assert len(export_pairs(tmp_path, include_noisy_pairs=True)[0]) == dropped["within_judge_noise"]


def test_in_shell_mode_consistency_is_reported_and_clear_pairs_are_exported(tmp_path):
    diagnostics = run_curation(tmp_path, "shell", signal=4, noise=1).judge_diagnostics

    assert (diagnostics.verdict, diagnostics.consistency.estimate) == ("consistent", 1)
    assert diagnostics.accuracy is diagnostics.gain is None
    rows, dropped = export_pairs(tmp_path)
    assert (len(rows), dropped) == (12, {})
    assert all(MARKER in str(row["chosen"]) for row in rows)


def test_an_environment_that_cannot_grade_candidates_still_gives_pairs(tmp_path, monkeypatch):
    monkeypatch.delattr(RepairEnvironment, "get_action_submission")
    run_curation(tmp_path, "answer", signal=-3, noise=1)

    rows, dropped = export_pairs(tmp_path)
    assert rows and "ungraded_candidates" not in dropped


def test_single_samples_in_shell_mode_measure_nothing_and_give_no_pairs(tmp_path):
    result = run_curation(tmp_path, "shell", signal=4, noise=0, judge="rubric:samples=1")
    assert result.judge_diagnostics.verdict == "unmeasured"
    assert export_pairs(tmp_path) == ([], {"judge_noise_unknown": 12})


@pytest.mark.parametrize("command", ["curate", "doctor"])
def test_the_command_line_says_that_a_judge_cannot_be_told_from_random(command, tmp_path, capsys):
    def generate_reply(request, index):
        return generate_code(request, index) if request.task_id else f"Hello {index}"

    arguments = [command, TASKS, "--model", Script(generate_reply).spec, "--plugin", PLUGIN]
    arguments += ["--strategy=full", "--judge=random", "--mode=answer", f"--out={tmp_path}"]

    assert run_command_line(arguments) == 0
    assert "The judge cannot be told from random" in capsys.readouterr().out


@pytest.mark.parametrize(("tasks", "mode"), [(None, "shell"), ("starter:repositories", None)])
def test_doctor_fails_a_judge_that_cannot_work_in_the_mode(tasks, mode):
    model = Script(lambda _, index: f"Hello {index}").spec
    result = si2ca.doctor(tasks, model=model, judge="tests", mode=mode, plugin=[PLUGIN])
    (check,) = (check for check in result.checks if check.status == "failed")
    assert (check.part, result.complete) == ("judge", False)
    assert "mode shell" in check.finding
