"""Tests of the report page in Chromium."""

from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel

import si2ca
from si2ca import InfrastructureError, Message
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.metrics.intervals import Interval
from support.report_pages import (
    INJECTION_PAYLOAD,
    get_table_rows,
    make_episode,
    make_turn,
    store_run,
)
from support.scripted import PLUGIN, Script, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_random_script,
    read_episodes,
)


def inject_payload(value, annotation=None):
    """Return `value` with `INJECTION_PAYLOAD` appended to every free-text field and key."""
    if "Literal" in str(annotation) or value == "step":
        return value
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return value.replace(
            **{n: inject_payload(v, fields[n].annotation) for n, v in value if n in fields}
        )
    if isinstance(value, dict):
        return {inject_payload(key): inject_payload(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inject_payload(item) for item in value]
    if isinstance(value, str | Path) or annotation == str | None:
        return f"{value or ''}{INJECTION_PAYLOAD}"
    return value


def test_every_text_field_of_every_command_is_escaped(runs, open_report, tmp_path):
    call = ToolCall(id="1", name="bash", arguments="{")
    tool_call_turn = make_turn(Message(role="assistant", tool_calls=[call]))
    run_directories = []
    for name, result in vars(runs).items():
        command = "curate" if name in ("standard", "judged") else name
        run_episodes = [
            *read_episodes(result.out)[:3],
            make_episode(0, [tool_call_turn]),
            make_episode(1, status="error"),
        ]
        run_directory = tmp_path / f"{name}<img src=x onerror=alert(4)>"
        result = inject_payload(result).replace(complete=name == "train")
        run_directories.append(
            store_run(run_directory, inject_payload(run_episodes), command, result)
        )
    page = open_report(*run_directories)
    assert page.locator("img, main script, [onerror], [onmouseover]").count() == 0
    assert page.locator("script").count() == 1
    assert "<img src=x" in page.title()
    verdicts = ":not(.curate) > .verdict"
    for selector in ("section", ".notice", verdicts, "blockquote", ".judge-sample", ".text"):
        texts = page.locator(selector).all_text_contents()
        assert texts, selector
        assert all(INJECTION_PAYLOAD in text for text in texts), selector


def test_the_content_security_policy_blocks_injected_scripts_and_requests(runs, browser, tmp_path):
    file = si2ca.report(runs.standard.out, out=tmp_path / "page.html").out
    (tmp_path / "own.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9"/>')
    injected_html = '<img src="own.svg"><script>document.title = "ran"</script></main>'
    file.write_text(file.read_text().replace("</main>", injected_html))
    with browser.new_page() as page:
        page.goto(file.as_uri())
        assert page.title() == "standard · si2ca"
        assert page.eval_on_selector("img", "image => image.naturalWidth") == 0


def test_statistics_by_arm_and_source_exclude_errors_and_ungraded_rewards(open_report, tmp_path):
    lengths = {"real": [3, 8, 9, 20, 41, 77], "synthetic": [5, 6, 30]}
    run_episodes = [
        make_episode(n, source=source, turns=n, resolved=n % 2, graded=n != 30)
        for source, numbers in lengths.items()
        for n in numbers
    ]
    run_episodes.append(
        make_episode("lost", status="error", source="real", error="connection lost")
    )
    ungraded_episodes = [make_episode(1, strategy="full", graded=False)]
    page = open_report(
        store_run(tmp_path / "a", run_episodes), store_run(tmp_path / "b", ungraded_episodes)
    )
    *standard, full = get_table_rows(page, "#statistics")
    assert [[*row[1:4], row[4].split()[0]] for row in standard] == [
        ["all", "9", "5 of 8 graded", "62.5%"],
        ["real", "6", "4", "66.7%"],
        ["synthetic", "3", "1 of 2 graded", "50.0%"],
    ]
    for row, turns in zip(
        standard, [np.hstack([*lengths.values()]), *lengths.values()], strict=True
    ):
        expected = np.mean(turns), np.median(turns), np.percentile(turns, 90)
        assert list(map(float, row[-3:])) == pytest.approx(expected, abs=0.051)
    assert full[:5] == ["full judge rubric · b", "", "1", "ungraded", ""]
    assert "lost connection lost" in page.inner_text("#errors")


def test_repeated_tasks_get_no_confidence_interval(runs, open_report):
    first, *_ = get_table_rows(open_report(runs.eval.out), "#statistics")
    assert (first[2], first[5]) == ("24", "no interval: tasks repeat")


def test_costs_and_decisions_match_the_result(runs, open_report):
    result, page = runs.judged, open_report(runs.judged.out)
    charged, *spent = get_table_rows(page, "#cost")
    tokens_per_episode = [
        f"{round(result.cost[p].tokens / 12):,}" for p in ("kept", "discarded", "judge")
    ]
    assert charged[2:6] == [*tokens_per_episode, f"{result.charged.tokens:,}"]
    assert {row[1]: row[4] for row in spent} == {
        purpose: f"{usage.generated:,}" for purpose, usage in result.spent.items()
    }
    labels = page.locator("#decisions .count").all_inner_texts()
    assert labels == [f"{label} {turns}" for label, turns in result.labels.items()]


def test_the_viewer_shows_candidates_side_by_side_with_the_selection_reason(runs, open_report):
    page = open_report(runs.standard.out, runs.judged.out)
    assert page.locator("article:visible .winner").count() > 0
    judged = [
        e for e in read_episodes(runs.judged.out) if e.turns[0].decision == "score_comparison"
    ]
    task_id, turn = judged[-1].outcome.task_id, judged[-1].turns[0]
    page.click(f".viewer h4:text-is('{task_id}') + a + a")
    assert page.inner_text("article:visible h3").startswith(f"{task_id} ")
    turn_element = page.locator("article:visible .turn").first
    cards = turn_element.locator(".candidate").all()
    assert len({card.bounding_box()["y"] for card in cards}) == 1
    for card, candidate in zip(cards, turn.candidates, strict=True):
        assert card.locator(".action").text_content() == candidate.command
        assert float(card.locator(".score").inner_text()) == pytest.approx(candidate.score.value)
        assert candidate.score.samples[0].justification in card.inner_text()
    winner_label = f"Candidate {turn.winner + 1}"
    assert turn_element.locator(".winner h5").inner_text().startswith(winner_label)
    reason = turn_element.locator(".reason").inner_text().strip()
    assert reason == f"{winner_label} was selected: the judge scored it highest, 9 against 2."


def test_the_page_states_which_trajectories_it_includes(runs, open_report):
    run_directories = runs.standard.out, runs.judged.out
    page = open_report(*run_directories, trajectories=6)
    assert "6 of 24 episodes, sampled evenly" in page.inner_text(".included")
    assert page.locator(".viewer h4").count() == 3
    page = open_report(*run_directories, task=["add-7", "add-8"])
    assert "4 of 24 episodes: all for add-7, add-8." in page.inner_text(".included")
    assert page.locator(".viewer h4").all_inner_texts() == ["add-7", "add-8"]
    assert get_table_rows(page, "#statistics")[0][2] == "12"


def test_a_long_text_is_truncated_in_the_middle_and_turns_have_anchors(open_report, tmp_path):
    turns = [
        make_turn(Message(role="assistant", content=f"start{'x' * 10**6}end{n}")) for n in range(5)
    ]
    page = open_report(store_run(tmp_path / "run", [make_episode(n, turns) for n in range(2)]))
    page.click(".viewer a[href='#e1']")
    page.click("article:visible .turns a:text-is('4')")
    assert page.locator("article:visible").get_attribute("id") == "e1"
    text = page.inner_text(".turn:target .text")
    assert (text[:5], text[-4:]) == ("start", "end4")
    assert "990,009 characters omitted" in text


def test_a_search_shows_its_cycles_and_branching(runs, open_report):
    result, page = runs.search, open_report(runs.search.out)
    cycles = get_table_rows(page, ".cycles")
    assert [row[0] for row in cycles] == ["0", "1"]
    assert all(entry.strategy in cycles[1][1] for entry in result.cycles[1].tried)
    candidate_counts = {row[0]: row[2].split() for row in get_table_rows(page, "#branching")}
    assert candidate_counts["window judge tests"][:2] == ["1", "2"]
    assert set(candidate_counts["full judge tests"]) == {"2"}


@pytest.mark.parametrize(
    ("verdict", "heading"),
    [("better", "is better"), ("worse", "is worse"), ("no detectable difference", "No detectable")],
)
def test_a_search_report_starts_with_its_verdict(runs, open_report, tmp_path, verdict, heading):
    best_candidate = runs.search.best_guess.replace(
        gain=Interval(estimate=0.1, low=-0.025, high=0.2)
    )
    result = runs.search.replace(verdict=verdict, best_guess=best_candidate)
    page = open_report(store_run(tmp_path / "run", command="search", result=result))
    assert heading in page.inner_text("h2")
    assert "+10.0 points\n95%: \N{MINUS SIGN}2.5 to +20.0" in page.inner_text(".tiles")


def test_compete_train_eval_and_improve_each_have_a_section(runs, open_report):
    page = open_report(runs.compete.out, runs.train.out, runs.eval.out, runs.improve.out)
    strong, weak = runs.compete.ranking
    assert page.locator(".verdict h2").all_inner_texts() == [
        f"{strong.teacher} is better than {weak.teacher}",
        "Validation loss went from 1.25 to 0.5",
        "The model is better than its base model",
        "1 student kept in 2 rounds",
        "The model is better than its base model",
    ]
    assert [row[1:3] for row in get_table_rows(page, ".compete")] == [
        [strong.teacher, "12 / 12"],
        [weak.teacher, f"{weak.solved} / 12"],
    ]
    assert page.locator(".train figure:has(svg) b").all_inner_texts() == ["loss", "learning rate"]
    assert get_table_rows(page, ".eval")[1][2].startswith(
        f"{runs.eval.base.pass_at[2].estimate:.1%}"
    )
    assert [row[-1] for row in get_table_rows(page, ".improve")[:2]] == [
        "kept",
        "nothing to train on",
    ]


def test_stopped_runs_and_runs_with_infrastructure_errors_are_marked_incomplete(
    open_report, tmp_path
):
    def fail_one_task(request, sample_index):
        if request.task_id == "add-1":
            raise InfrastructureError("connection lost")
        return make_correct_reply(request)

    tasks = register_tasks(
        [*map(make_addition_task, range(4)), make_addition_task(4, flag="no_tests")]
    )
    curate_with_script(tasks, Script(fail_one_task), tmp_path / "curate")
    zero_budget, model = {"plugin": [PLUGIN], "budget_tokens": 0}, make_random_script().spec
    si2ca.search(tasks, model=model, judge="tests", out=tmp_path / "search", **zero_budget)
    si2ca.compete(
        tasks, teacher=[model, make_random_script().spec], out=tmp_path / "compete", **zero_budget
    )
    si2ca.eval(
        tasks, model=model, base=make_random_script().spec, out=tmp_path / "eval", **zero_budget
    )
    store_run(tmp_path / "train", command="train")
    page = open_report(
        *(tmp_path / name for name in ("curate", "search", "compete", "eval", "train"))
    )
    assert page.locator("main > .notice").count() == 5
    headings = page.locator(".verdict h2").all_inner_texts()
    assert [" ".join(heading.split()[:2]) for heading in headings] == [
        *("No verdict", "No ranking", "No episode")
    ]
    assert get_table_rows(page, "#statistics")[0][2:4] == ["3", "3"]
    assert "curate excluded 1 flagged task" in page.inner_text("#errors")


def test_the_page_fits_a_laptop_viewport_and_charts_follow_the_color_scheme(runs, open_report):
    page = open_report(*(result.out for result in vars(runs).values()))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    colors = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        text_color = page.eval_on_selector("svg text", "text => getComputedStyle(text).fill")
        assert text_color == page.eval_on_selector("small", "text => getComputedStyle(text).color")
        colors.add(text_color)
    assert len(colors) == 2
