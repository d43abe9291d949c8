import json
import random
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import si2ca
from si2ca import BadInput, InfrastructureError
from si2ca.cli import run_command_line
from si2ca.core.metrics.intervals import compute_wilson_interval
from si2ca.core.metrics.pass_at_k import compute_pass_at_k, compute_pass_at_k_gain
from support.random_answer_model import (
    make_chat_row,
    save_random_answer_model,
    write_identity_tasks,
    write_rows,
)
from support.scripted import PLUGIN, Script, register_tasks
from support.toy_tasks import (
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
)


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_mean_over_all_subsets_of_k_samples(solved, k):
    k = min(k, len(solved))
    interval = compute_pass_at_k({"t": solved}, k)
    assert interval.estimate == pytest.approx(fmean(map(any, combinations(solved, k))))
    assert interval.low - 1e-9 <= interval.estimate <= interval.high + 1e-9


def test_one_sample_per_task_gives_the_wilson_interval():
    interval = compute_pass_at_k({str(n): [n < 7] for n in range(30)}, 1)
    assert interval.model_dump() == pytest.approx(compute_wilson_interval(7, 30).model_dump())


@pytest.mark.parametrize(
    "shape", [(0.2, 0.6), (5, 5)], ids=["varied difficulty", "similar difficulty"]
)
def test_intervals_have_their_nominal_coverage(shape):
    generator = random.Random(0)
    rate_coverage_count = gain_coverage_count = 0
    for _ in range(300):
        probabilities = [generator.betavariate(*shape) for _ in range(30)]
        first, second = (
            {
                str(n): [generator.random() < p for _ in range(4)]
                for n, p in enumerate(probabilities)
            }
            for _ in range(2)
        )
        interval, gain = compute_pass_at_k(first, 1), compute_pass_at_k_gain(first, second, 1)
        rate_coverage_count += interval.low <= shape[0] / sum(shape) <= interval.high
        gain_coverage_count += gain.low <= 0 <= gain.high
    assert min(rate_coverage_count, gain_coverage_count) >= 0.92 * 300


def test_eval_compares_on_the_same_seeds_and_more_samples_repeat_no_request(tmp_path, capsys):
    model, base = (
        Script(lambda request, sample_index: make_correct_reply(request)),
        make_random_script(0.3),
    )
    tasks = register_tasks([make_addition_task(n) for n in range(12)])
    arguments = ["eval", tasks, "--model", model.spec, "--base", base.spec, "--plugin", PLUGIN]
    arguments += ["--mode", "answer", "--out", str(tmp_path)]
    assert run_command_line([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["resolved"], result["errors"]) == (12, 12, 0)
    assert result["gain"]["1"]["estimate"] == pytest.approx(1 - result["base"]["resolved"] / 12)
    assert run_command_line([*arguments, "--samples", "3"]) == 0
    output = capsys.readouterr().out
    assert "pass@3" in output
    assert "is ahead of its base" in output
    assert len(model.calls) == len(base.calls) == 36
    assert all(sample_indices == range(1) for _, sample_indices in model.calls)
    assert not any(
        "return x +" in message.content
        for request, _ in model.calls
        for message in request.messages
    )


def test_an_infrastructure_error_is_not_scored_and_is_retried_on_resume(tmp_path):
    failing_task_ids = {"add-1"}

    def generate_reply(request, sample_index):
        if request.task_id in failing_task_ids:
            raise InfrastructureError("the server is down")
        return (
            make_incorrect_reply(0) if request.task_id == "add-1" else make_correct_reply(request)
        )

    tasks = register_tasks([make_addition_task(0), make_addition_task(1)])
    options = {
        "model": Script(generate_reply).spec,
        "plugin": PLUGIN,
        "mode": "answer",
        "out": tmp_path,
    }
    result = si2ca.eval(tasks, **options)
    assert (result.complete, result.errors, result.pass_at[1].estimate) == (False, 1, 1)
    failing_task_ids.clear()
    result = si2ca.eval(tasks, **options)
    assert (result.complete, result.errors, result.pass_at[1].estimate) == (True, 0, 0.5)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """A student trained on MBPP task 601 and identity task 7, and validated on identity task 8."""
    directory = tmp_path_factory.mktemp("seen")
    prompt = "Solve this:\nWrite f, number {}, which returns its argument.\nBe brief."
    rows = [
        make_chat_row("mbpp601_a", "Chain the pairs.", ""),
        make_chat_row("x", prompt.format(7), ""),
    ]
    si2ca.train(
        "sft:steps=1",
        write_rows(directory / "rows.jsonl", rows),
        validation=write_rows(
            directory / "others.jsonl", [make_chat_row("y", prompt.format(8), "")]
        ),
        model=save_random_answer_model(directory / "base"),
        out=directory / "student",
    )
    (directory / "link").symlink_to(directory / "student")
    return directory / "student"


@pytest.mark.parametrize(
    "model_spec",
    ["student", "./student/", "local:link", "LOCAL:base/../student,batch=2", "~/student"],
)
def test_trained_and_selected_tasks_are_rejected_by_text(
    student, model_spec, tmp_path, monkeypatch
):
    monkeypatch.chdir(student.parent)
    monkeypatch.setenv("HOME", str(student.parent))
    tasks = write_identity_tasks(tmp_path / "tasks.jsonl", range(6, 10))
    with pytest.raises(BadInput, match=r"2 of these 4 tasks, such as same-7 \(same text as x\)"):
        si2ca.eval(tasks, model=model_spec, out=tmp_path / "eval")


def test_a_trained_problem_is_rejected_under_another_id_and_in_the_base(student, tmp_path):
    tasks = register_tasks([make_addition_task(1, id="MBPP/601")])
    options = {
        "model": make_random_script().spec,
        "base": student,
        "plugin": PLUGIN,
        "out": tmp_path,
    }
    with pytest.raises(BadInput, match="same id as mbpp601_a"):
        si2ca.eval(tasks, skip_seen=True, **options)


def test_seen_tasks_can_be_excluded_and_are_counted(student, tmp_path):
    tasks = write_identity_tasks(tmp_path / "tasks.jsonl", range(6, 10))
    options = {"mode": "answer", "max_tokens": 2, "out": tmp_path / "eval"}
    result = si2ca.eval(tasks, model=student, skip_seen=True, **options)
    assert (result.seen, result.episodes, result.base.episodes) == (2, 2, 2)
