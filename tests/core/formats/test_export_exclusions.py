"""An export holds no faulty turn, deleted task or file of an earlier export."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput, ContextOverflow
from si2ca.core.files.writing import write_atomically
from si2ca.core.store import Store
from support.scripted import Script, get_turn_index, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
    read_episodes,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_tasks(count):
    return [make_addition_task(n) for n in range(count)]


def test_a_reply_cut_off_in_reasoning_is_not_solved():
    script = Script(lambda request, _: f"<think>\n{make_correct_reply(request)}\nBut")
    assert curate_with_script(make_tasks(1), script, "run", mode="answer").resolved == 0


@pytest.mark.parametrize("format_name", ["sft", "atif", "si2ca"])
def test_an_episode_with_a_faulty_turn_is_exported_only_with_keep_all(format_name):
    def reply(request, _):
        first_replies = {"add-0": "", "add-1": "<think>Hm", "add-2": "<think>Hm</think>"}
        solution = make_correct_reply(request)
        return solution if get_turn_index(request) else first_replies.get(request.task_id, solution)

    assert curate_with_script(make_tasks(4), Script(reply), "run").resolved == 4
    result = si2ca.export("run", format=format_name, out="rows")
    assert (result.rows, result.dropped) == (1, {"empty_turn": 2, "truncated_turn": 1})
    assert si2ca.export("run", format=format_name, out="rows", keep="all").rows == 4


def test_preference_rows_end_before_the_first_faulty_turn():
    def reply(request, sample_index):
        if (request.task_id, get_turn_index(request)) == ("add-0", 0):
            return "<think>Hm"
        return make_correct_reply(request) if sample_index else make_incorrect_reply(0)

    assert curate_with_script(make_tasks(2), Script(reply), "run", strategy="full").resolved == 2
    si2ca.export("run", format="preference", out="pairs.jsonl")
    rows = map(json.loads, Path("pairs.jsonl").read_text().splitlines())
    assert [row["metadata"]["task_id"] for row in rows] == ["add-1"]


def test_a_stored_action_from_reasoning_is_not_exported_and_is_rerun():
    script = Script(lambda request, _: f"<think>\n{make_correct_reply(request)}\n</think>\nNo.")
    task = make_addition_task(1)
    tasks = register_tasks([task])
    curate_with_script(tasks, script, "run", mode="answer")
    (episode,) = read_episodes("run")
    (turn,), outcome = episode.turns, episode.outcome.replace(status="submitted", resolved=True)
    turn = turn.replace(candidates=[turn.candidates[0].replace(command=task.reference)])
    with Store("run", write=True) as store:  # As version 0.1 stored it.
        rollout_hash = store.get_outcome(outcome.arm, task.id, 0)[1].partition("/")[0]
        store.put_episode(episode.replace(outcome=outcome, turns=[turn]), rollout_hash)
    with pytest.raises(BadInput, match="action_in_reasoning 1"):
        si2ca.export("run", out="sft.jsonl")
    result = curate_with_script(tasks, script, "run", mode="answer")
    assert (result.statuses, result.resolved, len(script.calls)) == ({"turn_limit": 1}, 0, 1)


def test_an_empty_reply_that_an_earlier_version_cached_is_requested_again():
    tasks, script = register_tasks(make_tasks(1)), Script(lambda *_: "")
    curate_with_script(tasks, script, "run")
    script.reply = lambda request, _: make_correct_reply(request)
    assert curate_with_script(tasks, script, "run").resolved == 0
    (episode,) = read_episodes("run")
    with Store("run", write=True) as store:  # As version 0.1 stored it.
        rollout_hash = store.get_outcome(episode.outcome.arm, "add-0", 0)[1].partition("/")[0]
        store.put_episode(episode, rollout_hash)
        store.put_metadata("empty_replies_deleted", None)
    assert curate_with_script(tasks, script, "run").resolved == 1


def test_a_judge_overflow_completes_the_episode():
    def raise_overflow(*_):
        raise ContextOverflow("too long")

    policy = Script(lambda _, sample_index: make_incorrect_reply(sample_index))
    options = {"judge": "rubric", "judge_model": Script(raise_overflow).spec, "mode": "answer"}
    result = curate_with_script(make_tasks(1), policy, "run", strategy="full", **options)
    assert (result.complete, result.labels) == (True, {"judge_overflow": 1})
    assert si2ca.export("run", out="sft.jsonl", keep="all").rows == 1


def test_exporting_atif_again_removes_only_the_earlier_documents():
    script = Script(
        lambda r, _: make_correct_reply(r) if r.task_id == "add-0" else make_incorrect_reply(0)
    )
    curate_with_script(make_tasks(3), script, "run", mode="answer")
    assert si2ca.export("run", format="atif", out="atif").rows == 3
    (unrelated_path := Path("atif", f"other-{'0' * 32}.json")).write_text("{}")
    Path("atif", f".add-1-{'0' * 32}.json.123.partial").touch()
    si2ca.export("run", format="atif", out="atif", keep="solved")
    assert [path.name[:5] for path in sorted(Path("atif").iterdir())] == ["add-0", "other"]
    assert unrelated_path.read_text() == "{}"


def test_exporting_a_dataset_again_removes_the_other_configs():
    for strategy in ("standard", "full"):
        curate_with_script(make_tasks(1), make_random_script(1), strategy, strategy=strategy)
        si2ca.export(strategy, format="si2ca", out="dataset")
    assert si2ca.import_runs("dataset", out="imported").episodes == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_a_task_deleted_from_the_task_file_is_not_exported(resumes):
    rows = [{"task_id": name, "instruction": f"Set {name}.", "tests": "assert a"} for name in "abc"]
    script = Script(lambda *_: "```python\na = 1\n```")
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    curate_with_script("mbpp:tasks.jsonl", script, "run", judge="random")
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows[::2])))
    if resumes:
        curate_with_script("mbpp:tasks.jsonl", script, "run", judge="random", limit=1)
    result = si2ca.export("run", out="sft.jsonl")
    assert (result.rows, result.dropped) == (2, {"task_deleted": 1})


def test_the_temporary_file_of_a_killed_writer_is_removed_and_that_of_a_live_one_is_kept():
    program = """
import sys, pathlib
from si2ca.core.files.writing import write_atomically
with write_atomically(pathlib.Path("sft.jsonl")):
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as writer:
        writer.stdout.readline()
        with write_atomically(Path("sft.jsonl")):
            assert len(list(Path().glob(".*.partial"))) == 2
        writer.kill()
    with write_atomically(Path("sft.jsonl")):
        pass
    assert list(Path().iterdir()) == [Path("sft.jsonl")]
