"""Run directories that released versions wrote, with scripted models, must open whole and resume.

To add the current format's archive: cd tests && python -m core.runs.test_released_runs
"""

import json
import random
import shutil
import sqlite3
import tarfile
import tempfile
import zlib
from contextlib import chdir, closing
from pathlib import Path

import pytest

import si2ca
from si2ca import InfrastructureError, Message
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.store import FILE_NAME, FORMAT_VERSION
from si2ca.core.text.code_blocks import format_code_block
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.toy_tasks import (
    make_addition_task,
    make_random_script,
    read_episodes,
    read_trajectories,
)

ARCHIVES = Path(__file__).with_name("released_runs")
VERSIONS = range(1, FORMAT_VERSION + 1)
COMPLETE_RUNS = ["curate", "shell", "compete", "search", "rubric", "pairwise", "proposer"]
SEARCH_RUNS = ["search", "proposer"]
COMMANDS_WITHOUT_OUT = ["curate", "compete", "search", "eval"]
RUBRIC_ITEMS = ["R1", "R2", "R3", "A1", "A2", "A3", "A4", "G1"]


def reply_with_tool_call(request, draw):
    """A scripted policy with native tool calls, which also answers as the judge."""
    if request.json_schema:
        generator = random.Random(request.get_sample_seed(draw))
        scores = {item: generator.randint(1, 10) for item in RUBRIC_ITEMS}
        return json.dumps({"justification": "-", "scores": scores, "winner": "A"})
    arguments = json.dumps({"command": f"echo {draw} >> note{get_turn_index(request)}.txt"})
    call = ToolCall(id=f"call-{get_turn_index(request)}-{draw}", name="bash", arguments=arguments)
    return Message(role="assistant", content="I write a note.", tool_calls=(call,))


def fail_on_third_turn(request, draw):
    if request.tools and get_turn_index(request) == 2:
        raise InfrastructureError("the scripted server is down")
    return reply_with_tool_call(request, draw)


def execute_run(name, reply=reply_with_tool_call, **overrides):
    """Start or resume a run in the working directory. Return its result and its requests."""
    tasks = register_tasks([make_addition_task(n) for n in range(6)], name="adders")
    script = Script(make_random_script().reply, name="coin")
    options = {"plugin": [PLUGIN], "out": name, "max_tokens": 64} | overrides
    if name == "compete":
        return si2ca.compete(tasks, teacher=[script.spec], **options), script.calls
    options["model"] = script.spec
    if name == "curate":
        return si2ca.curate(tasks, strategy="full", judge="tests", **options), script.calls
    if name == "eval":
        return si2ca.eval(tasks, **options), script.calls
    if name == "search":
        return si2ca.search(tasks, judge="tests", **options), script.calls
    if name == "proposer":
        proposals = json.dumps({"strategies": ["draw 3 if turn<2"]})
        proposer = Script(lambda request, draw: proposals, name="proposer")
        result = si2ca.search(tasks, judge="tests", proposer=proposer.spec, **options)
        return result, script.calls + proposer.calls
    options |= {"strategy": "full", "limit": 1}
    if name == "shell":
        script.reply = lambda r, draw: format_code_block(
            f"echo {draw} >> note{get_turn_index(r)}.txt", "bash"
        )
        options |= {"judge": "random", "max_turns": 2, "tool_calls": "fenced"}
    else:
        script.reply = reply
        options |= {"judge": "pairwise" if name == "pairwise" else "rubric", "max_turns": 3}
    return si2ca.curate("starter:repositories", **options), script.calls


def get_sample_keys(episodes):
    """Identify each sample of the policy in `episodes`, as `assert_no_repeated_request` does."""
    keys = set()
    for episode in episodes:
        messages = list(episode.opening)
        for turn in episode.turns:
            prompt = episode.outcome.task_id, episode.outcome.seed, get_contents(messages)
            keys |= {(*prompt, index) for index in range(len(turn.candidates))}
            messages += [turn.candidates[turn.winner].reply.message, *turn.response]
    return keys


def get_contents(messages):
    return tuple(message.content for message in messages)


def assert_no_repeated_request(command, requests, stored_episodes):
    """A search may run other episodes than the released one did. No other command may."""
    if command not in SEARCH_RUNS:
        assert not requests
        return
    requested_keys = {
        (request.task_id, request.seed, get_contents(request.messages), index)
        for request, indices in requests
        for index in indices
    }
    stored_keys = get_sample_keys(stored_episodes)
    assert stored_keys
    assert not requested_keys & stored_keys


def contains(current, written):
    """Whether `current` has everything in `written`. Later versions may add fields."""
    if isinstance(written, dict):
        return all(key in current and contains(current[key], item) for key, item in written.items())
    if isinstance(written, list):
        return len(current) == len(written) and all(map(contains, current, written))
    return current == written


@pytest.fixture(params=VERSIONS, autouse=True)
def released_directories(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ARCHIVES / f"format-{request.param}.tar.xz", filter="data")


@pytest.mark.parametrize("name", COMPLETE_RUNS)
def test_a_released_run_opens_whole_and_resumes_without_a_request(name):
    with closing(sqlite3.connect(Path(name, FILE_NAME))) as db:
        bodies = db.execute("SELECT body FROM episodes ORDER BY arm, task_id, seed")
        written = [json.loads(zlib.decompress(body)) for (body,) in bodies]

    assert written
    assert contains([episode.model_dump(mode="json") for episode in read_episodes(name)], written)
    assert si2ca.export([name], keep="all", align=False, out="rows.jsonl").rows == len(written)
    si2ca.report([name], out="page.html")
    assert written[0]["outcome"]["task_id"] in Path("page.html").read_text()
    before, stored_episodes = read_trajectories(name), read_episodes(name)
    result, requests = execute_run(name)
    assert result.complete
    assert_no_repeated_request(name, requests, stored_episodes)
    after = read_trajectories(name)
    assert all(row in after for row in before) if name in SEARCH_RUNS else after == before


@pytest.mark.parametrize("name", COMPLETE_RUNS)
def test_every_request_of_a_released_run_keeps_its_cache_key(name):
    """Without its stored episodes, a run rebuilds each prompt and must find the stored sample."""
    before, stored_episodes = read_trajectories(name), read_episodes(name)
    with closing(sqlite3.connect(Path(name, FILE_NAME))) as db, db:
        db.execute("DELETE FROM episodes")

    result, requests = execute_run(name)

    assert result.complete
    assert_no_repeated_request(name, requests, stored_episodes)
    assert name in SEARCH_RUNS or read_trajectories(name) == before


def test_an_unfinished_released_episode_requests_only_its_remaining_turn():
    result, requests = execute_run("unfinished")

    assert result.complete
    assert {get_turn_index(request) for request, _ in requests if request.tools} == {2}
    judge_prompts = [str(request.messages) for request, _ in requests if not request.tools]
    assert judge_prompts
    assert all("note2.txt" in prompt for prompt in judge_prompts)
    assert read_trajectories("unfinished") == read_trajectories("rubric")


@pytest.mark.parametrize("command", COMMANDS_WITHOUT_OUT)
def test_a_released_run_without_out_is_found_again(command):
    (directory,) = Path("runs").glob(f"{command}-*")

    stored_episodes = read_episodes(directory)

    result, requests = execute_run(command, out=None)

    assert result.out == directory
    assert_no_repeated_request(command, requests, stored_episodes)


def write_archive(path):
    with (
        tarfile.open(path, "x:xz") as archive,
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
    ):
        for name in COMPLETE_RUNS:
            execute_run(name)
        execute_run("unfinished", reply=fail_on_third_turn)
        for command in COMMANDS_WITHOUT_OUT:
            execute_run(command, out=None)
        for name in (*COMPLETE_RUNS, "unfinished", "runs"):
            archive.add(name, filter=lambda entry: None if entry.name.endswith(".html") else entry)


if __name__ == "__main__":
    write_archive(ARCHIVES / f"format-{FORMAT_VERSION}.tar.xz")
