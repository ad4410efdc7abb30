import re

import numpy as np
import pytest
import skfuzzy
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score

from swarmfit.cluster import FuzzyCMeans
from swarmfit.errors import InputError, SwarmfitWarning


def create_fitted_module(centers, m):
    module = FuzzyCMeans(len(centers))
    state = {"centers": [centers], "objective": [0.0], "iterations": [0], "fuzzifier": m}
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return module


@pytest.fixture
def sonar(read_imputed):
    x, _ = read_imputed("sonar")
    return (x - x.mean(0)) / x.std(0)


@pytest.mark.parametrize("m", [1.3, 2, 3])
def test_matches_scikit_fuzzy(blobs, device, m):
    initial_centers = blobs[:4] + 0.5
    initial_memberships = skfuzzy.cmeans_predict(blobs.T, initial_centers, m, 0, 1)[0]
    centers, u, _, distances, *_ = skfuzzy.cmeans(blobs.T, 4, m, 0, 10, init=initial_memberships)
    x = torch.tensor(blobs, device=device)
    fitted = FuzzyCMeans(4, init=initial_centers, m=m, max_iter=10, tol=0).fit(x).cpu()
    np.testing.assert_allclose(fitted.centers[0], centers, atol=1e-9)
    np.testing.assert_allclose(fitted.memberships(blobs), u.T, atol=1e-9)
    np.testing.assert_array_equal(fitted.predict(blobs), u.argmax(0))
    assert fitted.objective.item() == pytest.approx((u**m * distances**2).sum())
    assert fitted.fuzzifier.item() == m


def test_integer_weights_equal_repeated_rows(blobs):
    counts = np.random.default_rng(0).integers(4, size=len(blobs))
    weighted = FuzzyCMeans(3, init=blobs[:3], m=1.7).fit(blobs, counts)
    repeated = FuzzyCMeans(3, init=blobs[:3], m=1.7).fit(blobs.repeat(counts, 0))
    torch.testing.assert_close(weighted.state_dict(), repeated.state_dict())


@pytest.mark.parametrize("m", [1.1, 2.0, 30.0])
def test_row_equal_to_center_has_full_membership(m):
    x = [[0.0], [0], [5]]
    assert FuzzyCMeans(2, init=[[0], [5]], m=m).fit(x).memberships(x).tolist() == [
        [1, 0],
        [1, 0],
        [0, 1],
    ]
    tied = create_fitted_module([[0.0], [0], [5]], m)
    assert tied.memberships(x).tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]]


def test_m_near_one_gives_nearly_hard_memberships():
    u = create_fitted_module([[50.0], [-60]], 1.01).memberships(torch.zeros(1, 1))
    assert u[0].tolist() == pytest.approx([1, (50 / 60) ** 200], rel=1e-3, abs=0)


def test_center_is_finite_when_weights_underflow():
    fitted = FuzzyCMeans(3, init=[[0], [10], [999]], m=1.001).fit([[-1], [1], [9], [11]])
    assert fitted.centers.isfinite().all() and fitted.objective.item() <= 4.001


@pytest.mark.parametrize("m", [1, 0.5, "two", float("inf")])
def test_m_must_be_above_one(m):
    with pytest.raises(InputError, match=r"m must be .* > 1"):
        FuzzyCMeans(2, m=m)


def test_auto_m_is_two_without_collapse(read_imputed):
    assert FuzzyCMeans(3).fit(read_imputed("iris")[0]).fuzzifier.item() == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cluster_count", [2, 8])
def test_auto_m_prevents_collapse_on_sonar(sonar, cluster_count):
    fitted = FuzzyCMeans(cluster_count, n_trials=4).fit(sonar)
    assert 1 < fitted.fuzzifier < 1.64
    assert min(torch.pdist(centers).min() for centers in fitted.centers) > 1


@pytest.mark.filterwarnings("error")
def test_defaults_recover_high_dimensional_clusters():
    x, y = load_digits(return_X_y=True)
    assert adjusted_rand_score(y, FuzzyCMeans(10).fit(x).predict(x)) > 0.55
    x, y = make_blobs(1200, 50, centers=12, cluster_std=6, random_state=0)
    fitted = FuzzyCMeans(12, n_trials=6).fit(x)
    assert all(adjusted_rand_score(y, fitted.predict(x, trial)) > 0.97 for trial in range(6))


def test_collapse_warning_suggests_valid_m(sonar, recwarn):
    with pytest.warns(SwarmfitWarning, match="m=2 centres collapsed") as caught:
        FuzzyCMeans(2, m=2).fit(sonar)
    suggested_m = float(re.search(r"Use m=([\d.]+)", str(caught[0].message))[1])
    assert torch.pdist(FuzzyCMeans(2, m=suggested_m).fit(sonar).centers[0]) > 1
    assert not recwarn
