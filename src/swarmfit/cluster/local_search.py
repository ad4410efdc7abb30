"""Split-and-merge local search on a batch of sets of centres, (sets, clusters, features).

Lloyd's steps cannot relocate a centre to a distant region. Splitting the clusters of highest SSE
and then merging the pairs of lowest cost can. Adding centres before removing any follows Fritzke's
breathing k-means.
"""

from math import ceil, sqrt

import torch
from torch import Tensor

from swarmfit.backends import select_backend
from swarmfit.backends.cluster_sums import WEIGHT, compute_centers, compute_scatter
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.initialization import draw_uniforms

LLOYD_STEP_COUNT = 3
OVERRELAXATION = 1.8  # scales each step towards the means; a factor below 2 still lowers the SSE


def run_local_search_round(
    dataset: ClusterDataset, centers: Tensor, progress: float, seed: int, set_indices: range
) -> Tensor:
    """Update `centers` in place with one round of local search, and return the SSE, (sets,).

    Args:
        progress: The completed fraction of the search. At 0, only Lloyd's steps are run. Later
            rounds also relocate centres, and fewer of them as `progress` approaches 1.
        set_indices: The global index of each set, which determines its random numbers.
    """
    _, cluster_count, feature_count = centers.shape
    if progress:
        relocation_count = min(cluster_count, ceil(2 * sqrt(cluster_count) * (1 - progress)))
        uniforms = draw_uniforms(
            seed, f"split {progress}", set_indices, cluster_count, feature_count + 1
        )
        sums = run_lloyd_steps(dataset, centers, step_count=1)
        split_centers = split_clusters(sums, relocation_count, uniforms.to(centers.device))
        sums = merge_clusters(run_lloyd_steps(dataset, split_centers), relocation_count)
        centers.copy_(compute_centers(sums, dataset.spherical))
    sums = run_lloyd_steps(dataset, centers)
    centers.copy_(compute_centers(sums, dataset.spherical))
    return compute_scatter(sums, dataset.spherical).sum(1)


def refine_centers(
    dataset: ClusterDataset, centers: Tensor, seed: int, set_indices: range, round_count: int = 3
) -> Tensor:
    """Return a copy of `centers` after `round_count` rounds of local search."""
    centers = centers.clone()
    for round_index in range(round_count):
        run_local_search_round(dataset, centers, round_index / round_count, seed, set_indices)
    return centers


def run_lloyd_steps(
    dataset: ClusterDataset, centers: Tensor, step_count: int = LLOYD_STEP_COUNT
) -> Tensor:
    """Return the cluster sums after `step_count` steps. An empty cluster keeps its centre."""
    step = dataset.points.prepare_lloyd(*centers.shape[:2])
    return step.run_steps(centers, step_count, OVERRELAXATION, dataset.spherical)


def split_clusters(sums: Tensor, split_count: int, uniforms: Tensor) -> Tensor:
    """Return the cluster means, followed by perturbed copies for `split_count` high-SSE clusters.

    Args:
        sums: The cluster sums, (sets, clusters, features + 2).
        uniforms: Numbers in [0, 1), (sets, clusters, features + 1). The first column randomizes the
            selection, so that a stalled search splits other clusters. The rest give the offsets.
    """
    centers, cluster_sse = compute_centers(sums), compute_scatter(sums)
    deviations = (cluster_sse / (sums[..., WEIGHT] * centers.shape[2])).sqrt()
    perturbed_centers = centers + (uniforms[..., 1:] - 0.5) * (0.35 * deviations.unsqueeze(2))
    split_indices = (cluster_sse * uniforms[..., 0].exp()).topk(split_count).indices
    return torch.cat([centers, perturbed_centers.take_along_dim(split_indices.unsqueeze(2), 1)], 1)


def merge_clusters(sums: Tensor, merge_count: int) -> Tensor:
    """Return `sums` after `merge_count` merges of the pair that adds the least SSE (Ward, 1963)."""
    return select_backend(sums).merge_clusters(sums, merge_count)
