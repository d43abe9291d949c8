"""Fixtures: one run of each command with scripted models, and a browser for their reports."""

import json
import math
import os
import random
from types import SimpleNamespace

import pytest

import si2ca
from si2ca import Message
from si2ca.commands.improve import ImproveResult, Round
from si2ca.commands.train import TrainResult
from si2ca.core.metrics.intervals import Interval
from si2ca.core.store import Store
from support.browser import LAPTOP_VIEWPORT, find_chromium, launch_chromium
from support.judge_fixtures import RUBRIC_ITEMS
from support.scripted import PLUGIN, Script, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_random_script,
)


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        abort = pytest.fail if os.environ.get("SI2CA_REQUIRE_BROWSER") == "1" else pytest.skip
        abort("chromium is not on PATH")
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that writes and opens a report. The page must make no request and log nothing."""
    page, events, file = browser.new_page(viewport=LAPTOP_VIEWPORT), [], tmp_path / "page.html"
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("dialog", lambda dialog: events.append(dialog.message))

    def report_and_open(*run_directories, **make_options):
        si2ca.report(run_directories, out=file, **make_options)
        page.goto(file.as_uri())
        return page

    yield report_and_open
    page.close()
    assert set(events) == {file.as_uri()}


def _generate_policy_or_judge_reply(request, sample_index):
    if not request.json_schema:
        text = make_random_script(0.5).reply(request, sample_index)
        return Message(
            role="assistant", content=f"Try {sample_index}.\n{text}", reasoning="Let me think."
        )
    is_correct = any("return x +" in message.content for message in request.messages[2:])
    justification = "It adds, as the task asks." if is_correct else "It returns a constant."
    return json.dumps(
        {
            "justification": justification,
            "scores": dict.fromkeys(RUBRIC_ITEMS, 9 if is_correct else 2),
        }
    )


def _store_result(run_directory, command, result_type, **fields):
    """Store a synthetic result, because real training would need torch."""
    with Store(run_directory, write=True) as store:
        store.put_metadata("settings", {"command": command, "model": "base"})
        store.put_metadata(
            "result", result_type(out=run_directory, **fields).model_dump(mode="json")
        )
    return result_type(out=run_directory, **fields)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("runs"), random.Random(0)
    tasks = register_tasks(
        [make_addition_task(n, source="odd" if n % 2 else "even") for n in range(12)]
    )
    strong, weak = (
        Script(lambda request, sample_index: make_correct_reply(request)).spec,
        make_random_script(0.15).spec,
    )

    def make_options(name):
        return {"plugin": [PLUGIN], "max_tokens": 64, "out": root / name}

    eval_result = si2ca.eval(tasks, model=strong, base=weak, samples=2, **make_options("eval"))
    gain = Interval(estimate=0.1, low=0.02, high=0.18)
    judge_options = {"strategy": "full:k=3", "judge": "rubric"}
    return SimpleNamespace(
        standard=curate_with_script(
            tasks, make_random_script(0.3), root / "standard", strategy="standard"
        ),
        judged=curate_with_script(
            tasks, Script(_generate_policy_or_judge_reply), root / "judged", **judge_options
        ),
        search=si2ca.search(tasks, model=weak, judge="tests", cycles=1, **make_options("search")),
        compete=si2ca.compete(tasks, teacher=[weak, strong], **make_options("compete")),
        eval=eval_result,
        train=_store_result(
            root / "train",
            "train",
            TrainResult,
            trainer="sft",
            model="local:student",
            started_from="base",
            flagged={},
            examples=90,
            validation_examples=10,
            dropped={"too_long": 2},
            steps=60,
            best_step=40,
            metric="loss",
            figures={"cut_off_share": 0.25},
            curve=[
                {
                    "step": n,
                    "loss": math.exp(-n / 25) + rng.random() / 9,
                    "learning_rate": 1e-4 / n,
                }
                for n in range(1, 61)
            ],
            validation_curve=[
                {"step": 20 * n, "loss": loss} for n, loss in enumerate([1.25, 0.7, 0.5, 0.55])
            ],
        ),
        improve=_store_result(
            root / "improve",
            "improve",
            ImproveResult,
            model="local:first",
            tasks=40,
            validation_tasks=10,
            stopped=None,
            heldout=eval_result,
            rounds=[
                Round(number=1, policy="base", student="local:first", gain=gain, kept=True),
                Round(number=2, policy="local:first", **judge_options),
            ],
        ),
    )
