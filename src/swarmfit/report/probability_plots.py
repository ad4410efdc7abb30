"""A classifier's ROC, precision-recall and calibration curves, and its per-class metrics."""

from collections.abc import Iterator

import numpy as np

from swarmfit.report import plotting
from swarmfit.report.markup import TextTable, build_table
from swarmfit.report.plotting import COLORS, FOREGROUND, Details, RenderedFigure
from swarmfit.report.scores import describe_sample
from swarmfit.storage.results import Results

MAX_CURVES, MAX_CURVE_POINTS, MAX_TABLE_CLASSES = 7, 200, 50


def build_class_table(results: Results, confusion: np.ndarray) -> TextTable:
    """Tabulate per-class precision, recall and F1 from `confusion`, (actual, predicted)."""
    true_positives, support = confusion.diagonal(), confusion.sum(1)
    predicted_counts = confusion.sum(0)
    with np.errstate(all="ignore"):
        precision, recall = true_positives / predicted_counts, true_positives / support
        f1 = 2 * true_positives / (support + predicted_counts)
    class_scores = np.stack([precision, recall, f1], 1)
    rows = (
        [
            results.classes[index],
            f"{support[index]:,} ({support[index] / max(1, support.sum()):.1%})",
            *("n/a" if np.isnan(score) else f"{score:.3f}" for score in class_scores[index]),
        ]
        for index in sorted(np.argsort(-support, kind="stable")[:MAX_TABLE_CLASSES])
    )
    note = "Summed over the held-out rows of all trials."
    if len(support) > MAX_TABLE_CLASSES:
        note += f" The {MAX_TABLE_CLASSES} largest classes are shown."
    header = ["Class", "Support", "Precision", "Recall", "F1"]
    return build_table("Per-class metrics", header, rows, note=note)


def compute_threshold_rates(
    probabilities: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false positive rate, recall and precision per distinct threshold, descending.

    Both arguments have shape (rows,).
    """
    order = np.argsort(-probabilities, kind="stable")
    last_indices = np.flatnonzero(np.diff(probabilities[order], append=-1))
    true_positives, predicted_counts = is_positive[order].cumsum()[last_indices], last_indices + 1
    return (
        (predicted_counts - true_positives) / (~is_positive).sum(),
        true_positives / is_positive.sum(),
        true_positives / predicted_counts,
    )


def compute_calibration_curve(
    probabilities: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean probability and the observed frequency in up to ten quantile bins.

    Both arguments have shape (rows,). Empty bins are omitted.
    """
    bin_edges = np.quantile(probabilities, np.linspace(0, 1, 11))[1:-1]
    bin_indices = np.searchsorted(bin_edges, probabilities)
    is_nonempty = np.bincount(bin_indices) > 0
    bin_sizes, probability_sums, positive_counts = (
        np.bincount(bin_indices, weights)[is_nonempty]
        for weights in (None, probabilities, is_positive)
    )
    return probability_sums / bin_sizes, positive_counts / bin_sizes


def plot_probability_curves(results: Results, details: Details) -> Iterator[RenderedFigure]:
    """Plot the ROC, precision-recall and calibration curves, if the run stored probabilities.

    With two classes the minority class is positive; with more, the curves are one-vs-rest.
    """
    if "probabilities" not in details or len(np.unique(y_true := details["their_truth"])) < 2:
        return
    probabilities, support = details["probabilities"].astype(float), np.bincount(y_true)
    classes = [
        index for index in np.argsort(-support, kind="stable")[:MAX_CURVES] if support[index]
    ]
    classes = classes[1:] if len(results.classes) == 2 else sorted(classes)
    prefix = f"{results.target} = " if len(classes) == 1 else ""
    labels = {index: f"{prefix}{results.classes[index]}" for index in classes}
    prediction_count = int(details["confusion"].sum())
    sample = describe_sample(len(y_true), prediction_count, "held-out predictions of all trials")
    yield from _plot_threshold_curves(probabilities, y_true, labels, sample)
    yield _plot_calibration(probabilities, y_true, labels, sample)


def _plot_threshold_curves(
    probabilities: np.ndarray, y_true: np.ndarray, labels: dict[int, str], sample: str
) -> Iterator[RenderedFigure]:
    """Plot the ROC and precision-recall curves of the class indices that `labels` maps."""
    roc_axes = plotting.create_axes("false positive rate", "true positive rate", grid="both")
    precision_axes = plotting.create_axes("recall", "precision", grid="both")
    for style_index, (class_index, label) in enumerate(labels.items()):
        rates = compute_threshold_rates(probabilities[:, class_index], y_true == class_index)
        point_indices = np.unique(np.linspace(0, len(rates[0]) - 1, MAX_CURVE_POINTS).astype(int))
        false_positive_rate, recall, precision = (rate[point_indices] for rate in rates)
        style = plotting.get_line_style(style_index) | {"label": label}
        roc_axes.plot(np.r_[0, false_positive_rate], np.r_[0, recall], **style)
        precision_axes.plot(recall, precision, **style)
    roc_axes.plot([0, 1], [0, 1], ":", color=FOREGROUND, lw=1, label="chance")
    precision_axes.set_ylim(0, 1.03)
    scope = f"on {sample}"
    if len(labels) > 1:
        is_subset = len(labels) < len(np.unique(y_true))
        subject = f"the {len(labels)} largest classes" if is_subset else "each class"
        scope = f"one-vs-rest for {subject}, {scope}"
    roc_caption = f"ROC curve, {scope}: nearer the top left is better."
    yield plotting.render_figure(roc_axes, "roc", roc_caption)
    precision_caption = f"Precision-recall curve, {scope}."
    yield plotting.render_figure(precision_axes, "precision-recall", precision_caption)


def _plot_calibration(
    probabilities: np.ndarray, y_true: np.ndarray, labels: dict[int, str], sample: str
) -> RenderedFigure:
    """Plot the calibration of the only class in `labels`, or else of the most probable class."""
    if len(labels) == 1:
        ((positive_class, subject),) = labels.items()
        row_classes = np.full(len(y_true), positive_class)
    else:
        row_classes, subject = probabilities.argmax(1), "the most probable class"
    row_probabilities = probabilities[np.arange(len(y_true)), row_classes]
    curve = compute_calibration_curve(row_probabilities, y_true == row_classes)
    axes = plotting.create_axes(f"probability of {subject}", "observed frequency", grid="both")
    axes.plot(*curve, "o-", color=COLORS[0], ms=4)
    axes.plot([0, 1], [0, 1], ":", color=FOREGROUND, lw=1, label="perfect calibration")
    caption = (
        f"Calibration in ten quantile bins, on {sample}. "
        "On the diagonal, the predicted probability equals the observed frequency."
    )
    return plotting.render_figure(axes, "calibration", caption)
