"""Specs that refer to the same file by different paths are equivalent."""

import json
import shutil
from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput
from si2ca._search.options import SearchOptions
from si2ca._search.runner import run_search

BASELINE_OPTIONS = {"strategy": "standard", "mode": "answer"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (directory := tmp_path / "my project").mkdir()
    monkeypatch.chdir(directory)
    rows = [
        {"task_id": name, "instruction": f"Set {name}.", "tests": f"assert {name}"} for name in "ab"
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    solutions = ({"task_id": name, "solution": f"{name} = 1"} for name in "ab")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, solutions)))
    Path("agent").write_text(f"echo >> '{tmp_path}/calls'; printf '```python\\na = b = 1\\n```'")
    return directory


def test_run_resumes_with_equivalent_paths_and_after_a_move(project, tmp_path, monkeypatch):
    def curate_with_prefix(prefix, **options):
        model = f"command:sh '{prefix}agent'"
        return si2ca.curate(f"mbpp:{prefix}t.jsonl", model=model, **BASELINE_OPTIONS, **options)

    first = curate_with_prefix("")
    assert first.resolved == 2
    assert curate_with_prefix("./") == curate_with_prefix(f"{project}/") == first
    monkeypatch.chdir(tmp_path)
    assert curate_with_prefix("my project/", out=project / first.out).complete
    monkeypatch.chdir(project.rename(tmp_path / "moved project"))
    assert curate_with_prefix("") == first
    assert (tmp_path / "calls").read_text() == "\n\n"
    shutil.copy("t.jsonl", "u.jsonl")
    with pytest.raises(BadInput, match="this run has tasks"):
        si2ca.curate("mbpp:u.jsonl", model="command:sh 'agent'", out=first.out, **BASELINE_OPTIONS)


def test_run_started_with_absolute_paths_resumes_after_a_move(project, tmp_path, monkeypatch):
    first = si2ca.curate(
        f"mbpp:{project}/t.jsonl", model=f"replay:{project}/a.jsonl", **BASELINE_OPTIONS
    )
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert si2ca.curate("mbpp:t.jsonl", model="replay:a.jsonl", **BASELINE_OPTIONS) == first


def test_teacher_keeps_the_spec_it_was_first_added_with(project):
    for teacher in ("replay:a.jsonl", f"replay:{project}/a.jsonl"):
        result = si2ca.compete("mbpp:t.jsonl", teacher=teacher, out="run")
        assert result.ranking[0].teacher == "replay:a.jsonl"


def test_best_toml_works_from_another_directory(project, tmp_path, monkeypatch):
    options = SearchOptions.load(
        tasks="mbpp:t.jsonl", model="replay:a.jsonl", judge="majority", cycles=1, candidates=1
    )
    result = run_search(options)
    monkeypatch.chdir(tmp_path)
    assert si2ca.curate(f"mbpp:{project}/t.jsonl", config=project / result.config).resolved == 2
