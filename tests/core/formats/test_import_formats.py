"""Importing the trajectory formats of other agents, and si2ca's own ATIF export."""

import json
import shutil

import pytest

import si2ca
from si2ca import BadInput
from support.scripted import Script, get_turn_index
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    read_episodes,
)


def export_rows(run_directory, **options):
    path = run_directory / "sft.jsonl"
    si2ca.export(run_directory, out=path, **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


def import_document(path, document, run_directory):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1))
    return si2ca.import_runs(path, out=run_directory)


@pytest.fixture
def samples(shared_data):
    return shared_data / "agent_runs" / "other_formats"


def test_responses_api_items_give_the_same_turns_as_tool_calls(samples, tmp_path):
    si2ca.import_runs(samples / "mini_swe_responses_api.traj.json", out=tmp_path)
    (episode,) = read_episodes(tmp_path)
    assert [turn.observation.exit_code for turn in episode.turns] == [0, 1, 0]
    messages = export_rows(tmp_path)[0]["messages"]
    assert [m["role"] for m in messages] == ["system", "user", *["assistant", "tool"] * 3][:-1]
    assert messages[2]["content"] == "Step."
    assert messages[2]["tool_calls"][0]["function"]["arguments"] == {"command": "echo one"}
    assert (messages[3]["tool_call_id"], "one" in messages[3]["content"]) == ("c0", True)


def test_reasoning_usage_and_truncation_of_a_response_are_read(tmp_path):
    response = {
        "object": "response",
        "status": "incomplete",
        "usage": {"input_tokens": 7, "output_tokens": 5},
        "output": [{"type": "reasoning", "content": None, "summary": [{"text": "Hmm."}]}],
    }
    document = {"exit_status": "Submitted", "messages": [{"role": "developer"}, response]}
    import_document(tmp_path / "a.traj.json", document, tmp_path / "run")
    reply = read_episodes(tmp_path / "run")[0].turns[0].candidates[0].reply
    assert (reply.message.reasoning, reply.usage.tokens, reply.is_truncated) == ("Hmm.", 12, True)


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ({"info": {}, "messages": [{"content": "hi"}]}, "messages.0.role: Field required"),
        ({"history": [{"content": "hi"}]}, "history.0.role: Field required"),
        (
            {"info": {}, "messages": [{"object": "response", "output": [{"type": "image"}]}]},
            "messages.0.output.0.type",
        ),
        (
            {"schema_version": "ATIF-v1.8", "agent": {"name": "a"}, "steps": [{"message": "hi"}]},
            "steps.0.source: Field required",
        ),
    ],
)
def test_a_missing_role_or_unknown_item_is_rejected(tmp_path, document, error):
    with pytest.raises(BadInput, match=rf"a\.json: .*{error}"):
        import_document(tmp_path / "a.json", document, tmp_path / "run")


def test_a_swe_agent_trajectory_is_imported(samples, tmp_path):
    assert si2ca.import_runs(samples, out=tmp_path).episodes == 3
    episode = next(e for e in read_episodes(tmp_path) if e.outcome.task_id.startswith("swe_agent"))
    assert (episode.outcome.status, episode.outcome.graded) == ("submitted", False)
    assert [turn.candidates[0].writes for turn in episode.turns[:3]] == [False, False, True]
    for turn in episode.turns:
        assert turn.response[0].tool_call_id == turn.candidates[0].reply.message.tool_calls[0].id


def test_an_automatic_swe_agent_submission_is_not_a_submitted_episode(tmp_path):
    history = [{"role": "assistant", "content": "a", "is_demo": True}, {"role": "user"}]
    document = {
        "history": history,
        "info": {"exit_status": "submitted (exit_cost)"},
        "replay_config": json.dumps({"agent": {"model": {"name": "m"}}}),
    }
    import_document(tmp_path / "a.traj", document, tmp_path / "run")
    outcome = read_episodes(tmp_path / "run")[0].outcome
    assert (outcome.status, outcome.turns, outcome.arm.model) == ("turn_limit", 0, "m")


@pytest.mark.parametrize("name", ["atif", "atif.jsonl"])
def test_an_atif_export_imports_with_the_same_training_rows(tmp_path, name):
    script = Script(
        lambda r, _: make_correct_reply(r) if get_turn_index(r) else make_incorrect_reply(0)
    )
    curate_with_script([make_addition_task(n) for n in range(2)], script, tmp_path / "run")
    si2ca.export(tmp_path / "run", format="atif", out=tmp_path / name)
    assert si2ca.import_runs(tmp_path / name, out=tmp_path / "imported").resolved == 2
    assert export_rows(tmp_path / "imported") == export_rows(tmp_path / "run")


def test_a_harbor_trial_gets_its_task_and_reward_from_the_trial_result(tmp_path):
    call = {"tool_call_id": "c", "function_name": "bash", "arguments": {"command": "ls"}}
    steps = [
        {"source": "user", "message": [{"type": "text", "text": "List."}]},
        {"source": "agent", "tool_calls": [call], "observation": {"results": [{"content": "a"}]}},
    ]
    files = {
        "agent/trajectory.json": {
            "schema_version": "ATIF-v1.8",
            "agent": {"name": "agent"},
            "steps": steps,
        },
        "agent/sessions/log.jsonl": {"type": "event"},
        "result.json": {"task_name": "list", "verifier_result": {"rewards": {"reward": 1}}},
    }
    for name, document in files.items():
        (path := tmp_path / "job" / "trial" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document))
    si2ca.import_runs(tmp_path / "job", out=tmp_path / "run")
    (row,) = export_rows(tmp_path / "run", keep="solved")
    assert row["metadata"]["task_id"] == "list"
    assert row["messages"][-1].items() >= {"role": "tool", "tool_call_id": "c"}.items()
    (empty_file := tmp_path / "job/other/agent/trajectory.json").parent.mkdir(parents=True)
    empty_file.touch()
    with pytest.raises(BadInput, match=r"other/agent/trajectory\.json: contains no trajectory"):
        si2ca.import_runs(tmp_path / "job", out=tmp_path / "run")


def test_importing_again_after_deleting_a_file_leaves_no_duplicate(samples, tmp_path):
    for name in "ab":
        (tmp_path / "logs" / name).mkdir(parents=True)
        shutil.copy(samples / "mini_swe_tool_calls.traj.json", tmp_path / "logs" / name)
    assert si2ca.import_runs(tmp_path / "logs", out=tmp_path / "run").episodes == 2
    shutil.rmtree(tmp_path / "logs" / "a")
    assert si2ca.import_runs(tmp_path / "logs", out=tmp_path / "run").episodes == 1
