"""The contract that all three clustering modules satisfy."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.testing import assert_close

from swarmfit.cluster import KMeans, assign_labels
from swarmfit.errors import InputError, SwarmfitWarning


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batched_trials_equal_separate_trials(method, init, dtype, blobs, device):
    x = torch.tensor(blobs[:300], dtype=dtype, device=device)
    batched = method(7, n_trials=5, init=init, seed=3).fit(x)
    for first_trial, trial_count in (0, 1), (2, 3):
        separate = method(7, n_trials=trial_count, init=init, seed=3, first_trial=first_trial).fit(
            x
        )
        assert_close(
            separate.centers,
            batched.centers[first_trial : first_trial + trial_count],
            atol=2e-3,
            rtol=0,
        )
    assert batched.centers.dtype == batched.objective.dtype == dtype
    assert not torch.allclose(batched.centers[0], batched.centers[1])


def test_result_depends_only_on_seed(method, blobs):
    rng_state = torch.get_rng_state()
    first, repeated, reseeded = (method(4, seed=seed).fit(blobs).centers for seed in (0, 0, 1))
    assert torch.equal(first, repeated) and not torch.equal(first, reseeded)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_state_dict_restores_predictions(method, blobs):
    fitted, file = method(4, n_trials=2).fit(blobs), io.BytesIO()
    torch.save(fitted.state_dict(), file)
    restored = method(4)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(restored.state_dict(), fitted.state_dict(), atol=0, rtol=0, equal_nan=False)
    assert torch.equal(copy.deepcopy(restored)(blobs), fitted.predict(blobs))
    fitted.centers += 1  # Buffers are ordinary tensors.


def test_predict_and_distances_default_to_best_trial(method, blobs):
    fitted = method(9, n_trials=4, init="random").fit(blobs[:500])
    for trial, expected_trial in (None, fitted.objective.argmin()), (2, 2):
        distances = cdist(blobs[500:], fitted.centers[expected_trial])
        np.testing.assert_allclose(fitted.distances(blobs[500:], trial), distances)
        np.testing.assert_array_equal(fitted.predict(blobs[500:], trial), distances.argmin(1))
    assert fitted.predict(blobs[:0]).shape == (0,)


@pytest.mark.filterwarnings("error")
def test_centers_are_independent_of_input_array_type(blobs):
    rounded = np.round(blobs * 3)
    read_only = rounded.copy()
    read_only.flags.writeable = False
    arrays = [
        read_only,
        rounded.astype(np.int16),
        rounded.astype(">f8"),
        np.asfortranarray(rounded),
        rounded[::-1].copy()[::-1],
        rounded.tolist(),
        torch.tensor(rounded, requires_grad=True),
        torch.tensor(rounded).long(),
    ]
    expected = KMeans(4).fit(rounded).centers
    for x in arrays:
        assert torch.equal(KMeans(4).fit(x).centers, expected)
    np.testing.assert_array_equal(rounded, read_only)


def test_result_is_independent_of_autocast(method, blobs):
    x = torch.tensor(blobs).float()
    expected = method(4).fit(x)
    with torch.autocast("cpu"):
        actual = method(4).fit(x)
        labels = actual.predict(x)
    assert torch.equal(actual.centers, expected.centers) and torch.equal(
        labels, expected.predict(x)
    )


def test_on_iteration_reports_all_trials(method, blobs):
    calls = []
    settings = {"n_trials": 3, "tol": 1e-12, "init": "random"}
    fitted = method(5, **settings).fit(blobs + 50, on_iteration=lambda *state: calls.append(state))
    iterations, centers, objective = zip(*calls, strict=True)
    assert iterations[: fitted.iterations.max()] == tuple(range(1, fitted.iterations.max() + 1))
    assert (torch.stack(objective).diff(dim=0) < 1e-6).all()
    assert_close(objective[-1], fitted.objective)
    for trial, iteration_count in enumerate(fitted.iterations):
        assert all(
            torch.equal(snapshot[trial], fitted.centers[trial])
            for snapshot in centers[iteration_count - 1 :]
        )
    assert torch.equal(method(5, **settings).fit(blobs + 50).centers, fitted.centers)


def test_one_feature_and_one_cluster(method):
    assert method(2).fit([[0], [0], [8], [8]]).centers.flatten().sort().values.tolist() == [0, 8]
    single_cluster = method(1).fit([[1.0, 0], [3, 4]])
    assert single_cluster.centers.tolist() == [
        [[2, 2]]
    ] and single_cluster.objective.item() == pytest.approx(10)


def test_zero_weight_rows_are_ignored(method):
    fitted = method(2, n_trials=8).fit([[0.0], [4], [500]], sample_weight=[1, 1, 0])
    assert fitted.centers.flatten(1).sort().values.tolist() == [[0, 4]] * 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [[1, 1, 1, 2, 2], [0.1, 0.1, 0.1, 0.7, 0.7]])
def test_too_few_distinct_rows_warn_and_converge(method, values, dtype):
    with pytest.warns(SwarmfitWarning, match="only 2 distinct rows"):
        fitted = method(3).fit(np.array(values, dtype)[:, None])
    assert fitted.objective.item() < 1e-14 and fitted.iterations.item() <= 2
    assert fitted.centers.isfinite().all()


def test_float32_labels_are_exact_with_large_offset(method):
    x = np.array([[100000.1], [100000.9]], np.float32)
    centers = torch.tensor([[100000.0], [100001.0]])
    assert assign_labels(torch.tensor(x), centers[None]).tolist() == [[0, 1]]
    assert method(2, init=centers).fit(x).predict(x).tolist() == [0, 1]


@pytest.mark.parametrize("distant_row_count", [300, 6])
def test_float32_resolves_clusters_within_distant_groups(method, distant_row_count):
    sizes, offsets = [300, 300, distant_row_count, distant_row_count], [0, 4, 100000, 100004]
    noise = np.random.default_rng(0).normal(0, 0.1, (sum(sizes), 2))
    x = (np.repeat(offsets, sizes)[:, None] + noise).astype(np.float32)
    fitted = method(4, n_trials=3).fit(x)
    assert sorted(fitted.predict(x).bincount().tolist()) == sorted(sizes)
    assert fitted.objective.min().item() == pytest.approx((noise**2).sum(), rel=0.02)


@given(st.integers(-(10**6), 10**6), st.integers(-70, 70))
def test_labels_are_invariant_to_shift_and_scale(blobs, shift, exponent):
    x = np.round(blobs[:200] * 4).astype(np.float32) / 4
    transformed = (x + shift) * np.float32(2.0**exponent)
    labels = [KMeans(4, init=data[:4], tol=0).fit(data).predict(data) for data in (x, transformed)]
    # Far from zero the centres themselves are rounded, which can relabel a boundary row.
    assert (labels[0] != labels[1]).sum() <= (abs(shift) > 10**4) * 2


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [
        ([[1.0]], None, "n_clusters=2 is more than the 1 rows"),
        (torch.tensor([[1], [torch.nan], [2]]), None, "NaN or infinite"),
        (torch.tensor([[1], [torch.inf], [2]]), None, "NaN or infinite"),
        ([[1e200], [0], [-1e200]], None, "too large"),
        ([1, 2, 3], None, "reshape"),
        ([["a"], ["b"]], None, "numbers"),
        ([[1j], [2j]], None, "real numbers"),
        ([[1], [2]], [1, -1], "sample_weight"),
        ([[1], [2]], [1, 1, 1], "sample_weight"),
        ([[1], [2]], [1, 0], "1 rows of positive weight"),
    ],
)
def test_invalid_data_is_rejected(method, x, weight, message):
    with pytest.raises(InputError, match=message):
        method(2).fit(x, weight)


def test_invalid_arguments_are_rejected(method, blobs):
    for arguments in {"n_clusters": 0}, {"n_trials": 1.5}, {"init": "kmeans++"}, {"tol": -1}:
        with pytest.raises(InputError, match=next(iter(arguments))):
            method(**arguments)
    with pytest.raises(InputError, match=r"init must have shape \(3, 5\)"):
        method(3, init=blobs[:2]).fit(blobs)
    with pytest.raises(InputError, match="not fitted"):
        method(3).predict(blobs)
    fitted = method(3).fit(blobs)
    with pytest.raises(InputError, match="2 features; expected 5"):
        fitted.predict(blobs[:, :2])
    with pytest.raises(InputError, match="trial must be from 0 to 0"):
        fitted.predict(blobs, trial=1)
    with pytest.raises(InputError, match="NaN"):
        fitted.predict(blobs * np.nan)


def test_history_equals_callback_arguments(method, lloyd_execution_path, blobs):
    settings, calls = {"n_trials": 3, "init": "random", "max_iter": 9, "tol": 1e-3}, []
    observed = method(5, **settings).fit(blobs, on_iteration=lambda *state: calls.append(state))
    iterations, centers, objective = (
        method(5, **settings).fit(blobs, record_iterations=[1, 3]).history
    )
    assert iterations.tolist() == [
        iteration for iteration in (0, 1, 3, 9) if iteration <= observed.iterations.max()
    ]
    for slot, iteration in enumerate(iterations.tolist()[1:], 1):
        _, expected_centers, expected_objective = calls[iteration - 1]
        is_reached = observed.iterations >= iteration
        torch.testing.assert_close(centers[:, slot], expected_centers)
        torch.testing.assert_close(
            objective[:, slot], expected_objective.where(is_reached, observed.objective)
        )


@pytest.mark.parametrize(
    ("saved_metric", "initial_metric"), [("cosine", "euclidean"), ("euclidean", "cosine")]
)
def test_state_dict_restores_metric(method, blobs, saved_metric, initial_metric):
    fitted, restored = (
        method(3, max_iter=3, metric=saved_metric).fit(blobs),
        method(3, metric=initial_metric),
    )
    restored.load_state_dict(fitted.state_dict())
    assert restored.distances(blobs).equal(fitted.distances(blobs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_module_predicts(method, blobs, dtype):
    fitted, x = method(3, max_iter=3).fit(blobs).to(dtype), torch.tensor(blobs).to(dtype)
    expected = torch.cdist(x.double(), fitted.centers[0].double())
    assert fitted.predict(x).equal(expected.argmin(1))
    assert assign_labels(x, fitted.centers)[0].equal(expected.argmin(1))
    torch.testing.assert_close(fitted.distances(x), expected.float())
