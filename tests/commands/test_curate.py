"""Tests retries, fallback models and the yield of `si2ca curate`, with scripted models."""

import json
import random
from collections import Counter

import pytest

import si2ca
from si2ca import BadInput, InfrastructureError, Message, Usage, cli
from si2ca.commands.curate import CurateOptions
from si2ca.core.runs.attempt_ranking import Attempt, AttemptRanker
from si2ca.core.runs.run_plugins import RunPlugins
from support import seeded_model
from support.scripted import PLUGIN, Script, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
    read_episodes,
)

TASKS = register_tasks([make_addition_task(n) for n in range(6)])


def curate(script, run_directory, **options):
    options = {"strategy": "standard", "mode": "answer"} | options
    return curate_with_script(TASKS, script, run_directory, **options)


def make_counting_script():
    """Return a script that resolves the task `add-N` at its attempt N + 1."""
    seeds_by_task = {}

    def generate_reply(request, sample_index):
        seeds = seeds_by_task.setdefault(request.task_id, set())
        seeds.add(request.seed)
        is_correct = len(seeds) > int(request.task_id.removeprefix("add-"))
        return make_correct_reply(request) if is_correct else make_incorrect_reply(0)

    return Script(generate_reply)


def count_requests(script):
    return Counter(int(request.task_id.removeprefix("add-")) for request, _ in script.calls)


def export_rows(runs, output_path, **options):
    si2ca.export(runs, out=output_path, **options)
    return [json.loads(line) for line in output_path.read_text().splitlines()]


def test_only_unresolved_tasks_are_retried_and_more_attempts_resume_the_run(tmp_path):
    script = make_counting_script()
    assert curate(script, tmp_path).tasks_resolved == 1

    result = curate(script, tmp_path, attempts=3)

    assert count_requests(script) == {0: 1, 1: 2, 2: 3, 3: 3, 4: 3, 5: 3}
    assert (result.tasks, result.tasks_resolved, result.episodes) == (6, 3, 15)
    assert result.resolve_rate.estimate == 1 / 6
    assert [(r.attempt, r.episodes, r.resolved) for r in result.rounds] == [
        (1, 6, 1),
        (2, 5, 1),
        (3, 4, 1),
    ]
    usage = result.charged
    assert result.cost_unit == "weighted tokens"
    assert result.yield_curve[-1].cost == usage.prompt + 4 * usage.generated
    assert result.yield_curve[-1].tasks_resolved == 3


def test_a_success_that_the_export_omits_is_retried(tmp_path):
    seeds = []

    def generate_reply(request, sample_index):
        seeds.append(request.seed)
        is_first_turn = len(seeds) == 1
        return Message(role="assistant") if is_first_turn else make_correct_reply(request)

    result = curate(Script(generate_reply), tmp_path / "run", mode="repair", attempts=3, limit=1)

    assert (result.episodes, result.resolved, result.tasks_resolved) == (2, 2, 1)
    assert [entry.resolved for entry in result.rounds] == [1, 0]
    assert result.yield_curve[-1].tasks_resolved == 1
    assert len(export_rows(tmp_path / "run", tmp_path / "sft.jsonl")) == 1


def test_fallback_models_run_in_order_on_unresolved_tasks_and_export_together(tmp_path, capsys):
    scripts = [make_counting_script(), make_random_script(0), make_random_script(1)]
    flags = [f"--fallback-model={script.spec}" for script in scripts[1:]]
    flags += [f"--plugin={PLUGIN}", "--strategy=standard", "--judge=tests", "--mode=answer"]
    arguments = ["curate", TASKS, f"--model={scripts[0].spec}", "--attempts=2", *flags]

    assert cli.run_command_line([*arguments, f"--out={tmp_path / 'run'}"]) == 0

    assert count_requests(scripts[1]) == {2: 2, 3: 2, 4: 2, 5: 2}
    assert count_requests(scripts[2]) == {2: 1, 3: 1, 4: 1, 5: 1}
    output = capsys.readouterr().out
    assert "Tasks resolved: 6 of 6" in output
    assert "The last round resolved 4 of its 4 tasks" in output
    assert len(export_rows([tmp_path / "run"], tmp_path / "sft.jsonl")) == 6
    assert si2ca.export(tmp_path / "run", format="si2ca", out=tmp_path / "dataset").rows == 6
    card = (tmp_path / "dataset" / "README.md").read_text()
    assert [f"<code>{script.spec}</code>" in card for script in scripts] == [True, False, True]


def test_infrastructure_error_is_no_attempt_and_is_not_escalated(tmp_path):
    script, fallback = make_counting_script(), make_random_script(1)
    generate_reply = script.reply

    def fail_on_retry(request, sample_index):
        if request.task_id == "add-1" and request.seed:
            raise InfrastructureError("the server is down")
        return generate_reply(request, sample_index)

    script.reply = fail_on_retry
    options = {"attempts": 2, "fallback_model": fallback.spec}
    result = curate(script, tmp_path, **options)
    assert (result.complete, result.errors, result.tasks_resolved) == (False, 1, 5)

    script.reply = generate_reply
    result = curate(script, tmp_path, **options)
    assert (result.complete, result.tasks_resolved) == (True, 6)
    assert 1 not in count_requests(fallback)


def test_budgeted_result_is_independent_of_workers_and_of_interruptions(tmp_path):
    def curate_with_budget(name, budget_tokens, workers):
        options = {"strategy": "standard", "judge": "tests", "mode": "answer", "max_tokens": 16}
        result = si2ca.curate(
            "dice:24",
            model="dice",
            plugin=seeded_model.__file__,
            attempts=20,
            budget_tokens=budget_tokens,
            workers=workers,
            out=tmp_path / name,
            **options,
        )
        return result.model_dump(exclude={"out"})

    expected = curate_with_budget("serial", 4000, 1)
    assert "--budget-tokens" in expected["stopped"]
    assert len(expected["rounds"]) > 2
    assert curate_with_budget("resumed", 2500, 3)["episodes"] < expected["episodes"]
    assert curate_with_budget("resumed", 4000, 16) == expected


def test_exhausted_budget_still_counts_the_stored_attempts(tmp_path):
    script = make_counting_script()
    expected = curate(script, tmp_path, attempts=3)
    result = curate(script, tmp_path, attempts=4, budget_tokens=1)
    assert not result.complete
    assert result.rounds == expected.rounds


def test_ranker_prefers_near_misses_cheap_and_short_tasks_and_few_failures():
    reference = [Attempt(fraction=0.2, cost=10, instruction_length=100)]
    ranker = AttemptRanker(reference)
    for better in (Attempt(0.8, 10, 100), Attempt(0.2, 5, 100), Attempt(0.2, 10, 50)):
        assert ranker.rank_tasks([reference, [better]]) == [1, 0]
    assert ranker.rank_tasks([reference * 3, reference]) == [1, 0]


def test_ranker_learns_that_near_misses_are_not_resolved():
    near_miss, complete_failure = [Attempt(0.9, 10, 100)], [Attempt(0, 10, 100)]
    ranker, generator = AttemptRanker(near_miss), random.Random(0)
    for _ in range(100):
        ranker.add_observation(near_miss, generator.random() < 0.05)
        ranker.add_observation(complete_failure, generator.random() < 0.5)
    assert ranker.rank_tasks([near_miss, complete_failure]) == [1, 0]


def test_sft_export_of_a_run_with_retries_has_only_successes(tmp_path):
    curate(make_counting_script(), tmp_path / "run", attempts=2)
    assert len(export_rows([tmp_path / "run"], tmp_path / "default.jsonl")) == 2
    assert len(export_rows([tmp_path / "run"], tmp_path / "all.jsonl", keep="all")) == 11


def test_sft_export_takes_the_shortest_success_of_each_task(tmp_path):
    def generate_reply(request, sample_index):
        if request.seed == 3:
            return make_incorrect_reply(0)
        return ["Quite long.\n", "Short.\n", "Very, very long.\n"][
            request.seed
        ] + make_correct_reply(request)

    script, runs = Script(generate_reply), [tmp_path / str(seed) for seed in range(4)]
    for seed, run_directory in enumerate(runs):
        curate(script, run_directory, seed=seed, limit=2)

    rows = export_rows(runs, tmp_path / "default.jsonl")
    assert [row["messages"][-1]["content"][:6] for row in rows] == ["Short."] * 2
    assert len(export_rows(runs, tmp_path / "every.jsonl", one_per_task=False)) == 8


def test_repeated_model_is_rejected_before_any_request(tmp_path):
    script = make_random_script()
    with pytest.raises(BadInput, match="--fallback-model repeats"):
        curate(script, tmp_path, fallback_model=script.spec)
    assert not script.calls


def test_fallback_model_of_another_provider_does_not_get_the_policy_url():
    url = "http://127.0.0.1:8000/v1"
    plugins = RunPlugins(CurateOptions(tasks="starter", model="openai/small", api_base=url))
    assert plugins.get_model("openai/large").api_base == url
    assert plugins.get_model("anthropic/large").api_base is None


def test_costs_are_in_dollars_only_if_every_model_has_a_price(tmp_path):
    (plugin := tmp_path / "priced.py").write_text(
        "from support.scripted import ScriptedModel\n"
        "from si2ca import hookimpl\n"
        "class PricedModel(ScriptedModel):\n"
        "    def compute_price(self, usage): return usage.generated / 1000\n"
        "@hookimpl\n"
        "def si2ca_models(): return {'priced': PricedModel}\n"
    )
    script, options = make_random_script(0), {"plugin": [PLUGIN, plugin], "generated_weight": 10}
    script.spec = script.spec.replace("scripted", "priced")

    result = curate(script, tmp_path / "run", **options)
    assert result.cost_unit == "USD"
    assert result.rounds[0].cost == pytest.approx(result.charged.generated / 1000)

    result = curate(script, tmp_path / "run", fallback_model=make_random_script(0).spec, **options)
    usage = sum((episode.outcome.charged for episode in read_episodes(result.out)), Usage())
    assert result.cost_unit == "weighted tokens"
    assert result.yield_curve[-1].cost == usage.prompt + 10 * usage.generated
