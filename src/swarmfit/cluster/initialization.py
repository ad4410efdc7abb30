"""Batched initialization of centres. Each set's random numbers depend only on its index."""

from math import log, prod

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import normalize_rows
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.compute.rng import create_generator
from swarmfit.compute.thread_pool import split_into_blocks

INIT_METHODS = ("k-means++", "random")


def draw_uniforms(seed: int, purpose: str, indices: range, *shape: int) -> Tensor:
    """Return float64 uniform numbers in [0, 1) on the CPU, (indices, *shape).

    Each index has a fixed segment of the random stream that `seed` and `purpose` identify, so its
    numbers do not depend on the other indices.
    """
    generator = create_generator(seed, purpose)
    generator.bit_generator.advance(indices.start * prod(shape))  # type: ignore[attr-defined]
    return torch.from_numpy(generator.random((len(indices), *shape)))


def seed_centers(
    method: str, dataset: ClusterDataset, cluster_count: int, seed: int, set_indices: range
) -> Tensor:
    """Select rows as initial centres, (sets, clusters, features), relative to `dataset.origin`.

    Args:
        method: `"random"` draws rows without replacement, in proportion to their weight.
            `"k-means++"` is the greedy variant (Arthur and Vassilvitskii, 2007): it draws
            candidates in proportion to their weighted squared distance from the selected centres,
            and selects the one that minimizes the sum of those distances.
        set_indices: The global index of each set of centres, such as a trial or a particle.
    """
    by_distance = method == "k-means++"
    candidate_count = 2 + int(log(cluster_count)) if by_distance else 1
    uniforms = draw_uniforms(seed, method, set_indices, cluster_count, candidate_count)
    row_indices = dataset.points.seed_centers(uniforms, by_distance)
    return dataset.x[row_indices] - dataset.origin


def seed_centers_from_memberships(
    dataset: ClusterDataset, cluster_count: int, seed: int, set_indices: range
) -> Tensor:
    """Return initial centres like `seed_centers`, but as means under random memberships."""
    x, weight = dataset.x - dataset.origin.to(dataset.x.dtype), dataset.points.weight
    row_count, block_means = dataset.total_row_count, []
    for block in split_into_blocks(
        len(set_indices), 8 * cluster_count * row_count, torch.device("cpu")
    ):
        uniforms = draw_uniforms(seed, "memberships", set_indices[block], cluster_count, row_count)
        memberships = uniforms.to(x.device) if weight is None else uniforms.to(x.device) * weight
        block_means.append((memberships / memberships.sum(2, keepdim=True)).to(x.dtype) @ x)
    means = torch.cat(block_means).double()
    return normalize_rows(means) if dataset.spherical else means
