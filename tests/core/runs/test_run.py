import asyncio
import json
import sqlite3

import pytest

import si2ca
from si2ca import BadInput, InfrastructureError
from si2ca.core.store import FILE_NAME, Store
from support.loopback_server import LoopbackServer
from support.scripted import PLUGIN, Script, get_turn_index, make_code_reply, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
    read_episodes,
    read_trajectories,
)

TASKS = [make_addition_task(n) for n in range(8)]


def test_finished_run_resumes_without_a_request(tmp_path):
    tasks, script = register_tasks(TASKS), make_random_script()
    first = curate_with_script(tasks, script, tmp_path)
    script.calls.clear()
    assert curate_with_script(tasks, script, tmp_path, workers=3) == first
    assert not script.calls


def test_infrastructure_error_is_recorded_and_the_episode_resumes_at_the_failed_turn(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SOME_API_KEY", "key-that-must-not-leak")

    def fail_on_third_turn(request, _):
        if get_turn_index(request) == 2:
            raise InfrastructureError("refused key-that-must-not-leak")
        return make_incorrect_reply(get_turn_index(request))

    tasks, script = register_tasks([make_addition_task(2)]), Script(fail_on_third_turn)
    first = curate_with_script(tasks, script, tmp_path, strategy="standard")
    assert (first.episodes, first.errors, first.complete) == (0, 1, False)
    assert not any(b"must-not-leak" in file.read_bytes() for file in tmp_path.iterdir())

    script.reply = lambda request, _: make_correct_reply(request)
    script.calls.clear()
    second = curate_with_script(tasks, script, tmp_path, strategy="standard")
    assert (second.episodes, second.resolved, second.errors, second.mean_turns) == (1, 1, 0, 3)
    assert [get_turn_index(request) for request, _ in script.calls] == [2]


def test_unreachable_endpoint_stops_the_run_early(tmp_path):
    def fail_request(*_):
        raise InfrastructureError("no route")

    result = curate_with_script(
        [make_addition_task(n) for n in range(500)], Script(fail_request), tmp_path
    )
    assert "no route" in result.stopped
    assert result.errors < 100


@pytest.mark.parametrize("budget", [0, 1500, 2500])
def test_budget_is_never_exceeded_and_resuming_gives_the_uninterrupted_result(tmp_path, budget):
    tasks, script = (
        register_tasks([make_addition_task(n) for n in range(20)]),
        make_random_script(0.2),
    )
    stopped = curate_with_script(tasks, script, tmp_path / "a", budget_tokens=budget)
    assert "--budget-tokens" in stopped.stopped
    assert sum(usage.tokens for usage in stopped.spent.values()) <= budget
    resumed = curate_with_script(tasks, script, tmp_path / "a")
    uninterrupted = curate_with_script(tasks, script, tmp_path / "b")
    assert read_trajectories(tmp_path / "a") == read_trajectories(tmp_path / "b")
    assert resumed.spent == uninterrupted.spent


def test_money_budget_requires_a_price(tmp_path):
    with pytest.raises(BadInput, match="price"):
        curate_with_script(TASKS, make_random_script(), tmp_path, budget_money=1)
    assert curate_with_script(TASKS, make_random_script(), tmp_path / "free").charged.money is None


def test_changed_settings_are_rejected_but_an_equivalent_spec_is_accepted(tmp_path):
    tasks, script = register_tasks(TASKS), make_random_script()
    curate_with_script(tasks, script, tmp_path, strategy="window", limit=2)
    assert curate_with_script(tasks, script, tmp_path, strategy="Window:k=2", limit=4).episodes == 4
    with pytest.raises(BadInput, match="strategy = 'window', not 'full'"):
        curate_with_script(tasks, script, tmp_path, strategy="full")
    assert len(read_episodes(tmp_path)) == 4


def test_edited_task_is_run_again(tmp_path):
    task_list = [make_addition_task(2)]
    tasks, script = (
        register_tasks(task_list),
        Script(lambda request, _: make_correct_reply(request)),
    )
    assert curate_with_script(tasks, script, tmp_path).resolved == 1
    task_list[0] = make_addition_task(2, tests=["assert add(5) == 0"])
    assert curate_with_script(tasks, script, tmp_path).resolved == 0
    assert (len(read_episodes(tmp_path)), len(script.calls)) == (1, 1)


def test_locked_run_directory_is_rejected(tmp_path):
    with Store(tmp_path, write=True), pytest.raises(BadInput, match="another process"):
        curate_with_script(TASKS, make_random_script(), tmp_path)


def test_run_directory_from_a_newer_version_is_rejected(tmp_path):
    db = sqlite3.connect(tmp_path / FILE_NAME)
    db.execute("PRAGMA user_version = 99")
    db.close()
    with pytest.raises(BadInput, match="newer si2ca"):
        curate_with_script(TASKS, make_random_script(), tmp_path)


def test_flagged_tasks_are_counted_and_excluded(tmp_path):
    result = curate_with_script(
        [make_addition_task(1, flag="interactive"), make_addition_task(2)],
        make_random_script(),
        tmp_path,
    )
    assert (result.episodes, result.flagged) == (1, {"interactive": 1})


def test_duplicate_task_id_is_rejected_before_any_request(tmp_path):
    script = make_random_script()
    with pytest.raises(BadInput, match="add-0"):
        curate_with_script([*TASKS, make_addition_task(0)], script, tmp_path)
    assert not script.calls


def test_events_are_logged_as_json_lines_and_nothing_is_printed(tmp_path, capfd):
    curate_with_script(TASKS, make_random_script(), tmp_path)
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert sum(event["event"] == "episode" for event in events) == len(TASKS)
    assert capfd.readouterr() == ("", "")


def test_command_works_inside_a_running_event_loop(tmp_path):
    async def run_notebook_cell():
        return curate_with_script(TASKS, make_random_script(), tmp_path)

    assert asyncio.run(run_notebook_cell()).episodes == len(TASKS)


STRATEGY_TEMPLATE = """
from si2ca import Branch, Strategy, hookimpl

class Mine(Strategy):
    def plan(self, progress):
        return Branch(k={k})

@hookimpl
def si2ca_strategies():
    return {{"mine": Mine}}
"""


def test_edited_plugin_invalidates_its_episodes_and_its_errors_give_the_line(tmp_path):
    file, tasks, script = (
        tmp_path / "mine.py",
        register_tasks([make_addition_task(2)]),
        make_random_script(),
    )

    def count_candidates(k):
        file.write_text(STRATEGY_TEMPLATE.format(k=k))
        curate_with_script(tasks, script, tmp_path / "run", strategy="mine", plugin=[PLUGIN, file])
        return len(read_episodes(tmp_path / "run")[0].turns[0].candidates)

    assert (count_candidates(2), count_candidates(3)) == (2, 3)
    with pytest.raises(BadInput, match=r"mine\.py:6: ZeroDivisionError"):
        count_candidates("1 // 0")
    with pytest.raises(BadInput, match=r"Mine\.plan returned NoneType; expected Branch"):
        count_candidates("2) and (None")


def test_task_without_usable_tests_is_ungraded(tmp_path):
    result = curate_with_script(
        [make_addition_task(1, tests=["add(1"]), make_addition_task(2)],
        make_random_script(1),
        tmp_path,
    )
    assert (result.ungraded, result.resolve_rate.estimate) == (1, 1)


def test_repeatedly_failing_tasks_do_not_block_new_tasks_on_resume(tmp_path):
    def fail_on_odd_tasks(request, _):
        if int(request.task_id[4:]) % 2:
            raise InfrastructureError("no image")
        return make_correct_reply(request)

    tasks, script = (
        register_tasks([make_addition_task(n) for n in range(90)]),
        Script(fail_on_odd_tasks),
    )
    curate_with_script(tasks, script, tmp_path, limit=80, workers=1)
    result = curate_with_script(tasks, script, tmp_path, workers=1)
    assert (result.episodes, result.errors, result.stopped) == (45, 45, None)


def test_run_directory_with_no_spending_accepts_corrected_settings(tmp_path):
    def fail_request(*_):
        raise InfrastructureError("no route")

    tasks = register_tasks(TASKS)
    curate_with_script(tasks, Script(fail_request), tmp_path)
    assert curate_with_script(tasks, make_random_script(), tmp_path).complete
    assert len(read_episodes(tmp_path)) == len(TASKS)


def test_same_model_name_on_two_servers_is_two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks, options = register_tasks([make_addition_task(2)]), {"plugin": PLUGIN, "mode": "answer"}
    correct_server = LoopbackServer(lambda *_: make_code_reply("def add(x): return x + 2"))
    with correct_server, LoopbackServer(lambda *_: make_incorrect_reply(0)) as incorrect_server:
        runs = [
            si2ca.curate(tasks, model="openai/any", api_base=server.url, **options)
            for server in (correct_server, incorrect_server)
        ]
        assert [run.resolved for run in runs] == [1, 0]
        model, base = (
            f"openai/any,api_base={server.url}" for server in (correct_server, incorrect_server)
        )
        with pytest.raises(BadInput, match="two models are named openai/any"):
            si2ca.eval(tasks, model=model, base=base, **options)


def test_model_spec_that_contains_an_api_key_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "key-that-must-not-leak")
    with pytest.raises(BadInput, match=r"\[redacted\].*environment"):
        si2ca.curate(
            "starter", model="command:env K=key-that-must-not-leak cat", out=tmp_path / "r"
        )
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"modle": "x"}, "modle: no such option"),
        ({"model": "replay:empty.jsonl"}, "empty.jsonl: contains no solution"),
        ({"model": "replay:empty.jsonl", "strategy": "a" * 300 + ".b"}, "none of the strategies"),
    ],
)
def test_invalid_option_is_reported_before_any_episode(
    tmp_path, monkeypatch, options, expected_error
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(BadInput, match=expected_error):
        si2ca.curate("starter", **options)
