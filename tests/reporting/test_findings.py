"""Tests of what the page states about a search, retries and judges, in Chromium."""

from itertools import combinations
from math import dist

import pytest

from si2ca._search.results import PhaseEffect
from si2ca.core.interfaces.episode import JudgeCounts
from si2ca.core.metrics.intervals import Interval
from support.report_pages import get_table_rows, make_episode, store_run
from support.toy_tasks import curate_with_script, make_addition_task, make_random_script

LABEL_CENTERS_SCRIPT = """texts => texts.filter(text => getComputedStyle(text).fontWeight > 500)
    .map(text => text.getBBox()).map(box => [box.x + box.width / 2, box.y + box.height / 2])"""


def make_interval(estimate):
    return Interval(estimate=estimate, low=estimate - 0.03, high=estimate + 0.03)


def test_the_pareto_line_never_falls_and_labels_do_not_overlap(runs, open_report, tmp_path):
    points = [(1, 0), (1.5, 0.1), (2, 0.04), (3, 0.12), *[(1.6, 0.05)] * 20]
    selection = [
        runs.search.selection[0].replace(cost_ratio=cost, gain=make_interval(gain), pareto=True)
        for cost, gain in points
    ]
    result = runs.search.replace(selection=selection)
    page = open_report(store_run(tmp_path / "run", command="search", result=result))
    assert page.locator(".point.front").all_inner_texts() == ["1", "2", "4"]
    path = page.get_attribute(".selection path[style*='dasharray']", "d").split()
    y_coordinates = [float(y) for y in path[2::3]]
    assert y_coordinates[0] > y_coordinates[1] > y_coordinates[2] == y_coordinates[-1]
    centers = page.eval_on_selector_all(".selection text", LABEL_CENTERS_SCRIPT)
    assert len(centers) == len(points)
    assert min(dist(*pair) for pair in combinations(centers, 2)) > 14


def test_a_search_compares_with_retries_and_shows_no_incomparable_rate(runs, open_report):
    retries, page = runs.search.retry_baseline, open_report(runs.search.out)
    assert f"would resolve {retries.resolve_rate.estimate:.1%}" in page.inner_text(".verdict")
    assert page.locator(".confirmation use[style*='fill: var(--blue)']").count() >= len(
        retries.curve
    )
    for selector in (".strategies", "#statistics"):
        assert not any("%" in cell for row in get_table_rows(page, selector) for cell in row)


def test_phase_effects_name_the_phases_in_which_judging_helped(runs, open_report, tmp_path):
    phases = [
        PhaseEffect(axis=axis, condition=condition, turn_fraction=0.2, k=2, gain=make_interval(g))
        for axis, condition, g in [
            ("turn", "turn<1", 0),
            ("turn", "turn>=1 and turn<4", 0.08),
            ("turn", "turn>=4", -0.01),
            ("mutations", "mutations<1", 0.01),
            ("mutations", "mutations>=1 and mutations<2", 0.05),
            ("mutations", "mutations>=2", 0),
        ]
    ]
    result = runs.search.replace(phase_effects=phases)
    page = open_report(store_run(tmp_path / "run", command="search", result=result))
    assert "helped in these phases: turns 1 to 3; after 1 change." in page.inner_text(".phases")
    rows = get_table_rows(page, ".phases")
    assert [row[0] for row in rows] == [
        *("turn 0", "turns 1 to 3", "turn 4 and later"),
        *("before the first change", "after 1 change", "after 2 or more changes"),
    ]
    assert rows[1][2] == "+8.0 +5.0 to +11.0"
    for phase, cell in zip(phases, page.locator(".effect").all(), strict=True):
        bar, zero_line = (cell.locator(tag).bounding_box() for tag in "iu")
        assert (bar["x"] > zero_line["x"]) == (phase.gain.low > 0)


def test_retries_show_the_yield_and_the_last_round(open_report, tmp_path):
    tasks = [make_addition_task(n) for n in range(6)]
    options = {"strategy": "standard", "attempts": 2, "max_turns": 1}
    result = curate_with_script(tasks, make_random_script(0.3), tmp_path / "run", **options)
    page, (first, last) = open_report(result.out), result.rounds
    assert page.inner_text("h2").startswith(f"{result.tasks_resolved} of 6 tasks resolved")
    verdict = page.inner_text(".verdict")
    assert f"last round resolved {last.resolved} of its {last.episodes} tasks" in verdict
    assert f"First attempts alone resolved {first.resolved / 6:.1%}" in verdict
    assert get_table_rows(page, ".curate")[-1][-1] == f"{first.cost + last.cost:,.0f}"
    assert "total cost, weighted tokens" in page.text_content(".curate svg")
    assert "no rate" in page.inner_text("#statistics")


@pytest.mark.parametrize(
    ("period", "expected", "warning_count"),
    [(2, "cannot be told from random", 1), (1, "is better than random", 0)],
)
def test_the_page_states_whether_the_judge_beats_random(
    open_report, tmp_path, period, expected, warning_count
):
    episodes = [
        make_episode(
            n,
            strategy="full",
            labels={"score_comparison": 1},
            judge_counts=JudgeCounts(graded_turns=1, pairs=1, correct_pairs=n % period == 0),
        )
        for n in range(20)
    ]
    page = open_report(store_run(tmp_path / "run", episodes), trajectories=0)
    assert expected in page.inner_text("#judges table")
    assert page.locator(f".judge-warning:has-text('{expected}')").count() == warning_count
