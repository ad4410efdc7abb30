"""Training curves, and the curve from which the number of clusters was selected."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from swarmfit.report import plotting
from swarmfit.report.display_names import (
    ELBOW_RATIO_DEFINITION,
    GBEST_LOSS_DEFINITION,
    get_metric_name,
)
from swarmfit.report.plotting import Details, RenderedFigure
from swarmfit.report.scores import MAX_SAMPLE_ROWS
from swarmfit.storage.results import Results

type Curve = tuple[np.ndarray, np.ndarray]  # Iterations, (steps,), and values, (trials, steps).

MAX_STEPS = 200
# The curves that share a figure, by the quantity on its y axis.
CURVES_BY_QUANTITY = {
    "loss": ("gbest_loss", "train_loss", "val_loss"),
    "objective": ("objective",),
    "accuracy": ("accuracy", "train_accuracy", "val_accuracy", "test_accuracy"),
    "rmse": ("train_rmse", "val_rmse", "test_rmse"),
    "diversity": ("diversity",),
}
CURVE_DEFINITIONS = {
    "gbest_loss": GBEST_LOSS_DEFINITION,
    "diversity": "Diversity is the mean distance from a particle to the swarm's centroid.",
}


def get_curves(details: Details, quantity: str) -> dict[str, Curve]:
    """Return the run's curves of `quantity` that have a finite value, by metric."""
    return {
        metric: (details["iteration"], details[f"curve_{metric}"])
        for metric in CURVES_BY_QUANTITY[quantity]
        if "iteration" in details and np.isfinite(details.get(f"curve_{metric}", np.nan)).any()
    }


def plot_training_curves(results: Results, details: Details) -> Iterator[RenderedFigure]:
    """Plot one figure per quantity that the run recorded."""
    for quantity in CURVES_BY_QUANTITY:
        if curves := get_curves(details, quantity):
            caption = f"{get_metric_name(quantity)} by iteration: mean and range over trials."
            caption += describe_curve_sample(results, quantity)
            for metric in curves:
                if metric in CURVE_DEFINITIONS:
                    caption += f" {CURVE_DEFINITIONS[metric]}"
            curves_by_label = {get_metric_name(metric): curve for metric, curve in curves.items()}
            yield plot_curves(quantity, caption, quantity, curves_by_label)


def describe_curve_sample(results: Results, quantity: str) -> str:
    """Return a sentence if the curves of `quantity` were computed on a sample of the rows."""
    row_count = (
        max(results.split["train"], results.split["test"]) if results.split else results.rows
    )
    if quantity in ("accuracy", "rmse") and row_count > MAX_SAMPLE_ROWS:
        return f" Scored on a sample of at most {MAX_SAMPLE_ROWS:,} rows."
    return ""


def plot_curves(
    name: str,
    caption: str,
    quantity: str,
    curves: dict[str, Curve],
    style_indices: list[int] | None = None,
) -> RenderedFigure:
    """Plot the mean over trials of `curves`, which are keyed by legend label.

    Args:
        style_indices: One per curve, for curves of different runs. Without them, every curve
            also gets a band from its minimum to its maximum over trials.
    """
    axes = plotting.create_axes("iteration", quantity)
    for curve_index, (label, (iterations, values)) in enumerate(curves.items()):
        # Quadratic spacing keeps more of the early steps, where the curves are steep.
        spacing = np.linspace(0, 1, MAX_STEPS) ** 2 * (len(iterations) - 1)
        step_indices = np.unique(spacing.round().astype(int))
        x, y = iterations[step_indices], np.ma.masked_invalid(values[:, step_indices].astype(float))
        style = plotting.get_line_style(
            style_indices[curve_index] if style_indices else curve_index
        )
        axes.plot(x, y.mean(0), label=label, marker="o" if len(x) == 1 else "", **style)
        if not style_indices:
            axes.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.15, lw=0)
    low, high = axes.dataLim.intervaly
    if quantity == "accuracy":
        plotting.set_percent_ticks(axes.yaxis)
    elif low > 0 and high > 30 * low:
        axes.set_yscale("log")
        plotting.set_log_ticks(axes.yaxis, high / low)
    plotting.set_integer_ticks(axes.xaxis)
    return plotting.render_figure(axes, name, caption)


def plot_cluster_selection(selection: dict[str, Any]) -> RenderedFigure:
    """Plot the score of every cluster count that `clusters=auto` evaluated."""
    criterion, best_count = get_metric_name(selection["index"]).lower(), selection["best"]
    axes = plotting.create_axes("number of clusters, k", criterion)
    values = np.array(selection["score"], float)
    axes.plot(selection["k"], values, "o-", color=plotting.COLORS[0], ms=4)
    axes.axvline(best_count, color=plotting.COLORS[5], ls="--", label=f"selected: {best_count}")
    plotting.set_integer_ticks(axes.xaxis)
    caption = f"The number of clusters, selected by {criterion}."
    if selection["index"] == "elbow_ratio":
        caption += f" {ELBOW_RATIO_DEFINITION}"
    return plotting.render_figure(axes, "selection", caption)
