"""Internal clustering metrics, which need no classes. Their sums are additive over ranks."""

from math import inf, nan

import torch
from torch import Tensor

from swarmfit.backends.cluster_sums import WEIGHT, compute_centers
from swarmfit.cluster.dataset import ClusterDataset
from swarmfit.cluster.fuzzy_step import FuzzyStep
from swarmfit.cluster.geometry import compute_center_distances, split_center_blocks


def compute_center_scores(centers: Tensor) -> dict[str, Tensor]:
    """Return the sum and the minimum of the pairwise centre distances, or NaN for one cluster."""
    block_sums, block_minima = [], []
    for block in split_center_blocks(centers):
        distances = compute_center_distances(centers, block)
        block_sums.append(distances.nansum((1, 2)) / 2)
        block_minima.append(distances.nan_to_num(inf).amin((1, 2)))
    scores = {
        "inter_cluster_distance": torch.stack(block_sums).sum(0),
        "min_center_distance": torch.stack(block_minima).amin(0),
    }
    return scores if centers.shape[1] > 1 else {name: score * nan for name, score in scores.items()}


def compute_partition_scores(
    dataset: ClusterDataset, centers: Tensor, cluster_labels: Tensor
) -> dict[str, Tensor]:
    """Score the partition `cluster_labels`, (trials, rows). Empty clusters are ignored."""
    points, ranks, row_count = dataset.points, dataset.ranks, dataset.total_row_count

    def sum_cluster_distances(targets: Tensor) -> tuple[Tensor, ...]:
        """Return the sums of distances and of their squares, each (trials, clusters)."""
        return ranks.all_reduce_sum(points.compute_distance_sums(targets, cluster_labels)).unbind(2)

    sums = ranks.all_reduce_sum(points.compute_cluster_sums(cluster_labels, centers.shape[1]))
    sizes, means = sums[..., WEIGHT], compute_centers(sums).nan_to_num(0)
    nonempty_count = (sizes > 0).sum(1)
    is_defined = (nonempty_count > 1) & (nonempty_count < row_count)
    distance_sums, cluster_sse = sum_cluster_distances(centers)

    # These two indices depend only on the partition, so they use its means instead of `centers`.
    mean_distance_sums, scatter = sum_cluster_distances(means + dataset.origin)
    radii, max_similarities = mean_distance_sums / sizes, []
    for block in split_center_blocks(means):
        radius_sums = radii[:, block, None] + radii[:, None]
        similarities = radius_sums / compute_center_distances(means, block)
        max_similarities.append(similarities.nan_to_num(0, 0).amax(2))
    davies_bouldin = torch.cat(max_similarities, 1).sum(1) / nonempty_count
    grand_mean = compute_centers(sums.sum(1, keepdim=True))
    between_scatter = (sizes * (means - grand_mean).square().sum(2)).sum(1)
    within_scatter = scatter.sum(1)
    calinski_harabasz = (
        between_scatter * (row_count - nonempty_count) / (within_scatter * (nonempty_count - 1))
    )
    return {
        "sse": cluster_sse.sum(1),
        "intra_cluster_distance": distance_sums.sum(1),
        "quantization_error": (distance_sums / sizes).nanmean(1),
        "mean_squared_distance": cluster_sse.sum(1) / row_count,
        "mean_cluster_squared_distance": (cluster_sse / sizes).nanmean(1),
        "davies_bouldin": davies_bouldin.where(is_defined, nan),
        "calinski_harabasz": calinski_harabasz.where(is_defined & (within_scatter > 0), nan),
    }


def compute_fuzzy_scores(
    dataset: ClusterDataset, centers: Tensor, m: float, min_center_distance: Tensor
) -> dict[str, Tensor]:
    """Return Bezdek's partition coefficient and entropy (in nats), and Xie-Beni with `u**m`."""
    totals = FuzzyStep(dataset, m).compute_totals(centers - dataset.origin)
    mean_objective, coefficient, entropy = totals.T / dataset.total_row_count
    xie_beni = mean_objective / min_center_distance.square()
    return {
        "partition_coefficient": coefficient,
        "partition_entropy": entropy,
        "xie_beni": xie_beni.where(min_center_distance > 0, nan),
    }
