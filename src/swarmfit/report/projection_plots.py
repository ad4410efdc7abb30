"""PCA projections of rows, cluster centers and particles to two and three dimensions."""

from collections.abc import Callable, Iterator

import numpy as np

from swarmfit.report import plotting, scores
from swarmfit.report.plotting import FOREGROUND, Details, RenderedFigure
from swarmfit.storage.results import Results

MAX_ROWS = 1000
MAX_LEGEND_CLUSTERS = 8
STYLE_COUNT = len(plotting.COLORS) * len(plotting.MARKERS)
# The rank and objective of the trials on the first axis of the stored centers and labels.
STORED_TRIALS = (("best", "lowest"), ("worst", "highest"))


def plot_clusters(results: Results, details: Details) -> Iterator[RenderedFigure]:
    """Plot the best and the worst trial in one projection, and the best in three dimensions."""
    if not {"rows", "centers", "labels"} <= details.keys():
        return
    row_indices = np.random.default_rng(0).permutation(len(details["rows"]))[:MAX_ROWS]
    rows, labels = details["rows"][row_indices], details["labels"][:, row_indices]
    y_true = details["truth"][row_indices] if "truth" in details else np.full(len(rows), -1)
    matching = details.get("matching", np.full(details["centers"].shape[:2], -1))
    scale = details.get("spread", np.ones(1))
    project_points, axis_labels = fit_projection(rows, scale, results.feature_names)
    points, centers = project_points(rows), project_points(details["centers"])
    paths = project_points(details["paths"]) if "paths" in details else None
    if rows.shape[1] == 1:
        points[:, 1] = np.random.default_rng(0).uniform(-1, 1, len(rows))
    cluster_count = matching.shape[1]
    has_legend = cluster_count <= MAX_LEGEND_CLUSTERS
    note = f" Shown: {scores.describe_sample(len(rows), results.rows, 'rows')}."
    if "matching" in details and has_legend:
        note += " In brackets is the class that a cluster is matched to, one-to-one."

    def plot_trial(name: str, caption: str, trial_index: int, dims: int) -> RenderedFigure:
        axes = plotting.create_axes(*axis_labels[:dims], grid=None)
        matched_classes, trial_labels = matching[trial_index], labels[trial_index]
        trial_centers = centers[trial_index, :, :dims]
        # Sorting by matched class, then by x, gives a cluster the same style in both trials.
        class_keys = np.where(matched_classes < 0, np.inf, matched_classes)
        order = np.lexsort((trial_centers[:, 0], class_keys))
        row_styles = (np.argsort(order) % STYLE_COUNT)[trial_labels]
        marker_size = 5 if len(rows) < 400 else 3.5
        for style_index, cluster in enumerate(order[:STYLE_COUNT]):
            members = points[row_styles == style_index, :dims]
            style = plotting.get_marker_style(style_index)
            (line,) = axes.plot(*members.T, **style, ms=marker_size, mew=0, alpha=0.8)
            if has_legend:
                line.set_label(_format_cluster_label(results, cluster, matched_classes[cluster]))
        is_misclassified = (y_true >= 0) & (matched_classes[trial_labels] != y_true)
        if dims == 2 and is_misclassified.any() and has_legend:
            x, y = points[is_misclassified, :2].T
            axes.plot(x, y, "o", c=FOREGROUND, mfc="none", mew=0.5, ms=7, label="misclassified")
        if dims == 2 and paths is not None:
            for cluster, path in enumerate(paths[trial_index].swapaxes(0, 1)):
                label = None if cluster else "initial centre"
                axes.plot(*path[:, :2].T, c=FOREGROUND, lw=0.9)
                axes.plot(*path[0, :2], "o", c=FOREGROUND, mfc="white", ms=5, label=label)
            caption += " Lines are the trajectories of the centres."
        center_size = 11 if cluster_count <= 20 else 6
        style = {"c": FOREGROUND, "mec": "white", "mew": center_size / 11, "ms": center_size}
        axes.plot(*trial_centers.T, "X", **style, label="centre")
        if dims == 2:
            axes.update_datalim(centers[..., :2].reshape(-1, 2))
        else:
            axes.grid(False)
            axes.set_box_aspect((5, 4, 3), zoom=1.1)
        return plotting.render_figure(axes, name, caption + note, height=4)

    trial_numbers = details.get("shown_trials")
    for trial_index, (rank, extreme) in enumerate(STORED_TRIALS[: results.trials]):
        caption = f"{rank.capitalize()} trial ({extreme} objective)"
        if trial_numbers is not None:
            caption += _describe_trial_scores(results, trial_numbers[trial_index])
        yield plot_trial(f"clusters-{rank}", f"{caption}.", trial_index, dims=2)
    if len(axis_labels) == 3:
        yield plot_trial("clusters-3d", "Best trial, in three dimensions.", 0, dims=3)


def plot_swarm(details: Details) -> Iterator[RenderedFigure]:
    """Plot the snapshots of the first trial's particles on two principal components."""
    if "swarm" not in details or details["swarm"].shape[2] < 2:
        return
    snapshots = np.nan_to_num(details["swarm"].astype(float))
    _, particle_count, weight_count = snapshots.shape
    project_points, axis_labels = fit_projection(
        snapshots.reshape(-1, weight_count), np.ones(1), []
    )
    points = project_points(snapshots)[..., :2]
    axes = plotting.create_axes(*axis_labels[:2], grid=None)
    axes.plot(*points.mean(1).T, c="#9aa3ad", lw=1)
    iterations = details["swarm_iteration"]
    for style_index, (iteration, particles) in enumerate(zip(iterations, points, strict=True)):
        style = plotting.get_marker_style(style_index)
        axes.plot(*particles.T, **style, ms=4, mew=0, alpha=0.8, label=f"{iteration:,}")
    caption = (
        f"{particle_count} particles of the first trial, projected on the principal components of "
        f"{weight_count:,} weights. The legend gives the iteration."
    )
    yield plotting.render_figure(axes, "swarm", caption)


def fit_projection(
    rows: np.ndarray, scale: np.ndarray, feature_names: list[str]
) -> tuple[Callable[[np.ndarray], np.ndarray], list[str]]:
    """Fit a projection on up to three principal components of `rows / scale`.

    One or two features are not transformed, but only padded with zeros to two dimensions.

    Args:
        rows: (rows, features). NaN is treated as the feature's mean.
        scale: (features,), or (1,) for all features.
        feature_names: The axis labels for one or two features; may be empty.

    Returns:
        A function from (..., features) to (..., 2 or 3), and the label of each output axis.
    """
    feature_count = rows.shape[1]
    if feature_count <= 2:

        def pad_points(points: np.ndarray) -> np.ndarray:
            padding = [(0, 0)] * (points.ndim - 1) + [(0, 2 - feature_count)]
            return np.pad(points, padding).astype(float)

        names = feature_names or [f"feature {index}" for index in range(feature_count)]
        return pad_points, [*names, "jitter"][:2]

    mean = np.ma.masked_invalid(rows).mean(0).filled(0)

    def standardize_points(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num((points - mean) / np.where(scale > 0, scale, 1))

    _, singular_values, components = np.linalg.svd(standardize_points(rows), full_matrices=False)
    variances = np.square(singular_values)
    ratios = variances[:3] / (variances.sum() or 1)
    axis_labels = [
        f"PC{number} ({ratio:.0%} of variance)" for number, ratio in enumerate(ratios, 1)
    ]
    return lambda points: standardize_points(points) @ components[:3].T, axis_labels


def _format_cluster_label(results: Results, cluster: int, matched_class: int) -> str:
    """Return the cluster's index as in the predictions, with its matched class unless -1."""
    if matched_class < 0:
        return f"cluster {cluster}"
    return f"cluster {cluster} (class {plotting.truncate_text(results.classes[matched_class], 20)})"


def _describe_trial_scores(results: Results, trial: int) -> str:
    descriptions = [
        f"{metric} {scores.format_score(metric, results.metrics[metric][trial])}"
        for metric in ("objective", "accuracy")
        if metric in results.metrics
    ]
    return f": {', '.join(descriptions)}" if descriptions else ""
