"""Tests the retry baseline, the yield objective and the excluded strategies of real searches."""

import json
import tomllib

import pytest

import si2ca
from si2ca import BadInput, cli
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script

TASKS = register_tasks([make_addition_task(n) for n in range(10)])
OPTIONS = {"plugin": PLUGIN, "judge": "tests", "mode": "answer", "cycles": 1, "candidates": 1}


@pytest.fixture(scope="module")
def answer_search(tmp_path_factory):
    options = OPTIONS | {"model": make_random_script(0.3).spec}
    options["out"] = tmp_path_factory.mktemp("search")
    return si2ca.search(TASKS, **options), options


def test_window_is_excluded_with_a_reason_where_it_never_opens(answer_search):
    result, _ = answer_search
    assert "branches at none" in result.left_out["window"]
    tried_names = {arm.strategy.partition(":")[0] for arm in result.selection}
    assert tried_names | result.left_out.keys() >= {"full", "window", "rules", "disagreement"}
    assert "window" not in tried_names


def test_requested_strategy_that_never_branches_is_not_selected(tmp_path):
    options = OPTIONS | {"strategy": "window:start=1", "model": make_random_script().spec}
    result = si2ca.search(TASKS, out=tmp_path, **options)
    assert (result.strategy, result.best_guess) == ("standard", None)
    assert "branches at none" in result.left_out["window"]
    assert result.retry_baseline.tasks == 4


def test_only_a_different_test_on_the_same_tasks_gets_a_wider_interval(answer_search):
    result, options = answer_search
    assert result.confidence == 0.95
    assert si2ca.search(TASKS, **options | {"max_k": 2}).confidence > 0.95
    assert si2ca.search(TASKS, **options).best_guess == result.best_guess


def test_yield_objective_writes_attempts_that_curate_uses(answer_search, tmp_path, capsys):
    _, options = answer_search
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert cli.run_command_line(["search", TASKS, *flags, "--objective=yield"]) == 0
    assert "with retries of its failures would resolve" in capsys.readouterr().out

    config_path = options["out"] / "best.toml"
    attempts = tomllib.loads(config_path.read_text())["attempts"]
    arguments = ["curate", TASKS, f"--config={config_path}", f"--out={tmp_path}", "--json"]
    assert cli.run_command_line(arguments) == 0
    assert 1 < len(json.loads(capsys.readouterr().out)["rounds"]) <= attempts


def test_requested_judge_that_cannot_work_in_the_mode_is_refused(tmp_path):
    script = make_random_script()
    with pytest.raises(BadInput, match="the judge tests cannot work here"):
        si2ca.search(TASKS, model=script.spec, out=tmp_path, **OPTIONS | {"mode": "shell"})
    assert not script.calls
