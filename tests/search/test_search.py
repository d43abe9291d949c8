"""Tests `si2ca search` through the real rollout loop, with scripted models."""

import json
import shlex
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

import si2ca
from si2ca import BadInput, InfrastructureError, Usage, cli
from si2ca._search.options import SearchOptions
from si2ca._search.runner import run_search
from si2ca._search.split import split_tasks
from si2ca.core.store import Store
from support import seeded_model
from support.scripted import PLUGIN, Script, register_tasks
from support.toy_tasks import make_addition_task, make_random_script

AFTER_FAILURE = Path(__file__).parents[2] / "examples/after-failure/si2ca_after_failure.py"


def run_scripted_search(run_directory, script=None, tasks=12, **options):
    script = script or make_random_script(0.2)
    options = {"judge": "tests", "plugin": [PLUGIN], "max_tokens": 64} | options
    spec = (
        tasks
        if isinstance(tasks, str)
        else register_tasks([make_addition_task(n) for n in range(tasks)])
    )
    return run_search(
        SearchOptions.load(tasks=spec, model=script.spec, out=run_directory, **options)
    )


@pytest.fixture(scope="module")
def completed_search(tmp_path_factory):
    script, tasks = (
        make_random_script(0.12),
        register_tasks([make_addition_task(n) for n in range(75)]),
    )
    return (
        run_scripted_search(tmp_path_factory.mktemp("search"), script, tasks, top_k=7),
        script,
        tasks,
    )


def test_real_gain_is_found_and_confirmed(completed_search):
    result, *_ = completed_search
    assert (result.complete, result.verdict) == (True, "better")
    assert 0 < result.gain.low < result.gain.estimate < result.gain.high
    assert result.best_guess.tasks == 30
    assert sum(result.spent.values(), Usage()).tokens < result.charged.tokens


def test_confirmation_tasks_run_only_standard_and_the_best_candidate(completed_search):
    result, *_ = completed_search
    _, confirmation = split_tasks([f"add-{n}" for n in range(75)], 0, 75)
    with Store(result.out) as store:
        strategies = {
            outcome.arm.strategy for outcome in store.outcomes() if outcome.task_id in confirmation
        }
        assert store.get_metadata("result") == result.model_dump(mode="json")
    assert strategies == {"standard", result.strategy}


def test_next_command_curates_with_the_selected_strategy(completed_search, tmp_path, capsys):
    result, *_ = completed_search
    _, *arguments = shlex.split(result.next_command)
    assert cli.run_command_line([*arguments, "--limit=3", f"--out={tmp_path}", "--json"]) == 0
    curated = json.loads(capsys.readouterr().out)
    assert (curated["strategy"], curated["judge"]) == (result.strategy, "tests")
    assert tomllib.loads(result.config.read_text())["top_k"] == 7


def test_repeated_command_sends_no_request_and_prints_the_result(completed_search, capsys):
    result, script, tasks = completed_search
    call_count = len(script.calls)
    options = ["--judge=tests", f"--plugin={PLUGIN}", "--max-tokens=64", "--top-k=7"]
    arguments = ["search", tasks, f"--model={script.spec}", f"--out={result.out}", *options]
    assert cli.run_command_line(arguments) == 0
    output = capsys.readouterr().out
    assert len(script.calls) == call_count
    assert f"Next: {result.next_command}" in output
    assert "Verdict: better" in output
    assert f"{result.standard.resolve_rate.high:.1%}" in output


def test_each_cycle_writes_a_study_with_all_evaluated_arms(completed_search):
    result, *_ = completed_search
    journal = optuna.storages.journal.JournalFileBackend(str(result.out / "optuna.log"))
    storage = optuna.storages.JournalStorage(journal)
    assert optuna.get_all_study_names(storage) == ["cycle 0", "cycle 1", "cycle 2"]
    study = optuna.load_study(study_name="cycle 2", storage=storage)
    assert len(study.trials) == len(result.selection)
    assert study.best_trial.user_attrs["strategy"] == result.selection[0].strategy


def test_studies_are_written_to_a_database_whose_url_is_not_stored(tmp_path):
    url = f"sqlite:///{tmp_path}/hidden-name.db"
    script, tasks = make_random_script(), register_tasks([make_addition_task(n) for n in range(4)])
    for _ in range(2):
        result = run_scripted_search(tmp_path / "run", script, tasks, storage=url, cycles=1)
    assert len(optuna.get_all_study_names(url)) == 2
    assert not any(b"hidden-name" in file.read_bytes() for file in result.out.iterdir())


def test_invalid_storage_url_is_rejected_before_any_request(tmp_path):
    script = make_random_script()
    with pytest.raises(BadInput, match="--storage") as error:
        run_scripted_search(
            tmp_path, script, storage="nosuchdriver://me:hunter2hunter2@localhost/db"
        )
    assert "hunter2" not in str(error.value)
    assert not script.calls


@pytest.mark.parametrize(
    ("url", "is_included"),
    [
        ("http://localhost:8000/v1", True),
        ("https://me:hunter2@example.org/v1", False),
        ("https://example.org/v1?token=hunter2", False),
        (f"https://example.org/{'a1' * 16}/v1", False),
    ],
)
def test_best_toml_omits_urls_that_may_contain_secrets(tmp_path, url, is_included):
    result = run_scripted_search(tmp_path, tasks=2, api_base=url, cycles=1, candidates=1)
    assert tomllib.loads(result.config.read_text()).get("api_base") == (
        url if is_included else None
    )
    assert result.next_command.endswith("--api-base URL") != is_included


def test_best_toml_includes_only_non_secret_operational_model_options(tmp_path):
    options = {"plugin": seeded_model.__file__, "judge": "tests", "cycles": 1, "candidates": 1}
    model = f"dice:delay=0.0,log={tmp_path / 'private'}"
    result = run_search(
        SearchOptions.load(tasks="dice:2", model=model, out=tmp_path / "run", **options)
    )
    assert tomllib.loads(result.config.read_text())["model"] == "dice,delay=0.0"


def test_model_that_never_succeeds_gives_no_detectable_difference(tmp_path):
    result = run_scripted_search(tmp_path, make_random_script(0), limit=8, judge="random")
    assert (result.complete, result.verdict) == (True, "no detectable difference")
    assert result.gain.low <= 0 <= result.gain.high
    assert result.tasks_needed > 8
    assert result.config.is_file()


def test_requested_strategy_is_tuned_with_its_explicit_options_fixed(tmp_path):
    plugins = [PLUGIN, AFTER_FAILURE]
    result = run_scripted_search(
        tmp_path, tasks=20, strategy="after-failure:k=3", plugin=plugins, max_k=2
    )
    strategies = {arm.strategy for arm in result.selection if arm.origin != "baseline"}
    assert strategies == {"after-failure:k=3", "after-failure:failures=2,k=3"}
    assert result.strategy in strategies


def test_plugin_options_are_searched_within_their_bounds(tmp_path):
    (plugin := tmp_path / "parity.py").write_text(
        "from typing import Literal\n"
        "from pydantic import Field\n"
        "from si2ca import Branch, Strategy, hookimpl\n"
        "class Parity(Strategy):\n"
        "    fraction: float = Field(gt=0, lt=1)\n"
        "    parity: Literal[0, 1] = 0\n"
        "    extra: int = Field(0, ge=0, le=9, json_schema_extra={'search': False})\n"
        "    def plan(self, progress):\n"
        "        k = 2 + (self.fraction > 0.5)\n"
        "        return Branch(k=k if progress.turn % 2 == self.parity else 1)\n"
        "class NeedsPath(Parity):\n"
        "    path: str\n"
        "@hookimpl\n"
        "def si2ca_strategies():\n"
        "    return {'parity': Parity, 'needs-path': NeedsPath}\n"
    )
    result = run_scripted_search(tmp_path / "run", plugin=[PLUGIN, plugin])
    parity_specs = [arm.strategy for arm in result.selection if arm.strategy.startswith("parity:")]
    assert parity_specs
    assert not any("extra" in spec for spec in parity_specs)
    assert "path: Field required" in result.left_out["needs-path"]


def test_incompatible_and_unparsable_judges_are_excluded(tmp_path):
    result = run_scripted_search(tmp_path, make_random_script(0.1), judge=())
    assert "no reply could be parsed" in result.left_out["rubric"]
    assert "likelihood" in result.left_out
    assert [arm.tasks for arm in result.selection if arm.judge == "rubric"] == [2]
    assert result.best_guess.judge == "tests"


def test_judge_that_only_ties_is_excluded_and_standard_is_selected(tmp_path):
    script = Script(lambda request, sample_index: f"```python\nx = {sample_index}\n```")
    result = run_scripted_search(tmp_path, script, 6, max_turns=16)
    assert "preferred no candidate" in result.left_out["tests"]
    assert (result.strategy, result.best_guess) == ("standard", None)
    assert [arm.tasks for arm in result.selection if arm.judge == "tests"] == [4, 4]
    assert result.retry_baseline.retries == 2
    assert result.complete


def test_requested_incompatible_judge_raises_bad_input(tmp_path):
    with pytest.raises(BadInput, match="the judge likelihood cannot work"):
        run_scripted_search(tmp_path, judge="likelihood")


def test_failed_episode_has_no_reward_and_is_retried_on_resume(tmp_path):
    generate_correct_reply, failing_task_ids = make_random_script(1).reply, {"add-1", "add-7"}

    def generate_reply(request, sample_index):
        if request.task_id in failing_task_ids:
            raise InfrastructureError("the server is down")
        return generate_correct_reply(request, sample_index)

    script, tasks = (
        Script(generate_reply),
        register_tasks([make_addition_task(n) for n in range(20)]),
    )
    result = run_scripted_search(tmp_path, script, tasks)
    assert (result.complete, result.stopped) == (False, None)
    assert result.errors
    assert all(arm.resolve_rate.estimate == 1 for arm in result.selection if arm.tasks)
    failing_task_ids.clear()
    assert run_scripted_search(tmp_path, script, tasks).complete


def test_tasks_without_assertions_count_in_neither_split(tmp_path):
    tasks = register_tasks(
        [
            make_addition_task(n, tests=["pass"]) if n % 2 else make_addition_task(n)
            for n in range(10)
        ]
    )
    result = run_scripted_search(
        tmp_path, make_random_script(1), tasks, cycles=1, include_flagged=True
    )
    selection = next(arm for arm in result.selection if arm.strategy == "standard")
    assert selection.tasks + result.standard.tasks == 5
    assert result.complete


def test_server_outage_stops_the_search_with_the_reason_and_no_config(tmp_path):
    def generate_reply(request, sample_index):
        raise InfrastructureError("the server is down")

    result = run_scripted_search(tmp_path, Script(generate_reply), 30)
    assert "the server is down" in result.stopped
    assert (result.complete, result.config, result.strategy) == (False, None, "standard")


def test_token_budget_is_respected_and_a_resume_gives_the_same_result(tmp_path):
    script, tasks = (
        make_random_script(0.2),
        register_tasks([make_addition_task(n) for n in range(200)]),
    )
    result = run_scripted_search(tmp_path, script, tasks, budget_tokens=25_000)
    assert (result.complete, result.cut_by_budget) == (True, True)
    assert sum(result.spent.values(), Usage()).tokens <= 25_000
    assert result.best_guess.tasks >= 10
    assert run_scripted_search(tmp_path, script, tasks, budget_tokens=25_000) == result


def test_money_budget_reserves_the_cost_of_one_maximum_request(tmp_path):
    (plugin := tmp_path / "expensive.py").write_text(
        "from support.scripted import ScriptedModel\n"
        "from si2ca import hookimpl\n"
        "class ExpensiveModel(ScriptedModel):\n"
        "    def compute_price(self, usage):\n"
        "        return (3 * usage.prompt + 15 * usage.generated) / 1e6\n"
        "@hookimpl\n"
        "def si2ca_models(): return {'expensive': ExpensiveModel}\n"
    )
    script, tasks = (
        make_random_script(0.2),
        register_tasks([make_addition_task(n) for n in range(100)]),
    )
    script.spec = script.spec.replace("scripted", "expensive")
    options = {"plugin": [PLUGIN, plugin], "max_tokens": 4096, "budget_money": 0.34}
    result = run_scripted_search(tmp_path / "run", script, tasks, **options)
    assert (result.complete, result.cut_by_budget) == (True, True)
    assert 0 < result.spent["policy"].money <= 0.34
    assert result.best_guess.tasks


@pytest.mark.parametrize("budget", [100, 5000])
def test_insufficient_budget_stops_the_search_and_a_larger_one_resumes_it(tmp_path, budget):
    script, tasks = make_random_script(), register_tasks([make_addition_task(n) for n in range(4)])
    result = run_scripted_search(tmp_path, script, tasks, budget_tokens=budget)
    assert (result.complete, result.config) == (False, None)
    assert "--budget-tokens" in result.stopped
    assert run_scripted_search(tmp_path, script, tasks, budget_tokens=50_000).complete


def test_proposer_receives_no_task_content_and_only_valid_rules_are_evaluated(tmp_path):
    def generate_proposer_reply(request, sample_index):
        if request.json_schema is None:
            return "Late turns are\nstill unknown."
        rules = ["__import__('os').abort()", "draw 3 if failures>=2"]
        return f"```json\n{json.dumps({'strategies': rules})}\n```"

    proposer = Script(generate_proposer_reply)
    result = run_scripted_search(tmp_path, make_random_script(0.2), 30, proposer=proposer.spec)
    proposed = [arm.strategy for arm in result.selection if arm.origin == "model"]
    assert proposed == ["rules:draw 3 if failures>=2"]
    assert result.cycles[1].notes == "Late turns are still unknown."
    prompts = "\n".join(request.model_dump_json() for request, _ in proposer.calls)
    assert "Contrast 1" in prompts
    assert "Notes: Late turns" in prompts
    assert not any(secret in prompts for secret in ("add-", "add(", "return x"))
    assert result.spent["proposer"].tokens


def test_killed_search_resumes_to_the_same_result_without_repeating_cached_requests(tmp_path):
    options = {
        "plugin": seeded_model.__file__,
        "judge": "tests",
        "workers": 1,
        "budget_tokens": 14_000,
        "max_tokens": 64,
    }
    expected = si2ca.search("dice:40", model="dice", out=tmp_path / "uninterrupted", **options)
    assert expected.cut_by_budget

    (log := tmp_path / "requests").touch()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    model, run_directory = f"dice:log={log}", tmp_path / "killed"
    arguments = [
        "search",
        "dice:40",
        f"--model={model},delay=0.003",
        f"--out={run_directory}",
        *flags,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "si2ca", *arguments], stderr=subprocess.PIPE
    ) as process:
        next(text for text in process.stderr if b"cycle 1 of 2, pairs" in text)
        size = log.stat().st_size
        while log.stat().st_size == size and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -9

    resumed = si2ca.search("dice:40", model=model, out=run_directory, **options)
    path_fields = {"out", "config", "next_command", "report"}
    assert resumed.model_dump(exclude=path_fields) == expected.model_dump(exclude=path_fields)
    requests = [line.split()[0] for line in log.read_text().splitlines()]
    assert len(requests) - len(set(requests)) <= 1


@given(st.sets(st.integers(0, 60), min_size=2), st.integers(2, 150), st.integers(0, 9))
def test_split_puts_all_variants_of_a_problem_in_the_same_set(problem_numbers, max_tasks, seed):
    task_ids = [f"mbpp{n}_{variant}" for n in problem_numbers for variant in "abc"[: n % 3 + 1]]
    selection, confirmation = split_tasks(task_ids, seed, max_tasks)
    assert selection
    assert confirmation
    assert len({*selection, *confirmation}) == min(max_tasks, len(task_ids))
    assert not {task_id[:-2] for task_id in selection} & {task_id[:-2] for task_id in confirmation}


def test_search_on_one_problem_raises_bad_input(tmp_path):
    with pytest.raises(BadInput, match="at least 2 problems"):
        run_scripted_search(tmp_path, tasks=1)
