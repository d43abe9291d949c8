"""Runs the example strategies through LiteLLM and a loopback server."""

import sqlite3
import zlib
from contextlib import closing
from math import log
from pathlib import Path

import pytest

import si2ca
from si2ca.core.events import add_listener
from si2ca.core.text.code_blocks import format_code_block
from support.loopback_server import LoopbackServer
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_incorrect_reply,
    read_episodes,
)

PLUGINS = [PLUGIN, Path(__file__).parents[1] / "examples" / "published_strategies.py"]
UNCERTAIN_TOKEN = {"a": log(0.5), "b": log(0.25), "c": log(0.25)}


def curate_with_server(strategy, run_directory):
    """Run two tasks. The model is certain about `add-0`, and uncertain about `add-1`."""

    def generate_reply(body, seed):
        token = UNCERTAIN_TOKEN if "adds 1" in str(body["messages"]) else {"a": 0}
        return {"content": make_incorrect_reply(seed), "logprobs": [token] * 3}

    with LoopbackServer(generate_reply) as server:
        si2ca.curate(
            register_tasks([make_addition_task(0), make_addition_task(1)]),
            model="openai/scripted",
            api_base=server.url,
            strategy=strategy,
            judge="random",
            mode="answer",
            plugin=PLUGINS,
            out=run_directory,
        )
    turns = [episode.turns[0] for episode in read_episodes(run_directory)]
    return turns, [body for body in server.bodies if "add(x)" in str(body["messages"])]


@pytest.mark.parametrize("strategy", ["high-entropy", "rules:draw 4 if entropy>=0.5"])
def test_only_an_uncertain_first_candidate_is_widened(strategy, tmp_path):
    (certain_turn, uncertain_turn), _ = curate_with_server(strategy, tmp_path)

    assert (len(certain_turn.candidates), len(uncertain_turn.candidates)) == (1, 4)
    draft = uncertain_turn.candidates[0].to_draft()
    assert draft.mean_entropy == pytest.approx(1.5 * log(2))
    assert draft.mean_logprob == pytest.approx(log(0.5))
    assert draft.command in draft.text
    assert uncertain_turn.candidates[0].reply.tokens == ()


def test_logprobs_are_requested_only_if_needed_and_do_not_change_the_samples(tmp_path):
    entropy_turns, entropy_bodies = curate_with_server("high-entropy", tmp_path / "entropy")
    plain_turns, plain_bodies = curate_with_server("until-agreement", tmp_path / "plain")

    assert {body.get("logprobs") for body in entropy_bodies} == {True}
    assert {body.get("logprobs") for body in plain_bodies} == {None}
    assert plain_turns[1].candidates[0].to_draft().mean_entropy is None
    assert [candidate.command for candidate in entropy_turns[1].candidates] == [
        candidate.command for candidate in plain_turns[1].candidates[:4]
    ]


def test_a_model_without_logprobs_gives_a_warning_and_no_branch(tmp_path):
    script, events = Script(lambda _, index: make_incorrect_reply(index)), []
    with add_listener(lambda event, _: events.append(event)):
        result = curate_with_script(
            [make_addition_task(1)], script, tmp_path, strategy="high-entropy", plugin=PLUGINS
        )
    assert events.count("logprobs_unavailable") == 1
    assert set(result.labels) == {"single_candidate"}


def test_only_the_turn_after_a_traceback_branches_and_its_output_is_not_stored_again(tmp_path):
    commands = ["echo fine", "python3 -c 'raise KeyError'", "echo next", "echo last"]
    script = Script(lambda request, _: format_code_block(commands[get_turn_index(request)], "bash"))

    curate_with_script(
        [make_addition_task(1)],
        script,
        tmp_path,
        strategy="after-traceback",
        judge="random",
        mode="shell",
        tool_calls="fenced",
        max_turns=4,
        plugin=PLUGINS,
    )

    turns = read_episodes(tmp_path)[0].turns
    assert [len(turn.candidates) for turn in turns] == [1, 1, 4, 1]
    assert [turn.at.last_output for turn in turns] == [
        None,
        *(turn.observation.text for turn in turns[:-1]),
    ]
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database:
        (body,) = database.execute("SELECT body FROM episodes").fetchone()
    assert b"last_output" not in zlib.decompress(body)


@pytest.mark.parametrize("judge", ["most-votes", "majority"])
def test_sampling_stops_at_the_first_duplicate_which_wins_the_vote(judge, tmp_path):
    answers = [1, 2, 3, 2, 5, 6]
    script = Script(lambda _, index: make_incorrect_reply(answers[index]))

    curate_with_script(
        [make_addition_task(1)],
        script,
        tmp_path,
        strategy="until-agreement",
        judge=judge,
        mode="answer",
        plugin=PLUGINS,
    )

    (turn,) = read_episodes(tmp_path)[0].turns
    assert [draws for _, draws in script.calls] == [range(2), range(2, 3), range(3, 4)]
    assert [candidate.score.value for candidate in turn.candidates] == [1, 2, 1, 2]
    assert (turn.winner, turn.decision) == (1, "score_comparison")
