"""Figures that compare the runs on one data set."""

from collections.abc import Iterator
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes

from swarmfit.report import curve_plots, plotting, scores
from swarmfit.report.comparison import (
    ComparisonGroup,
    compute_confidence_interval,
    estimate_mean_score,
)
from swarmfit.report.display_names import get_metric_name
from swarmfit.report.plotting import RenderedFigure
from swarmfit.report.sweep import Run, group_by
from swarmfit.storage.results import load_details

MAX_RUNS, MAX_CURVES = 12, 7  # Per comparison group; the best runs are drawn.
LABEL_WIDTH = 32  # Characters per line.


def plot_comparisons(groups: list[ComparisonGroup]) -> Iterator[RenderedFigure]:
    """Plot the mean scores, fit times and training curves of the runs in `groups`."""
    for metric, metric_groups in group_by(groups, lambda group: group.metric).items():
        yield _plot_mean_scores(metric, metric_groups)
    yield _plot_fit_times(groups)
    for group_number, group in enumerate(groups, 1):
        yield from _plot_group_curves(f"curves-{group_number}", group)


def _plot_group_curves(name: str, group: ComparisonGroup) -> Iterator[RenderedFigure]:
    quantity = "loss"
    if group.is_clustering:
        quantity = "accuracy" if group.metric.endswith("accuracy") else "objective"
    curves = {
        run: curve
        for run in group.runs[:MAX_CURVES]
        for curve in curve_plots.get_curves(load_details(run.directory), quantity).values()
    }
    if not curves:
        return
    caption = f"Mean {quantity} by iteration{'' if group.is_clustering else ', on training rows'}."
    caption += curve_plots.describe_curve_sample(group.runs[0].results, quantity)
    if quantity != "accuracy":
        caption += " Runs may minimise different objectives: compare convergence, not values."
    caption += _describe_run_limit([group], MAX_CURVES)
    curves_by_title = {run.title: curve for run, curve in curves.items()}
    style_indices = [run.style_index for run in curves]
    yield curve_plots.plot_curves(name, caption, quantity, curves_by_title, style_indices)


def _plot_mean_scores(metric: str, groups: list[ComparisonGroup]) -> RenderedFigure:
    axes = plotting.create_axes(get_metric_name(metric), "", grid="x")
    runs: list[Run] = []
    for group_index, group in enumerate(groups):
        best_runs = group.runs[:MAX_RUNS]
        y_positions = len(runs) + np.arange(len(best_runs))
        style = plotting.get_marker_style(group_index)
        intervals = np.array(
            [compute_confidence_interval(run.results, metric) for run in best_runs]
        )
        axes.hlines(y_positions, *intervals.T, color=style["color"], lw=2)
        means = [estimate_mean_score(run.results, metric).mean for run in best_runs]
        label = f"on {group.evaluation_rows}"
        axes.plot(means, y_positions, **style, mec="white", ms=8, label=label)
        runs += best_runs
    if scores.is_percentage(metric):
        plotting.set_percent_ticks(axes.xaxis)
    caption = f"{get_metric_name(metric)}: means, with 95% confidence intervals."
    return _render_run_rows(axes, runs, metric, caption + _describe_run_limit(groups, MAX_RUNS))


def _plot_fit_times(groups: list[ComparisonGroup]) -> RenderedFigure:
    runs = [run for group in groups for run in group.runs[:MAX_RUNS]]
    milliseconds = [1000 * run.results.fit_seconds / run.results.trials for run in runs]
    axes = plotting.create_axes("milliseconds per trial", "", grid="x")
    bars = axes.barh(range(len(runs)), milliseconds, height=0.55, color=plotting.COLORS[4])
    labels = [f"{value:,.0f}" if value >= 10 else f"{value:.2g}" for value in milliseconds]
    axes.bar_label(bars, labels, padding=3, size=9)
    axes.margins(x=0.2)
    caption = "Fit time divided by the number of trials, which run as one batch."
    return _render_run_rows(axes, runs, "time", caption + _describe_run_limit(groups, MAX_RUNS))


def _render_run_rows(axes: Axes, runs: list[Run], name: str, caption: str) -> RenderedFigure:
    """Label the y axis with `runs`, and render with rows tall enough for the wrapped labels."""
    labels = [fill(plotting.truncate_text(run.title, 4 * LABEL_WIDTH), LABEL_WIDTH) for run in runs]
    axes.set_yticks(range(len(runs)), labels, size=9)
    axes.set_ylim(len(runs) - 0.5, -0.5)
    row_height = 0.1 + 0.15 * max(label.count("\n") + 1 for label in labels)
    height = 0.9 + max(1.4, row_height * len(runs))
    return plotting.render_figure(axes, name, caption, height)


def _describe_run_limit(groups: list[ComparisonGroup], max_run_count: int) -> str:
    is_truncated = any(len(group.runs) > max_run_count for group in groups)
    return f" The best {max_run_count} runs are shown." if is_truncated else ""
