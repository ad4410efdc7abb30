"""The loops that only the numba backend has: Elkan's bounds, and one trial on several threads."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from swarmfit.backends import select_backend
from swarmfit.backends.numba import elkan
from swarmfit.backends.numba.elkan_step import ElkanLloydStep
from swarmfit.compute.thread_pool import WORKER_COUNT
from swarmfit.sklearn import PSOClassifier


@pytest.mark.parametrize("group_count", [22, 8, 3])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float32, 0), (torch.float32, 1e3), (torch.float64, 1e8)]
)
def test_elkan_labels_are_the_nearest_centres_at_every_step(dtype, offset, group_count):
    x = (torch.randn(1003, 53) + 2 * torch.randn(9, 53)[torch.randint(9, (1003,))]).double()
    x, weight = (x + offset).to(dtype), torch.rand(1003, dtype=torch.float64)
    points = select_backend(x).prepare_points(x, weight, x[0].double(), 1e-9)
    step = ElkanLloydStep(points, points.array, 2, 22, group_count)
    centers = x[:44].view(2, 22, 53) - points.origin
    centers[:, 5] = centers[:, 4]  # The lowest index wins a tie.
    for iteration in range(12):
        sums, labels = step.compute_sums(centers), step.assign_labels(centers).long()
        differences = x[:, None].double() - points.restore_centers(centers)[:, None].double()
        distances = differences.square().sum(3)
        assert (
            distances.gather(2, labels[..., None])[..., 0] <= distances.amin(2) * 1.000001
        ).all()
        assert iteration or not (labels == 5).any()
        torch.testing.assert_close(sums, points.compute_cluster_sums(labels, 22))
        means = sums[..., :-2] / sums[..., -2:-1]
        centers = centers.where(means.isnan(), means)
        if iteration == 8:  # As when an empty cluster is relocated.
            centers[:, 7] = x[500] - points.origin


@pytest.mark.parametrize(
    ("shape", "cluster_count", "expected"),
    [
        ((30_000, 384), 256, 256),
        ((200_000, 64), 1000, 334),
        ((10**6, 64), 10**4, 0),
        ((9999, 8), 64, 0),
    ],
)
def test_bounds_have_limited_memory(shape, cluster_count, expected):
    x = np.broadcast_to(np.float32(0), shape)
    assert elkan.select_group_count(elkan.PointArray(x, x, x, 0), 1, cluster_count) == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_size": 99}, {"topology": "ring"}, {"batch_size": 99, "rule": "classic"}],
)
def test_one_trial_is_the_same_on_any_number_of_threads(settings):
    x, y = load_digits(return_X_y=True)
    losses = []
    for thread_count in 1, 2, 5:
        with WORKER_COUNT.set(thread_count):
            model = PSOClassifier(max_iter=40, penalty=0.1, pso=settings, random_state=0)
            losses.append(model.fit(x[:300], y[:300]).loss_)
    assert losses[0] == losses[1] == losses[2] < np.log(10)
