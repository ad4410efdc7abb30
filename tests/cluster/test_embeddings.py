"""Cosine distance, and gradients through a fitted module."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from torch.autograd import gradcheck

from swarmfit import FuzzyCMeans, InputError, KMeans, sklearn


@pytest.fixture
def embeddings():
    """Four directions, each with rows of very different norms."""
    generator, y = np.random.default_rng(0), np.arange(400) % 4
    x = generator.normal(size=(4, 9))[y] + generator.normal(0, 0.2, (400, 9))
    return x * generator.lognormal(0, 2, (400, 1)), y


def test_cosine_clusters_are_independent_of_row_norms(method, embeddings):
    x, y = embeddings
    fitted = method(4, n_trials=3, metric="cosine").fit(x)
    assert adjusted_rand_score(y, fitted.predict(x)) == 1
    assert adjusted_rand_score(y, method(4, n_trials=3).fit(x).predict(x)) < 0.5
    centers = fitted.centers[fitted.best_trial]
    np.testing.assert_allclose(centers.norm(dim=1), 1)
    np.testing.assert_allclose(fitted.distances(x), cdist(x, centers, "cosine"), atol=1e-12)
    assert fitted.distances(np.zeros((1, 9))).tolist() == [[1] * 4]


def test_cosine_matches_closed_form_solution():
    fitted = KMeans(1, metric="cosine").fit([[3.0, 0], [0, 500]])
    assert fitted.centers.flatten().tolist() == pytest.approx([0.5**0.5] * 2)
    assert fitted.objective.item() == pytest.approx(2 - 2**0.5)


def test_fuzzy_objective_uses_cosine_distances(embeddings):
    fitted = FuzzyCMeans(4, m=1.7, metric="cosine").fit(embeddings[0])
    terms = fitted.memberships(embeddings[0]) ** 1.7 * fitted.distances(embeddings[0])
    assert fitted.objective.item() == pytest.approx(terms.sum().item())


def test_zero_rows_unknown_metric_and_masked_values_are_rejected(method):
    with pytest.raises(InputError, match="got 1 all-zero rows"):
        method(2, metric="cosine").fit([[1, 0], [0, 0], [0, 1]])
    with pytest.raises(InputError, match="metric must be"):
        method(2, metric="manhattan")
    masked = np.ma.masked_equal([[1.0], [2], [-9999]], -9999)
    for module in method(2), getattr(sklearn, method.__name__)(2):
        with pytest.raises(InputError, match="masked"):
            module.fit(masked)


def test_estimators_accept_cosine_and_auto_n_init(method, embeddings):
    x, y = embeddings
    estimator_class = getattr(sklearn, method.__name__)
    fitted = estimator_class(4, init="random", n_init="auto", metric="cosine", random_state=0).fit(
        x
    )
    assert len(fitted.module_.centers) == 10 and adjusted_rand_score(y, fitted.labels_) == 1
    assert fitted.score(x) == pytest.approx(-fitted.transform(x).min(1).sum())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_distances_and_memberships_are_differentiable(embeddings, metric):
    fitted = FuzzyCMeans(3, m=1.7, metric=metric).fit(embeddings[0])
    x = torch.tensor(embeddings[0][:5], requires_grad=True)
    assert gradcheck(fitted.distances, x) and gradcheck(fitted.memberships, x)
    coincident_rows = fitted.centers[0].clone().requires_grad_()
    (
        fitted.distances(coincident_rows).sum() + fitted.memberships(coincident_rows).square().sum()
    ).backward()
    assert coincident_rows.grad.isfinite().all()
