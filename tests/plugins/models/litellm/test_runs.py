"""End-to-end runs and `doctor` with the LiteLLM model against a scripted server."""

import json
import random
import re

import pytest

import si2ca
from si2ca import cli
from si2ca.commands.doctor import doctor
from support.endpoint_client import DIRECT_MODEL, TRANSLATED_MODEL, short_backoff  # noqa: F401
from support.loopback_server import FAULT_KINDS, HttpError, LoopbackServer
from support.scripted import PLUGIN, Script, make_code_reply, register_tasks
from support.toy_tasks import make_addition_task, read_episodes, read_trajectories

TASKS = register_tasks([make_addition_task(n) for n in range(6)])


def make_scripted_reply(body, seed):
    """Reply as a random judge, a tool caller or a randomly correct policy, as `body` requires."""
    rng = random.Random(seed)
    if "response_format" in body:
        items = body["response_format"]["json_schema"]["schema"]["properties"]["scores"]
        scores = {item: rng.randint(1, 10) for item in items["properties"]}
        return json.dumps({"justification": "random", "scores": scores})
    if "tools" in body:
        call = {"id": "c", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
        return {"reasoning_content": "a listing will help", "tool_calls": [call]}
    if task := re.search(r"adds (\d+)", body["messages"][0]["content"]):
        added = task[1] if rng.random() < 0.3 else rng.randrange(100, 999)
        return make_code_reply(f"def add(x):\n    return x + {added}")
    return f"reply {seed}"


def run_curate(server, run_directory, **options):
    defaults = {"model": DIRECT_MODEL, "strategy": "full", "judge": "rubric", "max_tokens": 64}
    return si2ca.curate(
        TASKS, api_base=server.url, out=run_directory, plugin=PLUGIN, **defaults | options
    )


def load_trajectories(run_directory):
    return [
        (task, resolved, labels, messages)
        for task, resolved, _, labels, messages in read_trajectories(run_directory)
    ]


@pytest.fixture(scope="module")
def expected_trajectories(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("without_faults")
    with LoopbackServer(make_scripted_reply) as server:
        result = run_curate(server, run_directory)
    assert result.labels["score_comparison"] and result.resolved > 0
    spent = sum(result.spent.values(), si2ca.Usage())
    assert (spent.prompt, spent.cached, spent.generated, spent.money) == (
        *(server.tokens[kind] for kind in ("prompt", "cached", "generated")),
        None,
    )
    return load_trajectories(run_directory)


@pytest.mark.parametrize("model", [DIRECT_MODEL, TRANSLATED_MODEL])
def test_a_20_percent_fault_rate_does_not_change_the_episodes(
    tmp_path, expected_trajectories, model
):
    observed_faults = set()
    for seed in range(20):
        with LoopbackServer(make_scripted_reply, fault_rate=0.2, fault_seed=seed) as server:
            assert run_curate(server, tmp_path / f"{seed}", model=model).complete
        assert load_trajectories(tmp_path / f"{seed}") == expected_trajectories
        if len(observed_faults := observed_faults | set(server.failure_counts)) == len(FAULT_KINDS):
            break
    assert observed_faults == set(FAULT_KINDS)


@pytest.mark.parametrize("server_option", ["rejected_fields", "ignored_fields"])
def test_without_n_the_episodes_are_the_same_and_every_prompt_is_counted(
    tmp_path, expected_trajectories, server_option
):
    with LoopbackServer(make_scripted_reply, delay=0.02, **{server_option: ("n",)}) as server:
        result = run_curate(server, tmp_path, workers=1, limit=2)
    assert load_trajectories(tmp_path) == expected_trajectories[:2]
    assert sum("n" in body for body in server.bodies) == 1
    assert server.peak_concurrency > 2
    assert result.charged.prompt == server.tokens["prompt"]


@pytest.mark.parametrize("ignored_fields", [(), ("n",)])
def test_a_token_budget_is_enforced_at_an_unknown_price_and_the_run_resumes(
    tmp_path, expected_trajectories, ignored_fields
):
    with LoopbackServer(make_scripted_reply, ignored_fields=ignored_fields) as server:
        assert "--budget-tokens" in run_curate(server, tmp_path, budget_tokens=20_000).stopped
        assert 0 < server.tokens["prompt"] + server.tokens["generated"] <= 20_000
        assert run_curate(server, tmp_path).complete
    assert load_trajectories(tmp_path) == expected_trajectories


def test_a_cost_budget_is_enforced_at_a_configured_price(tmp_path):
    model = f"{DIRECT_MODEL},input_price=100,output_price=100"
    with LoopbackServer(make_scripted_reply) as server:
        assert "--budget-money" in run_curate(server, tmp_path, model=model, budget_money=2).stopped
    assert 0 < server.tokens["prompt"] + server.tokens["generated"] <= 20_000


def test_a_judge_outage_loses_no_episode_and_is_retried_on_resume(tmp_path, expected_trajectories):
    with (
        LoopbackServer(make_scripted_reply) as server,
        LoopbackServer(make_scripted_reply, fault_rate=1) as judge,
    ):
        first = run_curate(server, tmp_path, judge_api_base=judge.url)
        assert (first.episodes, first.unjudged, first.complete) == (6, 6, False)
        judge.fault_rate = 0
        assert run_curate(server, tmp_path, judge_api_base=judge.url).complete
    assert load_trajectories(tmp_path) == expected_trajectories


def test_context_overflow_ends_an_episode_with_its_own_status(tmp_path):
    with LoopbackServer(make_scripted_reply, context_size=10) as server:
        assert run_curate(server, tmp_path).statuses == {"context_overflow": 6}
    assert len(server.bodies) == 6


def get_check_statuses(result):
    return {check.name: check.status for check in result.checks}


def test_doctor_passes_a_server_that_supports_every_feature():
    with LoopbackServer(make_scripted_reply, owned_by="vllm", context_size=64_000) as server:
        result = doctor(model=DIRECT_MODEL, api_base=server.url)
    assert set(get_check_statuses(result).values()) == {"ok"}
    assert {"n", "logprobs", "tool calls", "reasoning", "caching"} < get_check_statuses(
        result
    ).keys()


def test_doctor_reports_missing_features_and_the_judge_that_requires_them():
    with LoopbackServer(make_scripted_reply, ignored_fields=("n", "logprobs", "tools")) as server:
        result = doctor(model=DIRECT_MODEL, api_base=server.url, judge="expected")
    statuses = get_check_statuses(result)
    assert {statuses[name] for name in ("n", "logprobs", "tool calls", "likelihoods")} == {
        "warning"
    }
    assert (statuses["expected"], result.complete) == ("failed", False)


def test_doctor_detects_dropped_reasoning():
    class ReasoningDroppingServer(LoopbackServer):
        def handle_request(self, path, body):
            for message in body.get("messages", ()):
                message |= {"reasoning": None, "reasoning_content": None}
            return super().handle_request(path, body)

    with ReasoningDroppingServer(make_scripted_reply) as server:
        assert (
            get_check_statuses(doctor(model=DIRECT_MODEL, api_base=server.url))["reasoning"]
            == "warning"
        )


def test_doctor_checks_any_model_plugin_and_detects_identical_samples():
    result = doctor(model=Script(lambda *_: "always this").spec, plugin=PLUGIN)
    assert "identical" in next(check.finding for check in result.checks if check.name == "n")


def test_doctor_extrapolates_cost_from_a_pilot_run_that_curate_resumes(tmp_path):
    options = {"model": DIRECT_MODEL, "plugin": PLUGIN, "strategy": "full", "max_tokens": 64}
    with LoopbackServer(make_scripted_reply) as server:
        estimate = doctor(TASKS, api_base=server.url, out=tmp_path, **options).estimate
        pilot_tokens = sum(episode.outcome.charged.tokens for episode in read_episodes(tmp_path))
        result = run_curate(server, tmp_path)
    assert sum(usage.tokens for usage in estimate.cost.values()) == 2 * pilot_tokens
    assert result.charged.tokens == sum(usage.tokens for usage in result.spent.values())


def test_doctor_reports_a_rejected_key_and_still_checks_the_executor(capsys):
    def reject_key(*_):
        raise HttpError(401, "unauthorized")

    with LoopbackServer(reject_key) as server:
        assert (
            cli.run_command_line(["doctor", "--model", DIRECT_MODEL, "--api-base", server.url]) == 1
        )
    output = capsys.readouterr().out
    assert re.search(r"answers +failed .*valid key", output)
    assert re.search(r"grading +ok", output)
