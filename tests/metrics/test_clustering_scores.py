import numpy as np
import pytest
import skfuzzy
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist, pdist
from sklearn import metrics
from sklearn.datasets import make_blobs

from swarmfit.metrics import clustering
from swarmfit.metrics.clustering import (
    clustering_scores,
    compute_contingency_tables,
    find_best_matching,
)


def test_scores_match_closed_form_values():
    x = torch.tensor([[0.0], [1], [3], [10], [14]])
    scores = clustering_scores(x, torch.tensor([[[1.0], [12]]]), torch.tensor([1, 1, 0, 0, -1]))
    expected = {
        "accuracy": 3 / 4,
        "f1_micro": 3 / 4,
        "f1_macro": (4 / 5 + 2 / 3) / 2,
        "sse": 13,
        "intra_cluster_distance": 7,
        "quantization_error": (1 + 2) / 2,
        "inter_cluster_distance": 11,
        "min_center_distance": 11,
        "mean_squared_distance": 13 / 5,
        "mean_cluster_squared_distance": (5 / 3 + 4) / 2,
    }
    assert {name: scores[name].item() for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("k", [3, 7])
def test_scores_match_scikit_learn_and_scikit_fuzzy(device, k, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_LABEL_COUNT", 1000)
    x, y = make_blobs(500, 4, centers=5, cluster_std=3, random_state=2)
    centers = x[: 3 * k].reshape(3, k, 4) + 0.1
    centers[2, 1] = 999  # an empty cluster
    scores = clustering_scores(
        *(torch.tensor(array, device=device) for array in (x, centers, y)), 1.7
    )
    for trial, trial_centers in enumerate(centers):
        distances = cdist(x, trial_centers)
        cluster_labels, u = (
            distances.argmin(1),
            skfuzzy.cmeans_predict(x.T, trial_centers, 1.7, 0, 1)[0],
        )
        table = metrics.confusion_matrix(cluster_labels, y, labels=range(max(k, 5)))
        matched_classes = linear_sum_assignment(table, maximize=True)[1][cluster_labels]
        expected = {
            "accuracy": metrics.accuracy_score(y, matched_classes),
            "f1_macro": metrics.f1_score(y, matched_classes, labels=range(5), average="macro"),
            "adjusted_rand": metrics.adjusted_rand_score(y, cluster_labels),
            "nmi": metrics.normalized_mutual_info_score(y, cluster_labels),
            "silhouette": metrics.silhouette_score(x, cluster_labels),
            "davies_bouldin": metrics.davies_bouldin_score(x, cluster_labels),
            "calinski_harabasz": metrics.calinski_harabasz_score(x, cluster_labels),
            "inter_cluster_distance": pdist(trial_centers).sum(),
            "partition_coefficient": (u**2).sum(0).mean(),
            "partition_entropy": -(u * np.log(u)).sum(0).mean(),
            "xie_beni": (u.T**1.7 * distances**2).sum(1).mean() / pdist(trial_centers).min() ** 2,
        }
        assert {name: scores[name][trial].item() for name in expected} == pytest.approx(expected)


def test_separation_scores_are_nan_for_one_cluster():
    scores = clustering_scores(torch.eye(4), torch.zeros(1, 1, 4), torch.tensor([0, 0, 0, 1]), 2)
    assert {name for name, value in scores.items() if value.isnan()} == {
        "inter_cluster_distance",
        "min_center_distance",
        "silhouette",
        "davies_bouldin",
        "calinski_harabasz",
        "xie_beni",
    }
    assert [scores[name].item() for name in ("accuracy", "nmi", "adjusted_rand")] == [0.75, 0, 0]


@pytest.mark.parametrize("labels", [None, torch.full((4,), -1)])
def test_external_scores_are_omitted_without_labels(labels):
    scores = clustering_scores(torch.eye(4), torch.eye(4)[None, :2], labels)
    assert "silhouette" in scores and not {"accuracy", "nmi", "xie_beni"} & set(scores)


def test_contingency_tables_and_best_matching():
    cluster_labels = torch.tensor([[0, 0, 1, 2, 2, 2], [1, 1, 0, 0, 0, 2]])
    tables = compute_contingency_tables(cluster_labels, torch.tensor([1, 1, 0, 0, 0, -1]), 3, 2)
    assert tables.tolist() == [[[0, 2], [1, 0], [2, 0]], [[3, 0], [0, 2], [0, 0]]]
    assert find_best_matching(tables).tolist() == [[1, -1, 0], [0, 1, -1]]


def test_large_dataset_samples_silhouette_and_does_not_overflow():
    x, y = make_blobs(400000, 2, centers=[[0, 0], [3, 0]], random_state=0)
    cluster_labels = x[:, 0] > 1.5
    centers = torch.tensor([[[0.0, 0], [3, 0]]])
    scores = clustering_scores(torch.tensor(x).float(), centers, torch.tensor(y))
    assert scores["adjusted_rand"].item() == pytest.approx(
        metrics.adjusted_rand_score(y, cluster_labels)
    )
    expected = metrics.silhouette_score(x[:4000], cluster_labels[:4000])
    assert scores["silhouette"].item() == pytest.approx(expected, abs=0.015)
