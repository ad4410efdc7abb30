import numpy as np
import pytest

from swarmfit.storage.results import Results


def save_synthetic_run(
    directory,
    method="fnn_pso",
    dataset="iris",
    *,
    score=0.9,
    trial_count=6,
    feature_count=4,
    classes=("setosa", "versicolor", "virginica"),
    cluster_count=3,
    row_count=90,
    edit_details=lambda details: None,
    **fields,
):
    """Write a run directory without training, and return its `Results`.

    Empty `classes` gives a regression or an unlabeled clustering. `edit_details` modifies the
    arrays in place before they are saved, and `fields` override those of `Results`.
    """
    rng = np.random.default_rng(round(score * 1000))
    class_count = len(classes)
    y_true = np.arange(row_count) % (class_count or cluster_count)
    class_counts = np.bincount(y_true, minlength=class_count)
    trial_scores = np.minimum(1, score + 0.02 * rng.standard_normal(trial_count)).tolist()
    loss_curves = 0.1 + np.exp(-np.arange(30) / 5) * rng.uniform(0.5, 1, (trial_count, 1))
    final_losses = loss_curves[:, -1].tolist()
    details = {"iteration": np.arange(30)}
    if method.startswith("fnn"):
        task, metric = ("classification", "accuracy") if classes else ("regression", "rmse")
        split = {"train": 105, "test": 45, "fixed": False, "scored_on": "test"}
        metrics = {metric: trial_scores, "gbest_loss": final_losses}
        details |= {"curve_gbest_loss": loss_curves, "truth": y_true, "predicted": np.sort(y_true)}
        details[f"curve_test_{metric}"] = 1.1 - loss_curves
    else:
        task, split = "clustering", {}
        metrics = {"silhouette": trial_scores, "objective": final_losses}
        centers = 3 * rng.standard_normal((cluster_count, feature_count))
        labels = np.arange(row_count) % cluster_count
        details |= {
            "curve_objective": loss_curves,
            "rows": centers[labels] + rng.standard_normal((row_count, feature_count)),
            "centers": np.stack([centers, centers]),
            "labels": np.stack([labels, labels]),
            "shown_trials": np.array([0, trial_count - 1]),
            "spread": np.ones(feature_count),
        }
        if classes:
            metrics["accuracy"] = trial_scores
            cluster_indices = np.arange(cluster_count)
            matching = np.where(cluster_indices < class_count, cluster_indices, -1)
            details |= {"curve_accuracy": 1.1 - loss_curves, "truth": y_true}
            details["matching"] = np.stack([matching, matching])
    if classes:
        details["confusion"] = trial_count * np.diag(class_counts)
    edit_details(details)
    default_fields = {
        "protocol": "default",
        "task": task,
        "trials": trial_count,
        "seed": 0,
        "rows": row_count,
        "features": feature_count,
        "fit_seconds": 1.5,
        "metrics": metrics,
        "digest": dataset.encode().hex(),
        "target": "species",
        "classes": list(classes),
        "class_counts": class_counts.tolist()[:class_count],
        "feature_names": [f"x{index}" for index in range(feature_count)],
        "split": split,
    }
    results = Results(dataset, method, **default_fields | fields)
    directory.mkdir(parents=True)
    results.save(directory, details)
    return results


@pytest.fixture
def make_run():
    return save_synthetic_run
