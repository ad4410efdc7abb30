"""Definitions, display order and number formatting of metrics."""

from math import isfinite, isnan

from swarmfit.storage.results import Results, compute_mean_and_std

# In display order. Unlisted metrics follow these.
METRIC_DEFINITIONS = {
    "accuracy": "Fraction of rows classified correctly; clusters are matched one-to-one to classes",
    "balanced_accuracy": "Mean of the per-class recall",
    "rmse": "Root mean squared error, in the target's units",
    "r2": "Fraction of the target's variance that is explained",
    "mae": "Mean absolute error, in the target's units",
    "cost": "The configured loss, on held-out rows",
    "validation_loss": "The loss on validation rows, which tuning minimises",
    "f1_macro": "F1 score, averaged over classes",
    "auc": "Area under the ROC curve: 0.5 is chance, and 1 a perfect ranking",
    "average_precision": "Precision averaged over all thresholds; chance is the class frequency",
    "log_loss": "Cross-entropy of the predicted probabilities; lower is better",
    "precision": "True positives / predicted positives",
    "recall": "True positives / actual positives",
    "penalty": "The L2 penalty coefficient, selected on training rows",
    "fine_tuned": "1 if validation favoured fine-tuning on the configured loss, else 0",
    "gbest_loss": "Training loss of the swarm's global best position",
    "train_loss": "The loss that Adam minimised, on training rows",
    "train_accuracy": "Accuracy on training rows",
    "train_rmse": "Root mean squared error on training rows",
    "inter_cluster_distance": "Sum of the distances between pairs of centres",
    "intra_cluster_distance": "Sum of the distances from rows to their centre",
    "quantization_error": "Mean over clusters of the mean distance to the centre",
    "adjusted_rand": "Agreement of clusters with classes; 0 is chance, 1 is perfect",
    "silhouette": (
        "Distance to the nearest other cluster relative to the assigned one, from -1 to 1; "
        "on a sample of at most 3,000 rows"
    ),
    "sse": "Sum of squared distances from rows to their centre",
    "objective": "Final value of the function that the method minimises",
    "iterations": "Number of iterations run",
    "f1_micro": "F1 score over all rows, equal to accuracy",
    "nmi": "Normalised mutual information of clusters and classes",
    "davies_bouldin": "Ratio of cluster scatter to separation; lower is better",
    "calinski_harabasz": "Ratio of between- to within-cluster variance; higher is better",
    "partition_coefficient": "Crispness of memberships, from 1/k to 1",
    "partition_entropy": "Fuzziness of memberships; 0 is crisp",
    "fuzzifier": "The exponent m; a larger m gives fuzzier memberships",
    "xie_beni": "Ratio of fuzzy compactness to separation; lower is better",
    "min_center_distance": "Distance between the two nearest centres",
    "mean_squared_distance": "Mean squared distance from rows to their centre",
    "mean_cluster_squared_distance": "Mean over clusters of the mean squared distance",
}
KEY_METRICS = (
    *("validation_loss", "balanced_accuracy", "accuracy", "rmse", "r2", "mae", "cost", "auc"),
    *("average_precision", "log_loss", "f1_macro", "gbest_loss", "train_loss", "adjusted_rand"),
    *("silhouette", "sse"),
)
HIGHER_IS_BETTER = {  # All have a maximum of 1.
    *("accuracy", "balanced_accuracy", "train_accuracy", "f1_macro", "f1_micro", "r2"),
    *("adjusted_rand", "nmi", "silhouette", "partition_coefficient"),
    *("auc", "average_precision", "precision", "recall"),
}
SIGNED_METRICS = {  # These can be negative.
    *("r2", "adjusted_rand", "silhouette"),
    *("cost", "validation_loss", "gbest_loss", "train_loss"),
}
MAX_SAMPLE_ROWS = 2000  # A run computes curves and stores predictions for at most this many rows.
IMBALANCE_RATIO = 2  # Largest / smallest class size, from which balanced accuracy ranks the runs.


def get_key_metrics(results: Results) -> list[str]:
    """Return the metrics to display first. Runs are ranked by the first of them."""
    class_counts = results.class_counts
    is_imbalanced = bool(class_counts) and max(class_counts) >= IMBALANCE_RATIO * min(class_counts)
    available = results.metrics.keys() - (set() if is_imbalanced else {"balanced_accuracy"})
    return [metric for metric in KEY_METRICS if metric in available] or list(results.metrics)[:5]


def list_user_metrics(results: Results) -> list[str]:
    """Return the metrics that the `metrics` section of the run's config added."""
    return [metric for metric in results.config.get("metrics", ()) if metric in results.metrics]


def get_main_metric(results: Results) -> str:
    """Return the metric that the run was trained for, or "" if the run has no metrics.

    It cannot rank runs, because `cost` depends on the run's loss.
    """
    return "cost" if "cost" in results.metrics else "".join(get_key_metrics(results)[:1])


def list_metrics(*runs: Results) -> list[str]:
    """Return the union of the metrics of `runs`, in display order."""
    available = [metric for results in runs for metric in results.metrics]
    defined = [metric for metric in METRIC_DEFINITIONS if metric in available]
    return list(dict.fromkeys([*defined, *available]))


def describe_evaluation_rows(results: Results) -> str:
    """Name the rows that the run was scored on; also the `scored_on` value in `summary.csv`.

    Runs are comparable only if this is equal.
    """
    if results.task == "clustering":
        return "all rows"
    if results.split.get("scored_on") == "validation":
        return "validation rows"
    if (
        results.split.get("kind") in ("time", "group")
        and not results.config["dataset"]["test_path"]
    ):
        return "later rows" if results.split["kind"] == "time" else "held-out groups"
    return "fixed test rows" if results.split.get("fixed") else "held-out rows"


def is_percentage(metric: str) -> bool:
    return metric in METRIC_DEFINITIONS and metric.endswith("accuracy")


def format_score(metric: str, value: float, reference: float | None = None) -> str:
    """Format `value` to four or five digits, or with the decimals that `reference` would get."""
    magnitude = abs(value if reference is None else reference)
    if not isfinite(value):
        return "n/a"
    if is_percentage(metric):
        return f"{100 * value:.1f}%"
    if magnitude >= 1e6 or 0 < magnitude < 1e-3:
        return f"{value:.4g}"
    decimal_count = 4 - sum(magnitude >= 10**power for power in range(1, 5))
    return f"{value:z.{1 if metric == 'iterations' else decimal_count}f}"


def format_mean_and_std(results: Results, metric: str, baseline: str | None = None) -> str:
    """Format `metric` of the run, or of its `baseline`, as mean ± standard deviation.

    A single trial gives only the mean, and a missing metric gives "".
    """
    values = (results.baselines[baseline] if baseline else results.metrics).get(metric)
    if values is None:
        return ""
    mean, std = compute_mean_and_std(values)
    mean_text = format_score(metric, mean)
    if sum(map(isfinite, values)) < 2:
        return mean_text
    return f"{mean_text.removesuffix('%')} ± {format_score(metric, std, reference=mean)}"


def format_range(metric: str, bounds: tuple[float, float] | None) -> str:
    """Format `bounds` as "low to high" with equal decimals, or as "n/a" if they are undefined."""
    if bounds is None or isnan(bounds[0]):
        return "n/a"
    low, high = (format_score(metric, bound, reference=max(map(abs, bounds))) for bound in bounds)
    return high if low == high else f"{low.removesuffix('%')} to {high}"


def format_fit_seconds(results: Results) -> str:
    return f"{results.fit_seconds:.{3 if results.fit_seconds < 0.1 else 2}f}"


def describe_sample(sample_count: int, total_count: int, noun: str) -> str:
    """Return a phrase for `sample_count` of `total_count` items; `noun` is plural."""
    if sample_count < total_count:
        return f"a sample of {sample_count:,} of the {total_count:,} {noun}"
    return f"all {sample_count:,} {noun}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
