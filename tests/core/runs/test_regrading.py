"""An outdated grade is replaced on resume, and the episode is not run again."""

import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest

import si2ca
from si2ca import CodeTask, Grade, InfrastructureError
from si2ca.core.interfaces.episode import Episode
from si2ca.core.runs import regrading
from si2ca.core.store import FILE_NAME, Store
from si2ca.core.text.code_blocks import format_code_block
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_random_script,
    read_episodes,
)


def read_results(out):
    return [
        (e.outcome.resolved, e.outcome.fraction, e.outcome.cost, e.submission, e.messages)
        for e in read_episodes(out)
    ]


def test_wrong_grades_of_a_released_run_are_replaced_without_a_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("released_runs") / "format-1.tar.xz")
    expected = read_results("curate")
    wrong_grade = Grade.from_failure("cpu_limit")
    with closing(sqlite3.connect(Path("curate", FILE_NAME))) as db, db:
        # Without the cached samples, running an episode again would call the model.
        db.execute("DELETE FROM records WHERE key NOT LIKE '%/grade'")
        db.execute("UPDATE records SET json = ?", (wrong_grade.model_dump_json(),))
        for row_id, body in db.execute("SELECT rowid, body FROM episodes").fetchall():
            episode = Episode.model_validate_json(zlib.decompress(body))
            outcome = episode.outcome.replace(resolved=False, fraction=0)
            episode = episode.replace(outcome=outcome, grade=wrong_grade, submission="print(2)")
            body = zlib.compress(episode.model_dump_json().encode())
            values = (outcome.model_dump_json(), body, row_id)
            db.execute("UPDATE episodes SET outcome = ?, body = ? WHERE rowid = ?", values)
    tasks = register_tasks([make_addition_task(n) for n in range(6)], name="adders")
    script = Script(make_random_script().reply, name="coin")
    options = {"strategy": "full", "judge": "tests", "plugin": [PLUGIN], "max_tokens": 64}

    with Store("curate") as store:
        assert store.has_unversioned_grades()

    result = si2ca.curate(tasks, model=script.spec, out="curate", **options)

    assert not script.calls
    assert result.resolved > 0
    with Store("curate") as store:
        assert not store.has_unversioned_grades()
    assert read_results("curate") == expected


def test_editing_hidden_tests_regrades_without_running_the_commands_again(tmp_path):
    def reply(request, draw):
        commands = ["date +%N", "echo 'def add(x): return 6' > solution.py"]
        return format_code_block(commands[get_turn_index(request)], "bash")

    script = Script(reply)
    options = {"mode": "shell", "max_turns": 2, "tool_calls": "fenced", "strategy": "standard"}
    resolved_counts = []
    for tests in ("assert add(5) == 6", "assert add(0) == 1", "assert add(5) > 0"):
        spec = register_tasks([make_addition_task(1, tests=[tests])], name="edited")
        resolved_counts.append(curate_with_script(spec, script, tmp_path, **options).resolved)

    assert resolved_counts == [1, 0, 1]
    assert len(script.calls) == 2


def test_a_failure_to_regrade_keeps_the_transcript(tmp_path, monkeypatch):
    async def fail_to_grade(*arguments):
        raise InfrastructureError("the executor is down")

    script = Script(lambda request, draw: make_correct_reply(request))
    spec = register_tasks([make_addition_task(1)])
    curate_with_script(spec, script, tmp_path)
    (episode,) = read_episodes(tmp_path)
    monkeypatch.setattr(regrading, "GRADER_VERSION", regrading.GRADER_VERSION + 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CodeTask, "grade_submission", fail_to_grade)
        assert not curate_with_script(spec, script, tmp_path).complete

    assert read_episodes(tmp_path) == [episode]
    assert curate_with_script(spec, script, tmp_path).resolved == 1


def test_a_retry_that_was_not_regraded_on_edited_tests_is_not_exported(tmp_path):
    script = Script(lambda request, _: format_code_block(f"add = lambda x: {request.seed > 0}"))
    options = {"strategy": "standard", "mode": "answer", "attempts": 2}
    for tests in ("assert add(0)", "assert not add(0)"):
        spec = register_tasks([make_addition_task(1, tests=[tests])], name="inverted")
        assert curate_with_script(spec, script, tmp_path, **options).tasks_resolved == 1

    result = si2ca.export(tmp_path, out=tmp_path / "sft.jsonl")

    assert (result.rows, result.dropped) == (1, {"outdated": 1})
    assert "lambda x: False" in (tmp_path / "sft.jsonl").read_text()


def test_an_ungraded_episode_is_graded_once_the_executor_can_run_its_tests(tmp_path):
    async def report_missing_library(*arguments):
        return Grade.from_failure("no_tests", detail="the tests need pandas")

    script = Script(lambda request, draw: make_correct_reply(request))
    spec = register_tasks([make_addition_task(1)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CodeTask, "grade_submission", report_missing_library)
        assert curate_with_script(spec, script, tmp_path).ungraded == 1
    script.calls.clear()

    result = curate_with_script(spec, script, tmp_path)

    assert (result.ungraded, result.resolved, script.calls) == (0, 1, [])
