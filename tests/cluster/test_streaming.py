"""`partial_fit`, and `fit` on batches, mapped files and half-precision rows."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from sklearn.cluster import MiniBatchKMeans
from sklearn.datasets import make_blobs
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from swarmfit import FuzzyCMeans, InputError, KMeans, PSOKMeans, sklearn
from swarmfit.cluster import streams

METHODS = [KMeans, FuzzyCMeans, PSOKMeans]


@pytest.fixture
def blobs():
    x, y = make_blobs(12_000, 6, centers=10, cluster_std=1.2, random_state=0)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ELEMENTS", 10_000)
    monkeypatch.setattr(streams, "MAX_CONVERTED_ELEMENTS", 20_000)


def compute_sse(x, centers):
    return float(torch.cdist(x.double(), torch.as_tensor(centers).double()).amin(1).square().sum())


def fit_in_batches(model, x, batch_size=500):
    for batch in x.split(batch_size):
        model.partial_fit(batch)
    return model


def test_partial_fit_matches_hand_computed_means():
    model = KMeans(2, init=[[0.0], [10.0]]).partial_fit([[0.0], [2.0], [10.0]])
    assert model.centers.flatten().tolist() == [1, 10] and model.objective.item() == 2
    # A new weight of 6 discounts the earlier weight of 2 by a factor of (2 / 8) ** 0.5.
    model.partial_fit([[1.35], [50.0]], sample_weight=[6, 0])
    assert model.centers.flatten().tolist() == pytest.approx([(1 + 6 * 1.35) / 7, 10])
    assert model.cluster_weights.tolist() == [[7, 1]] and model.iterations.item() == 2


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_one_pass_is_near_a_full_fit_in_any_order(blobs, method, is_sorted, device):
    x, y = blobs
    model = fit_in_batches(method(10), (x[y.argsort()] if is_sorted else x).to(device))
    expected = PSOKMeans(10).fit(x).objective.item()
    assert compute_sse(x, model.centers[0].cpu()) < 1.02 * expected


def test_one_pass_is_no_worse_than_mini_batch_k_means(blobs):
    peer = fit_in_batches(MiniBatchKMeans(25, random_state=0), blobs[0])
    model = fit_in_batches(KMeans(25), blobs[0])
    assert compute_sse(blobs[0], model.centers[0]) < compute_sse(blobs[0], peer.cluster_centers_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("method", METHODS)
def test_partial_fit_resumes_exactly_and_keeps_trials_independent(blobs, method, metric):
    x = blobs[0][:3000].double()
    expected = fit_in_batches(method(4, 3, metric=metric), x)
    model = method(4, 3)
    model.load_state_dict(fit_in_batches(method(4, 3, metric=metric), x[:1000]).state_dict())
    assert_close(
        fit_in_batches(model, x[1000:]).state_dict(), expected.state_dict(), rtol=0, atol=0
    )
    last_trial = fit_in_batches(method(4, first_trial=2, metric=metric), x)
    assert_close(last_trial.centers[0], expected.centers[2])


def test_partial_fit_continues_a_fit(blobs):
    model = KMeans(10).fit(blobs[0])
    expected = model.centers.clone()
    assert_close(model.partial_fit(blobs[0][:20]).centers, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("batch", [[[np.nan] * 6], [[np.inf] * 6], [[0.0] * 5]])
def test_invalid_batch_raises_and_changes_nothing(blobs, batch):
    model = KMeans(3).partial_fit(blobs[0])
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(InputError, match=r"NaN or infinite|5 features; expected 6"):
        model.partial_fit(np.float32(batch))
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("method", [KMeans, FuzzyCMeans])
def test_data_loader_gives_the_fit_of_the_whole_table(blobs, method, metric):
    x, y = blobs
    settings = {"init": x[:10], "metric": metric, "max_iter": 6, "tol": 0}
    settings |= {"m": 2} if method is FuzzyCMeans else {}
    expected = method(10, **settings).fit(x)
    actual = method(10, **settings).fit(DataLoader(TensorDataset(x, y), 3000))
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("container", [list, iter])
def test_batches_and_iterators_are_fitted(blobs, method, container):
    x = blobs[0]
    model = method(10).fit(container([batch.numpy() for batch in x.split(7)]))
    assert compute_sse(x, model.centers[0]) < 1.02 * PSOKMeans(10).fit(x).objective.item()


def test_invalid_streams_raise(blobs):
    with pytest.raises(InputError, match="more than the 0 rows"):
        KMeans(2).fit(iter([]))
    with pytest.raises(InputError, match="Every batch must have 6 features; got 2"):
        KMeans(2).fit([blobs[0][:9], blobs[0][:9, :2]])
    with pytest.raises(InputError, match="sample_weight must be None"):
        KMeans(2).fit([blobs[0]], np.ones(12_000))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int16"])
def test_mapped_file_is_not_copied_and_gives_the_same_fit(small_blocks, dtype, metric):
    x = (9 * make_blobs(100_000, 20, centers=4, random_state=0)[0]).astype(dtype)
    np.save("rows.npy", x)
    mapped, settings = np.load("rows.npy", mmap_mode="r"), {"init": x[:4], "metric": metric}
    expected = sklearn.KMeans(4, **settings).fit(x.astype(np.float32))
    sklearn.KMeans(4, **settings).fit(mapped)  # This compiles the kernels.
    tracemalloc.start()
    with warnings.catch_warnings(action="error"):
        actual = sklearn.KMeans(4, **settings).fit(mapped)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.5 * 4 * x.size
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-4)
    assert (actual.labels_ != expected.labels_).mean() < 0.01


def test_half_precision_tensor_is_read_in_blocks_with_its_weights(small_blocks, blobs, device):
    x, weight = blobs[0].to(device, torch.bfloat16), (blobs[1] % 3).to(device)
    settings = {"init": x[:5].float(), "max_iter": 5}
    expected = KMeans(5, **settings).fit(x.float(), weight)
    actual = KMeans(5, **settings).fit(x, weight)
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-3)
    assert_close(actual.distances(x), actual.distances(x.float()))


@pytest.mark.parametrize("method", [sklearn.KMeans, sklearn.FuzzyCMeans, sklearn.PSOKMeans])
def test_estimators_take_batches(blobs, method):
    x = blobs[0]
    expected = PSOKMeans(10).fit(x).objective.item()
    for model in fit_in_batches(method(10, random_state=0), x), method(10).fit(x.split(999)):
        assert model.n_features_in_ == 6 and -model.score(x.numpy()) < 1.02 * expected
