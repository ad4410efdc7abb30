"""Each backend's clustering operations equal those of torch in float64, within rounding."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.testing import assert_close

from swarmfit import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.backends import select_backend
from swarmfit.backends.numba import fuzzy as numba_fuzzy
from swarmfit.backends.numba import lloyd as numba_lloyd
from swarmfit.cluster import assign_labels
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.fuzzy_step import FuzzyStep
from swarmfit.cluster.initialization import INIT_METHODS, seed_centers
from swarmfit.cluster.lloyd import LloydStep
from swarmfit.cluster.local_search import merge_clusters, run_lloyd_steps
from swarmfit.cluster.solver import Monitor, fit_centers

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def make_table(target, generator, dtype):
    """Return overlapping clusters of an odd shape, their weights, and two trials' centres."""
    feature_count, cluster_count = (
        generator.choice([1, 2, 3, 7, 16, 19, 50]),
        generator.choice([1, 2, 3, 5, 17, 39]),
    )
    row_count = generator.integers(2 * cluster_count, 300 if target.is_interpreted else 2200)
    means = generator.normal(size=(cluster_count, feature_count)) * 3 + generator.choice([0, 300])
    x = means[np.arange(row_count) % cluster_count] + generator.normal(
        size=(row_count, feature_count)
    )
    weight = (
        torch.tensor(generator.uniform(0.1, 3, row_count)) if generator.random() < 0.5 else None
    )
    x = torch.tensor(x, dtype=dtype)
    return x, weight, x[: 2 * cluster_count].view(2, cluster_count, feature_count) + 0.125


def check_parity(target, compute_results, x, weight, centers):
    """Check that each result is within rounding of the reference, relative to its largest value."""
    actual = compute_results(*target.move_tensors(x, weight, centers))
    with target.use_reference():
        expected = compute_results(x.double(), weight, centers.double())
    tolerance = 1e-5 if x.dtype == torch.float32 else 1e-9
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        atol = tolerance * float(expected_tensor.nan_to_num().abs().max())
        assert_close(
            actual_tensor.cpu(),
            expected_tensor,
            rtol=0,
            atol=atol,
            check_dtype=False,
            equal_nan=True,
        )


def check_labels(target, x, centers, rtol=1e-5):
    labels = assign_labels(*target.move_tensors(x, centers)).cpu()
    for trial_centers, trial_labels in zip(centers, labels, strict=True):
        distances = cdist(x.double(), trial_centers.double())
        np.testing.assert_allclose(distances[range(len(x)), trial_labels], distances.min(1), rtol)
    return labels


@DTYPES
def test_single_passes(target, dtype):
    for generator in target.make_generators(30):
        table = x, _, centers = make_table(target, generator, dtype)
        labels = check_labels(target, x, centers)

        def compute_results(x, weight, centers, labels=labels):
            points, labels = (
                select_backend(x).prepare_points(x, weight, x[0].double()),
                labels.to(x.device),
            )
            return (
                *points.assign_labels(centers, squared_distances=True)[1:],
                points.compute_squared_distances(centers),
                *points.compute_cluster_sums().split([x.shape[1], 1, 1], 2),
                *points.compute_cluster_sums(labels, centers.shape[1]).split([x.shape[1], 1, 1], 2),
                *points.compute_distance_sums(centers, labels).unbind(2),
            )

        check_parity(target, compute_results, *table)


@pytest.mark.parametrize(
    ("feature_count", "cluster_count"), [(2, 300), (11, 130), (100, 70), (200, 260)]
)
def test_labels_are_nearest_in_unclustered_data(target, feature_count, cluster_count):
    """Many rows of Gaussian noise are almost equidistant from several centres."""
    generator = np.random.default_rng(0)
    x = torch.tensor(
        generator.normal(size=(20_000 if target.device.type == "cuda" else 400, feature_count))
    )
    centers = torch.tensor(generator.normal(size=(2, cluster_count, feature_count))) / 4
    check_labels(target, x.float(), centers.float(), rtol=1e-6)


@pytest.mark.parametrize("shard_cycles", [1, 3e6])
@pytest.mark.parametrize("spherical", [False, True])
def test_lloyd_and_local_search(target, shard_cycles, spherical, monkeypatch):
    """These use float64 rows, since one label that rounding changes would change later centres."""
    monkeypatch.setattr(numba_lloyd, "SHARD_CYCLES", shard_cycles)

    def compute_results(x, weight, centers):
        dataset = ClusterDataset.from_tensor(x, weight, 1, spherical=spherical and x.shape[1] > 2)
        initial_centers = (
            dataset.x[: centers.numel() // x.shape[1]].view_as(centers) - dataset.origin
        )
        sums, monitor = (
            run_lloyd_steps(dataset, initial_centers),
            Monitor(recorded_iterations=[1, 2, 4]),
        )
        *result, history = fit_centers(
            LloydStep(dataset, initial_centers), initial_centers, 6, dataset.resolution, monitor
        )
        return *result, *history, sums, merge_clusters(sums, len(sums[0]) // 2)

    for generator in target.make_generators(15):
        check_parity(target, compute_results, *make_table(target, generator, torch.float64))


def test_repeated_lloyd_steps_in_float32(target):
    for generator in target.make_generators(20):
        x, weight, centers = make_table(target, generator, torch.float32)
        points = select_backend(x).prepare_points(
            *target.move_tensors(x, weight, x[0].double()), 1e-9
        )
        step = points.prepare_lloyd(*centers.shape[:2])
        for _ in range(3):
            centers = centers + torch.tensor(generator.normal(size=centers.shape)).float() / 2
            shifted = centers.to(target.device) - points.origin
            sums, labels = step.compute_sums(shifted).cpu(), step.assign_labels(shifted).cpu()
            assert labels.long().equal(check_labels(target, x, centers))
            rows = points.get_augmented_rows().cpu()
            expected = torch.stack(
                [torch.zeros_like(sums[0]).index_add(0, index, rows) for index in labels]
            )
            assert_close(sums, expected, rtol=1e-9, atol=1e-8)


@DTYPES
@pytest.mark.parametrize("m", [1.1, 1.7, 2, 3.5])
def test_fuzzy_steps(target, dtype, m, monkeypatch):
    def compute_results(x, weight, centers):
        dataset = ClusterDataset.from_tensor(x, weight, 1)
        step, initial_centers = FuzzyStep(dataset, m), centers - dataset.origin
        sums, totals = step.local_step.compute_statistics(initial_centers, with_scores=True)
        result = fit_centers(step, initial_centers, 2, 0, Monitor(recorded_iterations=[1]))
        restored = result.centers + dataset.origin
        return (
            *sums.split([x.shape[1], 1, 1], 2),
            totals[:, 0],
            totals[:, 1:],
            restored,
            result.objective,
            result.history.objective,
        )

    for generator in target.make_generators(10):
        monkeypatch.setattr(numba_fuzzy, "SHARD_CYCLES", generator.choice([1, 2e5]))
        check_parity(target, compute_results, *make_table(target, generator, dtype))


@pytest.mark.parametrize("method", INIT_METHODS)
def test_seeding(target, method):
    def compute_results(x, weight, centers):
        x = x.repeat(3, 1) + torch.arange(3 * len(x), device=x.device)[:, None].double().sin()
        dataset = ClusterDataset.from_tensor(x, None if weight is None else weight.repeat(3), 1)
        return [seed_centers(method, dataset, min(centers.shape[1], 5), 1, range(2, 5))]

    for generator in target.make_generators(20):
        check_parity(target, compute_results, *make_table(target, generator, torch.float64))


def test_labels_are_exact_for_tight_distant_clusters(target):
    """A float32 matrix product would round these distances away."""
    generator = np.random.default_rng(0)
    centers = generator.normal(size=(40, 30)) + np.repeat([[0], [1e5]], 20, 0)
    x = torch.tensor(centers.repeat(9, 0) + generator.normal(0, 0.1, (360, 30))).float()
    labels = check_labels(target, x, torch.tensor(centers).float()[None])
    assert labels[0].equal(torch.arange(360) // 9)


def test_fuzzy_centers_of_tight_clusters_far_from_the_origin_are_precise(target):
    means = torch.tensor([[0.0], [4], [1e5], [1e5 + 4]])
    noise = torch.randn(800, 2, generator=torch.Generator().manual_seed(0)) / 10
    x = (means.repeat(200, 1) + noise).to(target.device)
    actual = FuzzyCMeans(4, init=x[:4], max_iter=3, m=2).fit(x).centers
    expected = FuzzyCMeans(4, init=x[:4], max_iter=3, m=2).fit(x.double()).centers
    assert_close(actual.double(), expected, rtol=2**-24, atol=1e-3)


def test_tie_selects_lowest_center_index(target):
    x, centers = torch.tensor([[0.0], [1], [2]]), torch.tensor([[[2.0], [0], [2], [0]]])
    assert assign_labels(*target.move_tensors(x, centers.repeat(1, 50, 1))).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@DTYPES
def test_labels_do_not_depend_on_the_scale(target, scale, dtype):
    x = torch.randn(99, 12, generator=torch.Generator().manual_seed(0), dtype=dtype) * scale
    check_labels(target, x, x[None, :7] * 0.9)


def test_outlier_does_not_reduce_precision_of_other_sums(target):
    x = torch.tensor([[1e-3], [2e-3], [4e-3], [1e11]], device=target.device)
    points = select_backend(x).prepare_points(x, origin=x.new_zeros(1).double())
    sums = points.compute_cluster_sums(torch.tensor([[0, 0, 0, 1]], device=x.device), 2)
    assert sums[0, 0, :2].tolist() == pytest.approx([7e-3, 3], rel=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_value_propagates_to_sse(target, value):
    x = torch.randn(99, 30, generator=torch.Generator().manual_seed(0)).to(target.device)
    centers, x[98, 29] = x[None, :20].clone(), value
    labels, _, errors = select_backend(x).prepare_points(x).assign_labels(centers, labels=True)
    assert not errors.isfinite() and 0 <= labels.min() <= labels.max() < 20


@pytest.mark.parametrize("method", [KMeans, FuzzyCMeans, PSOKMeans])
def test_fit_is_deterministic_and_independent_of_other_trials(target, method):
    row_count = 30_000 if target.device.type == "cuda" else 60
    x = torch.randn(row_count, 3, generator=torch.Generator().manual_seed(0)).to(target.device)
    options = {FuzzyCMeans: {"m": 2}, PSOKMeans: {"swarm_iterations": 2, "particles": 2}}.get(
        method, {}
    )
    first, second, single = (
        method(3, trial_count, max_iter=4, **options).fit(x) for trial_count in (2, 2, 1)
    )
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert_close(single.centers, first.centers[:1], rtol=0, atol=1e-6)
