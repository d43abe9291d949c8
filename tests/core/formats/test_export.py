import json
import re

import datasets
import pytest

import si2ca
from si2ca import BadInput, InfrastructureError, Message
from si2ca.cli import run_command_line
from si2ca.core.environments.shell import SUBMIT_MARKER
from si2ca.core.interfaces.model import ToolCall
from support.judge_fixtures import RUBRIC_ITEMS
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
    read_episodes,
)


def generate_policy_reply(request, sample_index):
    """Make one malformed call, run an `echo`, write the solution and submit."""
    addend = request.task_id.removeprefix("add-")
    commands = [
        None,
        f"echo look {sample_index}",
        f"echo 'def add(x): return x + {addend}' > solution.py",
        f"echo {SUBMIT_MARKER}",
    ]
    command = commands[get_turn_index(request)]
    arguments = json.dumps({"command": command}) if command else '{"command": "cut'
    call = ToolCall(id=f"call-{get_turn_index(request)}", name="bash", arguments=arguments)
    return Message(role="assistant", content="Next é.", reasoning="Hmm.", tool_calls=(call,))


def generate_judge_reply(request, _):
    score = 9 if "look 1" in request.messages[-1].content[-400:] else 3
    return json.dumps(
        {"justification": "CANARY_JUDGE", "scores": dict.fromkeys(RUBRIC_ITEMS, score)}
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A scripted agent's runs of three tasks, one for each of the paper's strategies."""
    directory = tmp_path_factory.mktemp("runs")
    tasks = register_tasks(
        [make_addition_task(n, reference="# CANARY_REFERENCE") for n in range(3)]
    )
    policy, options = (
        Script(generate_policy_reply),
        {"judge": "rubric", "judge_model": Script(generate_judge_reply).spec},
    )
    for strategy in ("standard", "full", "window"):
        curate_with_script(
            tasks, policy, directory / strategy, strategy=strategy, mode="shell", **options
        )
    return [directory / strategy for strategy in ("standard", "full", "window")]


def load_dataset(path, *config):
    source = {"path": str(path)} if path.is_dir() else {"path": "json", "data_files": str(path)}
    name = {"name": config[0]} if config else {}
    return datasets.load_dataset(**source, **name, split="train", cache_dir=str(path) + ".cache")


@pytest.fixture(autouse=True)
def disable_download_counts(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def test_sft_rows_contain_the_selected_candidates_with_arguments_as_objects(runs, tmp_path):
    si2ca.export(runs[1], format="sft", out=tmp_path / "sft.jsonl.gz")
    rows = load_dataset(tmp_path / "sft.jsonl.gz")
    assert (rows.column_names, len(rows)) == (["messages", "tools", "metadata"], 3)
    second = [m for m in rows[0]["messages"] if m["role"] == "assistant"][1]
    assert second["tool_calls"][0]["function"]["arguments"]["command"] == "echo look 1"
    assert (second["reasoning_content"], rows[0]["metadata"]["resolved"]) == ("Hmm.", True)
    assert "CANARY" not in str(rows[:])


def test_preference_rows_pair_the_winner_with_the_loser_at_judged_turns(runs, tmp_path):
    result = si2ca.export(runs[1], format="preference", out=tmp_path / "pairs.jsonl")
    rows = load_dataset(tmp_path / "pairs.jsonl")
    assert result.rows == len(rows) == 3
    assert "look 1" in str(rows[0]["chosen"]) and "look 0" in str(rows[0]["rejected"])
    assert [m["role"] for m in rows[0]["prompt"]] == ["system", "user", "assistant", "tool"]
    assert "CANARY" not in str(rows[:])


def test_atif_numbers_its_steps_and_links_each_result_to_its_call(runs, tmp_path):
    si2ca.export(runs[1], format="atif", out=tmp_path / "atif.jsonl")
    si2ca.export(runs[1], format="atif", out=tmp_path / "atif")
    documents = [json.loads(file.read_text()) for file in sorted((tmp_path / "atif").iterdir())]
    assert len(documents) == len(load_dataset(tmp_path / "atif.jsonl")) == 3
    steps = documents[0]["steps"]
    assert [step["step_id"] for step in steps] == [1, 2, 3, 4, 5, 6]
    for step in steps[2:]:
        (call,), (result,) = step["tool_calls"], step["observation"]["results"]
        assert call["tool_call_id"] == result["source_call_id"]
    assert "CANARY" not in str(documents)


def test_the_dataset_round_trips_through_export_and_import(runs, tmp_path):
    assert (
        run_command_line(
            ["export", *map(str, runs), "--format=si2ca", f"--out={tmp_path / 'first'}"]
        )
        == 0
    )
    assert run_command_line(["import", str(tmp_path / "first"), f"--out={tmp_path / 'run'}"]) == 0
    si2ca.export(tmp_path / "run", format="si2ca", out=tmp_path / "second")
    for config in ("standard", "full_self_judgement", "discovered_strategy", "tasks"):
        first, second = (load_dataset(tmp_path / name, config)[:] for name in ("first", "second"))
        assert len(first["instance_id"]) == 3
        assert first == second
        assert "CANARY" not in str(first.get("messages"))
    row = load_dataset(tmp_path / "first", "discovered_strategy")[0]
    assert [step["decision"] for step in json.loads(row["self_judgement_log"])] == [
        "gated:skip_before_first_observation",
        "gated:skip_before_first_observation",
        "branch_before_first_mutation:identical_command",
        "branch_after_first_mutation:identical_command",
    ]


def test_the_dataset_has_every_field_on_the_released_card(runs, tmp_path, shared_data):
    card = (shared_data.parent / "cards" / "si2ca-training-trajectories.txt").read_text()
    sections = re.split(r"\n(?:Trajectory configs.*|self_judgement_log|tasks config)\n", card)[1:]
    trajectory, log, task = (
        {name for names in re.findall(r"• ([\w, ]+):", section) for name in names.split(", ")}
        for section in sections
    )
    si2ca.export(runs[1], format="si2ca", out=tmp_path / "d")
    rows = load_dataset(tmp_path / "d", "full_self_judgement")
    step = json.loads(rows[0]["self_judgement_log"])[1]
    assert set(rows.column_names) == trajectory
    assert set(load_dataset(tmp_path / "d", "tasks").column_names) == task
    assert set(step) == log - {"judge"}
    assert step["candidates"][1]["judge"]["mean_weighted_total"] == pytest.approx(9)


def test_arms_are_aligned_and_dropped_episodes_are_counted_by_reason(tmp_path):
    def generate_flawed_reply(request, _):
        if request.task_id == "add-0":
            raise InfrastructureError("down")
        hardcoded_solution = "```python\ndef add(x): return 3\n```"
        return {"add-1": make_incorrect_reply(0), "add-2": hardcoded_solution}.get(
            request.task_id
        ) or make_correct_reply(request)

    tasks, perfect = (
        [make_addition_task(n) for n in range(5)],
        Script(lambda request, _: make_correct_reply(request)),
    )
    run_directories = [
        curate_with_script(tasks, s, tmp_path / s.spec[-3:]).out
        for s in (Script(generate_flawed_reply), perfect)
    ]
    output_path = tmp_path / "sft.jsonl"
    clean = si2ca.export(run_directories, out=output_path)
    assert (clean.rows, clean.dropped) == (
        6,
        {"error": 1, "turn_limit": 1, "missing_in_another_arm": 2},
    )
    solved = si2ca.export(run_directories, out=output_path, keep="solved", model=perfect.spec)
    assert (solved.rows, solved.dropped) == (2, {"missing_in_another_arm": 3})
    assert (
        si2ca.export(run_directories, out=output_path, keep="solved", align=False).dropped[
            "unsolved"
        ]
        == 1
    )


def test_a_rejected_export_preserves_the_existing_file(tmp_path):
    (output_path := tmp_path / "sft.jsonl").write_text("original")
    (tmp_path / "README.md").write_text("original")
    curate_with_script([make_addition_task(1)], make_random_script(1), tmp_path / "run")
    with pytest.raises(BadInput, match="the arms of these runs are: scripted"):
        si2ca.export(tmp_path / "run", out=output_path, strategy="full")
    with pytest.raises(BadInput, match=r"run\.sqlite"):
        si2ca.export(tmp_path / "run", out=tmp_path / "run" / "run.sqlite")
    with pytest.raises(BadInput, match="not a run directory"):
        si2ca.export(tmp_path, out=output_path)
    with pytest.raises(BadInput, match="not an exported dataset card"):
        si2ca.export(tmp_path / "run", format="si2ca", out=tmp_path)
    assert output_path.read_text() == (tmp_path / "README.md").read_text() == "original"


def test_mini_swe_agent_files_without_a_reward_are_imported_as_ungraded(shared_data, tmp_path):
    result = si2ca.import_runs(shared_data / "agent_runs" / "raw", out=tmp_path / "run")
    assert (result.episodes, result.ungraded) == (4, 4)
    episode = read_episodes(tmp_path / "run")[0]
    assert (episode.outcome.turns, episode.turns[0].candidates[0].command) == (20, "ls -R")
    assert episode.messages[2].reasoning and episode.outcome.cost["kept"].prompt > 10_000
    with pytest.raises(BadInput, match="ungraded 4"):
        si2ca.export(result.out, keep="solved", out=tmp_path / "sft.jsonl")


def test_flattened_mini_swe_agent_rows_are_imported_with_their_rewards(shared_data, tmp_path):
    result = si2ca.import_runs(shared_data / "agent_runs" / "swe_100.jsonl.gz", out=tmp_path)
    assert (result.episodes + result.errors, result.resolved) == (100, 76)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task_id": 1}, "neither"),
        ({"curation_strategy": "standard", "instance_id": "a"}, "messages: Field required"),
        ({"curation_strategy": "standard", "instance_id": "a", "messages": "[{"}, "messages"),
        ({"curation_strategy": "standard", "elapsed_sec": "inf"}, ".*elapsed_sec: .* finite"),
        ({"curation_strategy": "standard", "diff_len": 2**70}, ".*diff_len: .* less than"),
    ],
)
def test_an_invalid_row_reports_its_line_and_creates_no_run(tmp_path, row, message):
    (tmp_path / "rows.jsonl").write_text("\n" + json.dumps(row))
    with pytest.raises(BadInput, match=f"rows.jsonl:2: {message}"):
        si2ca.import_runs(tmp_path / "rows.jsonl", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_task_flagged_after_the_run_is_not_exported(tmp_path):
    task_list, script = [make_addition_task(1), make_addition_task(2)], make_random_script(1)
    tasks = register_tasks(task_list)
    curate_with_script(tasks, script, tmp_path)
    task_list[1] = make_addition_task(2, flag="several answers")
    curate_with_script(tasks, script, tmp_path)
    curate_with_script(tasks, script, tmp_path, limit=1)
    result = si2ca.export(tmp_path, out=tmp_path / "sft.jsonl")
    assert (result.rows, result.dropped) == (1, {"flagged": 1})


def test_a_check_after_the_run_excludes_unreliable_tasks_from_the_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task_list = [make_addition_task(1), make_addition_task(2, tests=["assert True"])]
    curate_with_script(task_list, make_random_script(1), "run")
    curate_with_script([make_addition_task(2)], make_random_script(1), "fixed")
    si2ca.check_tasks(register_tasks(task_list), plugin=[PLUGIN])
    result = si2ca.export("run", out="sft.jsonl")
    assert (result.rows, result.dropped) == (1, {"flagged: empty answer passes": 1})
    assert si2ca.export("run", out="sft.jsonl", include_flagged=True).rows == 2
    assert si2ca.export("fixed", out="sft.jsonl").rows == 1


def test_import_skips_hidden_files_and_reports_an_empty_file(tmp_path):
    logs = tmp_path / ".logs"
    (logs / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.traj.json", ".ipynb_checkpoints/a.traj.json"):
        (logs / name).write_text(json.dumps({"exit_status": "Submitted", "messages": []}))
    (logs / "._a.traj.json").write_bytes(b"\0\5\26\7")
    assert si2ca.import_runs(logs, out=tmp_path / "run").episodes == 1
    (logs / "b.traj.json").touch()
    with pytest.raises(BadInput, match=r"b\.traj\.json: contains no trajectory"):
        si2ca.import_runs(logs, out=tmp_path / "run")
