"""Inline SVG charts. Matplotlib receives only numbers; user-provided names stay in the HTML."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from si2ca._search.results import ArmResult, RetryBaseline
from si2ca.core.metrics.cost import CostUnit
from si2ca.core.metrics.intervals import Interval
from si2ca.core.metrics.task_yield import YieldPoint
from si2ca.reporting.label_layout import compute_label_positions
from si2ca.reporting.search_summary import find_pareto_front

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Placeholder colors that `_render_svg` replaces with CSS variables, for light and dark mode.
_CSS_VARIABLES = {"#000001": "muted", "#000002": "border", "#000003": "card", "#000004": "blue"}
_CSS_VARIABLES |= {"#000005": "orange", "#000006": "gray"}
_MUTED, _BORDER, _CARD, _BLUE, _ORANGE, _GRAY = _CSS_VARIABLES
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _MUTED),
    **dict.fromkeys(["axes.edgecolor", "grid.color"], _BORDER),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.spines.left"], False),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 0),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "si2ca",
}
_HEIGHT, _HALF_WIDTH, _LABEL_DIAMETER = 3.3, 5.6, 0.22
_COST_RATIO_TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 20, 50, 100)


def plot_selection(entries: Sequence[ArmResult], best_candidate: ArmResult | None) -> Markup:
    """Plot gain against cost ratio, labeling each point with its 1-based rank."""
    with _create_axes(_HALF_WIDTH) as axes:
        points = [(entry.cost_ratio, 100 * entry.gain.estimate) for entry in entries]
        front = find_pareto_front(entries)
        colors = [_BLUE if index in front else _GRAY for index in range(len(entries))]
        axes.axhline(0, color=_MUTED, linewidth=0.8)
        front_x, front_y = zip(*(points[index] for index in front), strict=True)
        axes.plot(front_x, front_y, color=_BLUE, linewidth=1.4, linestyle="--")
        for index, entry in enumerate(entries):
            if best_candidate and _get_arm_key(entry) == _get_arm_key(best_candidate):
                colors[index] = _ORANGE
            axes.plot(*points[index], color=colors[index], marker="o", markersize=3.5, zorder=3)
            if colors[index] != _GRAY:
                bounds = 100 * entry.gain.low, 100 * entry.gain.high
                axes.plot([entry.cost_ratio] * 2, bounds, color=colors[index], alpha=0.3)
        # Most cost ratios are close to 1, so a linear axis would cluster them at one edge.
        axes.set_xscale("log", base=2)
        axes.margins(0.1)
        low, high = axes.get_xlim()
        axes.set_xticks([tick for tick in _COST_RATIO_TICKS if low <= tick <= high])
        _format_cost_axis(axes)
        axes.set_ylabel("gain in resolve rate, points")
        _add_rank_labels(axes, points, colors)
        return _render_svg(axes)


def plot_confirmation(
    best_candidate: ArmResult | None, standard: ArmResult | None, retries: RetryBaseline | None
) -> Markup:
    """Plot resolve rate against cost ratio for the best candidate, standard and retries."""
    with _create_axes(_HALF_WIDTH) as axes:
        if retries:
            costs = [point.cost_ratio for point in retries.curve]
            rates = [point.resolve_rate for point in retries.curve]
            bounds = [rate.low for rate in rates], [rate.high for rate in rates]
            axes.fill_between(costs, *bounds, color=_BLUE, alpha=0.12, linewidth=0)
            axes.plot(costs, [r.estimate for r in rates], color=_BLUE, marker="o", markersize=3.5)
        for arm, color in ((standard, _GRAY), (best_candidate, _ORANGE)):
            if arm and arm.tasks:
                _plot_interval(axes, arm.cost_ratio, arm.resolve_rate, color)
                axes.plot(arm.cost_ratio, arm.resolve_rate.estimate, "D", color=color, markersize=7)
        axes.margins(0.08)
        axes.set_ylabel("tasks resolved")
        _format_cost_axis(axes)
        _format_percent_axis(axes)
        return _render_svg(axes)


def plot_yield_curve(curve: Sequence[YieldPoint], unit: CostUnit) -> Markup:
    """Plot the cumulative number of resolved tasks against the cumulative cost."""
    from matplotlib.ticker import EngFormatter

    with _create_axes(_HALF_WIDTH, 2.9) as axes:
        axes.plot([p.cost for p in curve], [p.tasks_resolved for p in curve], color=_BLUE)
        axes.set(xlabel=f"total cost, {unit}", ylabel="tasks resolved")
        axes.xaxis.set_major_formatter("{x:,g}" if unit == "USD" else EngFormatter(sep=""))
        axes.locator_params("y", integer=True)
        return _render_svg(axes)


def plot_curves(
    training: Sequence[Mapping[str, float]],
    validation: Sequence[Mapping[str, float]],
    name: str,
    saved_step: int,
) -> Markup:
    """Plot the metric `name` by step, with a vertical line at `saved_step`."""
    with _create_axes(_HALF_WIDTH, 2.9) as axes:
        axes.axvline(saved_step, color=_MUTED, linewidth=1, linestyle=":")
        for curve, color in ((training, _BLUE), (validation, _ORANGE)):
            points = [(point["step"], point[name]) for point in curve if name in point]
            marker = "o" if len(points) < 40 else ""
            axes.plot(*zip(*points, strict=True), color=color, marker=marker, markersize=4)
        axes.set_xlabel("step")
        axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.locator_params("x", integer=True)
        return _render_svg(axes)


def plot_pass_at_k(model: Mapping[int, Interval], base: Mapping[int, Interval]) -> Markup:
    """Plot pass@k by k, with confidence intervals."""
    with _create_axes(_HALF_WIDTH, 2.9) as axes:
        for rates, color, shift in ((base, _GRAY, -0.06), (model, _BLUE, 0.06)):
            positions = [position + shift * bool(base) for position in range(len(rates))]
            for position, interval in zip(positions, rates.values(), strict=True):
                _plot_interval(axes, position, interval, color)
            axes.plot(positions, [i.estimate for i in rates.values()], color=color, marker="o")
        axes.set_xticks(range(len(model)), [f"pass@{k}" for k in model])
        axes.set_xlim(-0.5, len(model) - 0.5)
        _format_percent_axis(axes)
        return _render_svg(axes)


def _add_rank_labels(
    axes: "Axes", points: Sequence[tuple[float, float]], colors: Sequence[str]
) -> None:
    """Number the points from 1, with a line from each label to its point."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # Fixes the limits for the transform.
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    fractions = (axes.transData - axes.transAxes).transform(points)
    positions = compute_label_positions(
        [(x * width, y * height) for x, y in fractions.tolist()], (width, height), _LABEL_DIAMETER
    )
    for index, ((x, y), color) in enumerate(zip(positions, colors, strict=True)):
        label_x, label_y = x / width, y / height
        point_x, point_y = fractions[index]
        style: dict[str, Any] = {"transform": axes.transAxes, "color": color}
        axes.plot([point_x, label_x], [point_y, label_y], linewidth=0.6, **style)
        axes.plot(label_x, label_y, marker="o", markersize=13.5, zorder=4, **style)
        style |= {"color": _CARD, "ha": "center", "va": "center_baseline", "weight": "bold"}
        axes.text(label_x, label_y, str(index + 1), size=8, zorder=5, **style)


def _get_arm_key(arm_result: ArmResult) -> tuple[str, str]:
    return arm_result.strategy, arm_result.judge


def _plot_interval(axes: "Axes", x: float, interval: Interval, color: str) -> None:
    axes.plot([x, x], [interval.low, interval.high], color=color, linewidth=1.3, alpha=0.55)


def _format_cost_axis(axes: "Axes") -> None:
    axes.set_xlabel("cost relative to standard sampling")
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")


def _format_percent_axis(axes: "Axes") -> None:
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 1):g}%")
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -0.04), min(high, 1.06))


@contextmanager
def _create_axes(width: float, height: float = _HEIGHT) -> Iterator["Axes"]:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(_STYLE, after_reset=True):
        figure = Figure((width, height))
        yield figure.add_axes((0.7 / width, 0.5 / height, 1 - 0.85 / width, 1 - 0.6 / height))


def _render_svg(axes: "Axes") -> Markup:
    file = io.StringIO()
    empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    axes.figure.figure.savefig(file, format="svg", transparent=True, metadata=empty_metadata)
    svg = file.getvalue()
    # Remove the style sheet, which would affect the whole page, and ids that all charts share.
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])
    for placeholder, variable in _CSS_VARIABLES.items():
        svg = svg.replace(f": {placeholder}", f": var(--{variable})")
    return Markup(svg)
