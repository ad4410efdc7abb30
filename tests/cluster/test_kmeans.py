import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.datasets import make_blobs

from swarmfit.backends.cluster_sums import WEIGHT
from swarmfit.cluster import KMeans, assign_labels, kmeans
from swarmfit.cluster.coreset import sample_coreset
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.errors import SwarmfitWarning


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("feature_count", "k", "tol"), [(2, 12, 0), (20, 9, 1e-4), (5, 3, 1e-2)])
def test_matches_scikit_learn(lloyd_execution_path, device, feature_count, k, tol, is_weighted):
    x = make_blobs(1500, feature_count, centers=5, cluster_std=3, random_state=1)[0]
    weight = np.random.default_rng(0).uniform(0.5, 4, len(x)) if is_weighted else None
    tol = 0 if is_weighted else tol  # swarmfit scales tol by the weighted variance.
    expected = cluster.KMeans(k, init=x[:k], tol=tol).fit(x, sample_weight=weight)
    actual = KMeans(k, init=x[:k], tol=tol).fit(torch.tensor(x, device=device), weight).cpu()
    np.testing.assert_allclose(actual.centers[0], expected.cluster_centers_, atol=1e-10)
    np.testing.assert_array_equal(actual.predict(x), expected.labels_)
    assert actual.objective.item() == pytest.approx(expected.inertia_, rel=1e-10)
    assert actual.iterations.item() == expected.n_iter_


def test_matches_scikit_learn_on_large_float32_dataset():
    x = make_blobs(120000, 12, centers=40, cluster_std=3, random_state=0)[0].astype(np.float32)
    expected = cluster.KMeans(40, init=x[:40].astype(float), max_iter=8).fit(x.astype(float))
    actual = KMeans(40, init=x[:40], max_iter=8).fit(x)
    assert actual.objective.item() == pytest.approx(expected.inertia_, rel=1e-5)
    assert (actual.predict(x).numpy() != expected.labels_).mean() < 1e-3


def test_empty_cluster_relocation_matches_scikit_learn(lloyd_execution_path, blobs):
    initial_centers = np.concatenate([blobs[:3], [[900] * 5]])
    expected = cluster.KMeans(4, init=initial_centers).fit(blobs)
    np.testing.assert_allclose(
        KMeans(4, init=initial_centers).fit(blobs).centers[0], expected.cluster_centers_
    )


@pytest.mark.parametrize("weight", [None, [0.1, 0.2, 0.7]])
def test_empty_cluster_is_relocated_to_row(lloyd_execution_path, weight):
    fitted = KMeans(2, init=[[11], [999]]).fit([[10], [11], [12]], weight)
    assert round(fitted.centers[0, 1].item(), 9) in (10, 12)
    assert 10 < fitted.centers[0, 0] < 12


def test_labels_and_objective_match_returned_centers(lloyd_execution_path):
    x = [[0], [0], [9]]
    fitted = KMeans(2, init=[[3], [99]], max_iter=1).fit(x)
    assert fitted.centers.flatten().tolist() == [0, 9]
    assert fitted.predict(x).tolist() == [0, 0, 1] and fitted.objective.item() == 0


@pytest.mark.parametrize(("dtype", "rel"), [(np.float32, 2e-3), (np.float64, 1e-9)])
def test_small_objective_is_not_lost_to_cancellation(lloyd_execution_path, dtype, rel):
    x = np.array([[-2], [-2.0002], [2], [2.0002]], dtype)
    assert KMeans(2).fit(x).objective.item() == pytest.approx(4e-8, rel=rel)


@given(
    st.integers(0, 999), st.integers(1, 40), st.integers(1, 4), st.integers(1, 12), st.booleans()
)
@pytest.mark.filterwarnings("ignore:x has only")
def test_converged_trial_is_fixed_point(seed, row_count, feature_count, k, has_ties):
    x = np.random.default_rng(seed).normal(size=(row_count, feature_count))
    x = x.round() if has_ties else x
    fitted = KMeans(min(k, row_count), n_trials=3, init="random", tol=0, seed=seed).fit(x)
    trial_labels = assign_labels(torch.tensor(x), fitted.centers).numpy()
    assert fitted.iterations.max() < 50
    for centers, labels, sse in zip(fitted.centers, trial_labels, fitted.objective, strict=True):
        assert sse.item() == pytest.approx(cdist(x, centers, "sqeuclidean").min(1).sum())
        assert len(set(labels)) == min(k, len(np.unique(x + 0, axis=0)))
        for label in set(labels) if not has_ties else ():
            np.testing.assert_allclose(centers[label], x[labels == label].mean(0))


@pytest.mark.parametrize("seed", range(4))
def test_weighted_duplicate_rows_converge_in_one_iteration(lloyd_execution_path, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(4, 3)).astype(np.float32).repeat(20, 0)
    with pytest.warns(SwarmfitWarning, match="only 4 distinct rows"):
        fitted = KMeans(6).fit(x, generator.uniform(size=len(x)))
    assert fitted.iterations.item() == 1 and fitted.objective.item() < 1e-11


def test_sequential_trial_groups_equal_one_batch(lloyd_execution_path, blobs, monkeypatch):
    expected = KMeans(8, n_trials=5).fit(blobs)
    monkeypatch.setattr(kmeans, "MAX_LABEL_COUNT", 2000)
    torch.testing.assert_close(KMeans(8, n_trials=5).fit(blobs).state_dict(), expected.state_dict())


def test_initial_objective_matches_scikit_learn():
    x = make_blobs(600, 2, centers=20, cluster_std=0.3, random_state=0)[0]
    actual = KMeans(20, n_trials=60, max_iter=1).fit(x).objective.mean()
    expected = [
        cluster.KMeans(20, max_iter=1, random_state=seed).fit(x).inertia_ for seed in range(60)
    ]
    assert actual.item() == pytest.approx(np.mean(expected), rel=0.06)


def test_coreset_initialization_selects_outliers():
    x = np.random.default_rng(0).normal(size=(200000, 2)).astype(np.float32)
    x[[5, 70000, 150000]] += 1000
    fitted = KMeans(3, n_trials=4, max_iter=1).fit(x)
    assert (fitted.centers.amax((1, 2)) > 990).all()


def test_coreset_approximates_dataset_moments():
    generator = np.random.default_rng(0)
    x, weight = (torch.tensor(generator.lognormal(size=shape)) for shape in [(50000, 3), 50000])
    dataset = ClusterDataset.from_tensor(x, weight, 4)
    coreset = sample_coreset(dataset, 5000, seed=0)
    assert 2500 < coreset.total_row_count < 5300
    actual = coreset.points.get_augmented_rows().sum(0).numpy()
    expected = dataset.points.get_augmented_rows().sum(0).numpy()
    assert actual[WEIGHT:] / expected[WEIGHT:] == pytest.approx([1, 1], rel=0.1)
    assert actual[:WEIGHT] / actual[WEIGHT] == pytest.approx(expected[:WEIGHT] / 50000, abs=0.1)
