import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import si2ca
from si2ca.core.store import Store
from support.loopback_server import HttpError, LoopbackServer
from support.proxy_server import (
    BASH_TOOL,
    count_turns,
    export_rows,
    make_command_reply,
    normalize_messages,
    reply_with_commands,
    run_proxy_process,
    run_proxy_thread,
)


class Agent:
    """A scripted agent that answers every tool call with `ok`."""

    def __init__(self, proxy, episode_id="a", task="Fix it."):
        self.proxy = proxy
        self.prefix = f"/episodes/{episode_id}" if episode_id else ""
        self.messages = [{"role": "user", "content": task}]

    def send_request(self, **fields):
        body = {"model": "any", "messages": self.messages, "tools": [BASH_TOOL]} | fields
        return self.proxy.post(f"{self.prefix}/v1/chat/completions", json=body)

    def run_turns(self, turn_count=1):
        for _ in range(turn_count):
            message = self.send_request().raise_for_status().json()["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"]}
            self.messages += [message, result | {"content": "ok"}]
        return self

    @property
    def expected_messages(self):
        return normalize_messages(self.messages[:-1])


def read_outcomes(run_directory):
    with Store(run_directory) as store:
        return list(store.outcomes())


@pytest.mark.parametrize("seed", range(3))
def test_retries_and_subagents_leave_the_trajectory_intact(options, upstream, seed):
    generator = random.Random(seed)
    with run_proxy_thread(**options) as proxy:
        agent = Agent(proxy)
        Agent(proxy, task="Write a title.").send_request(tools=None)
        for turn in range(5):
            if generator.random() < 0.5:
                agent.send_request(max_tokens=77)
            if generator.random() < 0.5:
                agent.send_request()
            agent.run_turns()
            if generator.random() < 0.5:
                Agent(proxy, task=f"Subtask {turn}.").run_turns(7)
        agent.send_request(messages=agent.messages[:3])
    (row,) = export_rows(options["out"])
    assert normalize_messages(row["messages"]) == agent.expected_messages
    (outcome,) = read_outcomes(options["out"])
    assert (outcome.turns, outcome.labels) == (5, {"score_comparison": 5})
    assert outcome.charged.tokens == upstream.tokens["prompt"] + upstream.tokens["generated"]


def test_a_retry_is_free_until_the_agent_keeps_rejecting_the_reply(options, upstream):
    with run_proxy_thread(**options) as proxy, ThreadPoolExecutor() as pool:
        agent = Agent(proxy)
        responses = list(pool.map(lambda _: agent.send_request().json(), range(3)))
        assert len(upstream.bodies) == len({str(r["choices"]) for r in responses}) == 1
        assert agent.send_request().json()["choices"] != responses[0]["choices"]


def test_requests_without_an_id_are_joined_by_their_prefix(options):
    with run_proxy_thread(**options) as proxy:
        agents = [Agent(proxy, None, task) for task in ("First.", "Second.")]
        for agent in agents * 3:
            response = agent.send_request()
            agent.run_turns()
        reward_path = f"/episodes/{response.headers['X-Si2ca-Episode']}/reward"
        proxy.post(reward_path, json={"reward": 1}).raise_for_status()
        agents.append(Agent(proxy, None, "First.").run_turns(2))
    rows = export_rows(options["out"])
    actual = [(normalize_messages(row["messages"]), row["metadata"]["reward"]) for row in rows]
    expected = zip([agent.expected_messages for agent in agents], [None, 1.0, None], strict=True)
    assert sorted(map(str, actual)) == sorted(map(str, expected))


def test_rewards_belong_to_episodes_and_a_missing_one_is_not_zero(options):
    with run_proxy_thread(**options) as proxy:
        agents = [Agent(proxy, name).run_turns(2) for name in "abc"]
        for name in "abc":
            proxy.put(f"/episodes/{name}/task", json={"task_id": "shared"}).raise_for_status()
        proxy.post("/episodes/a/reward", json={"reward": 1}).raise_for_status()
        proxy.post("/episodes/b/reward", json={"reward": -0.5}).raise_for_status()
        assert proxy.post("/episodes/d/reward", json={"reward": 1}).status_code == 404
        for body in ('{"reward": NaN}', '{"reward": null}', "{}"):
            assert proxy.post("/episodes/c/reward", content=body).status_code == 400
        assert agents[0].send_request().status_code == 400
    assert len({str(agent.messages) for agent in agents}) == 3
    metadata = [row["metadata"] for row in export_rows(options["out"], keep="all")]
    assert {(m["episode_id"], m["task_id"], m["resolved"], m["reward"]) for m in metadata} == {
        ("a", "shared", True, 1),
        ("b", "shared", False, -0.5),
        ("c", "shared", None, None),
    }


def test_an_episode_that_a_failure_ended_has_no_reward(options, upstream):
    with run_proxy_thread(**options, budget_tokens=10_000) as proxy:
        agent = Agent(proxy).run_turns()
        response = agent.send_request(max_tokens=9000)
        assert (response.status_code, len(upstream.bodies)) == (402, 1)
        proxy.post("/episodes/a/reward", json={"reward": 0}).raise_for_status()
    (outcome,) = read_outcomes(options["out"])
    assert (outcome.status, outcome.graded, outcome.reward) == ("error", False, None)


def test_only_the_judge_sees_the_reference(options, upstream):
    def quote_reference_in_error(body, seed):
        raise HttpError(404, "the prompt has PRIVATE_REFERENCE")

    with LoopbackServer() as judge_server:
        options |= {"judge": "rubric", "judge_api_base": judge_server.url}
        with run_proxy_thread(**options) as proxy:
            proxy.put("/episodes/a/task", json={"reference": "PRIVATE_REFERENCE"})
            agent = Agent(proxy).run_turns()
            assert "PRIVATE_REFERENCE" in str(judge_server.bodies)
            judge_server.reply = quote_reference_in_error
            response = agent.send_request()
    assert response.status_code == 500
    assert "PRIVATE_REFERENCE" not in f"{response.text} {upstream.bodies} {agent.messages}"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi."}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"messages": [{"role": "user"}, make_command_reply("ls", role="assistant")]}, "results"),
        ({"n": 2}, "$.n"),
    ],
)
def test_unsupported_requests_are_refused(options, upstream, fields, expected_message):
    with run_proxy_thread(**options) as proxy:
        response = Agent(proxy).send_request(**fields)
    assert (response.status_code, upstream.bodies) == (400, [])
    assert expected_message in response.json()["error"]["message"]


def test_a_found_strategy_sees_the_progress_inferred_from_tool_calls(options, upstream, tmp_path):
    config = tmp_path / "best.toml"
    config.write_text(
        'strategy = "rules:draw 3 if edits>=1 and mutations>=2 and failures>=1"\n'
        'executor = "docker"\nmode = "shell"\nattempts = 2\ntool_calls = "auto"\n'
        "cached_weight = 0.5\ngenerated_weight = 2\n"
    )
    history = [
        ("str_replace_editor", {"command": "view", "path": "a.py"}, "1 x = 0"),
        ("write_file", {"path": "b.py"}, "written"),
        ("Edit", {"path": "a.py"}, "Error: no match"),
        ("str_replace_editor", {"command": "str_replace", "path": "a.py"}, "done"),
        ("execute_bash", {"command": "pytest"}, "F" * 99 + "[Command finished with exit code 1]"),
    ]
    with run_proxy_thread(**options | {"strategy": None}, config=config) as proxy:
        agent = Agent(proxy)
        for name, arguments, output in history:
            call = {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}
            agent.messages.append({"role": "assistant", "tool_calls": [call]})
            agent.messages.append({"role": "tool", "tool_call_id": "1", "content": output})
            agent.send_request(temperature=0, api_key="ignored").raise_for_status()
    assert [body.get("n", 1) for body in upstream.bodies] == [1, 1, 1, 1, 3]
    assert upstream.bodies[-1]["temperature"] == 1
    assert "api_key" not in upstream.bodies[-1]


class TokenIdServer(LoopbackServer):
    """Returns token ids as vLLM does. Its template rewrites history at the third turn."""

    def handle_request(self, path, body):
        response = super().handle_request(path, body)
        if body.get("return_token_ids"):
            turn = len(body["messages"]) // 2
            response["prompt_token_ids"] = [[1, 2], [1, 2, 10, 11, 3], [1, 2, 10, 4]][turn]
            for choice in response["choices"]:
                choice["token_ids"] = [10, 11]
                choice["logprobs"] = {"content": [{"logprob": -0.5}, {"logprob": -1.5}]}
        return response


def test_the_token_ids_of_the_engine_are_exported(options):
    with (
        TokenIdServer(reply_with_commands) as upstream,
        run_proxy_thread(**options | {"api_base": upstream.url}) as proxy,
    ):
        Agent(proxy).run_turns(3)
    first, second = export_rows(options["out"])[0]["token_sequences"]
    assert first == {
        "prompt_ids": [1, 2],
        "completion_ids": [10, 11, 3, 10, 11],
        "loss_mask": [1, 1, 0, 1, 1],
        "logprobs": [-0.5, -1.5, 0, -0.5, -1.5],
    }
    assert (second["prompt_ids"], second["completion_ids"]) == ([1, 2, 10, 4], [10, 11])
    metrics = export_rows(options["out"], format="atif")[0]["steps"][2]["metrics"]
    assert metrics["prompt_token_ids"] == [1, 2, 10, 11, 3]


def test_a_server_that_rejects_token_ids_still_works(options, upstream):
    upstream.rejected_fields = ("return_token_ids",)
    with run_proxy_thread(**options) as proxy:
        Agent(proxy).run_turns(2)
    assert len(upstream.bodies) == 3
    assert "token_sequences" not in export_rows(options["out"])[0]


def test_a_judge_that_needs_the_executor_is_refused(options):
    with pytest.raises(si2ca.BadInput, match="cannot work in the proxy"):
        si2ca.serve_proxy(**options | {"judge": "tests"})
    assert not options["out"].exists()


def test_the_run_survives_sigkill_and_works_with_the_other_commands(options, upstream):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with run_proxy_process(*flags) as (_, url), httpx.Client(base_url=url) as proxy:
        agent = Agent(proxy).run_turns(2)
    (row,) = export_rows(options["out"])
    assert normalize_messages(row["messages"]) == agent.expected_messages
    with run_proxy_process(*flags, "--json") as (process, url), httpx.Client(base_url=url) as proxy:
        agent.proxy, agent.messages = proxy, agent.messages[:-2]
        agent.run_turns(3)
        proxy.post("/episodes/a/reward", json={"reward": 1}).raise_for_status()
        process.terminate()
        result = json.loads(process.communicate()[0])
    assert (process.returncode, result["resolved"], len(upstream.bodies)) == (0, 1, 4)
    assert result["labels"] == {"score_comparison": 4}
    (row,) = export_rows(options["out"])
    assert normalize_messages(row["messages"]) == agent.expected_messages
    assert len(export_rows(options["out"], format="preference", include_noisy_pairs=True)) == 4
    assert si2ca.export(options["out"], format="si2ca", out=options["out"] / "data").episodes == 1
    assert si2ca.report(options["out"]).trajectories == 1
    assert si2ca.screen(options["out"]).turns == 4


def test_each_conversation_of_an_agent_that_compacts_its_context_is_exported(options, upstream):
    def reply_or_summarize(body, seed):
        is_summary = body.get("tool_choice") == "none"
        return (
            f"Summary {seed}: half of it is done."
            if is_summary
            else reply_with_commands(body, seed)
        )

    upstream.reply, expected = reply_or_summarize, []
    with run_proxy_thread(**options) as proxy:
        agent = Agent(proxy)
        for _ in range(2):
            agent.run_turns(2).messages.append({"role": "user", "content": "Summarize."})
            summary = agent.send_request(tool_choice="none").json()["choices"][0]["message"]
            expected.append(normalize_messages([*agent.messages, summary]))
            agent.messages[1:] = [{"role": "user", "content": f"So far: {summary['content']}"}]
        expected.append(agent.run_turns(2).expected_messages)
        proxy.post("/episodes/a/reward", json={"reward": 1}).raise_for_status()
    rows = export_rows(options["out"], keep="solved")
    assert [normalize_messages(row["messages"]) for row in rows] == expected
    assert len(read_outcomes(options["out"])) == 1


def test_runs_that_use_the_same_episode_id_are_both_exported(options, tmp_path):
    runs, agents = [tmp_path / "first", tmp_path / "second"], []
    for run, task in zip(runs, ("First.", "Second."), strict=True):
        with run_proxy_thread(**options | {"out": run}) as proxy:
            agents.append(Agent(proxy, task=task).run_turns(2))
    path = tmp_path / "rows.jsonl"
    result = si2ca.export([*runs, runs[0]], out=path)
    rows = map(json.loads, path.read_text().splitlines())
    expected = [agent.expected_messages for agent in agents]
    assert [normalize_messages(row["messages"]) for row in rows] == expected
    assert result.dropped == {"in_an_earlier_run": 1}
    si2ca.export(runs, format="atif", out=tmp_path / "atif")
    assert len(list((tmp_path / "atif").iterdir())) == 2


def test_a_turn_that_the_judge_could_not_score_is_retried_by_the_agent(options, upstream):
    def raise_outage(body, seed):
        raise HttpError(503, "PRIVATE_REFERENCE is unavailable")

    with LoopbackServer(raise_outage) as judge_server:
        options |= {"judge": "rubric", "judge_api_base": judge_server.url}
        with run_proxy_thread(**options, judge_model="openai/judge,attempts=1") as proxy:
            agent = Agent(proxy)
            response = agent.send_request()
            assert (response.status_code, "PRIVATE_REFERENCE" in response.text) == (503, False)
            judge_server.reply = lambda body, seed: "No score."
            agent.run_turns(2)
    (row,) = export_rows(options["out"])
    assert normalize_messages(row["messages"]) == agent.expected_messages
    assert len(upstream.bodies) == 2


def test_standard_stores_the_same_turns_as_a_strategy_that_reads_the_progress(options, upstream):
    commands = ["ls", "echo 1 > a", "ls", "sed -i s/1/2/ a"]
    upstream.reply = lambda body, seed: make_command_reply(commands[count_turns(body)])
    turn_lists = []
    for name, strategy in (("lazy", "standard"), ("eager", "rules:draw 2 if edits>=9")):
        run = options["out"] / name
        with run_proxy_thread(**options | {"strategy": strategy, "out": run}) as proxy:
            Agent(proxy).run_turns(len(commands))
        with Store(run) as store:
            turns = store.episode(*store.outcomes()).turns
        turn_lists.append([(t.at, t.observation, t.candidates[0].to_draft()) for t in turns])
    assert turn_lists[0] == turn_lists[1]
    assert [draft.command for _, _, draft in turn_lists[0]] == commands
    progress = turn_lists[0][-1][0]
    assert (progress.mutations, progress.repeats, progress.last_output) == (1, 1, "ok")


def test_an_unknown_route_lists_the_supported_ones(options):
    with run_proxy_thread(**options) as proxy:
        response = proxy.post("/episodes/a/v1/responses", json={})
    assert response.status_code == 404
    assert "/v1/chat/completions" in response.json()["error"]["message"]
