"""Figures of predictions against actual values: scatter plots, residuals and confusion matrices."""

from math import ceil

import numpy as np

from swarmfit.report import plotting, scores
from swarmfit.report.plotting import COLORS, FOREGROUND, RenderedFigure
from swarmfit.storage.results import Results

MAX_CLASSIFICATION_ROWS, MAX_REGRESSION_ROWS = 300, 1000  # More rows would be overplotted.
# The most classes for which a confusion matrix cell fits a percentage, and a count.
MAX_PERCENTAGE_CLASSES, MAX_COUNT_CLASSES = 6, 15


def plot_predictions(results: Results, y_true: np.ndarray, y_pred: np.ndarray) -> RenderedFigure:
    """Plot the first trial's `y_pred` against `y_true`, which both have shape (rows,)."""
    is_regression = results.task == "regression"
    stride = ceil(len(y_true) / (MAX_REGRESSION_ROWS if is_regression else MAX_CLASSIFICATION_ROWS))
    row_indices = np.argsort(y_true, kind="stable")[::stride]
    sample = _describe_plotted_rows(results, len(row_indices), len(y_true))
    y_true, y_pred = y_true[row_indices], y_pred[row_indices]
    if is_regression:
        axes = plotting.create_axes(f"actual {results.target}", "predicted", grid="both")
        axes.plot(y_true, y_pred, "o", color=COLORS[0], ms=4, mew=0, alpha=0.6)
        limits = y_true[[0, -1]]
        axes.plot(limits, limits, "--", color=FOREGROUND, lw=1, label="predicted = actual")
        caption = f"Predicted against actual values, for {sample}."
        return plotting.render_figure(axes, "predictions", caption)
    axes = plotting.create_axes("row, sorted by actual class", "class")
    axes.plot(y_true, "o", color=COLORS[4], mfc="none", ms=7, label="actual")
    is_correct = y_pred == y_true
    axes.plot(np.where(is_correct, y_pred, np.nan), ".", color=COLORS[0], label="correct")
    axes.plot(np.where(is_correct, np.nan, y_pred), "x", color=COLORS[5], label="misclassified")
    plotting.set_category_ticks(axes.yaxis, results.classes)
    axes.set_ylim(len(results.classes) - 0.5, -0.5)
    plotting.set_integer_ticks(axes.xaxis)
    caption = f"Actual and predicted labels, for {sample}."
    return plotting.render_figure(axes, "predictions", caption)


def plot_residuals(results: Results, y_true: np.ndarray, y_pred: np.ndarray) -> RenderedFigure:
    """Plot the first trial's `y_true - y_pred` against `y_pred`."""
    stride = ceil(len(y_true) / MAX_REGRESSION_ROWS)
    residuals = (y_true - y_pred)[::stride]
    axes = plotting.create_axes(f"predicted {results.target}", "actual − predicted", grid="both")
    axes.plot(y_pred[::stride], residuals, "o", color=COLORS[0], ms=4, mew=0, alpha=0.6)
    axes.axhline(0, color=FOREGROUND, ls="--", lw=1)
    sample = _describe_plotted_rows(results, len(residuals), len(y_true))
    caption = (
        f"Residuals, for {sample}. "
        "A trend indicates bias, and a changing spread indicates non-constant variance."
    )
    return plotting.render_figure(axes, "residuals", caption)


def plot_confusion_matrix(results: Results, counts: np.ndarray) -> RenderedFigure:
    """Plot `counts`, (actual classes, predicted classes), which are summed over trials."""
    row_labels = column_labels = [plotting.truncate_text(name, 16) for name in results.classes]
    if results.task == "clustering":
        unmatched_counts = results.trials * np.array(results.class_counts) - counts.sum(1)
        if unmatched_counts.any():  # There are more clusters than classes.
            counts, column_labels = np.c_[counts, unmatched_counts], [*row_labels, "no class"]
    column_count = len(column_labels)
    fractions = counts / counts.sum(1, keepdims=True)
    axes = plotting.create_axes("predicted class", "actual class", grid=None)
    image = axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none"
    )
    has_percentages = column_count <= MAX_PERCENTAGE_CLASSES
    has_counts = column_count <= MAX_COUNT_CLASSES
    if has_counts:
        # The widest count must fit in a cell.
        font_size = min(9, 360 / (column_count * len(f"{counts.max():,}")))
        for row, column in np.argwhere(counts > 0):
            fraction = fractions[row, column]
            text = f"{counts[row, column]:,}" + (f"\n{fraction:.1%}" if has_percentages else "")
            color = "white" if fraction > 0.55 else FOREGROUND
            axes.text(column, row, text, ha="center", va="center", color=color, size=font_size)
    if not has_percentages:
        axes.figure.colorbar(
            image, ticks=[0, 0.5, 1], format="{x:.0%}", label="of the actual class"
        )
    plotting.set_category_ticks(axes.yaxis, row_labels)
    is_rotated = max(map(len, column_labels)) * column_count > 44
    plotting.set_category_ticks(axes.xaxis, column_labels, rotation=90 if is_rotated else 0)
    axes.spines[:].set_visible(False)
    caption = (
        f"Confusion matrix of {counts.sum():,} predictions: "
        f"{scores.describe_evaluation_rows(results)}, summed over "
        f"{scores.format_count(results.trials, 'trial')}."
    )
    if has_counts:
        caption += " Cells give counts."
    caption += f" {'Percentages' if has_percentages else 'Colours'} are normalised by actual class."
    if results.task == "clustering":
        caption += " Each cluster predicts the class that it is matched to."
    return plotting.render_figure(axes, "confusion", caption, height=4.2 if is_rotated else 3.4)


def _describe_plotted_rows(results: Results, plotted_count: int, stored_count: int) -> str:
    """Describe the first trial's rows in a figure. The stored rows may already be a sample."""
    test_count = results.split["test"]
    total_count = test_count if test_count > scores.MAX_SAMPLE_ROWS else stored_count
    noun = scores.describe_evaluation_rows(results)
    if "groups" in noun:
        noun = "rows of held-out groups"
    return f"{scores.describe_sample(plotted_count, total_count, noun)} of the first trial"
