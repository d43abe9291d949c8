"""Renders the report page. The templates escape every value, and its one script is constant."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import zip_longest
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from si2ca._search.results import SearchResult
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.episode import Outcome
from si2ca.core.metrics.cost import format_cost_in_unit
from si2ca.core.metrics.judge_diagnostics import describe_judge
from si2ca.reporting import charts, search_summary
from si2ca.reporting.branching import MAX_EPISODES_PER_ARM, compute_branching_profiles
from si2ca.reporting.run_reader import RunReader
from si2ca.reporting.statistics import ArmStatistics, compute_arm_statistics, select_judged_arms

MAX_SAMPLE_MEGABYTES = 10
MAX_TEXT_CHARS = 10_000


class RenderedTrajectory(NamedTuple):
    """An episode rendered as HTML for the trajectory viewer."""

    arm_statistics: ArmStatistics
    outcome: Outcome
    anchor: str
    html: Markup


class ReportPage:
    """Statistics of all episodes of the runs, and the trajectories of a subset.

    Args:
        runs: The runs to include.
        max_trajectories: The maximum number of trajectories to render.
        task_ids: Tasks whose trajectories replace the default sample.
        test_output: Which failure messages to include: `all`, `repository` or `none`.

    Raises:
        BadInput: One of `task_ids` has no episode in `runs`.
    """

    def __init__(
        self,
        runs: Sequence[RunReader],
        max_trajectories: int,
        task_ids: Sequence[str],
        test_output: str,
    ) -> None:
        self.test_output = test_output
        self.runs, self.max_trajectories, self.task_ids = runs, max_trajectories, task_ids
        self.arms: list[ArmStatistics] = []
        for run in runs:
            self.arms += sorted(
                compute_arm_statistics(run, max(max_trajectories, MAX_EPISODES_PER_ARM), task_ids),
                key=_get_sort_key,
            )
        known_ids = {outcome.task_id for arm in self.arms for outcome in arm.requested_outcomes}
        if unknown_ids := set(task_ids) - known_ids:
            raise BadInput(f"--task: these runs have no episode of the task {min(unknown_ids)!r}")
        self.episode_count = sum(arm.summary.episodes + arm.summary.errors for arm in self.arms)
        self.has_multiple_models = len({arm.arm.model for arm in self.arms}) > 1
        self.has_multiple_runs = len({arm.run.name for arm in self.arms}) > 1
        self.judged_arms = select_judged_arms(self.arms)
        self.trajectories = list(self._render_trajectories())

    def render_html(self) -> str:
        """Return the complete HTML document."""
        script = (files("si2ca.reporting") / "templates" / "filter.js").read_text("utf-8")
        return self._render_template(
            "page",
            branching=compute_branching_profiles(self.arms),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    def _render_trajectories(self) -> Iterator[RenderedTrajectory]:
        """Render episodes round-robin by arm, so that the limits affect all arms equally."""
        queues = (
            [
                (arm, outcome)
                for outcome in (arm.requested_outcomes if self.task_ids else arm.sampled_outcomes)
            ]
            for arm in self.arms
        )
        interleaved = [pair for pairs in zip_longest(*queues) for pair in pairs if pair]
        remaining_bytes = MAX_SAMPLE_MEGABYTES * 10**6
        for index, (arm_statistics, outcome) in enumerate(interleaved[: self.max_trajectories]):
            anchor, episode = f"e{index}", arm_statistics.run.read_episode(outcome)
            html = self._render_template(
                "episode", arm_statistics=arm_statistics, episode=episode, anchor=anchor
            )
            remaining_bytes -= len(html.encode(errors="replace"))
            if remaining_bytes < 0 and index and not self.task_ids:
                return
            yield RenderedTrajectory(arm_statistics, episode.outcome, anchor, html)

    def _render_template(self, name: str, **values: object) -> Markup:
        return Markup(
            _get_template_environment().get_template(f"{name}.jinja").render(values, page=self)
        )


def _get_sort_key(arm_statistics: ArmStatistics) -> tuple[bool, int, str, str, str]:
    """Sort the `standard` strategy first, then a search's arms by rank."""
    arm, result = arm_statistics.arm, arm_statistics.run.result
    entries = result.selection if isinstance(result, SearchResult) else ()
    ranked = [(entry.strategy, entry.judge) for entry in entries] + [(arm.strategy, arm.judge)]
    rank = ranked.index((arm.strategy, arm.judge))
    return arm.strategy != "standard", rank, arm.strategy, arm.judge, arm.model


def _truncate_text(text: str) -> Markup:
    """Escape `text`, and omit its middle if it is longer than `MAX_TEXT_CHARS`."""
    half = MAX_TEXT_CHARS // 2
    if len(text) <= MAX_TEXT_CHARS:
        return Markup.escape(text)
    template = Markup('{}<span class="omitted">{:,} characters omitted</span>{}')
    return template.format(text[:half], len(text) - 2 * half, text[-half:])


@cache
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("si2ca.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"truncate_middle": _truncate_text, "format_value": format}
    environment.globals |= {
        "charts": charts,
        "search_summary": search_summary,
        "describe_judge": describe_judge,
        "format_cost_in_unit": format_cost_in_unit,
        "max_sample_megabytes": MAX_SAMPLE_MEGABYTES,
    }
    return environment
