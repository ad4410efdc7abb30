import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from swarmfit.backends.cluster_sums import augment_rows, compute_centers
from swarmfit.cluster import KMeans, PSOKMeans
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.local_search import merge_clusters
from swarmfit.cluster.pso import _CenterMatchingSwarm
from swarmfit.errors import InputError
from swarmfit.swarm import Rule


def test_reaches_grid_optimum_that_kmeans_misses(device):
    grid = np.mgrid[:7, :7].reshape(2, -1).T * 1.0
    noise = np.random.default_rng(0).normal(0, 0.15, (100, *grid.shape))
    x = torch.tensor((grid + noise).reshape(-1, 2), dtype=torch.float32, device=device)
    optimum = KMeans(49, init=grid, tol=0).fit(x).objective
    assert (PSOKMeans(49, n_trials=5).fit(x).objective < 1.0005 * optimum).all()
    assert KMeans(49, n_trials=5).fit(x).objective.mean() > 1.03 * optimum


def test_one_trial_has_lower_sse_than_ten_kmeans_restarts():
    x = load_digits().data.astype(np.float32)
    assert PSOKMeans(30).fit(x).objective < KMeans(30, n_trials=10).fit(x).objective.min()


def test_plain_swarm_improves_initial_particles(blobs):
    dataset = ClusterDataset.from_tensor(torch.tensor(blobs[:300]), None, 4)

    def compute_initial_sse(**settings):
        centers = PSOKMeans.plain(4, n_trials=4, **settings)._initialize_centers(dataset)
        return torch.cdist(centers + dataset.origin, dataset.x).amin(1).square().sum(1)

    initial_sse, optimized_sse = compute_initial_sse(swarm_iterations=1), compute_initial_sse()
    assert (optimized_sse <= initial_sse).all() and optimized_sse.mean() < 0.95 * initial_sse.mean()
    assert torch.equal(compute_initial_sse(velocity=False), initial_sse)


def test_plain_uses_published_hyperparameters():
    plain = PSOKMeans.plain(3)
    assert (plain.particles, plain.rule.cognitive, plain.rule.social) == (100, 2, 2)


def test_attractor_centers_are_matched_to_nearest_centers():
    position = torch.tensor([[[0.0, 10, 20], [21, 1, 11]]])
    matched = _CenterMatchingSwarm(3, position, Rule())._match_centers(
        torch.tensor([[[9.0, 19, -1]]])
    )
    assert matched.tolist() == [[[-1, 9, 19], [19, -1, 9]]]


def test_merge_selects_pair_with_lowest_sse_increase():
    augmented_rows = augment_rows(torch.tensor([[0.0], [1], [10], [13]]), torch.zeros(1).double())
    # Merging the pair of weight 100 would add an SSE of 50; the pair of weight 1 adds 4.5.
    sums = augmented_rows * torch.tensor([[100], [100], [1], [1]])
    assert compute_centers(merge_clusters(sums[None], 1)).flatten().tolist() == [0, 1, 11.5]


@pytest.mark.parametrize("name", ["particles", "swarm_iterations", "sample_rows"])
def test_sizes_must_be_positive(name):
    with pytest.raises(InputError, match=name):
        PSOKMeans(3, **{name: 0})
