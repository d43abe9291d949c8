"""Tests of the `si2ca report` command."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import si2ca
from si2ca import BadInput, Message, cli
from si2ca.core.store import Store
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script, read_episodes


@pytest.fixture
def run_directory(runs, tmp_path):
    return shutil.copytree(runs.judged.out, tmp_path / "run")


def test_the_report_is_written_to_the_run_directory_of_an_active_run(run_directory, capsys):
    with Store(run_directory, write=True):
        assert (
            cli.run_command_line(
                ["report", str(run_directory), f"{run_directory}/.", "--trajectories=5", "--json"]
            )
            == 0
        )
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["trajectories"]) == (12, 5)
    assert result["out"] == str(run_directory / "report.html")
    assert (run_directory / "report.html").read_text().count("<article") == 5


def test_a_search_writes_its_page_from_python_and_from_the_command_line(runs, tmp_path, capsys):
    assert runs.search.report == runs.search.out / "report.html"
    assert "Pareto front" in runs.search.report.read_text()
    arguments = [
        "search",
        register_tasks([make_addition_task(1), make_addition_task(2)]),
        f"--model={make_random_script().spec}",
        f"--plugin={PLUGIN}",
    ]
    assert (
        cli.run_command_line([*arguments, "--judge=tests", "--cycles=1", f"--out={tmp_path}"]) == 0
    )
    assert f"Report: {tmp_path / 'report.html'}" in capsys.readouterr().out
    assert "Pareto front" in (tmp_path / "report.html").read_text()


def test_the_report_is_deterministic(runs, tmp_path):
    first, second = (si2ca.report(runs.eval.out, out=tmp_path / f"{n}.html").out for n in (1, 2))
    assert first.read_bytes() == second.read_bytes()


def test_runs_with_the_same_name_get_distinct_labels(runs, run_directory, tmp_path):
    other_directory = shutil.copytree(runs.standard.out, tmp_path / "other" / "run")
    title = f"<title>{tmp_path.name}/run, other/run "
    assert title in si2ca.report([run_directory, other_directory]).out.read_text()


def test_the_sample_is_limited_to_ten_megabytes_unless_tasks_are_specified(run_directory):
    long_messages = [Message(role="user", content="x" * 10_000)] * 120
    stored_episodes = read_episodes(run_directory)
    with Store(run_directory, write=True) as store:
        for episode in stored_episodes:
            store.put_episode(episode.replace(opening=long_messages))
    result = si2ca.report(run_directory)
    assert (result.trajectories, result.episodes) == (8, 12)
    assert result.out.stat().st_size < 10.1e6
    assert (
        si2ca.report(run_directory, task=[e.outcome.task_id for e in stored_episodes]).trajectories
        == 12
    )


def test_the_page_quotes_no_hidden_test(runs, tmp_path):
    failures = [r.detail for e in read_episodes(runs.standard.out) for r in e.grade.results]
    assert any("add(5)" in detail for detail in failures)
    assert "add(5)" not in si2ca.report(runs.standard.out, out=tmp_path / "a.html").out.read_text()


def test_bad_input_is_rejected_and_overwrites_nothing(run_directory, tmp_path):
    page = si2ca.report(run_directory).out
    before = page.read_bytes()
    for runs, options, message in [
        ([], {}, "pass at least one run directory"),
        ([run_directory, tmp_path / "none"], {}, "none: not a run directory"),
        (run_directory, {"task": "add-99"}, "no episode of the task 'add-99'"),
        (run_directory, {"out": run_directory / "run.sqlite"}, "would overwrite a non-HTML file"),
        (run_directory, {"out": tmp_path}, "is a directory"),
    ]:
        with pytest.raises(BadInput, match=message):
            si2ca.report(runs, **options)
    assert len(read_episodes(run_directory)) == 12
    with closing(sqlite3.connect(run_directory / "run.sqlite")) as db, db:
        db.execute("UPDATE episodes SET body = x'00'")
    with pytest.raises(BadInput, match="run: cannot read this run"):
        si2ca.report(run_directory)
    assert page.read_bytes() == before


def test_a_page_without_a_chart_does_not_load_matplotlib(run_directory):
    script = "import sys, si2ca; si2ca.report(sys.argv[1]); assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, run_directory], check=True)
